"""Return freed memory to the system."""

import ctypes


def trim_heap() -> None:
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # only glibc has it
        trim(0)
