"""uuids: callers' names for media. A name resolves to content, and never becomes a key itself."""

import asyncio
import os
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from foveal.errors import MediaCacheMiss, quoted
from foveal.lru import Lru
from foveal.media.content import Content
from foveal.media.item import MediaPart
from foveal.media.sources import address_of, is_inline
from foveal.media.stored_names import Name, Named, StoredNames
from foveal.tasks import SharedWork
from foveal_shared.keys import digest

_ENTRY_BYTES = 2048  # the name and the bookkeeping, at most

Load = Callable[[], Coroutine[Any, Any, Content]]


@dataclass(frozen=True, eq=False)
class _Claim:
    """Media on its way to a name."""

    address: bytes | None
    load: Load


@dataclass(eq=False)
class _Line:
    """The requests that wait to look one name up in the store."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    read_at: int = -1  # when the last read began


class Names:
    """Requests take effect in the order in which they came, however long each one's media takes to load."""

    def __init__(self, capacity: int, stored: StoredNames | None = None) -> None:
        self._stored = stored
        self._lines: WeakValueDictionary[Name, _Line] = WeakValueDictionary()
        self._clock = count()
        self._named: Lru[Name, Named] = Lru(capacity, _size_of)
        self.use = self._named.use
        self._claims: dict[Name, list[_Claim]] = {}  # oldest first
        self._loads: SharedWork[Content] = SharedWork()

    async def resolve(self, part: MediaPart, tenant: bytes, load: Load) -> Content:
        """The part's content. `load` is called only if the uuid does not name it already."""
        if part.uuid is None:
            return await load()
        name, address = Name(tenant, part.modality, part.uuid), _hash_of(address_of(part.source))
        named = await self._look_up(name, is_at_hand=part.source is not None and address is None)
        latest = self._claims[name][-1] if name in self._claims else named
        must_load = latest is None or is_inline(part.source) or address not in (None, latest.address)
        self.use.count(not must_load)
        if latest is None and part.source is None:
            problem = f"has only the uuid {quoted(part.uuid, 300)}, which names no {part.modality} here"
            raise MediaCacheMiss(f"{part.param} {problem}; send the {part.modality} with it", part.param)
        if latest is None or must_load:
            latest = _Claim(address, load)
            self._claims.setdefault(name, []).append(latest)
        return latest.content if isinstance(latest, Named) else await self._settle(name, latest)

    def forget(self, part: MediaPart, tenant: bytes) -> None:
        """For media that proved damaged, so that its URL is read again."""
        if part.uuid is not None:
            self._bind(name := Name(tenant, part.modality, part.uuid), None)
            if self._stored:
                self._stored.delete(name)

    async def _look_up(self, name: Name, is_at_hand: bool) -> Named | None:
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
                self._bind(name, named := await self._stored.read(name, named))
                line.read_at = began
            return named

    async def _settle(self, name: Name, claim: _Claim) -> Content:
        """A claim that succeeds outdates the older ones. One that fails leaves the name as it was."""
        claims = self._claims[name]
        try:
            content = await self._loads.run(claim, claim.load)
            if is_latest := claim in claims:
                del claims[: claims.index(claim) + 1]
                self._bind(name, Named(claim.address, content))
        finally:
            if claim in claims and claim not in self._loads:
                claims.remove(claim)
            if not claims and self._claims.get(name) is claims:
                del self._claims[name]
        if is_latest and self._stored:
            await self._stored.write(name, Named(claim.address, content))
        return content

    def _bind(self, name: Name, named: Named | None) -> None:
        if named:
            self._named.put(name, named)
        else:
            self._named.drop(name)


def _size_of(named: Named) -> int:
    return _ENTRY_BYTES + named.content.nbytes


def _hash_of(address: str | Path | None) -> bytes | None:
    if isinstance(address, Path):
        return digest(b"path", os.fsencode(address.absolute()))
    return None if address is None else digest(b"url", address.encode(errors="surrogatepass"))
