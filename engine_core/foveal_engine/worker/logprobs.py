"""Log probabilities of tokens: those that were drawn, and those of a prompt."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from foveal_engine.kernels.cuda.copies import Download, upload
from foveal_engine.scheduler.batch import Score
from foveal_shared.messages import Logprobs

_ROWS_AT_ONCE = 64  # so many rows of logits exist at a time, however long the prompt is


def measure(logits: Tensor, tokens: Tensor, top: int) -> list[Tensor]:
    """Each row's log probability and rank of its token, and its `top` log probabilities and their tokens."""
    logprobs = logits.log_softmax(1, dtype=torch.float32)
    chosen = logprobs.gather(1, tokens[:, None])
    ranks = (logprobs > chosen).sum(1, dtype=torch.int32) + 1
    return [chosen[:, 0], ranks, *logprobs.topk(min(top, logprobs.shape[1]))]


def unpack(measured: Sequence[Tensor], tops: Sequence[int]) -> list[Logprobs]:
    """Turn what `measure` gave, now in main memory, into messages. Each row keeps its own count of `tops`."""
    rows = zip(tops, *(tensor.tolist() for tensor in measured), strict=True)
    return [
        Logprobs(chosen, list(zip(tokens[:top], values[:top], strict=True)), rank)
        for top, chosen, rank, values, tokens in rows
    ]


@torch.inference_mode()
def score(head: Callable[[Tensor], Tensor], hidden: Tensor, wanted: Score) -> list[Logprobs]:
    """Score each given token after its row of `hidden`. `head` turns rows into logits."""
    tokens = upload(torch.tensor(wanted.tokens), hidden.device)
    pieces = zip(hidden.split(_ROWS_AT_ONCE), tokens.split(_ROWS_AT_ONCE), strict=True)
    measured = [measure(head(rows), targets, wanted.top) for rows, targets in pieces]
    joined = [torch.cat(parts) for parts in zip(*measured, strict=True)]
    return unpack(Download(joined).wait(), [wanted.top] * len(tokens))
