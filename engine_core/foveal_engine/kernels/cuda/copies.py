"""Move tensors between main memory and the device, waiting as seldom as possible.

A copy from ordinary memory waits for all that the GPU has queued, so uploads are staged in pinned memory.
Each takes a new buffer from torch's pinned allocator, which records an event behind a non-blocking copy and
lends that buffer again only once the event has passed. None is kept here, so none is overwritten in flight.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


def upload(host: Tensor, device: torch.device) -> Tensor:
    return host if device.type == "cpu" else _staged(host, device).to(device, non_blocking=True)


def upload_into(buffer: Tensor, host: Tensor) -> None:
    """Overwrite the buffer's start, after the work that is queued already."""
    buffer[: len(host)].copy_(_staged(host, buffer.device), non_blocking=True)


def download(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """The tensors of one device in main memory, after a single wait."""
    if tensors[0].is_cpu:
        return tensors
    copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
    torch.cuda.current_stream(tensors[0].device).synchronize()
    return copies


def _staged(host: Tensor, device: torch.device) -> Tensor:
    return host.pin_memory() if device.type == "cuda" else host
