"""A pool of KV blocks or of states' slots: which are held, and which can serve another request."""

from array import array
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence

from foveal_shared.keys import BlockKey, digest

BLOCK_TOKENS = 16
NO_BLOCK = -1  # in a block table, for positions that have left a sliding window


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def block_key(parent: bytes, tokens: Sequence[int], media: Iterable[bytes]) -> BlockKey:
    """Hash a block with all that came before it, since its keys and values depend on that."""
    return BlockKey(digest(parent, array("q", tokens).tobytes(), *media))


class BlockPool:
    """A block is held (counted in `_holders`), cached (in `_idle`, oldest first) or blank."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.evicted = 0
        # A stack: a block that was just given back is reused before untouched memory is paged in.
        self._blank = list(reversed(range(size)))
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._holders: dict[int, int] = {}
        self._block_of: dict[Hashable, int] = {}
        self._key_of: dict[int, Hashable] = {}
        self._aliases: dict[int, list[Hashable]] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._block_of

    def __getitem__(self, key: Hashable) -> int:
        return self._block_of[key]

    @property
    def pinned(self) -> int:
        return len(self._holders)

    @property
    def used(self) -> int:
        return self.size - len(self._blank)

    def take(self, count: int, shared: Sequence[int] = ()) -> list[int] | None:
        """Hold the `shared` blocks and `count` new ones, and return the new. `None` if there are too few."""
        if count + sum(block in self._idle for block in shared) > self.size - self.pinned:
            return None
        for block in shared:
            self._idle.pop(block, None)
        new = [self._blank.pop() if self._blank else self._evict() for _ in range(count)]
        for block in (*shared, *new):
            self._holders[block] = self._holders.get(block, 0) + 1
        return new

    def publish(self, block: int, key: Hashable) -> None:
        """Let others find a block whose every position is computed. It replaces an idle one of that key."""
        self.forget(key)
        if key not in self._block_of:
            self._block_of[key] = block
            self._key_of[block] = key

    def alias(self, key: Hashable, other: Hashable) -> None:
        """Let `other` find the block of `key` too, unless `other` has a block already."""
        if other not in self._block_of:
            block = self._block_of[other] = self._block_of[key]
            self._aliases.setdefault(block, []).append(other)

    def forget(self, key: Hashable) -> None:
        """Make the block of this key blank, if it is cached and nobody holds it."""
        if (block := self._block_of.get(key, NO_BLOCK)) in self._idle:
            del self._idle[block]
            self._unpublish(block)
            self._blank.append(block)

    def release(self, blocks: Iterable[int]) -> None:
        """Give blocks back. Those that stay cached will be evicted in this order."""
        for block in blocks:
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            del self._holders[block]
            if block in self._key_of:
                self._idle[block] = None
            else:
                self._blank.append(block)

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        self._unpublish(block)
        self.evicted += 1
        return block

    def _unpublish(self, block: int) -> None:
        for key in (self._key_of.pop(block), *self._aliases.pop(block, ())):
            del self._block_of[key]
