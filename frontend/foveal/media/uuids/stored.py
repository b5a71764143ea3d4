"""Keep uuids in the store, so that they outlive the frontend and reach other servers.

A uuid's entry, its binding, is small. It is read at every use, since any server may replace it. It points to
entries of media, which never change. docs/store.md specifies both, and `peers.py` finds outdated ones.
"""

import asyncio
import time
from operator import attrgetter
from typing import NamedTuple
from weakref import WeakValueDictionary

import msgspec
from cachetools import LRUCache
from msgspec import Struct
from msgspec.structs import replace

from foveal.media.content import Clip, Content, FrameList, MediaFile, Raster, UuidEntry
from foveal.media.item import Kind
from foveal.media.uuids.peers import Peers
from foveal_shared.keys import digest
from foveal_shared.messages import StoreFault
from foveal_shared.store import Store

_MOST_UUIDS = 2**16
_RETRY_SECONDS = 0.5


class ScopedUuid(NamedTuple):
    tenant: bytes
    kind: Kind
    text: str


class _File(Struct, frozen=True):
    key: bytes
    size: int
    raster: Raster | None  # without its pixels


class _Binding(Struct, frozen=True):
    address: bytes | None
    files: tuple[_File, ...]
    clip: Clip | None  # of a list of frames
    status: bytes | None = None
    bound_at: int = 0  # in nanoseconds, and later than every binding of the uuid that its server could see
    run: str | None = None  # the store's run id when the entry was written

    def is_of(self, entry: UuidEntry) -> bool:
        return replace(self, bound_at=0, run=None) == _binding_of(entry)


