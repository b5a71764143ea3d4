"""Decide how many drafts a step that only decodes should check.

A draft is added while it raises the tokens that the step is expected to give for its time. That time is a
model and no measurement, so a request that runs alone always takes the same steps.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

from foveal_engine.scheduler.batch import Chunk
from foveal_engine.scheduler.cache.manager import KVCacheManager
from foveal_engine.scheduler.cache.pool import BLOCK_TOKENS
from foveal_engine.scheduler.prefill import chunk_of
from foveal_engine.scheduler.request import Request

_MOST_STREAMS = 16  # with more, a step has no room for drafts, and none is looked for
_LEAST_GAIN = 1.05


class Drafts(NamedTuple):
    tokens: list[int]
    are_predicted: bool  # they come from the request's prediction


@dataclass(frozen=True)
class Speculation:
    """Times are in steps of one stream."""

    most_drafts: int  # of one request
    row_time: float  # what each further row adds
    extra_time: float = 0  # what any drafts add, where they keep steps from being scheduled ahead

    def plan(self, requests: Sequence[Request], budget: int) -> dict[Request, Drafts]:
        """The drafts of these decoding requests, in a step of at most `budget` tokens."""
        if not 0 < len(requests) <= _MOST_STREAMS:
            return {}
        tokens, time = float(len(requests)), 1 + self.row_time * (len(requests) - 1)
        plain_rate, planned, budget = tokens / time, {}, budget - len(requests)
        time += self.extra_time
        for request in requests:
            most = min(self.most_drafts, request.tokens_to_draw - 1, budget, (request.most_work or 2**31) - 1)
            guesses, are_predicted = request.drafter.guesses()
            drafts = []
            for token, chance in islice(guesses, max(most, 0)):
                if chance / self.row_time <= tokens / time or token in request.sampling.stop_token_ids:
                    break
                drafts.append(token)
                tokens, time = tokens + chance, time + self.row_time
            if drafts:
                planned[request], budget = Drafts(drafts, are_predicted), budget - len(drafts)
        return planned if tokens / time >= _LEAST_GAIN * plain_rate else {}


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
    return (
        replace(chunk, tokens=[*chunk.tokens, *drafts.tokens], drafts=len(drafts.tokens)) if drafts else chunk
    )
