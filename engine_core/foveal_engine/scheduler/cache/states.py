"""The slots of recurrent states: which requests hold them, and which are snapshots that others may use.

A step reads a request's state in one slot and writes it to another, and only a completed step moves the
request on. A snapshot is a slot that is published under its last block's key, so it costs no copy.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace

from foveal_engine.scheduler.batch import NO_STATE, Chunk
from foveal_engine.scheduler.cache.pool import BLOCK_TOKENS, BlockPool
from foveal_engine.scheduler.request import Request
from foveal_engine.scheduler.snapshots import branches
from foveal_shared.keys import BlockKey

SLOTS_PER_REQUEST = 3  # two that it claims, and one for a snapshot or for a step that is scheduled ahead
FEWEST_SLOTS = 4  # a request that takes another's turn is admitted before that one is paused
_MOST_STORED = 4  # of the snapshots of one prompt


@dataclass(slots=True)
class _Holding:
    """One request's slots. Places are counts of blocks."""

    least: int  # the slots reserved for it, so that it can always take its next step
    branches: list[int]
    claim: int = 0  # `least`, or what it holds if that is more
    state: int = NO_STATE
    writing: list[int] = field(default_factory=list)  # what the batches that are out write, in order
    for_store: dict[int, int] = field(default_factory=dict)  # by place
    temporary: BlockKey | None = None  # its latest snapshot, if that is at no branch; the next replaces it

    @property
    def held(self) -> int:
        return (self.state != NO_STATE) + len(self.writing) + len(self.for_store)


