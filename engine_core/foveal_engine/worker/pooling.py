"""Turn a chunk's rows into its part of a prompt's vector."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from foveal_engine.models.base import Decoder
from foveal_shared.sampling import Pooling


def pool(decoder: Decoder, rows: Tensor, pooling: Pooling) -> NDArray[np.float32]:
    """Pool a chunk's rows. For a mean this gives their sum, and the scheduler adds up the chunks' sums."""
    if pooling.tokens:
        return as_vector(decoder.logits(rows[-1:])[0, list(pooling.tokens)])
    return as_vector(decoder.normalized(rows if pooling.mode == "mean" else rows[-1:]).float().sum(0))


def as_vector(values: Tensor) -> NDArray[np.float32]:
    return values.flatten().float().cpu().numpy()
