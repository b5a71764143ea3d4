"""The pool of KV blocks: who holds each one, and which full ones can serve another request."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence

from foveal_shared.keys import BlockKey, digest

BLOCK_TOKENS = 16


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def block_key(parent: bytes, tokens: Sequence[int], media: Iterable[bytes]) -> BlockKey:
    """A block's key covers all that came before it, since its keys and values depend on that."""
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
        self._block_of: dict[BlockKey, int] = {}
        self._key_of: dict[int, BlockKey] = {}

    @property
    def pinned(self) -> int:
        return len(self._holders)

    @property
    def used(self) -> int:
        return self.size - len(self._blank)

    def find(self, keys: Iterable[BlockKey]) -> list[int]:
        """The blocks of the longest run of keys that is known, from the first key on."""
        found = []
        for key in keys:
            if key not in self._block_of:
                break
            found.append(self._block_of[key])
        return found

    def take(self, count: int, shared: Sequence[int] = ()) -> list[int] | None:
        """Hold the `shared` blocks and `count` new ones, or nothing at all if there are too few."""
        if count + sum(block in self._idle for block in shared) > self.size - self.pinned:
            return None
        for block in shared:
            self._idle.pop(block, None)
        blocks = [*shared, *(self._blank.pop() if self._blank else self._evict() for _ in range(count))]
        for block in blocks:
            self._holders[block] = self._holders.get(block, 0) + 1
        return blocks

    def publish(self, block: int, key: BlockKey) -> None:
        """Let others find a block whose every position is computed."""
        if key not in self._block_of:
            self._block_of[key] = block
            self._key_of[block] = key

    def release(self, blocks: Sequence[int]) -> None:
        # Last block first, so that a chain is evicted from its tail and its head keeps serving.
        for block in reversed(blocks):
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
        del self._block_of[self._key_of.pop(block)]
        self.evicted += 1
        return block
