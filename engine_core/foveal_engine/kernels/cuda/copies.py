"""Move tensors between main memory and the device, waiting as seldom as possible.

A copy from ordinary memory waits for all that the GPU has queued, so uploads are staged in pinned memory.
Each takes a new buffer from torch's pinned allocator, which records an event behind a non-blocking copy and
lends that buffer again only once the event has passed. None is kept here, so none is overwritten in flight.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def upload(host: Tensor, device: torch.device) -> Tensor:
    return host if device.type == "cpu" else _staged(host, device).to(device, non_blocking=True)


def upload_bytes(parts: Sequence[memoryview], device: torch.device) -> Tensor:
    """Equally long parts, as the rows of a uint8 tensor."""
    host = torch.empty(len(parts), parts[0].nbytes, dtype=torch.uint8, pin_memory=device.type == "cuda")
    for row, part in zip(host.numpy(), parts, strict=True):
        row[:] = np.frombuffer(part, np.uint8)
    return host.to(device, non_blocking=True)


def upload_into(buffer: Tensor, host: Tensor) -> None:
    """Overwrite the buffer's start, after the work that is queued already."""
    buffer[: len(host)].copy_(_staged(host, buffer.device), non_blocking=True)


def rows_of(tensor: Tensor, rows: list[int]) -> Tensor:
    """Pick some rows without waiting for a GPU. Consecutive ones are a view, and need no upload."""
    start, stop = rows[0], rows[0] + len(rows)
    if rows != list(range(start, stop)):
        return tensor[upload(torch.tensor(rows), tensor.device)]
    return tensor if len(rows) == len(tensor) else tensor[start:stop]


class Download:
    """Copies tensors of one device to main memory. Work that is queued after it does not delay them."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._copies, self._done = tensors, None
        if not tensors[0].is_cpu:
            self._copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
            self._done = torch.cuda.current_stream(tensors[0].device).record_event()

    def wait(self) -> Sequence[Tensor]:
        if self._done:
            self._done.synchronize()
        return self._copies


def _staged(host: Tensor, device: torch.device) -> Tensor:
    return host.pin_memory() if device.type == "cuda" else host
