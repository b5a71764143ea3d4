"""Whisper's rules for a transcript's tokens, and a plain choice among a few."""

from collections.abc import Sequence

import torch
from torch import Tensor

from foveal_engine.kernels.cuda.copies import upload
from foveal_shared.constraints import OneOf, Speech


class OneOfProcessor:
    error: str | None = None

    def __init__(self, rule: OneOf) -> None:
        self._rule = rule

    def restrict(self, scores: Tensor, tokens: Sequence[int], start: int) -> None:
        others = torch.ones_like(scores, dtype=torch.bool)
        scores.masked_fill_(others.index_fill_(0, _as_indices(self._rule.tokens, scores), False), -torch.inf)


class SpeechProcessor:
    error: str | None = None

    def __init__(self, rules: Speech) -> None:
        self._rules = rules

    def restrict(self, scores: Tensor, tokens: Sequence[int], start: int) -> None:
        rules, generated = self._rules, tokens[start:]
        never = rules.never if generated else rules.never + rules.never_first
        scores.index_fill_(0, _as_indices(never, scores), -torch.inf)
        if rules.first_timestamp is not None:
            self._restrict_timestamps(scores, generated, rules.first_timestamp)

    def _restrict_timestamps(self, scores: Tensor, generated: Sequence[int], first: int) -> None:
        """Allow only segments of a timestamp, text and a later timestamp, each starting after the last."""
        others, times = scores[:first], scores[first:]
        others[-1:] = -torch.inf  # the marker for "no timestamps"
        stamps = [token - first for token in generated if token >= first]
        at_a_stamp = bool(generated) and generated[-1] >= first
        has_closed = at_a_stamp and len(generated) > 1 and generated[-2] < first
        if not generated:
            others[:] = -torch.inf
            if self._rules.latest_start is not None:
                times[self._rules.latest_start + 1 :] = -torch.inf
        elif has_closed:
            others[: self._rules.end] = -torch.inf
        elif at_a_stamp:
            times[:] = -torch.inf
        if stamps:
            times[: stamps[-1] + (not has_closed)] = -torch.inf
        # The chance of a timestamp is spread over many tokens, so their sum competes with the best other.
        others.masked_fill_(times.logsumexp(0) > others.max(), -torch.inf)


def _as_indices(tokens: Sequence[int], scores: Tensor) -> Tensor:
    return upload(torch.tensor(tokens, dtype=torch.int64), scores.device)
