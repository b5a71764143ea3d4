"""Decide what each step runs. Nothing here imports torch or does I/O."""
