"""Decide how many drafts a step that only decodes should check.

A draft is added while it raises the step's expected tokens per unit of time. That time is estimated and never
measured, so a request that runs alone always takes the same steps.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from foveal_engine.scheduler.batch import Chunk
from foveal_engine.scheduler.cache.manager import KVCacheManager
from foveal_engine.scheduler.cache.pool import BLOCK_TOKENS
from foveal_engine.scheduler.drafts import Guess
from foveal_engine.scheduler.prefill import chunk_of
from foveal_engine.scheduler.request import Request

_MOST_STREAMS = 16  # with more, a step has no room for drafts, and none is looked for
MOST_MODEL_STREAMS = 8  # with more, a draft model or an MTP head is not used
_LEAST_GAIN = 1.05


class Drafts(NamedTuple):
    tokens: list[int]
    are_predicted: bool  # they come from the request's prediction


@dataclass(frozen=True)
class Speculation:
    """The costs of drafts. The unit of time is a plain decode step of one stream."""

    most_drafts: int  # of one request
    row_time: float  # what each further row adds
    extra_time: float = 0  # what any drafts add, where they keep steps from being scheduled ahead
    draft_time: float | None = None  # a step of the draft model or the MTP head, if there is one

    def plan(self, requests: Sequence[Request], budget: int) -> dict[Request, Drafts]:
        """The drafts of these decoding requests, in a step of at most `budget` tokens."""
        if not 0 < len(requests) <= _MOST_STREAMS:
            return {}
        tokens, time = float(len(requests)), 1 + self.row_time * (len(requests) - 1)
        plain_rate, planned, budget = tokens / time, {}, budget - len(requests)
        # Streams share a model's steps.
        has_model = self.draft_time is not None and len(requests) <= MOST_MODEL_STREAMS
        model_time = self.row_time + (self.draft_time or 0) / plain_rate
        time += self.extra_time
        for request in requests:
            most = min(self.most_drafts, request.tokens_to_draw - 1, budget, (request.most_work or 2**31) - 1)
            sources = [(*request.drafter.guesses(), self.row_time)]
            if has_model:
                sources.append((request.drafter.model_guesses(), False, model_time))
            stops = request.sampling.stop_token_ids
            options = [
                (_extended(tokens, time, islice(guesses, max(most, 0)), cost, stops), are_predicted)
                for guesses, are_predicted, cost in sources
            ]
            (drafts, tokens, time), are_predicted = max(options, key=lambda option: option[0].rate)
            if drafts:
                planned[request], budget = Drafts(drafts, are_predicted), budget - len(drafts)
        return planned if tokens / time >= _LEAST_GAIN * plain_rate else {}


class _Estimate(NamedTuple):
    drafts: list[int]
    tokens: float  # that it is expected to give
    time: float

    @property
    def rate(self) -> float:
        return self.tokens / self.time


def _extended(
    tokens: float, time: float, guesses: Iterable[Guess], draft_time: float, stops: Collection[int]
) -> _Estimate:
    """Add guesses to a step for as long as they raise its rate. Each one adds `draft_time`."""
    drafts = []
    for token, chance in guesses:
        if chance / draft_time <= tokens / time or token in stops:
            break
        drafts.append(token)
        tokens, time = tokens + chance, time + draft_time
    return _Estimate(drafts, tokens, time)


def with_room(planned: dict[Request, Drafts], cache: KVCacheManager) -> dict[Request, Drafts]:
    """Shorten drafts to the blocks and the states' slots that are free. Nobody is preempted for them."""
    slots = cache.states.room_for_drafts(sum(len(drafts.tokens) for drafts in planned.values()))
    for request, (tokens, _) in planned.items():
        del tokens[slots:]
        if not cache.allocate(request, request.computed + len(tokens)):
            del tokens[-(request.computed + 1) % BLOCK_TOKENS :]  # what its last block holds
        slots -= len(tokens)
    return {request: drafts for request, drafts in planned.items() if drafts.tokens}


def decoding_chunk(request: Request, drafts: Drafts | None) -> Chunk:
    chunk = chunk_of(request, len(request.tokens), [])
    return chunk.with_drafts(drafts.tokens) if drafts else chunk
