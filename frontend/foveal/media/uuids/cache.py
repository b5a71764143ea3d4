"""uuids: callers' names for media. A name resolves to content, and never becomes a key itself."""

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
from foveal.media.uuids.stored import Name, StoredUuids
from foveal.runtime.lru import Lru
from foveal.runtime.tasks import SharedWork

_ENTRY_BYTES = 2048  # the name and the bookkeeping, at most

Load = Callable[[UuidEntry | None], Coroutine[Any, Any, UuidEntry]]  # it is given what the uuid names so far


@dataclass(frozen=True, eq=False)
class _Claim:
    """Media on its way to a name."""

    address: bytes | None
    load: Callable[[], Coroutine[Any, Any, UuidEntry]]


@dataclass(eq=False)
class _Line:
    """The requests that wait to look one name up in the store."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    read_at: int = -1  # when the last read began


class UuidCache:
    """Requests take effect in the order in which they came, however long each one's media takes to load."""

    def __init__(self, capacity: int, stored: StoredUuids | None = None) -> None:
        self._stored = stored
        self._lines: WeakValueDictionary[Name, _Line] = WeakValueDictionary()
        self._clock = count()
        self._named: Lru[Name, UuidEntry] = Lru(capacity, _size_of)
        self.use = self._named.use
        self._claims: dict[Name, list[_Claim]] = {}  # oldest first
        self._loads: SharedWork[UuidEntry] = SharedWork()

    async def resolve(self, part: MediaPart, tenant: bytes, load: Load) -> Content:
        """The part's content. Data that is given wins. Only a URL that the uuid names is not read again."""
        if part.uuid is None:
            return (await load(None)).content
        name, address = Name(tenant, part.modality, part.uuid), address_of(part.source)
        named = await self._look_up(name, is_at_hand=part.source is not None and address is None)
        latest = self._claims[name][-1] if name in self._claims else named
        is_known = latest and (part.source is None or (is_remote(part.source) and address == latest.address))
        if latest and is_known:
            self.use.count(True)
        elif part.source is None:
            self.use.count(False)
            problem = f"has only the uuid {quoted(part.uuid, 300)}, which names no {part.modality} here"
            raise MediaCacheMiss(f"{part.param} {problem}; send the {part.modality} with it", part.param)
        else:
            latest = _Claim(address, partial(self._load, load, named))
            self._claims.setdefault(name, []).append(latest)
        return latest.content if isinstance(latest, UuidEntry) else await self._settle(name, latest)

    def forget(self, part: MediaPart, tenant: bytes) -> None:
        """For media that proved damaged, so that its URL is read again."""
        if part.uuid is not None:
            self._bind(name := Name(tenant, part.modality, part.uuid), None)
            if self._stored:
                self._stored.delete(name)

    async def _look_up(self, name: Name, is_at_hand: bool) -> UuidEntry | None:
        """Requests share a read only if it began after they came, since another server may rebind the name.

        One whose media is at hand needs no read, but keeps its place in the line.
        """
        if self._stored is None:
            return self._named.peek(name)
        came, line = next(self._clock), self._lines.setdefault(name, _Line())
        async with line.lock:
            named = self._named.peek(name)
            if not (is_at_hand or name in self._claims or (named and line.read_at > came)):
                began = next(self._clock)
                found = await self._stored.read(name, named)
                if self._named.peek(name) is named and found:  # a copy that is in doubt may be cleared later
                    self._bind(name, found)
                named, line.read_at = found, began if found else -1
            return named

    async def _load(self, load: Load, kept: UuidEntry | None) -> UuidEntry:
        named = await load(kept)
        self.use.count(kept is not None and named.content is kept.content)
        return named

    async def _settle(self, name: Name, claim: _Claim) -> Content:
        """A claim that succeeds outdates the older ones. One that fails leaves the name as it was."""
        claims = self._claims[name]
        try:
            named = await self._loads.run(claim, claim.load)
            if is_latest := claim in claims:
                del claims[: claims.index(claim) + 1]
                self._bind(name, named)
        finally:
            if claim in claims and claim not in self._loads:
                claims.remove(claim)
            if not claims and self._claims.get(name) is claims:
                del self._claims[name]
        if is_latest and self._stored:
            await self._stored.write(name, named)
        return named.content

    def _bind(self, name: Name, named: UuidEntry | None) -> None:
        if named:
            self._named.put(name, named)
        else:
            self._named.drop(name)


def _size_of(named: UuidEntry) -> int:
    return _ENTRY_BYTES + named.content.nbytes
