"""The HTTP routes. Each file translates one wire format to the pipeline and back."""
