"""uuids: callers' names for media. A name resolves to content, and never becomes a key itself."""

from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from cachetools import LRUCache

from foveal.errors import MediaCacheMiss, quoted
from foveal.media.content import Content
from foveal.media.item import MediaPart, Modality
from foveal.media.sources import address_of, is_inline
from foveal.tasks import SharedWork

_ENTRY_BYTES = 2048  # the name and the bookkeeping, at most

Load = Callable[[], Coroutine[Any, Any, Content]]
_Name = tuple[bytes, Modality, str]  # with the tenant


class _Named(NamedTuple):
    address: str | Path | None
    content: Content

    def bytes(self) -> int:
        return _ENTRY_BYTES + len(str(self.address)) + self.content.nbytes


@dataclass(frozen=True, eq=False)
class _Claim:
    """Media on its way to a name."""

    address: str | Path | None
    load: Load


class Names:
    """Requests take effect in the order in which they came, however long each one's media takes to load."""

    def __init__(self, capacity: int) -> None:
        self._named: LRUCache[_Name, _Named] = LRUCache(capacity, _Named.bytes)
        self._claims: dict[_Name, list[_Claim]] = {}  # oldest first
        self._loads: SharedWork[Content] = SharedWork()

    async def resolve(self, part: MediaPart, tenant: bytes, load: Load) -> Content:
        """The part's content. `load` is called only if the uuid does not name it already."""
        if part.uuid is None:
            return await load()
        name, address = (tenant, part.modality, part.uuid), address_of(part.source)
        latest = self._claims[name][-1] if name in self._claims else self._named.get(name)
        if latest is None and part.source is None:
            problem = f"has only the uuid {quoted(part.uuid, 300)}, which names no {part.modality} here"
            raise MediaCacheMiss(f"{part.param} {problem}; send the {part.modality} with it", part.param)
        if latest is None or is_inline(part.source) or address not in (None, latest.address):
            latest = _Claim(address, load)
            self._claims.setdefault(name, []).append(latest)
        return latest.content if isinstance(latest, _Named) else await self._settle(name, latest)

    def forget(self, part: MediaPart, tenant: bytes) -> None:
        """For media that proved damaged, so that its URL is read again."""
        if part.uuid is not None:
            self._named.pop((tenant, part.modality, part.uuid), None)

    async def _settle(self, name: _Name, claim: _Claim) -> Content:
        """A claim that succeeds outdates the older ones. One that fails leaves the name as it was."""
        claims = self._claims[name]
        try:
            content = await self._loads.run(claim, claim.load)
            if claim in claims:
                del claims[: claims.index(claim) + 1]
                self._bind(name, _Named(claim.address, content))
            return content
        finally:
            if claim in claims and claim not in self._loads:
                claims.remove(claim)
            if not claims and self._claims.get(name) is claims:
                del self._claims[name]

    def _bind(self, name: _Name, named: _Named) -> None:
        self._named.pop(name, None)  # even if the new content is too large to keep
        if named.bytes() <= self._named.maxsize:
            self._named[name] = named
