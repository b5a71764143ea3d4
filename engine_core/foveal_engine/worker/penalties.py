"""Apply a batch's logit biases and penalties, touching only the scores that they change."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from foveal_engine.kernels.cuda.copies import upload
from foveal_engine.scheduler.batch import Draw


def adjusts(draw: Draw) -> bool:
    """Whether `adjust` changes any of this draw's scores."""
    return bool(draw.sampling.logit_bias) or has_penalty(draw) or _is_too_short(draw)


def adjust(scores: Tensor, draws: Sequence[Draw]) -> None:
    """Change `[draws, vocabulary]` in place: first the biases, then the penalties, then `min_tokens`."""
    rows = [(row * scores.shape[1], draw) for row, draw in enumerate(draws)]
    cells = scores.view(-1)
    biases = {
        first + token: bias
        for first, draw in rows
        for token, bias in (draw.sampling.logit_bias or {}).items()
    }
    if biases:
        indices, values = np.fromiter(biases, np.int64), np.fromiter(biases.values(), np.float32)
        cells.index_add_(0, _to_device_of(indices, cells), _to_device_of(values, cells))
    if penalised := [(first, draw) for first, draw in rows if has_penalty(draw)]:
        _penalise(cells, penalised)
    stops = [
        first + token for first, draw in rows if _is_too_short(draw) for token in draw.sampling.stop_token_ids
    ]
    if stops:
        cells.index_fill_(0, _to_device_of(np.array(stops, np.int64), cells), -torch.inf)


def _penalise(cells: Tensor, rows: Sequence[tuple[int, Draw]]) -> None:
    """The repetition penalty counts the prompt too, as in transformers. The others do not, as at OpenAI."""
    for _, draw in rows:
        draw.counts.update(draw.tokens, draw.prompt_length)
    sizes = [len(draw.counts.tokens) for _, draw in rows]
    tokens = np.frombuffer(b"".join(draw.counts.tokens for _, draw in rows), np.int64)
    generated = np.frombuffer(b"".join(draw.counts.generated for _, draw in rows), np.float32)
    params = [draw.sampling for _, draw in rows]
    settings = np.array([(p.repetition_penalty, p.presence_penalty, p.frequency_penalty) for p in params])
    repetition, presence, frequency = settings.T.astype(np.float32).repeat(sizes, 1)

    indices = _to_device_of(tokens + np.repeat([first for first, _ in rows], sizes), cells)
    factor, deduction = _to_device_of(
        np.stack([repetition, presence * (generated > 0) + frequency * generated]), cells
    )
    old = cells.index_select(0, indices)
    cells.index_copy_(0, indices, torch.where(old > 0, old / factor, old * factor).sub_(deduction))


def has_penalty(draw: Draw) -> bool:
    params = draw.sampling
    return params.repetition_penalty != 1 or bool(params.presence_penalty or params.frequency_penalty)


def _is_too_short(draw: Draw) -> bool:
    return draw.generated < draw.sampling.min_tokens


def _to_device_of(values: NDArray[np.generic], scores: Tensor) -> Tensor:
    return upload(torch.from_numpy(values), scores.device)
