"""Identify and plan items, and make their units on demand. A repeat costs one hash.

Only what no engine can outdate is remembered: a file's facts, and the keys of a picture's pieces. Whether
a unit is cached is the engine's knowledge alone.
"""

import asyncio
from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from typing import cast

import numpy as np
from cachetools import LRUCache
from msgspec.structs import replace
from numpy.typing import NDArray

from foveal.media.content import Content, FrameList, MediaFile, Raster, Size, UuidEntry
from foveal.media.item import Facts, Item, MediaError, MediaPart, Modality, blamed_on, in_frame
from foveal.media.sources.reader import SourceReader
from foveal.media.transforms import AnyTransform
from foveal.media.transforms.processor import Measured, Question
from foveal.media.transforms.spectrum import Waveform
from foveal.media.units import closing_units, joined_pixels, joined_unit, pieces_of
from foveal.media.uuids.cache import UuidCache
from foveal.media.workers.jobs import Answer, Cut, Examine, Examined, Measure, Pieces, Probe, Probed
from foveal.media.workers.pool import MediaWorkers
from foveal.runtime.admission import MIB, Reservation
from foveal.runtime.lru import Lru
from foveal.runtime.tasks import SharedWork, gather_in_order
from foveal_shared.messages import Pixels, Unit

# A picture's keys spare work only while an engine holds its units, which take over a hundred times the bytes.
_MEMO_SHARE, _LEAST_MEMO_MB, _MOST_MEMO_MB = 1 / 128, 1, 32
_FACTS_BYTES = 1024  # of one file, with the bookkeeping
_MEASURES, _EXAMINED = 256, 4096


