"""Give tensors memory of their own. transformers leaves them mapped, so a write to the file changes them."""

import ctypes
import mmap
from collections.abc import Iterable
from pathlib import Path

from torch import Tensor


def copy_out_of_files(tensors: Iterable[Tensor]) -> None:
    """Copy each mapped tensor and release its pages at once, so that the model is never in memory twice."""
    maps = (line.split() for line in Path("/proc/self/maps").read_bytes().splitlines())
    files = [range(*(int(end, 16) for end in row[0].split(b"-"))) for row in maps if row[4] != b"0"]
    madvise = ctypes.CDLL(None).madvise
    for tensor in tensors:
        mapped, start = tensor.data, tensor.data_ptr()
        if tensor.is_cpu and any(start in file for file in files):
            tensor.data = mapped.clone()
            skipped = -start % mmap.PAGESIZE
            length = (mapped.nbytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
            if length > 0 and mapped.is_contiguous():
                madvise(ctypes.c_void_p(start + skipped), ctypes.c_size_t(length), mmap.MADV_DONTNEED)
