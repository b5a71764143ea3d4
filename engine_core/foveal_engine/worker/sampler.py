"""Choose a batch's tokens from its logits, with a number of operators that does not grow with the batch.

A draw's randomness is a function of seed, choice and position, and of nothing else.
"""

import hashlib
import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from foveal_engine.kernels.cuda.copies import Download, rows_of, upload
from foveal_engine.scheduler.batch import Draw, Sample
from foveal_engine.worker import logprobs
from foveal_engine.worker.penalties import adjust, adjusts
from foveal_shared.sampling import SamplingParams

_GREEDY_BELOW = 1e-5  # dividing by a smaller temperature could overflow
_LAST_RESORT = -1e9
_FEW = 512
_BUCKET = 256  # token ids; see `_draw`


class Drawing:
    """Draws a token from each float32 row, without waiting for a GPU. The logits do not change."""

    @torch.inference_mode()
    def __init__(self, logits: Tensor, draws: Sequence[Draw]) -> None:
        is_argmax = _are_plain(draws) and not any(draw.processor for draw in draws)
        self.tokens = _argmax(logits) if is_argmax else _choose(logits, draws)  # on the logits' device
        self._tops = {row: n for row, draw in enumerate(draws) if (n := draw.sampling.logprobs) is not None}
        measured = []
        if rows := list(self._tops):
            top = max(self._tops.values())
            measured = logprobs.measure(rows_of(logits, rows), rows_of(self.tokens, rows), top)
        # A sum is finite only if every term is, and it takes one pass.
        self._download = Download([self.tokens, logits.sum(1), *measured])

    def samples(self) -> list[Sample | None]:
        """Wait for the samples. A row that is not finite has none."""
        tokens, totals, *measured = self._download.wait()
        unpacked = logprobs.unpack(measured, list(self._tops.values())) if measured else ()
        reports = dict(zip(self._tops, unpacked, strict=True))
        return [
            Sample(token, reports.get(row)) if math.isfinite(total) else None
            for row, (token, total) in enumerate(zip(tokens.tolist(), totals.tolist(), strict=True))
        ]


@torch.inference_mode()
def sample(logits: Tensor, draws: Sequence[Draw]) -> list[Sample | None]:
    """Draw a token from each row, and wait for them. Plain greedy draws on a CPU take a shortcut."""
    if logits.is_cpu and _are_plain(draws) and all(draw.sampling.logprobs is None for draw in draws):
        return [_likeliest(row, draw) for row, draw in zip(logits.numpy(), draws, strict=True)]
    return Drawing(logits, draws).samples()


def _are_plain(draws: Sequence[Draw]) -> bool:
    return all(_is_greedy(draw) and not adjusts(draw) for draw in draws)


def _likeliest(row: NDArray[np.float32], draw: Draw) -> Sample | None:
    """Pick the likeliest token with NumPy alone.

    Right after a forward pass the CPU's caches are cold, and each torch operator is slow.
    """
    token = int(row.argmax())  # that of a NaN, if there is one
    if not math.isfinite(row.item(token) - row.item(row.argmin())):
        return None
    if draw.processor:
        row = row.copy()
        draw.processor.restrict(torch.from_numpy(row), draw.tokens, draw.prompt_length)
        token = int(row.argmax())
    return Sample(token)


