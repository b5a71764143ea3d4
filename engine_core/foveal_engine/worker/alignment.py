"""Find where in a window of sound each token is spoken: the best path through Whisper's cross-attention."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from foveal_engine.models.whisper import WhisperDecoder
from foveal_engine.scheduler.batch import Align

_MEDIAN_ROWS = 7


@torch.inference_mode()
def align(decoder: object, asked: Align, context: Tensor, on_layer: Callable[[], None]) -> list[int]:
    """Return the first row of each token, by the steps of transformers' token timestamps."""
    assert isinstance(decoder, WhisperDecoder), "validation refuses an alignment for any other"
    alignment, tokens = asked.alignment, torch.tensor(asked.tokens, device=context.device)
    total = torch.zeros(())
    for weights in decoder.cross_attention(tokens, context, alignment.heads):
        weights = weights[:, alignment.first :, : alignment.rows]
        weights = (
            (weights - weights.mean(1, keepdim=True)) / weights.std(1, correction=0, keepdim=True)
        ).nan_to_num(0, 0, 0)
        if alignment.rows > (half := _MEDIAN_ROWS // 2):
            weights = pad(weights, (half, half), "reflect").unfold(2, _MEDIAN_ROWS, 1).median(3).values
        total = total + weights.sum(0)
        on_layer()
    return first_rows(-total.double().cpu().numpy())


def first_rows(costs: NDArray[np.float64]) -> list[int]:
    """Dynamic time warping over `[tokens, rows]`: where the cheapest path enters each token."""
    before = np.full(costs.shape[1] + 1, np.inf)  # the cheapest paths of the token before, from row -1 on
    before[0] = 0
    steps = []
    for cost in costs:
        sums = cost.cumsum()
        # A path enters at some row, straight or diagonally, and then stays with this token.
        entering = np.minimum(before[1:], before[:-1]) - (sums - cost)
        least = np.minimum.accumulate(entering)
        entries = np.maximum.accumulate(np.arange(len(cost)) * (entering == least))
        steps.append((entries, before[:-1] < before[1:]))
        before = np.concatenate([[np.inf], least + sums])
    firsts, row = [], costs.shape[1] - 1
    for entries, is_diagonal in reversed(steps):
        firsts.append(first := int(entries[row]))
        row = first - int(is_diagonal[first])
    return firsts[::-1]
