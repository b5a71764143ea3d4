"""Measure what the encoder needs of a GPU's memory while it works, so that the caches leave that much."""

import logging

import torch

from foveal_engine.kernels.device import is_out_of_memory
from foveal_engine.models.base import Model
from foveal_engine.worker.sizing import MIB

logger = logging.getLogger(__name__)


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
    logger.info("%d MiB are set aside to encode a unit of %d tokens", peak // MIB, rows)
    return peak


@torch.inference_mode()
def encode_blank(model: Model, rows: int) -> torch.Tensor:
    assert model.tower
    assert model.encoder
    encoded: torch.Tensor = model.encoder.run([model.tower.blank(rows)], 0, 1, lambda: None)[0]
    return encoded