def _choose(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    vocabulary = logits.shape[1]
    scores = pad(logits, (0, -vocabulary % _BUCKET), value=-torch.inf)  # a copy, in whole buckets
    adjust(scores, draws)
    for row, draw in enumerate(draws):
        if draw.processor:  # it may allow nothing but the end token that `min_tokens` has ruled out
            allowed = scores[row, :vocabulary].clamp_(min=_LAST_RESORT)
            draw.processor.restrict(allowed, draw.tokens, draw.prompt_length)
    random = [row for row, draw in enumerate(draws) if not _is_greedy(draw)]
    if len(random) == len(draws):
        tokens = _draw(scores, draws)
    else:
        tokens = _argmax(scores)
        if random:
            rows = _column(random, scores)[:, 0]
            tokens[rows] = _draw(scores[rows], [draws[row] for row in random])
    return tokens.clamp_(max=vocabulary - 1)  # a row of NaN may point at the padding


def _draw(scores: Tensor, draws: Sequence[Draw]) -> Tensor:
    """Draw a token from each row: first a bucket of ids, and then an id in that bucket.

    Each is the largest of probability over exponential noise (the Gumbel-max trick). Unlike a walk along the
    cumulative sum, that picks the same token when batching moves the scores by a rounding error. With two
    stages a row needs under a thousand random numbers, and not one for each token.
    """
    params = [draw.sampling for draw in draws]
    probabilities = scores.div_(_column([p.temperature for p in params], scores, torch.float32)).softmax(1)
    truncate(probabilities, params)
    buckets = probabilities.view(len(draws), -1, _BUCKET)
    noise = upload(torch.from_numpy(_noise(draws, _BUCKET + buckets.shape[1])), scores.device)
    id_noise, bucket_noise = noise.tensor_split([_BUCKET], 1)
    bucket = (buckets.sum(2) / bucket_noise).argmax(1)
    within = buckets[torch.arange(len(draws), device=scores.device), bucket]
    return (within / id_noise).argmax(1).add_(bucket, alpha=_BUCKET)


def truncate(probabilities: Tensor, params: Sequence[SamplingParams]) -> None:
    """Zero the tokens that `top_k`, then `top_p`, then `min_p` rule out, in transformers' order.

    Each of the three comes down to the least probability that a row keeps.
    """
    size = probabilities.shape[1]
    rules = [(0 < p.top_k < size, p.top_p < 1, p.top_p, p.min_p) for p in params]
    any_k, any_p, _, any_min = map(any, zip(*rules, strict=True))
    if not (any_k or any_p or any_min):
        return
    counts = _candidates(probabilities, params)
    top, last = _largest(probabilities, max(counts)), _column([count - 1 for count in counts], probabilities)
    has_k, has_p, top_p, min_p = upload(torch.tensor(rules, dtype=torch.float32), top.device).split(1, 1)
    least = top.gather(1, last) * has_k
    if any_p:
        if any_k:  # `top_p` is a share of what `top_k` keeps, ties with its last token included
            top_p = top_p * probabilities.masked_fill_(probabilities < least, 0).sum(1, keepdim=True)
        last = (top.cumsum(1) < top_p).sum(1, keepdim=True).minimum(last)
        least = least.maximum(top.gather(1, last) * has_p)
    if any_min:
        least = least.maximum(top[:, :1] * min_p)
    probabilities.masked_fill_(probabilities < least, 0)


def _candidates(probabilities: Tensor, params: Sequence[SamplingParams]) -> list[int]:
    """How many of each row's likeliest tokens must be sorted to find the last that it keeps."""
    size, values = probabilities.shape[1], probabilities.numpy() if probabilities.is_cpu else None

    def count(row: int, p: SamplingParams) -> int:
        if 0 < p.top_k < size:
            return p.top_k
        if p.top_p == 1:
            return 1
        if values is None:  # counting would wait for the GPU
            return size
        # The tokens below this floor hold less than 1 - top_p together.
        return max(int(np.count_nonzero(values[row] >= (1 - p.top_p) / size / 2)), 1)

    return [count(row, p) for row, p in enumerate(params)]


def _noise(draws: Sequence[Draw], count: int) -> NDArray[np.float32]:
    """Exponential noise, `[draws, count]`. It comes from a hash, so it is the same on any device."""
    seeds = (f"{draw.sampling.seed} {draw.choice} {draw.generated}".encode() for draw in draws)
    bits = np.frombuffer(b"".join(hashlib.shake_128(seed).digest(4 * count) for seed in seeds), "<u4")
    noise: NDArray[np.float32] = -np.log((bits + 0.5) / 2**32).astype(np.float32)
    return noise.reshape(len(draws), count)


def _largest(rows: Tensor, count: int) -> Tensor:
    """Each row's largest values, descending. On a CPU torch finds a few sooner, and NumPy many."""
    if not rows.is_cpu and count == rows.shape[1]:
        return rows.sort(descending=True).values
    if not rows.is_cpu or count <= _FEW:
        return rows.topk(count).values
    values = rows.numpy()
    if count < values.shape[1]:
        values = np.partition(values, -count)[:, -count:]
    return torch.from_numpy(np.sort(values)[:, ::-1].copy())


def _argmax(rows: Tensor) -> Tensor:
    """On a CPU NumPy's is vectorised, and torch's is not. Both take the first of equals."""
    return torch.from_numpy(rows.numpy().argmax(1)) if rows.is_cpu else rows.argmax(1)


def _is_greedy(draw: Draw) -> bool:
    return draw.sampling.temperature < _GREEDY_BELOW


def _column(values: Sequence[float], like: Tensor, dtype: torch.dtype = torch.int64) -> Tensor:
    return upload(torch.tensor([[value] for value in values], dtype=dtype), like.device)