class MediaProcessor:
    def __init__(
        self,
        workers: MediaWorkers,
        sources: SourceReader,
        names: UuidCache,
        cache_mb: float,
    ) -> None:
        """`cache_mb` is the size of the engine's caches."""
        memo_mb = min(max(int(cache_mb * _MEMO_SHARE), _LEAST_MEMO_MB), _MOST_MEMO_MB)
        self._workers, self._sources, self._uuids = workers, sources, names
        self._facts: Lru[tuple[bytes, Modality, bytes], Facts] = Lru(memo_mb * MIB, lambda _: _FACTS_BYTES)
        self._pieces: Lru[bytes, tuple[Unit, ...]] = Lru(memo_mb * MIB, _estimate_bytes)
        self.caches = {"headers": self._facts.use, "unit_keys": self._pieces.use, "uuids": names.use}
        self._measures: LRUCache[Question, Measured] = LRUCache(_MEASURES)
        self._plain: LRUCache[tuple[bytes, bytes], bool] = LRUCache(_EXAMINED)
        self._jobs: SharedWork[Answer] = SharedWork()

    async def read(
        self,
        part: MediaPart,
        tenant: bytes,
        reservation: Reservation,
        slots: asyncio.Semaphore,
        with_frame_size: bool,
    ) -> tuple[Content, Facts]:
        """Read a part's bytes and its header. `slots` limits how many files one request fetches at once."""

        def held(content: Content) -> Content:
            reservation.share(id(content), content.nbytes)  # equal bytes that were read twice are there twice
            return content

        async def load(kept: UuidEntry | None) -> UuidEntry:
            entry = await self._sources.read(part.source, part.modality, tenant, slots, kept)
            # A uuid names only what can be read.
            await self._probe(held(entry.content), part.modality, tenant, True, with_frame_size)
            return entry

        content = held(await self._uuids.resolve(part, tenant, load))
        return content, await self._probe(content, part.modality, tenant, False, with_frame_size)

    async def units(self, item: Item) -> tuple[tuple[Unit, ...], list[Pixels]]:
        """The item's units, with the pixels of those that had to be made to learn their keys."""
        known = [self._pieces.get(picture.key) or () for picture in item.pictures]
        made = await self.cut(item, [place for place, pieces in enumerate(known) if not pieces])
        for place, own in made.items():
            known[place] = tuple(piece.unit for piece in own)
            self._pieces.put(item.pictures[place].key, known[place])
        plan, pieces = item.plan, [piece for own in known for piece in own]
        closing = closing_units(plan, item.tenant)
        groups = (pieces_of(plan, number) for number in range(len(plan.unit_rows) - len(closing)))
        units = [joined_unit(pieces[group.start : group.stop]) for group in groups]
        return (*units, *(own.unit for own in closing)), await self._assemble(item, made)

    async def pixels(self, item: Item, units: Sequence[Unit], wanted: Collection[Unit]) -> list[Pixels]:
        """Of those among the item's `units` that are wanted. Only their pictures are decoded."""
        plan, numbers = item.plan, {unit: number for number, unit in enumerate(units) if unit in wanted}
        places = {piece // len(plan.tile_rows) for n in numbers.values() for piece in pieces_of(plan, n)}
        made = await self._assemble(item, await self.cut(item, sorted(places)))
        pixels = {own.unit: own for own in made}
        with blamed_on(item.part.param):
            if not numbers.keys() <= pixels.keys():
                for picture in item.pictures:
                    self._pieces.drop(picture.key)
                raise MediaError("is damaged: it decodes differently each time")
        return [pixels[unit] for unit in numbers]

    async def cut(self, item: Item, places: Sequence[int]) -> dict[int, tuple[Pixels, ...]]:
        """The pieces of the pictures at these places. A file's frames are one job, in one pass over it."""
        in_one_file = item.pictures[0].frame is not None
        groups = [places] if in_one_file and places else [[place] for place in places]
        with blamed_on(item.part.param):
            try:
                made = await gather_in_order(
                    (self._run_cut(item, group) for group in groups), self._workers.size
                )
            except MediaError:
                self._uuids.forget(item.part, item.tenant)
                raise
        return dict(zip(places, (pieces for pictures in made for pieces in pictures), strict=True))

    async def is_plain(self, image: Item) -> bool:
        """Whether it is a JPEG or PNG to which no orientation, transparency or colour profile applies."""
        stored = image.pictures[0].stored
        if not isinstance(stored.data, bytes):
            return False
        if (known := self._plain.get(key := (image.tenant, stored.key))) is None:
            with blamed_on(image.part.param):
                answer = await self._workers.run(Examine(stored.data))
            known = self._plain[key] = answer == Examined(is_plain=True)
        return known

    async def samples(self, sound: MediaFile, waveform: Waveform) -> NDArray[np.float32]:
        """Raises `MediaError`."""
        answer = await self._workers.run(Cut(sound.data, waveform, (0,), b""))
        assert isinstance(answer, Pieces)
        return np.frombuffer(answer.pictures[0][0].data, np.float32)

    async def _assemble(self, item: Item, made: Mapping[int, Sequence[Pixels]]) -> list[Pixels]:
        """The units of which every piece was made."""
        plan, each = item.plan, len(item.plan.tile_rows)
        pieces = {place * each + n: piece for place, own in made.items() for n, piece in enumerate(own)}
        units = closing_units(plan, item.tenant)
        for number in dict.fromkeys(piece // plan.stack for piece in pieces):
            if all(piece in pieces for piece in pieces_of(plan, number)):
                units.append(joined_pixels([pieces[piece] for piece in pieces_of(plan, number)]))
                if plan.stack > 1:
                    await asyncio.sleep(0)  # joining copies, and a whole clip would hold up other streams
        return units

    async def measure(self, question: Question) -> Measured:
        if (measured := self._measures.get(question)) is None:
            answer = await self._jobs.run(question, lambda: self._workers.run(Measure(question)))
            assert isinstance(answer, Measured)
            measured = self._measures[question] = answer
        return measured

    async def _probe(
        self, content: Content, modality: Modality, tenant: bytes, counts: bool, with_frame_size: bool = False
    ) -> Facts:
        """Only a file that has just been read `counts` as a look-up."""
        if isinstance(content, FrameList):
            sizes = []
            for number, frame in enumerate(content.frames):
                with in_frame(number):
                    sizes.append(await self._probe(frame, "image", tenant, counts))
            return replace(content.clip, size=sizes[0])
        data, key = content.data, (tenant, modality, content.key)
        if isinstance(data, Raster):
            return Size(data.width, data.height) if data.orientation >= 5 else Size(data.height, data.width)
        if (facts := self._facts.get(key) if counts else self._facts.peek(key)) is None:
            job = Probe(data, modality, with_frame_size)
            probed = await self._jobs.run(key, lambda: self._workers.run(job))
            assert isinstance(probed, Probed)
            self._facts.put(key, facts := probed.facts)
        return facts

    async def _run_cut(self, item: Item, places: Sequence[int]) -> tuple[tuple[Pixels, ...], ...]:
        pictures = [item.pictures[place] for place in places]
        frames = tuple(picture.frame for picture in pictures if picture.frame is not None)
        job = Cut(
            data=pictures[0].stored.data,
            transform=cast(AnyTransform, item.plan.transform),
            unit_rows=item.plan.tile_rows,
            tenant=item.tenant,
            frames=frames or None,
        )
        listed = item.part.modality == "video" and not frames
        with in_frame(item.plan.frames[places[0]]) if listed else nullcontext():
            pieces = await self._jobs.run(tuple(p.key for p in pictures), lambda: self._workers.run(job))
        assert isinstance(pieces, Pieces)
        return pieces.pictures


def _estimate_bytes(units: tuple[Unit, ...]) -> int:
    return 400 + 150 * len(units)
