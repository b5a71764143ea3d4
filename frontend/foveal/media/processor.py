"""Read media, and run jobs on it in the media workers. Equal jobs that run at one time are run once.

It caches only what no engine can make stale: a file's header, a page's text, the keys of a picture's
tiles, and which of them differ from earlier ones. A repeated image therefore costs one hash. Only the engine
knows what is in the encoder cache.
"""

import asyncio
import math
import sys
from collections.abc import Hashable, Sequence
from typing import Any

from cachetools import LRUCache
from msgspec.structs import replace

from foveal.media.content import (
    Animation,
    Content,
    Document,
    FrameList,
    Header,
    MediaFile,
    Size,
    Sound,
    UuidEntry,
)
from foveal.media.item import MediaError, MediaPart, in_frame
from foveal.media.sources.reader import SourceReader, check_text_source
from foveal.media.transforms.processor import Measured, Question
from foveal.media.uuids.cache import UuidCache
from foveal.media.workers.jobs import CheckPlain, Job, Measure, Probe, ProbeSoundtrack, ReadText
from foveal.media.workers.pool import MediaWorkers, OnAnswer
from foveal.runtime.admission import MIB, Reservation
from foveal.runtime.lru import Lru
from foveal.runtime.tasks import SharedWork
from foveal_shared.messages import Unit

# A picture's keys save work only while an engine holds its units, which take over a hundred times the bytes.
_CACHE_SHARE, _LEAST_CACHE_MB, _MOST_CACHE_MB = 1 / 128, 1, 32
_HEADER_BYTES, _PICTURE_BYTES, _KEY_BYTES = 1024, 400, 150  # as Python objects, roughly
_PAGES_A_JOB = 32
_HOUR = 3600
_MOST_MEASURES, _MOST_CHECKS = 256, 4096


