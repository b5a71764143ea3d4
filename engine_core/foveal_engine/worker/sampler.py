"""Choose tokens from logits. Randomness is a function of seed, choice and position, and of nothing else."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from foveal_engine.kernels.cuda.copies import download, upload
from foveal_engine.scheduler.batch import Draw, Sample
from foveal_shared.keys import digest
from foveal_shared.messages import Logprobs
from foveal_shared.sampling import SamplingParams

_GREEDY_BELOW = 1e-5  # dividing by a smaller temperature could overflow
_LAST_RESORT = -1e9


def sample(logits: Tensor, draws: Sequence[Draw]) -> list[Sample | None]:
    """A sample for each float32 row, or `None` if the row is not finite. The logits are left as they are.

    Nothing before the download reads a value from a GPU, so a step waits for it once.
    """
    if logits.is_cpu and all(_is_plain_greedy(draw) and draw.sampling.logprobs is None for draw in draws):
        return [_greedy(row, draw) for row, draw in zip(logits.numpy(), draws, strict=True)]
    tokens = _argmax(logits)
    reports: list[Tensor] = []
    for index, draw in enumerate(draws):
        if draw.processor or not _is_plain_greedy(draw):
            tokens[index] = _argmax(_scores(logits[index], draw)[None])[0]
        if draw.sampling.logprobs is not None:
            logprobs = logits[index].log_softmax(0)
            reports.append(logprobs.gather(0, tokens[index, None]))
            reports += logprobs.topk(min(draw.sampling.logprobs, len(logprobs)))
    # A sum is finite only if every term is, and it is one pass.
    lists = (tensor.tolist() for tensor in download([tokens, logits.sum(1), *reports]))
    samples = []
    for draw, token, total in zip(draws, next(lists), next(lists), strict=True):
        report = None
        if draw.sampling.logprobs is not None:
            (chosen,), values, top = next(lists), next(lists), next(lists)
            report = Logprobs(chosen, list(zip(top, values, strict=True)))
        samples.append(Sample(token, report) if math.isfinite(total) else None)
    return samples


def _greedy(row: np.ndarray[tuple[int], np.dtype[np.float32]], draw: Draw) -> Sample | None:
    """The weights have just flushed the processor's caches, so each further kind of operator costs dearly."""
    token = int(row.argmax())  # that of a NaN, if there is one
    if not math.isfinite(row.item(token) - row.item(row.argmin())):
        return None
    if draw.processor:
        row = row.copy()
        draw.processor.restrict(torch.from_numpy(row), draw.tokens, draw.prompt_length)
        token = int(row.argmax())
    return Sample(token)


def _argmax(rows: Tensor) -> Tensor:
    """On the CPU numpy's is vectorised, and torch's is not. Both take the first of equals."""
    return torch.from_numpy(rows.numpy().argmax(1)) if rows.is_cpu else rows.argmax(1)


def _is_plain_greedy(draw: Draw) -> bool:
    params = draw.sampling
    return (
        params.temperature < _GREEDY_BELOW
        and params.repetition_penalty == 1
        and not (params.logit_bias or params.presence_penalty or params.frequency_penalty)
        and len(draw.tokens) - draw.prompt_length >= params.min_tokens
    )


def _scores(logits: Tensor, draw: Draw) -> Tensor:
    """The token is the one that scores highest."""
    scores = adjust(logits, draw)
    if draw.processor:  # it may allow nothing but the end token that `min_tokens` has ruled out
        draw.processor.restrict(scores.clamp_(min=_LAST_RESORT), draw.tokens, draw.prompt_length)
    if draw.sampling.temperature < _GREEDY_BELOW:
        return scores
    return truncate(scores / draw.sampling.temperature, draw.sampling) + _gumbel_noise(scores, draw)


def adjust(logits: Tensor, draw: Draw) -> Tensor:
    """Apply biases and penalties. Repetition counts the prompt too; presence and frequency do not."""
    params, scores = draw.sampling, logits.clone()
    generated = draw.tokens[draw.prompt_length :]

    def beside(numbers: Iterable[float], dtype: torch.dtype = torch.int64) -> Tensor:
        return upload(torch.tensor(list(numbers), dtype=dtype), scores.device)

    if params.logit_bias:
        scores[beside(params.logit_bias)] += beside(params.logit_bias.values(), scores.dtype)
    if params.repetition_penalty != 1:
        seen = beside(set(draw.tokens))
        old = scores[seen]
        scores[seen] = torch.where(old > 0, old / params.repetition_penalty, old * params.repetition_penalty)
    if generated and (params.presence_penalty or params.frequency_penalty):
        counts = Counter(generated)
        scores[beside(counts)] -= params.presence_penalty + params.frequency_penalty * beside(counts.values())
    if len(generated) < params.min_tokens:
        scores.index_fill_(0, beside(params.stop_token_ids), -torch.inf)
    return scores


def truncate(scores: Tensor, params: SamplingParams) -> Tensor:
    """Rule out tokens by `top_k`, then `top_p`, then `min_p`, in transformers' order."""
    if 0 < params.top_k < len(scores):
        scores = scores.masked_fill(scores < scores.topk(params.top_k).values[-1], -torch.inf)
    if params.top_p < 1:
        likely = probabilities = scores.softmax(0)
        # Tokens below this floor hold less than 1 - top_p together, so they need no sorting.
        # A GPU sorts them all the same, since counting the others would wait for it.
        unlikely = probabilities < (1 - params.top_p) / len(scores) / 2
        if scores.is_cpu:
            likely = likely[~unlikely]
        likely = likely.sort(descending=True).values
        last = (likely.cumsum(0) < params.top_p).sum().minimum(len(scores) - 1 - unlikely.sum())
        scores = scores.masked_fill(probabilities < likely.gather(0, last[None]), -torch.inf)
    if params.min_p > 0:
        scores = scores.masked_fill((scores - scores.max()).exp() < params.min_p, -torch.inf)
    return scores


def _gumbel_noise(like: Tensor, draw: Draw) -> Tensor:
    """The largest of score plus this noise is a draw from the softmax.

    Unlike a walk along the cumulative sum, it picks the same token when batching moves the scores
    by a rounding error.
    """
    position = len(draw.tokens) - draw.prompt_length
    seed = digest(f"{draw.sampling.seed} {draw.choice} {position}".encode())
    generator = torch.Generator(like.device).manual_seed(int.from_bytes(seed[:8]))
    uniform = torch.rand(len(like), generator=generator, device=like.device)
    return uniform.clamp_(min=1e-20).log_().neg_().log_().neg_()
