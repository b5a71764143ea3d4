"""The engine's side of the store: what to read and write there, and how to do it beside the steps."""