class MediaProcessor:
    def __init__(
        self, workers: MediaWorkers, reader: SourceReader, uuids: UuidCache, cache_mb: float
    ) -> None:
        """`cache_mb` is the size of the engines' caches, which sets the size of those here."""
        capacity = min(max(int(cache_mb * _CACHE_SHARE), _LEAST_CACHE_MB), _MOST_CACHE_MB) * MIB
        self.workers, self._reader, self.uuids = workers, reader, uuids
        self._headers: Lru[tuple[bytes, str, bytes], Header] = Lru(capacity, _header_bytes)
        self._texts: Lru[tuple[bytes, bytes, int | None], str] = Lru(
            capacity, lambda t: _PICTURE_BYTES + sys.getsizeof(t)
        )
        self.tile_keys: Lru[bytes, tuple[Unit, ...]] = Lru(
            capacity, lambda keys: _PICTURE_BYTES + _KEY_BYTES * len(keys)
        )
        self.changes: Lru[bytes, tuple[bool, ...]] = Lru(
            capacity, lambda tiles: _PICTURE_BYTES + 8 * len(tiles)
        )
        self.caches = {
            "headers": self._headers.use,
            "unit_keys": self.tile_keys.use,
            "changes": self.changes.use,
            "uuids": uuids.use,
        }
        self._measures: LRUCache[Question, Measured] = LRUCache(_MOST_MEASURES)
        self._plain: LRUCache[tuple[bytes, bytes], bool] = LRUCache(_MOST_CHECKS)
        self._jobs: SharedWork[list[Any]] = SharedWork()

    async def read(
        self, part: MediaPart, probe: Probe, tenant: bytes, reservation: Reservation, slots: asyncio.Semaphore
    ) -> tuple[Content, Header]:
        """Read a part's bytes and its header. `slots` limits how many files one request fetches at once."""

        def claim(content: Content) -> Content:
            reservation.share(id(content), content.nbytes)  # equal bytes that were read twice count twice
            return content

        async def load(kept: UuidEntry | None) -> UuidEntry:
            """A file that is refused here gets no uuid."""
            entry = await self._reader.read(part.source, part.kind, tenant, slots, kept)
            header = await self._header(claim(entry.content), probe, tenant, is_new=True)
            if isinstance(header, Document) and header.format == "text" and entry.address:
                check_text_source(part.source)
            return entry

        content = claim(await self.uuids.resolve(part, tenant, load))
        return content, await self._header(content, probe, tenant, is_new=False)

    async def run(
        self, key: Hashable, job: Job, file: MediaFile | None = None, on_answer: OnAnswer | None = None
    ) -> list[Any]:
        """Run a job, or join the running one with this key. Only its first caller's `on_answer` is called."""
        return await self._jobs.run(key, lambda: self.workers.run(job, file, on_answer))

    async def measure(self, question: Question) -> Measured:
        if question not in self._measures:
            (self._measures[question],) = await self.run(question, Measure(question))
        return self._measures[question]

    async def soundtrack(self, video: MediaFile, tenant: bytes, start: float) -> Sound:
        """Measure a video file's sound, to at least an hour past `start`. With none, it lasts 0 seconds."""
        job = ProbeSoundtrack((math.ceil(start / _HOUR) + 1) * _HOUR)
        key = tenant, repr(job), video.key
        sound = self._headers.peek(key)
        if not isinstance(sound, Sound):
            (measured,) = await self.run(key, job, video)
            self._headers.put(key, sound := Sound(measured.seconds))
        return sound

    async def texts(
        self, file: MediaFile, pages: Sequence[int] | None, tenant: bytes, most: int
    ) -> list[str]:
        """Read these pages' text layers, or a text file. It stops soon after `most` characters in all."""
        if pages is None:
            return await self._cached_texts(file, [None], tenant, most)
        texts: list[str] = []
        for first in range(0, len(pages), _PAGES_A_JOB):
            if sum(map(len, texts)) <= most:
                texts += await self._cached_texts(file, pages[first : first + _PAGES_A_JOB], tenant, most)
        return texts

    async def _cached_texts(
        self, file: MediaFile, pages: Sequence[int | None], tenant: bytes, most: int
    ) -> list[str]:
        texts = {page: self._texts.peek((tenant, file.key, page)) for page in pages}
        if new := [page for page, text in texts.items() if text is None]:
            job = ReadText(tuple(page for page in new if page is not None) or None, most + 1)
            for page, text in zip(new, await self.run((tenant, file.key, job), job, file), strict=True):
                texts[page] = text
                if len(text) <= most:  # it is whole
                    self._texts.put((tenant, file.key, page), text)
        return [text or "" for text in texts.values()]

    async def is_plain(self, image: MediaFile, tenant: bytes) -> bool:
        """Whether it is a JPEG or PNG to which no orientation, transparency or colour profile applies."""
        if image.raster:
            return False
        if (key := (tenant, image.key)) not in self._plain:
            (self._plain[key],) = await self.workers.run(CheckPlain(), image)
        return self._plain[key]

    async def _header(self, content: Content, probe: Probe, tenant: bytes, is_new: bool) -> Header:
        """Read a header. The metrics count the look-up only if the file `is_new`, so each counts once."""
        if isinstance(content, FrameList):
            sizes = []
            for number, frame in enumerate(content.frames):
                with in_frame(number):
                    still = await self._header(frame, Probe("image"), tenant, is_new)
                    if isinstance(still, Document):
                        raise MediaError("is a document, but must be one picture")
                sizes.append(still.size if isinstance(still, Animation) else still)
            return replace(content.clip, size=sizes[0])
        if raster := content.raster:
            is_sideways = raster.orientation >= 5
            return Size(raster.width, raster.height) if is_sideways else Size(raster.height, raster.width)
        key = tenant, probe.kind, content.key
        if (header := self._headers.get(key) if is_new else self._headers.peek(key)) is None:
            (header,) = await self.run(key, probe, content)
            self._headers.put(key, header)
        return header


def _header_bytes(header: Header) -> int:
    return _HEADER_BYTES + (_KEY_BYTES * len(header.pages) if isinstance(header, Document) else 0)
