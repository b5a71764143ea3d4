"""Decide what to read from the store and write to it. The connector does that, and fills in the outcomes.

Every key comes from the request's own tokens, units and tenant. Its transfer parameters only say whether
to read or write, so nothing in them can name another request's entry.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from foveal_engine.scheduler.batch import Batch
from foveal_engine.scheduler.cache.encoder import EncoderCache, Rows
from foveal_engine.scheduler.cache.manager import KVCacheManager
from foveal_engine.scheduler.cache.pool import BLOCK_TOKENS, NO_BLOCK
from foveal_engine.scheduler.request import Request
from foveal_shared.messages import Token, Unit


class StoredBlock(NamedTuple):
    """One of a request's blocks as an entry of the store."""

    number: int
    whole: bool = True  # it has every layer; if not, only the full-attention ones


@dataclass(eq=False)
class Transfer:
    """An exchange with the store that its request waits for."""

    request: Request
    cancelled: bool = field(default=False, init=False)  # its blocks may then be another request's


@dataclass(eq=False)
class Lookup(Transfer):
    """Ask, as a request arrives, which of these blocks and snapshots, and of its units, the store has."""

    lacking: range  # the blocks that memory cannot give
    blocks: list[StoredBlock]
    snapshots: Sequence[int] = ()  # each as the count of blocks before it
    has_blocks: set[StoredBlock] = field(default_factory=set)
    has_snapshots: set[int] = field(default_factory=set)
    has_units: set[Unit] = field(default_factory=set)


@dataclass(eq=False)
class Fetch(Transfer):
    """Fill the request's blocks in order, until the store lacks one. Then read the units that come after.

    With a `slot`, the blocks are of use only if they are all there, and the snapshot after them too.
    """

    hit: int  # the blocks before these, which memory gave
    blocks: list[StoredBlock]
    units: list[Unit]
    slot: int | None = None
    filled: int = 0
    has_state: bool = False
    rows: list[Rows] = field(default_factory=list)
    lost: list[Unit] = field(default_factory=list)

    @property
    def position(self) -> int:
        """Where the request stands with what has been read."""
        return self.position_after(self.filled if self.slot is None or self.has_state else 0)

    def position_after(self, count: int) -> int:
        """Where the request stands once so many of the blocks are filled."""
        return (self.blocks[count - 1].number + 1 if count else self.hit) * BLOCK_TOKENS


@dataclass(eq=False)
class Save(Transfer):
    """Hold a first token back until another server can read these blocks and snapshots, and the units."""

    token: Token
    blocks: list[StoredBlock]
    snapshots: dict[int, int] | None = None  # their slots, by counts of blocks; `None` without states
    saved: int = 0
    has_snapshots: set[int] = field(default_factory=set)
    has_units: set[Unit] = field(default_factory=set)

    @property
    def saved_tokens(self) -> int:
        """How many of the prompt's first tokens another server can skip."""
        if self.saved == len(self.blocks):
            blocks = self.request.prompt_blocks
        else:
            blocks = self.saved if self.blocks[0] == StoredBlock(0) else 0
        if self.snapshots is not None:
            blocks = max((place for place in self.has_snapshots if place <= blocks), default=0)
        return blocks * BLOCK_TOKENS


@dataclass(eq=False)
class WriteRows:
    """Write a unit's rows. Nothing waits for it."""

    unit: Unit
    value: Any


