"""Decide what to ask of the store. The scheduler sends transfers, and the connector fills in their outcomes.

Every key comes from the request's own tokens, units and tenant. Its transfer parameters only say whether
to read or write, so nothing in them can name another's entry.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from foveal_engine.scheduler.batch import Batch
from foveal_engine.scheduler.cache.encoder import EncoderCache, Rows
from foveal_engine.scheduler.request import Request
from foveal_shared.keys import BlockKey
from foveal_shared.messages import Token, Unit


@dataclass(eq=False)
class Transfer:
    """The request waits for it."""

    request: Request
    cancelled: bool = field(default=False, init=False)  # its blocks may then be another's


@dataclass(eq=False)
class Lookup(Transfer):
    """On arrival: does the store have the first block that the pool lacks, and which of the units?"""

    block: BlockKey | None
    has_block: bool = False
    has_units: set[Unit] = field(default_factory=set)


@dataclass(eq=False)
class Fetch(Transfer):
    """Fill the request's blocks for as long as the store has them. Then read the units that come after."""

    blocks: range
    units: list[Unit]
    filled: int = 0
    rows: list[Rows] = field(default_factory=list)
    lost: list[Unit] = field(default_factory=list)


@dataclass(eq=False)
class Save(Transfer):
    """Hold a first token back until another server can read these blocks, and the request's units."""

    token: Token
    blocks: range
    saved: int = 0
    has_units: set[Unit] = field(default_factory=set)


@dataclass(eq=False)
class WriteRows:
    """Write a unit's rows, behind the step."""

    unit: Unit
    value: Any


class Transfers:
    """A request has one at a time. Without a store none is ever sent."""

    def __init__(self, entries: EncoderCache, has_store: bool) -> None:
        self._entries, self._has_store = entries, has_store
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
        request = transfer.request
        del self._open[request]
        if isinstance(transfer, Lookup):
            request.blocks_in_store, request.units_in_store = transfer.has_block, transfer.has_units
            # Those in memory were refused, or evicted from the store, since they were encoded.
            self._unsaved.update(
                u for u in request.units if u not in transfer.has_units and u in self._entries
            )
        elif isinstance(transfer, Fetch):
            request.blocks_in_store = False
            request.units_in_store.difference_update(transfer.lost)

    def look(self, request: Request, lacking: Iterable[BlockKey]) -> None:
        """`lacking` is read only if there is a store."""
        if self._has_store and ((block := next(iter(lacking), None)) or request.units):
            self.send(Lookup(request, block))

    def fetch_for(self, request: Request, blocks: range, units: Iterable[Unit]) -> Fetch | None:
        """Of the blocks and units that this engine lacks. It is not sent yet."""
        blocks = blocks if request.blocks_in_store else blocks[:0]
        stored = [unit for unit in units if unit in request.units_in_store]
        return Fetch(request, blocks, stored) if blocks or stored else None

    def save_for(self, request: Request, token: Token) -> Save | None:
        """For the first token of a request that another server will take over. It is not sent yet."""
        if self._has_store and request.choice == 0 and (request.hands_over_kv or request.hands_over_units):
            return Save(request, token, range(request.prompt_blocks if request.hands_over_kv else 0))
        return None

    def keep(self, batch: Batch) -> None:
        """Call it when the batch is complete, and before its entries are unpinned."""
        if self._has_store and (batch.encodes or self._unsaved):
            units = self._unsaved.union(encode.entry.unit for encode in batch.encodes)
            self._unsaved.clear()
            self._outbox += [WriteRows(*pair) for pair in self._entries.finished(units).items()]
