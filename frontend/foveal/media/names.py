"""uuids: callers' names for media. A name resolves to content, and never becomes a key itself."""

import os
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from cachetools import LRUCache

from foveal.errors import MediaCacheMiss, quoted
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


class Names:
    """Requests take effect in the order in which they came, however long each one's media takes to load."""

    def __init__(self, capacity: int, stored: StoredNames | None = None) -> None:
        self._stored = stored
        self._reads: SharedWork[Named | None] = SharedWork()
        self._named: LRUCache[Name, Named] = LRUCache(capacity, _size_of)
        self._claims: dict[Name, list[_Claim]] = {}  # oldest first
        self._loads: SharedWork[Content] = SharedWork()

    async def resolve(self, part: MediaPart, tenant: bytes, load: Load) -> Content:
        """The part's content. `load` is called only if the uuid does not name it already."""
        if part.uuid is None:
            return await load()
        name, address = Name(tenant, part.modality, part.uuid), _hash_of(address_of(part.source))
        named, may_be_stored = self._named.get(name), part.source is None or address is not None
        # One that needs no read still waits for one that is under way, to keep its place in the order.
        if self._stored and (name in self._reads or (may_be_stored and name not in self._claims)):
            named = await self._reads.run(name, partial(self._read, self._stored, name))
        latest = self._claims[name][-1] if name in self._claims else named
        if latest is None and part.source is None:
            problem = f"has only the uuid {quoted(part.uuid, 300)}, which names no {part.modality} here"
            raise MediaCacheMiss(f"{part.param} {problem}; send the {part.modality} with it", part.param)
        if latest is None or is_inline(part.source) or address not in (None, latest.address):
            latest = _Claim(address, load)
            self._claims.setdefault(name, []).append(latest)
        return latest.content if isinstance(latest, Named) else await self._settle(name, latest)

    def forget(self, part: MediaPart, tenant: bytes) -> None:
        """For media that proved damaged, so that its URL is read again."""
        if part.uuid is not None:
            self._bind(name := Name(tenant, part.modality, part.uuid), None)
            if self._stored:
                self._stored.delete(name)

    async def _read(self, stored: StoredNames, name: Name) -> Named | None:
        self._bind(name, named := await stored.read(name, self._named.get(name)))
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
        self._named.pop(name, None)  # even if the new content is too large to keep
        if named and _size_of(named) <= self._named.maxsize:
            self._named[name] = named


def _size_of(named: Named) -> int:
    return _ENTRY_BYTES + named.content.nbytes


def _hash_of(address: str | Path | None) -> bytes | None:
    if isinstance(address, Path):
        return digest(b"path", os.fsencode(address.absolute()))
    return None if address is None else digest(b"url", address.encode(errors="surrogatepass"))
