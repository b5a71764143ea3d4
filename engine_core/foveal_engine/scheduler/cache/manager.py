"""The KV cache as the scheduler sees it: one request's blocks in every group of layers, and its state."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import islice, zip_longest

from foveal_engine.scheduler.cache.groups import Group
from foveal_engine.scheduler.cache.pool import BLOCK_TOKENS, NO_BLOCK, BlockPool, blocks_for
from foveal_engine.scheduler.cache.states import StateCache
from foveal_engine.scheduler.request import Request


class KVCacheManager:
    """Fills and empties `Request.tables`. Its pool knows a block by its group's number and its key.

    `longest_chunk` is the most tokens of one request that a step can compute.
    """

    def __init__(
        self, groups: Sequence[Group], blocks: int, longest_chunk: int, states: StateCache | None = None
    ) -> None:
        self.groups = groups
        self.states = states or StateCache()
        self._longest_chunk = longest_chunk
        self.pool = BlockPool(blocks)
        self._sliding = [(number, group) for number, group in enumerate(groups) if group.slides]

    def find(self, request: Request, limit: int) -> int:
        """How many of the request's first `limit` blocks a prefix hit can skip."""
        has_snapshot = partial(self.states.has_snapshot, request) if self.states else None
        return self.longest_hit(partial(self._is_cached, request), limit, has_snapshot)

    def rest_of_media(self, request: Request, hit: int) -> int:
        """How many positions after a hit can be skipped too, up to the end of media in the next block.

        They are copied from a cached block that begins alike. A recurrent state has no snapshot there.
        """
        if self.states or not (ends := request.media_ends(hit)):
            return 0
        length = len(request.tokens)
        if sum(group.most_blocks(length, self._longest_chunk) + 1 for group in self.groups) > self.pool.size:
            return 0  # even alone, it could not hold both blocks
        found = (end for end in reversed(ends) if end < length and self._blocks_up_to(request, end))
        return next(found, 0) % BLOCK_TOKENS

    def longest_hit(
        self,
        is_cached: Callable[[int, int], bool],
        limit: int,
        has_snapshot: Callable[[int], bool] | None = None,
    ) -> int:
        """The longest hit that every group can serve, where `is_cached` takes a group and a block.

        If `has_snapshot` is given, the hit must also end at a count of blocks that it accepts.
        """
        while True:
            hit = limit
            for number, group in enumerate(self.groups):
                hit = group.longest_hit(partial(is_cached, number), hit)
            if has_snapshot:
                hit = next(filter(has_snapshot, range(hit, 0, -1)), 0)
            if hit == limit or not self._sliding:
                return hit
            limit = hit  # a shorter hit needs an earlier window, so each group is asked again

    def wanted(self, request: Request, position: int, hit: int = 0) -> list[range]:
        """For each group, the blocks that the request must be given before it goes on from this position.

        A sliding group gets at once the most that it will hold for the known tokens. A long prompt then
        needs no more blocks as it advances, and is not admitted only to be preempted.
        """
        length, wanted = max(len(request.tokens), position + 1), []
        for number, group in enumerate(self.groups):
            first = _first(group, position)
            stop = min(first + group.most_blocks(length, self._longest_chunk), blocks_for(length))
            wanted.append(range(len(request.tables[number]) if request.tables else max(first, hit), stop))
        return wanted

    def allocate(self, request: Request, position: int, hit: int = 0) -> bool:
        """Give the request what is `wanted`, or nothing if there are too few blocks or states' slots.

        A request that holds none yet also gets its `hit`, which `find` has just given. A position in
        the block after it is one that `rest_of_media` has given.
        """
        if not self.states.has_room_for(request):
            return False
        wanted = self.wanted(request, position, hit)
        tables = request.tables or self._tables_of_hit(request, position, hit)
        shared = [] if request.tables else [block for table in tables for block in table if block != NO_BLOCK]
        starts_inside_block = not request.tables and position % BLOCK_TOKENS
        sources = self._blocks_up_to(request, position) if starts_inside_block else []
        shared += sources
        if (new := self.pool.take(sum(map(len, wanted)), shared)) is None:
            return False
        if self.states and not request.tables:
            parting = self.longest_hit(partial(self._is_cached, request), request.resumable_blocks)
            self.states.admit(request, hit, parting)
        blocks = iter(new)
        for table, indices in zip(tables, wanted, strict=True):
            table.extend(islice(blocks, len(indices)))
        if sources:
            request.copies = [(source, table[hit]) for source, table in zip(sources, tables, strict=True)]
        request.tables = tables
        request.held_blocks += len(shared) + len(new)
        return True

    def publish(self, request: Request, indices: Iterable[int]) -> None:
        """Let other requests find these blocks, whose every position is computed."""
        for index in indices:
            parts = [] if self.states else list(map(request.key_up_to, request.media_ends(index)))
            for number, table in enumerate(request.tables):
                if table[index] != NO_BLOCK:
                    self.pool.publish(table[index], key := (number, request.block_key(index)))
                    for part in parts:
                        self.pool.alias(key, (number, part))

    def end_copies(self, request: Request) -> None:
        self.pool.release(source for source, _ in request.copies)
        request.held_blocks -= len(request.copies)
        request.copies = []

    def slide(self, request: Request) -> None:
        """Give back the blocks that have left the request's windows. They stay cached until evicted."""
        for number, group in self._sliding if request.tables else ():
            table, stop = request.tables[number], _first(group, request.computed)
            start = stop
            while start and table[start - 1] != NO_BLOCK:
                start -= 1
            self.pool.release(table[start:stop])
            table[start:stop] = [NO_BLOCK] * (stop - start)
            request.held_blocks -= stop - start

    def release(self, request: Request) -> None:
        """Give back all the request's blocks, the last first: a prefix then outlasts its continuations."""
        self.states.release(request)
        self.end_copies(request)
        columns = list(zip_longest(*request.tables, fillvalue=NO_BLOCK))
        self.pool.release(block for column in reversed(columns) for block in column if block != NO_BLOCK)
        request.tables, request.held_blocks = [], 0  # a new list: a batch that is out may read the old one

    def _is_cached(self, request: Request, group: int, block: int) -> bool:
        return (group, request.block_key(block)) in self.pool

    def _blocks_up_to(self, request: Request, end: int) -> list[int]:
        """For each group, a cached block that agrees with the request's up to `end`. Or else no block."""
        part = request.key_up_to(end)
        keys = [(number, part) for number in range(len(self.groups))]
        return [self.pool[key] for key in keys] if all(key in self.pool for key in keys) else []

    def _tables_of_hit(self, request: Request, position: int, hit: int) -> list[list[int]]:
        tables = []
        for number, group in enumerate(self.groups):
            first = _first(group, position)
            tables.append([NO_BLOCK] * first)
            tables[-1] += (self.pool[number, request.block_key(index)] for index in range(first, hit))
        return tables


def _first(group: Group, position: int) -> int:
    """The first block that a request at this position holds.

    That covers the window before the position's block, which is where the request would resume from a hit.
    """
    return group.first_block(position - position % BLOCK_TOKENS)
