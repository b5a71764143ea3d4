"""The towers of the tuned path. Each file gives its family's operators to the one encoder in `encoder.py`."""
