"""Measure what the encoder needs of a GPU's memory while it works, so that the caches leave that much."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress

import torch

from foveal_engine.kernels.device import is_out_of_memory
from foveal_engine.models.base import Model
from foveal_engine.worker.sizing import MIB, Sizes
from foveal_shared.config import Budget

logger = logging.getLogger(__name__)


def sizes_beside_encoder(
    budgets: Sequence[Budget],
    longest: int,
    peak: Callable[[int], int],
    free: Callable[[], int],
    choose: Callable[[int], Sizes],
) -> tuple[Sizes, int | None]:
    """Size the caches in what the largest unit leaves free. No unit has over `longest` rows.

    A clip's unit is halved until it fits, takes at most half of the memory, and leaves enough for the
    caches. Its rows are then returned too. Only an image or a sound that does not fit raises `ValueError`.
    """
    wanted = min(max((budget.unit_rows for budget in budgets), default=0), longest)
    needed = min(max((budget.unit_rows for budget in budgets if not budget.may_shrink), default=1), longest)
    rows = wanted
    while rows > needed:
        with suppress(ValueError):
            if (working := peak(rows)) <= free() / 2:
                return choose(free() - working), rows if rows < wanted else None
        rows = max(rows // 2, needed)
    working = peak(rows)
    return choose(free() - working), rows if rows < wanted else None


def encoder_peak(model: Model, device: torch.device, rows: int) -> int:
    """The bytes needed to encode a unit of so many rows. It is 0 on a CPU, where a trial takes minutes."""
    if device.type != "cuda" or not rows:
        return 0
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    try:
        encode_blank(model, rows)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise ValueError(
            f"the GPU cannot encode a unit of {rows} tokens, which the server's options allow; "
            "lower max_pixels in --mm-processor-kwargs"
        ) from error
    peak = torch.cuda.max_memory_allocated(device) - before
    logger.info("encoding a unit of %d tokens takes %d MiB", rows, peak // MIB)
    return peak


@torch.inference_mode()
def encode_blank(model: Model, rows: int) -> torch.Tensor:
    assert model.tower
    assert model.encoder
    encoded: torch.Tensor = model.encoder.run([model.tower.blank(rows)], 0, 1, lambda: None)[0]
    return encoded
