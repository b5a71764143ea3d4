"""Memory in huge pages, for weights. A decode step reads them all, and would miss on each small page."""

import contextlib
import mmap

import torch
from torch import Tensor

_SLAB_BYTES = 32 * 2**20
_LINE_BYTES = 64


def empty_in_huge_pages(size: int) -> Tensor:
    """So many bytes, which go back to the system with the tensor."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # a system without them
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


class HugePages:
    """Cuts tensors from slabs. A slab is freed with the last of its tensors."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def copy_of(self, tensor: Tensor) -> Tensor:
        """Make a contiguous copy in huge pages."""
        size = tensor.nbytes + -tensor.nbytes % _LINE_BYTES
        if size > len(self._rest):
            self._rest = empty_in_huge_pages(max(size, _SLAB_BYTES))
        memory, self._rest = self._rest[: tensor.nbytes], self._rest[size:]
        return memory.view(tensor.dtype).view(tensor.shape).copy_(tensor)
