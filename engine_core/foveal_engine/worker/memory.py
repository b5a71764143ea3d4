"""Refuse weights that cannot fit, before the kernel ends this process or another to make room for them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from safetensors import SafetensorError, safe_open

from foveal_engine.kernels.device import Placement, free_bytes, is_out_of_memory
from foveal_engine.worker.sizing import MIB, MORE_MEMORY
from foveal_shared.weights import weight_files


@contextmanager
def room_for_the_weights(folder: Path, placement: Placement) -> Iterator[None]:
    """Raise `ValueError` if the weights, which are loaded inside the block, do not fit.

    The estimate is the least that any path takes, so no model is refused that would have loaded.
    """
    on_cpu = placement.device.type == "cpu"
    free = free_bytes(placement.device) + (psutil.swap_memory().free if on_cpu else 0)
    each = 1 if placement.quantization else 2 if on_cpu else placement.dtype.itemsize
    have = f"{free / MIB:,.0f} MiB of {'memory' if on_cpu else 'the GPU'}"
    if (needed := _count_weights(folder) * each) > free:
        raise ValueError(
            f"the weights need at least {needed / MIB:,.0f} MiB, but only {have} are free; {MORE_MEMORY}"
        )
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise ValueError(f"the weights do not fit in the {have} that were free; {MORE_MEMORY}") from error


def _count_weights(folder: Path) -> int:
    count = 0
    for path in weight_files(folder):
        with suppress(OSError, SafetensorError), safe_open(path, "np") as file:  # loading says what is wrong
            count += sum(math.prod(file.get_slice(name).get_shape()) for name in file.keys())  # noqa: SIM118
    return count