class StoredUuids:
    """A uuid gives its latest media or none, and never earlier media."""

    def __init__(self, store: Store) -> None:
        self._store = store
        # The latest binding of each uuid. It is cleared whenever a peer's announcement may have been missed.
        self._latest: LRUCache[bytes, _Binding] = LRUCache(_MOST_UUIDS)
        self._unsaved: LRUCache[bytes, _Binding | None] = LRUCache(_MOST_UUIDS)  # None is a deletion
        self._locks: WeakValueDictionary[bytes, asyncio.Lock] = WeakValueDictionary()
        self._retrying: asyncio.Task[None] | None = None
        self._peers = Peers(store, self._on_peer_binding, self._latest.clear)

    async def read(self, uuid: ScopedUuid, in_memory: UuidEntry | None) -> UuidEntry | None:
        """Return a uuid's present entry. If the store has lost what is still the latest, write it again."""
        key = _key_of(uuid)
        if not await self._peers.wait_until_fresh():
            known = self._latest.get(key) if self._peers.is_alone else None
            return in_memory if in_memory and known and known.is_of(in_memory) else None
        stored = await self._read_binding(key)
        if key in self._unsaved and self._unsaved[key] is None:
            return None
        candidates = self._if_of_this_run(stored), self._unsaved.get(key), self._latest.get(key)
        binding = max(filter(None, candidates), key=attrgetter("bound_at"), default=None)
        if binding is None or binding.bound_at < self._peers.latest(key):
            return None
        self._latest[key] = binding
        if not (in_memory and binding.is_of(in_memory)):
            content = await self._read_media(uuid, binding)
            in_memory = UuidEntry(binding.address, content, binding.status) if content else None
        elif binding is stored:
            await self._write_media(uuid, in_memory.content)
        if in_memory and binding is not stored:
            async with self._lock(key):
                if self._latest.get(key) is binding:
                    await self._publish(uuid, binding, in_memory.content)
        return in_memory

    async def write(self, uuid: ScopedUuid, entry: UuidEntry) -> None:
        """Bind a uuid. Writes of one uuid reach the store in the order in which they were made."""
        key = _key_of(uuid)
        known = self._latest.get(key) or self._unsaved.get(key)
        bound_at = max(time.time_ns(), self._peers.latest(key) + 1, known.bound_at + 1 if known else 0)
        binding = self._latest[key] = replace(_binding_of(entry), bound_at=bound_at)
        async with self._lock(key):
            if stored := await self._read_binding(key):  # another server's clock may be ahead
                later = replace(binding, bound_at=max(bound_at, stored.bound_at + 1))
                if self._latest.get(key, binding) is binding:
                    self._latest[key] = later
                binding = later
            await self._publish(
                uuid, binding, entry.content, replaces=bool(stored and not stored.is_of(entry))
            )

    def delete(self, uuid: ScopedUuid) -> None:
        self._latest.pop(key := _key_of(uuid), None)
        self._mark_unsaved(key, None)

    async def close(self) -> None:
        if self._retrying:
            self._retrying.cancel()
        await self._save_all()
        await self._peers.leave()

    async def _publish(
        self, uuid: ScopedUuid, binding: _Binding, content: Content, replaces: bool = False
    ) -> None:
        """Write the media and then the binding, so that no server finds a binding without its media."""
        self._mark_unsaved(key := _key_of(uuid), binding)
        await self._write_media(uuid, content)
        await self._peers.announce(key, binding.bound_at)
        if self._unsaved.get(key) is binding:
            await self._save(key, replaces)

    def _on_peer_binding(self, key: bytes, bound_at: int) -> None:
        if (unsaved := self._unsaved.get(key)) and unsaved.bound_at < bound_at:
            del self._unsaved[key]
        if (known := self._latest.get(key)) and known.bound_at < bound_at:
            del self._latest[key]
        elif known and known.bound_at > bound_at:  # the peer's write may land on top of this one
            self._mark_unsaved(key, known)

    def _if_of_this_run(self, binding: _Binding | None) -> _Binding | None:
        run = binding and (self._peers.first_run if binding.run is None else binding.run)
        return binding if run == self._peers.run else None

    async def _read_binding(self, key: bytes) -> _Binding | None:
        body = (await self._store.read("name", {key: None})).get(key)
        try:
            return None if body is None else msgspec.msgpack.decode(body, type=_Binding)
        except ValueError as error:
            self._store.note(StoreFault("damaged", f"the name entry {key.hex()} is unreadable: {error}"))
            return None

    async def _read_media(self, uuid: ScopedUuid, binding: _Binding) -> Content | None:
        sizes = {_media_key(uuid, file.key): file.size for file in binding.files}
        bodies = await self._store.read("media", sizes)
        if not sizes or len(bodies) < len(sizes):
            return None

        def rebuild(file: _File) -> MediaFile:
            return MediaFile(file.key, bytes(bodies[_media_key(uuid, file.key)]), file.raster)

        files = await asyncio.to_thread(tuple, map(rebuild, binding.files))
        return FrameList(files, binding.clip) if binding.clip else files[0]

    async def _write_media(self, uuid: ScopedUuid, content: Content) -> None:
        """Write the files that the store lacks, and mark the others as used."""
        bodies = {_media_key(uuid, file.key): file.view() for file in _files_of(content)}
        there = await self._store.touch(list(bodies))
        await self._store.write("media", {key: body for key, body in bodies.items() if key not in there})

    def _mark_unsaved(self, key: bytes, binding: _Binding | None) -> None:
        self._unsaved[key] = binding
        if self._retrying is None or self._retrying.done():
            self._retrying = asyncio.create_task(self._retry())

    async def _retry(self) -> None:
        while self._unsaved:
            await asyncio.sleep(_RETRY_SECONDS)
            await self._save_all()

    async def _save_all(self) -> None:
        """Write the unsaved bindings. The peers' records are read first, as they may have later ones."""
        for key, binding in list(self._unsaved.items()):
            if binding:
                self._peers.keep_announcing(key, binding.bound_at)
        if not (self._unsaved and await self._peers.wait_until_fresh()):
            return
        for key in list(self._unsaved):
            async with self._lock(key):
                if key in self._unsaved and not await self._save(key, replaces=True):
                    return

    async def _save(self, key: bytes, replaces: bool) -> bool:
        """Write a binding. If the store refuses, delete the earlier one, which a full disk still allows."""
        binding = self._unsaved[key]
        body = binding and msgspec.msgpack.encode(replace(binding, run=self._peers.run))
        if not (
            (body and await self._store.write("name", {key: body}, replaces)) or await self._store.delete(key)
        ):
            return False
        if self._unsaved.get(key) is binding:
            self._unsaved.pop(key, None)
        return True

    def _lock(self, key: bytes) -> asyncio.Lock:
        return self._locks.setdefault(key, asyncio.Lock())


def _key_of(uuid: ScopedUuid) -> bytes:
    return digest(b"name", uuid.tenant, uuid.kind.encode(), uuid.text.encode(errors="surrogatepass"))


def _media_key(uuid: ScopedUuid, content_key: bytes) -> bytes:
    return digest(b"media", uuid.tenant, content_key)


def _files_of(content: Content) -> tuple[MediaFile, ...]:
    return content.frames if isinstance(content, FrameList) else (content,)


def _binding_of(entry: UuidEntry) -> _Binding:
    files = (_File(file.key, file.nbytes, file.raster) for file in _files_of(entry.content))
    clip = entry.content.clip if isinstance(entry.content, FrameList) else None
    return _Binding(entry.address, tuple(files), clip, entry.status)
