"""Choose where in a prompt to keep a snapshot of the recurrent state.

A state cannot be cut back, so a later request can only go on from a snapshot. One takes as much memory as
many blocks, so few are kept: where a later prompt is likely to part from this one. Every place here is a
count of whole blocks, from the prompt's start.
"""

import math
from collections.abc import Collection

from foveal_engine.scheduler.cache.pool import BLOCK_TOKENS
from foveal_engine.scheduler.request import Request

MOST_BRANCHES = 8  # in one prompt
_BLOCKS_OVER_SNAPSHOTS = 4  # in bytes, for the snapshots at regular intervals
_LEAST_INTERVAL = 4


def regular_interval(state_bytes: int, block_bytes: int) -> int:
    """How far apart to keep snapshots besides those at branches. They bound what any request recomputes."""
    return max(math.ceil(_BLOCKS_OVER_SNAPSHOTS * state_bytes / block_bytes), _LEAST_INTERVAL)


def branches(request: Request, parting: int, end_tokens: Collection[int]) -> list[int]:
    """The likely places, best first. An earlier prompt parted from this one after `parting` blocks.

    The prompt's end serves its other choices. The last turn's end serves the next turn, in which a template
    may drop the thought that this prompt opens. The last item's end serves another question about it. The
    first turn is the system prompt.
    """
    prompt = request.tokens[: request.prompt_length]
    turns = [place // BLOCK_TOKENS for place, token in enumerate(prompt, 1) if token in end_tokens]
    items = [end // BLOCK_TOKENS for end in request.item_ends]
    chosen = list(dict.fromkeys([request.resumable_blocks, *turns[-1:], *items[-1:]]))
    for place in (parting, *turns[:1], *reversed(items), *reversed(turns)):
        if len(chosen) == MOST_BRANCHES:
            break
        if place > 1 and place not in chosen and place - 1 not in chosen:  # one block is cheaper to recompute
            chosen.append(place)
    return [place for place in chosen if 0 < place <= request.resumable_blocks]
