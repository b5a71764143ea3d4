"""The uuid cache. A caller's uuid resolves to content, and is never a key of any other cache."""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

from foveal.errors import MediaCacheMiss, quoted
from foveal.media.content import Content, UuidEntry
from foveal.media.item import MediaPart
from foveal.media.sources.reader import address_of, is_remote
from foveal.media.uuids.stored import ScopedUuid, StoredUuids
from foveal.runtime.lru import Lru
from foveal.runtime.tasks import SharedWork

_ENTRY_BYTES = 2048  # the uuid and the bookkeeping, at most

Load = Callable[[UuidEntry | None], Coroutine[Any, Any, UuidEntry]]  # it is given the uuid's present entry


@dataclass(frozen=True, eq=False)
class _PendingLoad:
    """Media that is being read for a uuid."""

    address: bytes | None
    load: Callable[[], Coroutine[Any, Any, UuidEntry]]


@dataclass(eq=False)
class _Readers:
    """The requests that wait to look up one uuid in the store."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    read_at: int = -1  # when the last read began


class UuidCache:
    """Requests take effect in the order in which they came, however long each one's media takes to load."""

    def __init__(self, capacity: int, stored: StoredUuids | None = None) -> None:
        self._stored = stored
        self._readers: WeakValueDictionary[ScopedUuid, _Readers] = WeakValueDictionary()
        self._clock = count()
        self._entries = Lru[ScopedUuid, UuidEntry](capacity, lambda e: _ENTRY_BYTES + e.content.nbytes)
        self.use = self._entries.use
        self._pending: dict[ScopedUuid, list[_PendingLoad]] = {}  # oldest first
        self._loads: SharedWork[UuidEntry] = SharedWork()

    async def resolve(self, part: MediaPart, tenant: bytes, load: Load) -> Content:
        """Return a part's content. Given data replaces the uuid's, but its own URL is not fetched again."""
        if part.uuid is None:
            return (await load(None)).content
        uuid, address = ScopedUuid(tenant, part.kind, part.uuid), address_of(part.source)
        entry = await self._look_up(uuid, has_data=part.source is not None and address is None)
        latest = self._pending[uuid][-1] if uuid in self._pending else entry
        is_known = latest and (part.source is None or (is_remote(part.source) and address == latest.address))
        if latest and is_known:
            self.use.count(True)
        elif part.source is None:
            self.use.count(False)
            problem = f"has only the uuid {quoted(part.uuid, 300)}, which names no {part.kind} here"
            raise MediaCacheMiss(f"{part.param} {problem}; send the {part.kind} with it", part.param)
        else:
            latest = _PendingLoad(address, partial(self._load, load, entry))
            self._pending.setdefault(uuid, []).append(latest)
        return latest.content if isinstance(latest, UuidEntry) else await self._finish_load(uuid, latest)

    def forget(self, part: MediaPart, tenant: bytes) -> None:
        """Forget a uuid whose media proved damaged, so that its URL is fetched again."""
        if part.uuid is not None:
            self._bind(uuid := ScopedUuid(tenant, part.kind, part.uuid), None)
            if self._stored:
                self._stored.delete(uuid)

    async def _look_up(self, uuid: ScopedUuid, has_data: bool) -> UuidEntry | None:
        """Find a uuid's entry. A request that brings its data reads nothing, but keeps its turn.

        Requests share a read only if it began after they came, since another server may rebind the uuid.
        """
        if self._stored is None:
            return self._entries.peek(uuid)
        came, readers = next(self._clock), self._readers.setdefault(uuid, _Readers())
        async with readers.lock:
            entry = self._entries.peek(uuid)
            if not (has_data or uuid in self._pending or (entry and readers.read_at > came)):
                began = next(self._clock)
                found = await self._stored.read(uuid, entry)
                if self._entries.peek(uuid) is entry and found:  # an unconfirmed copy may be confirmed later
                    self._bind(uuid, found)
                entry, readers.read_at = found, began if found else -1
            return entry

    async def _load(self, load: Load, kept: UuidEntry | None) -> UuidEntry:
        entry = await load(kept)
        self.use.count(kept is not None and entry.content is kept.content)
        return entry

    async def _finish_load(self, uuid: ScopedUuid, loading: _PendingLoad) -> Content:
        """Wait for a load. If it succeeds it outdates older ones, and if it fails the uuid is unchanged."""
        pending = self._pending[uuid]
        try:
            entry = await self._loads.run(loading, loading.load)
            if is_latest := loading in pending:
                del pending[: pending.index(loading) + 1]
                self._bind(uuid, entry)
        finally:
            if loading in pending and loading not in self._loads:
                pending.remove(loading)
            if not pending and self._pending.get(uuid) is pending:
                del self._pending[uuid]
        if is_latest and self._stored:
            await self._stored.write(uuid, entry)
        return entry.content

    def _bind(self, uuid: ScopedUuid, entry: UuidEntry | None) -> None:
        if entry:
            self._entries.put(uuid, entry)
        else:
            self._entries.drop(uuid)
