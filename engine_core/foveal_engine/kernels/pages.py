"""Memory in huge pages, for weights. A decode step reads them all, and would miss on each small page."""

import contextlib
import mmap

import torch
from torch import Tensor

_SLAB_BYTES = 32 * 2**20
_LINE_BYTES = 64


class HugePages:
    """Cuts tensors from slabs. A slab is freed with the last of its tensors."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def copy_of(self, tensor: Tensor) -> Tensor:
        """Make a contiguous copy in huge pages."""
        size = tensor.nbytes + -tensor.nbytes % _LINE_BYTES
        if size > len(self._rest):
            slab = mmap.mmap(-1, max(size, _SLAB_BYTES), flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(AttributeError, OSError):  # a system without them
                slab.madvise(mmap.MADV_HUGEPAGE)
            self._rest = torch.frombuffer(slab, dtype=torch.uint8)
        memory, self._rest = self._rest[: tensor.nbytes], self._rest[size:]
        return memory.view(tensor.dtype).view(tensor.shape).copy_(tensor)
