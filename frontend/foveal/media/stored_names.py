"""uuids in the store, so that they outlive the frontend and reach other servers.

A name's entry is small, and is read at every use, since any server may rebind it. It points to entries of
media, which never change. docs/store.md specifies both.
"""

import asyncio
from typing import NamedTuple
from weakref import WeakValueDictionary

import msgspec
from cachetools import LRUCache
from msgspec import Struct
from msgspec.structs import replace

from foveal.media.content import Clip, Content, FrameList, Raster, Stored, bytes_of
from foveal.media.item import Modality
from foveal_shared.keys import digest
from foveal_shared.messages import StoreFault
from foveal_shared.store import Store

_MOST_UNSAVED = 2**16
_RETRY_SECONDS = 0.5


class Name(NamedTuple):
    tenant: bytes
    modality: Modality
    uuid: str


class Named(NamedTuple):
    address: bytes | None  # the hash of the URL or path that it came from; a URL may hold a secret
    content: Content


class _File(Struct, frozen=True):
    key: bytes
    size: int
    raster: Raster | None  # without its pixels


class _Binding(Struct, frozen=True):
    address: bytes | None
    files: tuple[_File, ...]
    clip: Clip | None  # of a list of frames


class StoredNames:
    """A binding outranks what the store holds until it has replaced that, or at least deleted it."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._unsaved: LRUCache[bytes, _Binding | None] = LRUCache(_MOST_UNSAVED)  # None is a deletion
        self._unshared: LRUCache[bytes, None] = LRUCache(_MOST_UNSAVED)  # absent there by a fault, perhaps
        self._turns: WeakValueDictionary[bytes, asyncio.Lock] = WeakValueDictionary()
        self._retrying: asyncio.Task[None] | None = None

    async def read(self, name: Name, in_memory: Named | None) -> Named | None:
        """What it names now. Memory stands in only if the store cannot say.

        A name that the store has evicted is unknown, since it may have been rebound before that.
        """
        if (key := _key_of(name)) in self._unsaved:
            binding = self._unsaved[key]
        else:
            reading = await self._store.read("name", {key: None})
            if key not in reading.bodies:
                return await self._stand_in(name, in_memory, reading.is_sure)
            self._unshared.pop(key, None)
            try:
                binding = msgspec.msgpack.decode(reading.bodies[key], type=_Binding)
            except ValueError as error:
                self._store.note(StoreFault("damaged", f"the name entry {key.hex()} is unreadable: {error}"))
                return in_memory
        if binding is None:
            return None
        if in_memory and binding == _binding_of(in_memory):
            await self._write_media(name, in_memory.content)
            return in_memory
        content = await self._read_media(name, binding)
        return Named(binding.address, content) if content else None

    async def write(self, name: Name, named: Named) -> None:
        """The media goes first, so that another server finds no name without it."""
        key, binding = _key_of(name), _binding_of(named)
        self._owe(key, binding)
        async with self._turn(key):
            await self._write_media(name, named.content)
            if self._unsaved.get(key) is binding:
                await self._save(key)

    def delete(self, name: Name) -> None:
        self._owe(_key_of(name), None)

    async def close(self) -> None:
        if self._retrying:
            self._retrying.cancel()
        await self._save_all()

    async def _stand_in(self, name: Name, in_memory: Named | None, is_absent: bool) -> Named | None:
        key = _key_of(name)
        if in_memory is None or (is_absent and key not in self._unshared):
            return None
        self._unshared[key] = None
        if is_absent:
            await self.write(name, in_memory)
        return in_memory

    async def _read_media(self, name: Name, binding: _Binding) -> Content | None:
        sizes = {_media_key(name, file.key): file.size for file in binding.files}
        bodies = (await self._store.read("media", sizes)).bodies
        if not sizes or len(bodies) < len(sizes):
            return None

        def rebuild(file: _File) -> Stored:
            data = bytes(bodies[_media_key(name, file.key)])
            return Stored(file.key, replace(file.raster, pixels=data) if file.raster else data)

        files = await asyncio.to_thread(tuple, map(rebuild, binding.files))
        return FrameList(files, binding.clip) if binding.clip else files[0]

    async def _write_media(self, name: Name, content: Content) -> None:
        """What is there already is only marked as used."""
        bodies = {_media_key(name, own.key): bytes_of(own.data) for own in _files_of(content)}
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
        for key in list(self._unsaved):
            async with self._turn(key):
                if key in self._unsaved and not await self._save(key):
                    return

    async def _save(self, key: bytes) -> bool:
        """If the store refuses a binding, the one before it must still go. A full disk allows that."""
        binding = self._unsaved[key]
        if binding and await self._store.write("name", {key: msgspec.msgpack.encode(binding)}):
            self._unshared.pop(key, None)
        elif await self._store.delete(key):
            self._unshared[key] = None
        else:
            return False
        if self._unsaved.get(key) is binding:
            self._unsaved.pop(key, None)
        return True

    def _turn(self, key: bytes) -> asyncio.Lock:
        """Writes of one name reach the store in the order in which they were made."""
        return self._turns.setdefault(key, asyncio.Lock())


def _key_of(name: Name) -> bytes:
    return digest(b"name", name.tenant, name.modality.encode(), name.uuid.encode(errors="surrogatepass"))


def _media_key(name: Name, content_key: bytes) -> bytes:
    return digest(b"media", name.tenant, content_key)


def _files_of(content: Content) -> tuple[Stored, ...]:
    return content.frames if isinstance(content, FrameList) else (content,)


def _binding_of(named: Named) -> _Binding:
    files = (
        _File(own.key, own.nbytes, replace(own.data, pixels=b"") if isinstance(own.data, Raster) else None)
        for own in _files_of(named.content)
    )
    clip = named.content.clip if isinstance(named.content, FrameList) else None
    return _Binding(named.address, tuple(files), clip)
