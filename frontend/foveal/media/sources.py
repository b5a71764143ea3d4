"""From whatever a caller gave for an item to its content, read and hashed off the event loop."""

import asyncio
import re
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from foveal.backlog import Backlog
from foveal.errors import quoted
from foveal.media.config import MediaConfig
from foveal.media.content import Clip, Content, FrameList, Stored, hashed
from foveal.media.data_urls import read_data_url
from foveal.media.fetch import Allowance, fetch
from foveal.media.files import allowed_folder, path_of, read_file
from foveal.media.hosts import HostRules
from foveal.media.item import MediaError, Modality, in_frame
from foveal.media.objects import copy_frames, copy_image
from foveal.media.samples import Samples
from foveal.tasks import SharedWork, gather_in_order

ALLOWANCES: dict[Modality, Allowance] = {
    "image": Allowance(2**27, 20),
    "video": Allowance(2**30, 120),
    "audio": Allowance(2**28, 40),
}

_SCHEME = re.compile(r"\s*(data|https?|file):", re.IGNORECASE)
_INLINE_CHARACTERS = 2**19  # a longer data URL is read on a thread, and so is a list of frames


class Frames(Struct, frozen=True):
    """A Python caller's clip: a list of sources of images, or one array."""

    frames: object
    clip: Clip


def scheme_of(source: object) -> str | None:
    found = _SCHEME.match(source) if isinstance(source, str) else None
    return found[1].lower() if found else None


def is_inline(source: object) -> bool:
    """The source is a file's bytes."""
    return isinstance(source, bytes | bytearray | memoryview) or scheme_of(source) == "data"


def address_of(source: object) -> str | Path | None:
    """Where the source says that its bytes are, if they are elsewhere."""
    return source if isinstance(source, str | Path) and not is_inline(source) else None


class Sources:
    def __init__(self, config: MediaConfig, backlog: Backlog) -> None:
        self._backlog = backlog
        self._hosts = HostRules(config.allowed_media_domains)
        self._folder = allowed_folder(config.allowed_local_media_path)
        self._fetches: SharedWork[Stored] = SharedWork()

    async def read(
        self, source: object, modality: Modality, tenant: bytes, slots: asyncio.Semaphore
    ) -> Content:
        """A string is always a URL, and only Python can give a `Path`. `slots` bounds a request's fetches."""
        if isinstance(source, Stored | FrameList):
            return source
        if isinstance(source, Frames):
            return FrameList(tuple(await self._read_frames(source.frames, tenant, slots)), source.clip)
        if (address := address_of(source)) is not None:
            async with slots:
                return await self._read_address(address, ALLOWANCES[modality], tenant)
        if modality == "image" and isinstance(source, str) and len(source) <= _INLINE_CHARACTERS:
            return _read_at_hand(source, modality)
        return await asyncio.to_thread(_read_at_hand, source, modality)

    async def _read_frames(self, frames: object, tenant: bytes, slots: asyncio.Semaphore) -> list[Stored]:
        if not isinstance(frames, Sequence):
            return await asyncio.to_thread(lambda: [hashed(frame) for frame in copy_frames(frames)])

        async def read_frame(number: int, source: object) -> Stored:
            with in_frame(number):
                content = await self.read(source, "image", tenant, slots)
            assert isinstance(content, Stored)
            return content

        return await gather_in_order(read_frame(*entry) for entry in enumerate(frames))

    async def _read_address(self, address: str | Path, allowance: Allowance, tenant: bytes) -> Stored:
        scheme, name = scheme_of(address), quoted(str(address), 200)
        if isinstance(address, str) and scheme is None:
            raise MediaError(f"must be a data URL or an http, https or file URL, but is {name}")
        try:
            if isinstance(address, Path) or scheme == "file":
                return await asyncio.to_thread(self._read_file, address, allowance)
            url = str(address).strip()
            return await self._fetches.run((url, allowance, tenant), lambda: self._fetch(url, allowance))
        except MediaError as error:
            raise MediaError(f"cannot be read from {name}: {error}") from error

    def _read_file(self, address: str | Path, allowance: Allowance) -> Stored:
        path = address if isinstance(address, Path) else path_of(address.strip(), self._folder)
        with self._backlog.ticket(places=0) as ticket:
            return hashed(read_file(path, allowance, ticket))

    async def _fetch(self, url: str, allowance: Allowance) -> Stored:
        with self._backlog.ticket(places=0) as ticket:
            return await asyncio.to_thread(hashed, await fetch(url, self._hosts, allowance, ticket))


def _read_at_hand(source: object, modality: Modality) -> Content:
    if isinstance(source, bytes | bytearray | memoryview):
        return hashed(bytes(source))
    if isinstance(source, Samples):
        return hashed(source.as_wav())
    if not isinstance(source, str):
        return hashed(copy_image(source))
    data = read_data_url(source, may_be_frames=modality == "video")
    if isinstance(data, bytes):
        return hashed(data)
    return FrameList(tuple(map(hashed, data)), Clip(frames=len(data), sampled=True))
