"""The encoder cache: each unit's embedding rows, reference-counted and evicted LRU by bytes."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from foveal_shared.messages import Pixels, Unit


@dataclass(frozen=True, eq=False)
class Rows:
    """A unit's finished value, read from the store. It stands in for the pixels."""

    unit: Unit
    value: Any


class Work(NamedTuple):
    """What it takes to encode a unit."""

    stages: int  # equal shares of it, between which the scheduler may pause
    cost: float  # of them all, in decoder tokens


_NO_WORK = Work(1, 0)


@dataclass(eq=False, slots=True)
class Entry:
    """One unit on its way through the encoder's stages."""

    unit: Unit
    # Only the runner looks inside: pixels at first, then activations, at last the embedding rows.
    value: Any
    work: Work = _NO_WORK
    # Stages handed to the runner. Steps run in order, so they all precede those of the next batch.
    stage: int = 0
    pins: int = 0

    @property
    def stages_left(self) -> int:
        return self.work.stages - self.stage


class EncoderCache:
    """Pinned entries may take the cache past its capacity, so even one of size 0 serves every request."""

    def __init__(self, capacity: int, row_bytes: int, work_for: Callable[[int], Work]) -> None:
        self.capacity = capacity
        self.work_for = work_for  # a unit of so many rows
        self.bytes = 0
        self.evicted = 0
        self._row_bytes = row_bytes
        self._entries: dict[Unit, Entry] = {}
        self._idle: OrderedDict[Unit, None] = OrderedDict()

    def __contains__(self, unit: Unit) -> bool:
        return unit in self._entries

    @property
    def pinned(self) -> int:
        return len(self._entries) - len(self._idle)

    def touch(self, unit: Unit) -> None:
        """Put a unit that will soon be needed last in line for eviction."""
        if unit in self._idle:
            self._idle.move_to_end(unit)

    def finished(self, units: Iterable[Unit]) -> dict[Unit, Any]:
        """The values of the units that are cached and fully encoded. No encode may be running."""
        entries = filter(None, map(self._entries.get, units))
        return {entry.unit: entry.value for entry in entries if not entry.stages_left}

    def pin(self, unit: Unit, source: Pixels | Rows | None) -> Entry | None:
        """Hold the unit's entry, begun from `source` if there is none. `None` when both are absent."""
        entry = self._entries.get(unit)
        if entry is None:
            if source is None:
                return None
            work = self.work_for(unit.rows)
            entry = Entry(unit, source, work)
            if isinstance(source, Rows):
                entry.value, entry.stage = source.value, work.stages
            self._entries[unit] = entry
            self.bytes += unit.rows * self._row_bytes
        entry.pins += 1
        self._idle.pop(unit, None)
        self._trim()
        return entry

    def unpin(self, entry: Entry) -> None:
        entry.pins -= 1
        if entry.pins or self._entries.get(entry.unit) is not entry:
            return
        if entry.stages_left:
            self.discard(entry)
        else:
            self._idle[entry.unit] = None
            self._trim()

    def discard(self, entry: Entry) -> None:
        """Forget an entry now, pinned or not."""
        if self._entries.get(entry.unit) is entry:
            del self._entries[entry.unit]
            self._idle.pop(entry.unit, None)
            self.bytes -= entry.unit.rows * self._row_bytes

    def _trim(self) -> None:
        while self.bytes > self.capacity and self._idle:
            self.discard(self._entries[next(iter(self._idle))])
            self.evicted += 1
