"""uuids in the store, so that they outlive the frontend and reach other servers.

A name's entry is small, and is read at every use, since any server may rebind it. It points to entries of
media, which never change. docs/store.md specifies both. `roster.py` says when an entry or a copy is outdated.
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
from foveal.media.item import Modality
from foveal.media.uuids.roster import Roster
from foveal_shared.keys import digest
from foveal_shared.messages import StoreFault
from foveal_shared.store import Store

_MOST_NAMES = 2**16
_RETRY_SECONDS = 0.5


class Name(NamedTuple):
    tenant: bytes
    modality: Modality
    uuid: str


class _File(Struct, frozen=True):
    key: bytes
    size: int
    raster: Raster | None  # without its pixels


class _Binding(Struct, frozen=True):
    address: bytes | None
    files: tuple[_File, ...]
    clip: Clip | None  # of a list of frames
    status: bytes | None = None
    bound_at: int = 0  # in nanoseconds, and later than every binding of the name that its server could see
    run: str | None = None  # of the store, when the entry was written

    def is_of(self, named: UuidEntry) -> bool:
        return replace(self, bound_at=0, run=None) == _binding_of(named)


class StoredUuids:
    """A name gives its latest media or none."""

    def __init__(self, store: Store) -> None:
        self._store = store
        # The latest binding of each name, for as long as a later one would have been announced.
        self._latest: LRUCache[bytes, _Binding] = LRUCache(_MOST_NAMES)
        self._unsaved: LRUCache[bytes, _Binding | None] = LRUCache(_MOST_NAMES)  # None is a deletion
        self._turns: WeakValueDictionary[bytes, asyncio.Lock] = WeakValueDictionary()
        self._retrying: asyncio.Task[None] | None = None
        self._roster = Roster(store, self._hear, self._latest.clear)

    async def read(self, name: Name, in_memory: UuidEntry | None) -> UuidEntry | None:
        """What it names now. A copy that is still the latest is written again if the store has lost it."""
        key = _key_of(name)
        if not await self._roster.settle():
            known = self._latest.get(key)
            return (
                in_memory
                if self._roster.is_alone and in_memory and known and known.is_of(in_memory)
                else None
            )
        stored = await self._read_binding(key)
        if key in self._unsaved and self._unsaved[key] is None:
            return None
        candidates = filter(
            None, [self._if_of_this_run(stored), self._unsaved.get(key), self._latest.get(key)]
        )
        binding = max(candidates, key=attrgetter("bound_at"), default=None)
        if binding is None or binding.bound_at < self._roster.latest(key):
            return None
        self._latest[key] = binding
        if not (in_memory and binding.is_of(in_memory)):
            content = await self._read_media(name, binding)
            in_memory = UuidEntry(binding.address, content, binding.status) if content else None
        elif binding is stored:
            await self._write_media(name, in_memory.content)
        if in_memory and binding is not stored:
            async with self._turn(key):
                if self._latest.get(key) is binding:
                    await self._publish(name, binding, in_memory.content)
        return in_memory

    async def write(self, name: Name, named: UuidEntry) -> None:
        """Writes of one name reach the store in the order in which they were made."""
        key = _key_of(name)
        known = self._latest.get(key) or self._unsaved.get(key)
        bound_at = max(time.time_ns(), self._roster.latest(key) + 1, known.bound_at + 1 if known else 0)
        binding = self._latest[key] = replace(_binding_of(named), bound_at=bound_at)
        async with self._turn(key):
            if stored := await self._read_binding(key):  # another server's clock may be ahead
                later = replace(binding, bound_at=max(bound_at, stored.bound_at + 1))
                if self._latest.get(key, binding) is binding:
                    self._latest[key] = later
                binding = later
            await self._publish(
                name, binding, named.content, replaces=bool(stored and not stored.is_of(named))
            )

    def delete(self, name: Name) -> None:
        self._latest.pop(key := _key_of(name), None)
        self._owe(key, None)

    async def close(self) -> None:
        if self._retrying:
            self._retrying.cancel()
        await self._save_all()
        await self._roster.leave()

    async def _publish(self, name: Name, binding: _Binding, content: Content, replaces: bool = False) -> None:
        """The media goes first, so that another server finds no name without it."""
        self._owe(key := _key_of(name), binding)
        await self._write_media(name, content)
        await self._roster.announce(key, binding.bound_at)
        if self._unsaved.get(key) is binding:
            await self._save(key, replaces)

    def _hear(self, key: bytes, bound_at: int) -> None:
        if (unsaved := self._unsaved.get(key)) and unsaved.bound_at < bound_at:
            del self._unsaved[key]
        if (known := self._latest.get(key)) and known.bound_at < bound_at:
            del self._latest[key]
        elif known and known.bound_at > bound_at:  # the peer's write may land on top of this one
            self._owe(key, known)

    def _if_of_this_run(self, binding: _Binding | None) -> _Binding | None:
        run = binding and (self._roster.first_run if binding.run is None else binding.run)
        return binding if run == self._roster.run else None

    async def _read_binding(self, key: bytes) -> _Binding | None:
        body = (await self._store.read("name", {key: None})).get(key)
        try:
            return None if body is None else msgspec.msgpack.decode(body, type=_Binding)
        except ValueError as error:
            self._store.note(StoreFault("damaged", f"the name entry {key.hex()} is unreadable: {error}"))
            return None

    async def _read_media(self, name: Name, binding: _Binding) -> Content | None:
        sizes = {_media_key(name, file.key): file.size for file in binding.files}
        bodies = await self._store.read("media", sizes)
        if not sizes or len(bodies) < len(sizes):
            return None

        def rebuild(file: _File) -> MediaFile:
            return MediaFile(file.key, bytes(bodies[_media_key(name, file.key)]), file.raster)

        files = await asyncio.to_thread(tuple, map(rebuild, binding.files))
        return FrameList(files, binding.clip) if binding.clip else files[0]

    async def _write_media(self, name: Name, content: Content) -> None:
        """What is there already is only marked as used."""
        bodies = {_media_key(name, file.key): file.view() for file in _files_of(content)}
        there = await self._store.touch(list(bodies))
        await self._store.write("media", {key: body for key, body in bodies.items() if key not in there})

    def _owe(self, key: bytes, binding: _Binding | None) -> None:
        self._unsaved[key] = binding
        if self._retrying is None or self._retrying.done():
            self._retrying = asyncio.create_task(self._retry())

    async def _retry(self) -> None:
        while self._unsaved:
            await asyncio.sleep(_RETRY_SECONDS)
            await self._save_all()

    async def _save_all(self) -> None:
        """A peer may have bound one of these names since, so it is heard first."""
        for key, binding in list(self._unsaved.items()):
            if binding:
                self._roster.keep_announcing(key, binding.bound_at)
        if not (self._unsaved and await self._roster.settle()):
            return
        for key in list(self._unsaved):
            async with self._turn(key):
                if key in self._unsaved and not await self._save(key, replaces=True):
                    return

    async def _save(self, key: bytes, replaces: bool) -> bool:
        """If the store refuses a binding, the one before it must still go. A full disk allows that."""
        binding = self._unsaved[key]
        body = binding and msgspec.msgpack.encode(replace(binding, run=self._roster.run))
        if not (
            (body and await self._store.write("name", {key: body}, replaces)) or await self._store.delete(key)
        ):
            return False
        if self._unsaved.get(key) is binding:
            self._unsaved.pop(key, None)
        return True

    def _turn(self, key: bytes) -> asyncio.Lock:
        return self._turns.setdefault(key, asyncio.Lock())


def _key_of(name: Name) -> bytes:
    return digest(b"name", name.tenant, name.modality.encode(), name.uuid.encode(errors="surrogatepass"))


def _media_key(name: Name, content_key: bytes) -> bytes:
    return digest(b"media", name.tenant, content_key)


def _files_of(content: Content) -> tuple[MediaFile, ...]:
    return content.frames if isinstance(content, FrameList) else (content,)


def _binding_of(named: UuidEntry) -> _Binding:
    files = (_File(file.key, file.nbytes, file.raster) for file in _files_of(named.content))
    clip = named.content.clip if isinstance(named.content, FrameList) else None
    return _Binding(named.address, tuple(files), clip, named.status)
