"""The prompt log probabilities of recent blocks.

A prefix hit has a block's keys and values but not its logits. With these, a request for prompt log
probabilities can still use the hit, as the choices of one multiple-choice question do.
"""

from cachetools import LRUCache

from foveal_engine.scheduler.cache.pool import BLOCK_TOKENS
from foveal_engine.scheduler.request import Request
from foveal_shared.keys import BlockKey
from foveal_shared.messages import Logprobs

_MOST_VALUES = 2**18  # about 30 MiB


class ScoreCache:
    def __init__(self) -> None:
        self._blocks: LRUCache[tuple[BlockKey, int, int | None], list[Logprobs]] = LRUCache(
            _MOST_VALUES, lambda scores: len(scores) * (1 + len(scores[0].top))
        )

    def fill(self, request: Request) -> None:
        """Extend the request's scores as far as they are known."""
        for block in range(len(request.scores) // BLOCK_TOKENS, request.resumable_blocks):
            if (scores := self._blocks.get(_key(request, block))) is None:
                return
            request.scores[block * BLOCK_TOKENS :] = scores

    def add(self, request: Request, scores: list[Logprobs]) -> None:
        """Give the request its next scores, and remember the blocks that they complete."""
        first = len(request.scores) // BLOCK_TOKENS
        request.scores += scores
        for block in range(first, len(request.scores) // BLOCK_TOKENS):
            start = block * BLOCK_TOKENS
            self._blocks[_key(request, block)] = request.scores[start : start + BLOCK_TOKENS]


def _key(request: Request, block: int) -> tuple[BlockKey, int, int | None]:
    """The key includes the token after the block, since the block's last position scores that token."""
    following = request.tokens[(block + 1) * BLOCK_TOKENS]
    return request.block_key(block), following, request.sampling.prompt_logprobs
