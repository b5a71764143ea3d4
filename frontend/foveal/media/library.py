"""Identify and plan items, and make their units on demand. A repeat costs one hash.

Only what no engine can outdate is remembered: a file's facts, and the keys of a picture's units. Whether
a unit is cached is the engine's knowledge alone.
"""

import asyncio
from collections.abc import Collection, Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import cast

import msgspec
from cachetools import LRUCache

from foveal.backlog import MIB, Ticket
from foveal.families import AnyCutter
from foveal.families.base import Family
from foveal.media.content import Content, FrameList, Raster, Size
from foveal.media.item import Facts, Item, MediaError, MediaPart, Modality, Picture, blamed_on, in_frame
from foveal.media.jobs import Answer, Cut, Pieces, Probe, Probed
from foveal.media.names import Names
from foveal.media.sources import Sources
from foveal.media.workers import MediaWorkers
from foveal.tasks import SharedWork, gather_in_order
from foveal_shared.keys import ItemKey, digest
from foveal_shared.messages import Pixels, Unit

# A picture's keys spare work only while an engine holds its units, which take over a hundred times the bytes.
_MEMO_SHARE, _LEAST_MEMO_MB, _MOST_MEMO_MB = 1 / 128, 1, 32
_FILES_PER_MB = 1024
_FETCHES_AT_ONCE = 32  # for one request


class MediaLibrary:
    def __init__(
        self,
        model: str,
        family: Family | None,
        workers: MediaWorkers,
        sources: Sources,
        names: Names,
        cache_mb: float,
    ) -> None:
        """`cache_mb` is the size of the engine's caches."""
        memo_mb = min(max(int(cache_mb * _MEMO_SHARE), _LEAST_MEMO_MB), _MOST_MEMO_MB)
        self._model = model.encode(errors="surrogateescape")
        self._planners = family.planners if family else {}
        self._workers, self._sources, self._names = workers, sources, names
        self._facts: LRUCache[tuple[bytes, Modality, bytes], Facts] = LRUCache(memo_mb * _FILES_PER_MB)
        self._units: LRUCache[bytes, tuple[Unit, ...]] = LRUCache(memo_mb * MIB, _estimate_bytes)
        self._jobs: SharedWork[Answer] = SharedWork()

    async def identify(
        self, parts: Iterable[MediaPart], tenant: bytes, ticket: Ticket
    ) -> list[tuple[Content, Facts]]:
        """Read a request's parts, all at once, without decoding a pixel."""
        slots = asyncio.Semaphore(_FETCHES_AT_ONCE)

        def held(content: Content) -> Content:
            ticket.share(id(content), content.nbytes)  # equal bytes that were read twice are there twice
            return content

        async def load(part: MediaPart) -> Content:
            content = held(await self._sources.read(part.source, part.modality, tenant, slots))
            await self._probe(content, part.modality, tenant)  # a uuid names only what can be read
            return content

        async def identify(part: MediaPart) -> tuple[Content, Facts]:
            with blamed_on(part.param):
                content = held(await self._names.resolve(part, tenant, partial(load, part)))
                return content, await self._probe(content, part.modality, tenant)

        return await gather_in_order(map(identify, parts))

    def plan(self, part: MediaPart, content: Content, facts: Facts, tenant: bytes) -> Item:
        with blamed_on(part.param):
            plan = self._planners[part.modality].plan(facts, part.options)
        scope = digest(self._model, tenant, msgspec.msgpack.encode(plan.cutter))
        pictures = []
        for number in plan.frames:
            stored = content.frames[number] if isinstance(content, FrameList) else content
            frame = number if stored is content and part.modality == "video" else None
            pictures.append(Picture(digest(scope, stored.key, repr(frame).encode()), stored, frame))
        key = ItemKey(digest(*(picture.key for picture in pictures)))
        # The source can be as large as the content, which has taken its place.
        return Item(msgspec.structs.replace(part, source=None), key, tenant, tuple(pictures), plan)

    async def units(self, item: Item) -> tuple[tuple[Unit, ...], list[Pixels]]:
        """The item's units, with the pixels of those that had to be made to learn their keys."""
        known = [self._units.get(picture.key, ()) for picture in item.pictures]
        made = await self._cut(item, [place for place, units in enumerate(known) if not units])
        for place, pieces in made.items():
            known[place] = self._units[item.pictures[place].key] = tuple(piece.unit for piece in pieces)
        units = tuple(unit for units in known for unit in units)
        return units, [piece for pieces in made.values() for piece in pieces]

    async def pixels(self, item: Item, units: Sequence[Unit], wanted: Collection[Unit]) -> list[Pixels]:
        """Of those among the item's `units` that are wanted. Only their pictures are decoded."""
        places = {unit: n // item.units_per_picture for n, unit in enumerate(units) if unit in wanted}
        made = await self._cut(item, sorted(set(places.values())))
        pixels = {piece.unit: piece for pieces in made.values() for piece in pieces}
        with blamed_on(item.part.param):
            if not places.keys() <= pixels.keys():
                for picture in item.pictures:
                    self._units.pop(picture.key, None)
                raise MediaError("is damaged: it decodes differently each time")
        return [pixels[unit] for unit in places]

    async def _probe(self, content: Content, modality: Modality, tenant: bytes) -> Facts:
        if isinstance(content, FrameList):
            for number, frame in enumerate(content.frames):
                with in_frame(number):
                    await self._probe(frame, "image", tenant)
            return content.clip
        data, key = content.data, (tenant, modality, content.key)
        if isinstance(data, Raster):
            return Size(data.width, data.height) if data.orientation >= 5 else Size(data.height, data.width)
        if (facts := self._facts.get(key)) is None:
            probed = await self._jobs.run(key, lambda: self._workers.run(Probe(data, modality)))
            assert isinstance(probed, Probed)
            facts = self._facts[key] = probed.facts
        return facts

    async def _cut(self, item: Item, places: Sequence[int]) -> dict[int, tuple[Pixels, ...]]:
        """The frames of a file are one job, which passes over it once. Any other picture is its own job."""
        in_one_file = item.pictures[0].frame is not None
        groups = [places] if in_one_file and places else [[place] for place in places]
        with blamed_on(item.part.param):
            try:
                made = await gather_in_order(
                    (self._run_cut(item, group) for group in groups), self._workers.size
                )
            except MediaError:
                self._names.forget(item.part, item.tenant)
                raise
        return dict(zip(places, (pieces for pictures in made for pieces in pictures), strict=True))

    async def _run_cut(self, item: Item, places: Sequence[int]) -> tuple[tuple[Pixels, ...], ...]:
        pictures = [item.pictures[place] for place in places]
        frames = tuple(picture.frame for picture in pictures if picture.frame is not None)
        job = Cut(
            data=pictures[0].stored.data,
            cutter=cast(AnyCutter, item.plan.cutter),
            unit_rows=item.plan.unit_rows[: item.units_per_picture],
            scope=digest(self._model, item.tenant),
            frames=frames or None,
        )
        listed = item.part.modality == "video" and not frames
        with in_frame(item.plan.frames[places[0]]) if listed else nullcontext():
            pieces = await self._jobs.run(tuple(p.key for p in pictures), lambda: self._workers.run(job))
        assert isinstance(pieces, Pieces)
        return pieces.pictures


def _estimate_bytes(units: tuple[Unit, ...]) -> int:
    return 400 + 150 * len(units)
