"""Serve through stand-in workers, and read what they were sent."""

from contextlib import asynccontextmanager

import torch

from tests.support.servers import serving
from tests.support.workers import standing_in


@asynccontextmanager
async def fronting(folder, *kinds, workers=None, **settings):
    """Yield a server and its stand-in workers. `workers` sets their attributes."""
    async with (
        standing_in(folder, *kinds, **workers or {}) as stand_ins,
        serving(
            folder, backend=tuple(worker.url for worker in stand_ins), dtype="auto", **settings
        ) as server,
    ):
        yield server, *stand_ins
        await server.audit_admission()


def tensor(data):
    """Decode a tensor as the gRPC servicers do."""
    raw = data.inline if hasattr(data, "inline") else data.data
    return torch.frombuffer(bytearray(raw), dtype=getattr(torch, data.dtype)).reshape(list(data.shape))


def tensors(inputs):
    others = {key: tensor(data) for key, data in inputs.model_specific_tensors.items()}
    return {"pixel_values": tensor(inputs.pixel_values), **others}


def ranges(inputs):
    return [(found.offset, found.length) for found in inputs.mm_placeholders]


def fields(message):
    """The fields of a message that are set."""
    return {field.name for field, _ in message.ListFields()}