class StateCache:
    """A model without states has one with no slots, which admits every request and changes no chunk."""

    def __init__(self, slots: int = 0, interval: int = 1, takes_snapshots: bool = True) -> None:
        self.pool = BlockPool(slots)
        self.end_tokens: Collection[int] = ()  # those that end a turn
        self._interval, self._takes_snapshots = interval, takes_snapshots
        self._holdings: dict[Request, _Holding] = {}
        self._unclaimed = slots

    def __bool__(self) -> bool:
        return bool(self.pool.size)

    def has_snapshot(self, request: Request, place: int) -> bool:
        return request.block_key(place - 1) in self.pool

    def has_room_for(self, request: Request) -> bool:
        return not self or request in self._holdings or self._unclaimed >= _least(request)

    def admit(self, request: Request, hit: int, parting: int) -> None:
        """Start a request from the snapshot at `hit`. It differs from earlier prompts after `parting`."""
        places = branches(request, parting if parting > hit + 1 else 0, self.end_tokens)
        holding = self._holdings[request] = _Holding(_least(request), places)
        for place in sorted(places, reverse=True):  # a chat that goes on keeps its earlier branches cached
            if place < hit and self.has_snapshot(request, place):
                self.pool.release([self._share(request, place)])
        if hit:
            holding.state = self._share(request, hit)
            if _is_handed_over(request, hit):
                holding.for_store[hit] = self._share(request, hit)
        self._settle_claim(holding)

    def expect(self, request: Request, place: int) -> None:
        """Have a request keep a snapshot for another, which waits for it."""
        if (holding := self._holdings.get(request)) and place not in holding.branches:
            holding.branches.insert(0, place)

    def can_step_ahead(self, requests: int) -> bool:
        return not self or self._unclaimed >= requests

    def room_for_drafts(self, wanted: int) -> int:
        """How many of the wanted drafts can have a slot. Each saves a state, since the next may be wrong."""
        return min(wanted, self._unclaimed) if self else wanted

    def assign(self, request: Request, chunk: Chunk) -> Chunk:
        """Give a chunk its slots. Snapshots inside it are taken only while slots are unclaimed."""
        if (holding := self._holdings.get(request)) is None:
            return chunk
        state = holding.writing[-1] if holding.writing else holding.state
        if chunk.drafts:
            each = [(count, self._take(holding)) for count in range(1, len(chunk.tokens) + 1)]
            return replace(chunk, state=state, saves=each)
        saves = {len(chunk.tokens): self._take(holding)}
        inside = range(chunk.start // BLOCK_TOKENS + 1, (chunk.end - 1) // BLOCK_TOKENS + 1)
        for place in self._wanted(request, holding, inside) if inside else ():
            if holding.held < holding.claim or self._unclaimed:
                saves[place * BLOCK_TOKENS - chunk.start] = self._take(holding)
        holding.writing.append(holding.writing.pop(-len(saves)))  # the state at its end is written last
        return replace(chunk, state=state, saves=sorted(saves.items()))

    def advance(self, request: Request, chunk: Chunk) -> None:
        """Take in a chunk that has succeeded."""
        if (holding := self._holdings.get(request)) is None:
            return
        for count, slot in chunk.saves:
            self._release_slot(holding.state)
            holding.writing.remove(slot)
            holding.state = slot
            place, rest = divmod(chunk.start + count, BLOCK_TOKENS)
            if not rest and _is_handed_over(request, place):
                self.pool.take(0, [slot])
                holding.for_store[place] = slot
            if not rest and self._takes_snapshots:
                self._publish(holding, place, request.block_key(place - 1))
        self._settle_claim(holding)

    def undo(self, request: Request) -> None:
        """Forget what was being written, for a step or a fetch. The request's state is as it was."""
        if holding := self._holdings.get(request):
            self.pool.release(holding.writing)
            holding.writing = []
            self._settle_claim(holding)

    def release(self, request: Request) -> None:
        if holding := self._holdings.pop(request, None):
            self.pool.release([*holding.writing, *holding.for_store.values()])
            self._release_slot(holding.state)
            self._unclaimed += holding.claim

    def begin_fetch(self, request: Request) -> int:
        """A slot into which the store's snapshot is read."""
        return self._take(self._holdings[request])

    def end_fetch(self, request: Request, place: int) -> None:
        """Publish the snapshot that was read."""
        self.pool.publish(self._holdings[request].writing[-1], request.block_key(place - 1))

    def begin_save(self, request: Request) -> dict[int, int]:
        """Hold the snapshots that the store should get, and give their slots by place."""
        if (holding := self._holdings.get(request)) is None:
            return {}
        for place in holding.branches[:_MOST_STORED]:
            if self._unclaimed and place not in holding.for_store and self.has_snapshot(request, place):
                holding.for_store[place] = self._share(request, place)
                self._settle_claim(holding)
        return dict(holding.for_store)

    def end_save(self, request: Request) -> None:
        if holding := self._holdings.get(request):
            self.pool.release(holding.for_store.values())
            holding.for_store = {}
            self._settle_claim(holding)

    def _wanted(self, request: Request, holding: _Holding, inside: range) -> Iterable[int]:
        """The places of a chunk at which to save the state, best first."""
        last = request.resumable_blocks
        places = [last] if last in inside and _is_handed_over(request, last) else []
        if self._takes_snapshots:
            regular = [place for place in inside if place % self._interval == 0]
            likely = [place for place in holding.branches if place in inside]
            places += [place for place in likely + regular if not self.has_snapshot(request, place)]
        return dict.fromkeys(places)

    def _publish(self, holding: _Holding, place: int, key: BlockKey) -> None:
        """Publish the state as a snapshot. One at no branch replaces the last such, so the latest stays."""
        if holding.temporary:
            self.pool.forget(holding.temporary)
        stays = place in holding.branches or place % self._interval == 0 or key in self.pool
        holding.temporary = None if stays else key
        self.pool.publish(holding.state, key)

    def _take(self, holding: _Holding) -> int:
        taken = self.pool.take(1)
        assert taken, "no more slots are held than are claimed"
        holding.writing += taken
        self._settle_claim(holding)
        return taken[0]

    def _share(self, request: Request, place: int) -> int:
        slot = self.pool[request.block_key(place - 1)]
        self.pool.take(0, [slot])
        return slot

    def _release_slot(self, slot: int) -> None:
        if slot != NO_STATE:
            self.pool.release([slot])

    def _settle_claim(self, holding: _Holding) -> None:
        claim = max(holding.least, holding.held)
        self._unclaimed += holding.claim - claim
        holding.claim = claim


def _least(request: Request) -> int:
    """One slot to read and one to write, and one for the snapshot that another server will go on from."""
    return 2 + request.hands_over_kv


def _is_handed_over(request: Request, place: int) -> bool:
    return request.hands_over_kv and place == request.resumable_blocks
