"""Read and hash whatever a caller gave for an item. Slow reads run off the event loop."""

import asyncio
import os
import re
from collections.abc import Iterator, Sequence
from itertools import chain, count, repeat
from pathlib import Path

from msgspec import Struct

from foveal.errors import quoted
from foveal.media.config import MediaConfig
from foveal.media.content import Clip, Content, FrameList, MediaFile, UuidEntry, hashed
from foveal.media.item import Kind, MediaError, in_frame
from foveal.media.sources.data_urls import Base64, read_base64, read_data_url
from foveal.media.sources.fetch import HostRules, ReadLimit, fetch
from foveal.media.sources.files import allowed_folder, path_of, read_file, status_of
from foveal.media.sources.objects import Samples, copy_frames, copy_image
from foveal.runtime.admission import Admission
from foveal.runtime.tasks import SharedWork, gather_in_order
from foveal_shared.client import current_client
from foveal_shared.fairness import FairThreads
from foveal_shared.keys import digest

READ_LIMITS: dict[Kind, ReadLimit] = {
    "document": ReadLimit(2**29, 60),
    "image": ReadLimit(2**27, 20),
    "video": ReadLimit(2**30, 120),
    "audio": ReadLimit(2**28, 40),
}

_SCHEME = re.compile(r"\s*(data|https?|file):", re.IGNORECASE)
_TEXT_SUFFIXES = (".txt", ".md", ".csv")
_MAX_URL = 2**16
_INLINE_CHARACTERS = 2**19  # a longer data URL is read on a thread, and so is a list of frames


class Frames(Struct, frozen=True):
    """A Python caller's clip: a list of sources of images, or one array."""

    frames: object
    clip: Clip


def scheme_of(source: object) -> str | None:
    found = _SCHEME.match(source) if isinstance(source, str) else None
    return found[1].lower() if found else None


def is_remote(source: object) -> bool:
    return scheme_of(source) in ("http", "https")


def address_of(source: object) -> bytes | None:
    """Hash the URL or path that a source points to. Returns `None` if the source holds its bytes."""
    if isinstance(source, Path):
        return digest(b"path", os.fsencode(source.absolute()))
    if not isinstance(source, str) or scheme_of(source) == "data":
        return None
    if len(source) > _MAX_URL:
        raise MediaError(f"must be a data URL or one of at most {_MAX_URL} characters: {quoted(source)}")
    return digest(b"url", source.encode(errors="surrogatepass"))


def check_text_source(source: object) -> None:
    """Refuse text from a URL without a text's suffix: a folder or host for media may also hold secrets."""
    if isinstance(source, str) and not re.split("[?#]", source.strip())[0].lower().endswith(_TEXT_SUFFIXES):
        names = ", ".join(_TEXT_SUFFIXES)
        raise MediaError(
            f"is text, such as a web page, so its URL must end in one of {names}; or send its data"
        )


class SourceReader:
    def __init__(self, config: MediaConfig, admission: Admission, threads: FairThreads) -> None:
        self._admission, self._threads = admission, threads
        self._hosts = HostRules(config.allowed_media_domains)
        self._folder = allowed_folder(config.allowed_local_media_path)
        self._fetches: SharedWork[MediaFile] = SharedWork()

    async def read(
        self,
        source: object,
        kind: Kind,
        tenant: bytes,
        slots: asyncio.Semaphore,
        kept: UuidEntry | None,
    ) -> UuidEntry:
        """Read a source. A string is always a URL, and only Python can give a `Path`.

        `slots` limits a request's fetches. `kept` is what the item's uuid stands for so far: data that equals
        it is not hashed, and its file is read again only if it has changed.
        """
        copy = kept.content if kept else None
        if isinstance(source, MediaFile | FrameList):
            return UuidEntry(None, source)
        if isinstance(source, Frames):
            frames = await self._read_frames(source.frames, tenant, slots, _frames_of(copy))
            return UuidEntry(None, FrameList(tuple(frames), source.clip))
        if isinstance(source, str | Path) and address_of(source):
            async with slots:
                return await self._read_address(source, READ_LIMITS[kind], tenant, kept)
        if kind == "image" and isinstance(source, str) and len(source) <= _INLINE_CHARACTERS:
            return UuidEntry(None, _read_inline(source, kind, copy))
        return UuidEntry(None, await self._threads.run(_read_inline, source, kind, copy))

    async def _read_frames(
        self, frames: object, tenant: bytes, slots: asyncio.Semaphore, copies: Iterator[MediaFile | None]
    ) -> list[MediaFile]:
        if not isinstance(frames, Sequence):
            return await self._threads.run(lambda: list(map(hashed, copy_frames(frames), copies)))

        async def read_frame(number: int, source: object, copy: MediaFile | None) -> MediaFile:
            with in_frame(number):
                kept = UuidEntry(None, copy) if copy else None
                content = (await self.read(source, "image", tenant, slots, kept)).content
            assert isinstance(content, MediaFile)
            return content

        return await gather_in_order(map(read_frame, count(), frames, copies))

    async def _read_address(
        self, address: str | Path, limit: ReadLimit, tenant: bytes, kept: UuidEntry | None
    ) -> UuidEntry:
        scheme, name = scheme_of(address), quoted(str(address), 200)
        if isinstance(address, str) and scheme is None:
            raise MediaError(f"must be a data URL or an http, https or file URL, but is {name}")
        try:
            if not is_remote(address):
                return await self._threads.run(self._read_file, address, limit, kept)
            url = str(address).strip()
            fetched = await self._fetches.run((url, limit, tenant), lambda: self._fetch(url, limit))
            return UuidEntry(address_of(address), fetched)
        except MediaError as error:
            raise MediaError(f"cannot be read from {name}: {error}") from error

    def _read_file(self, address: str | Path, limit: ReadLimit, kept: UuidEntry | None) -> UuidEntry:
        """Read a local file. If it is unchanged or deleted, the uuid's copy of it is used."""
        path = address if isinstance(address, Path) else path_of(address.strip(), self._folder)
        status = status_of(path)
        if kept and kept.address == address_of(address) and status in (None, kept.status):
            return kept
        with self._admission.shared_reservation(current_client.get().owner) as reservation:
            content = hashed(read_file(path, limit, reservation), kept.content if kept else None)
        return UuidEntry(address_of(address), content, status)

    async def _fetch(self, url: str, limit: ReadLimit) -> MediaFile:
        with self._admission.shared_reservation(current_client.get().owner) as reservation:
            return await self._threads.run(hashed, await fetch(url, self._hosts, limit, reservation))


def _read_inline(source: object, kind: Kind, copy: Content | None) -> Content:
    if isinstance(source, bytes | bytearray | memoryview):
        return hashed(bytes(source), copy)
    if isinstance(source, Base64):
        return hashed(read_base64(source.text, 0, len(source.text)), copy)
    if isinstance(source, Samples):
        return hashed(source.as_wav(), copy)
    if not isinstance(source, str):
        return hashed(copy_image(source), copy)
    data = read_data_url(source, may_be_frames=kind == "video")
    if isinstance(data, bytes):
        return hashed(data, copy)
    return FrameList(tuple(map(hashed, data, _frames_of(copy))), Clip(frames=len(data), sampled=True))


def _frames_of(copy: Content | None) -> Iterator[MediaFile | None]:
    return chain(copy.frames if isinstance(copy, FrameList) else (), repeat(None))
