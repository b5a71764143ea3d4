"""Decide how much of a request's prompt need not be computed, now or after a short wait."""

from bisect import bisect_left
from collections.abc import Iterable

from foveal_engine.scheduler.cache.manager import KVCacheManager
from foveal_engine.scheduler.cache.pool import BLOCK_TOKENS
from foveal_engine.scheduler.cache.scores import ScoreCache
from foveal_engine.scheduler.request import Request


class Prefixes:
    """A hit is a count of blocks, from the prompt's start."""

    def __init__(self, cache: KVCacheManager, scores: ScoreCache, prefix_caching: bool) -> None:
        self._cache, self._scores, self._prefix_caching = cache, scores, prefix_caching

    def hit(self, request: Request) -> int:
        return self._cache.find(request, self._reusable(request))

    def start(self, request: Request, hit: int) -> int:
        """The first position to compute. It lies past the hit where that spares the last rows of media."""
        if request.tables:
            return request.computed
        needs_rows = request.lacks_scores or request.pools_every_row
        may_skip = self._prefix_caching and not (request.only_encodes or needs_rows)
        return hit * BLOCK_TOKENS + (self._cache.rest_of_media(request, hit) if may_skip else 0)

    def lacking(self, request: Request) -> range:
        """The blocks after the hit that the request could skip too, if they were cached."""
        return range(self.hit(request), self._reusable(request))

    def follows_another(self, request: Request, hit: int, others: Iterable[Request]) -> bool:
        """Whether one of the others is about to compute or fetch at least half of what this one lacks."""
        if hit == (shareable := self._shareable(request)):
            return False
        middle = (hit + shareable) // 2
        leaders = (
            other
            for other in others
            if other.is_background <= request.is_background
            and (middle + 1) * BLOCK_TOKENS <= len(other.tokens)
            and (self._cache.states or other.computed < (middle + 1) * BLOCK_TOKENS)
            and other.block_key(middle) == request.block_key(middle)
            and (not request.lacks_scores or _scores_alike(request, other))
        )
        if not self._cache.states:
            return any(leaders)
        for leader in leaders:  # its blocks are of use only with a snapshot where the two part
            if leader.computed < (common := _common_blocks(request, leader, shareable)) * BLOCK_TOKENS:
                self._cache.states.expect(leader, common)
                return True
        return False

    def _shareable(self, request: Request) -> int:
        if request.only_encodes or request.pools_every_row:
            return 0
        if not (self._prefix_caching or request.takes_over_kv):
            return 0
        return (len(request.tokens) - 1) // BLOCK_TOKENS  # the last token's logits are needed

    def _reusable(self, request: Request) -> int:
        """A position that is still to be scored needs its logits too, so a hit ends before it."""
        if (blocks := self._shareable(request)) and request.lacks_scores:
            self._scores.fill(request)
            return min(blocks, len(request.scores) // BLOCK_TOKENS)
        return blocks


def _common_blocks(request: Request, other: Request, limit: int) -> int:
    blocks = range(min(limit, len(other.tokens) // BLOCK_TOKENS))
    return bisect_left(blocks, True, key=lambda block: request.block_key(block) != other.block_key(block))


def _scores_alike(request: Request, other: Request) -> bool:
    return other.lacks_scores and other.sampling.prompt_logprobs == request.sampling.prompt_logprobs