class Transfers:
    """The open transfers. A request has one at a time, and without a store none is ever sent."""

    def __init__(self, cache: KVCacheManager, entries: EncoderCache, has_store: bool) -> None:
        self._cache, self._entries, self._has_store = cache, entries, has_store
        self._slides = any(group.slides for group in cache.groups)
        self._is_chain = not (self._slides or cache.states)
        self._has_full_layers = not all(group.slides for group in cache.groups)
        self._open: dict[Request, Transfer] = {}
        self._outbox: list[Transfer | WriteRows] = []
        self._unsaved: set[Unit] = set()

    def __contains__(self, request: Request) -> bool:
        return request in self._open

    def __len__(self) -> int:
        return len(self._open)

    def send(self, transfer: Transfer) -> None:
        self._open[transfer.request] = transfer
        self._outbox.append(transfer)

    def take(self) -> list[Transfer | WriteRows]:
        outbox, self._outbox = self._outbox, []
        return outbox

    def cancel(self, request: Request) -> None:
        if transfer := self._open.pop(request, None):
            transfer.cancelled = True

    def close(self, transfer: Transfer) -> None:
        """Note on the request what the transfer has shown of the store."""
        request = transfer.request
        del self._open[request]
        if isinstance(transfer, Lookup):
            request.blocks_in_store, request.units_in_store = self._stored_hit(transfer), transfer.has_units
            request.partial_blocks = {block.number for block in transfer.has_blocks if not block.whole}
            # A unit that is only in memory was refused by the store, or evicted from it.
            absent = (unit for unit in request.units if unit not in transfer.has_units)
            self._unsaved.update(unit for unit in absent if unit in self._entries)
        elif isinstance(transfer, Fetch):
            request.blocks_in_store = 0
            request.units_in_store.difference_update(transfer.lost)

    def look_up(self, request: Request, lacking: range) -> None:
        """Without windows and states a hit is a chain, so the first lacking block tells whether to fetch."""
        blocks = [StoredBlock(number) for number in (lacking[:1] if self._is_chain else lacking)]
        if self._slides and self._has_full_layers:
            blocks += [StoredBlock(number, whole=False) for number in lacking]
        if blocks or request.units:
            snapshots = [number + 1 for number in lacking] if self._cache.states else []
            self.send(Lookup(request, lacking, blocks, snapshots))

    def fetch_for(self, request: Request, hit: int, units: Iterable[Unit]) -> Fetch | None:
        """A fetch, not yet sent, of what the store has of these units and of the blocks after `hit`."""
        stop, blocks = 0 if request.tables else request.blocks_in_store, []
        if hit < stop:
            window = max(group.first_block(stop * BLOCK_TOKENS) for group in self._cache.groups)
            for number in range(hit if self._has_full_layers else max(hit, window), stop):
                blocks.append(StoredBlock(number, number >= window or number not in request.partial_blocks))
        stored = [unit for unit in units if unit in request.units_in_store]
        return Fetch(request, hit, blocks, stored) if blocks or stored else None

    def save_for(self, request: Request, token: Token) -> Save | None:
        """A save, not yet sent, for the first token of a request that another server will take over."""
        if not (
            self._has_store and request.choice == 0 and (request.hands_over_kv or request.hands_over_units)
        ):
            return None
        blocks = [
            StoredBlock(number, all(table[number] != NO_BLOCK for table in request.tables))
            for number in range(request.prompt_blocks if request.hands_over_kv else 0)
        ]
        snapshots = self._cache.states.begin_save(request) if blocks and self._cache.states else None
        return Save(request, token, [b for b in blocks if b.whole or self._has_full_layers], snapshots)

    def write_rows(self, batch: Batch) -> None:
        """Write the units that a completed batch has encoded. Call it before their entries are unpinned."""
        if self._has_store and (batch.encodes or self._unsaved):
            units = self._unsaved.union(encode.entry.unit for encode in batch.encodes)
            self._unsaved.clear()
            self._outbox += [WriteRows(*pair) for pair in self._entries.finished(units).items()]

    def _stored_hit(self, lookup: Lookup) -> int:
        """The blocks that memory and the store together let the request skip."""
        if self._is_chain:
            return lookup.lacking.stop if lookup.has_blocks else 0

        def is_there(group: int, number: int) -> bool:
            if number < lookup.lacking.start or StoredBlock(number) in lookup.has_blocks:
                return True
            return not self._cache.groups[group].slides and StoredBlock(number, False) in lookup.has_blocks

        has_snapshot = lookup.has_snapshots.__contains__ if self._cache.states else None
        return self._cache.longest_hit(is_there, lookup.lacking.stop, has_snapshot)
