"""Refuse weights that cannot fit, before the kernel ends this process or another to make room for them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from foveal_engine.kernels.device import Placement, free_bytes, is_out_of_memory
from foveal_engine.models.files import open_files
from foveal_engine.worker.sizing import MIB, MORE_MEMORY
from foveal_shared.weights import weight_files


@contextmanager
def room_for_the_weights(folder: Path, placement: Placement) -> Iterator[None]:
    """Raise `ValueError` if the weights, which are loaded inside the block, do not fit.

    The estimate is the least that any path takes, so no model is refused that would have loaded.
    """
    on_cpu = placement.device.type == "cpu"
    free = free_bytes(placement.device) + (psutil.swap_memory().free if on_cpu else 0)
    have = f"{free / MIB:,.0f} MiB of {'memory' if on_cpu else 'the GPU'}"
    if (needed := _least_bytes(folder, placement)) > free:
        raise ValueError(
            f"the weights need at least {needed / MIB:,.0f} MiB, but only {have} are free; {MORE_MEMORY}"
        )
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise ValueError(f"the weights do not fit in the {have} that were free; {MORE_MEMORY}") from error


def _least_bytes(folder: Path, placement: Placement) -> int:
    files = open_files(folder)
    if files.is_quantised:  # their tables of embeddings may be narrowed, or stay on disk
        return sum(path.stat().st_size for path in weight_files(folder)) // 2
    widest = 16 if placement.device.type == "cpu" else 8 * placement.dtype.itemsize
    bits = {"int4": 4, "int8": 8}.get(placement.quantization or "", widest)
    return sum(math.prod(files.shape(name)) for name in files.names) * bits // 8
