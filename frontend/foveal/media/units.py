"""A planned item, which makes its own units when a backend asks for them.

A transform makes tiles of each picture. Usually a tile is a unit, but Qwen's unit joins two frames' tiles.
With `noise_tolerance`, a frame may take some of its tiles from earlier pictures.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from itertools import chain
from typing import Any, cast

from msgspec import Struct
from msgspec.structs import replace

from foveal.media.content import Picture
from foveal.media.item import MediaError, MediaPart, Plan, blamed_on, in_frame, in_page
from foveal.media.noise import Sketch
from foveal.media.processor import MediaProcessor
from foveal.media.transforms import AnyTransform
from foveal.media.workers.jobs import Decode, Tiles
from foveal.runtime.tasks import gather_in_order
from foveal_shared.keys import ItemKey, UnitKey, digest
from foveal_shared.messages import Pixels, Unit


class Item(Struct, frozen=True):
    """One image, clip or sound, read and planned. It keeps its encoded bytes until the request ends."""

    part: MediaPart  # its source is the content that was read
    key: ItemKey
    tenant: bytes
    pictures: tuple[Picture, ...]
    plan: Plan
    processor: MediaProcessor
    # For each tile of each frame, the picture that it is cut from. Empty if each frame has its own.
    sources: tuple[int, ...] = ()
    tower_key: bytes = b""  # of an adapter that changes the tower; it is part of units' keys, but not tiles'

    def with_tiles_of(self, sources: Sequence[Picture]) -> "Item":
        """Return the item whose tiles, through all its frames, are cut from these pictures."""
        keys = [source.key for source in sources]
        if keys == [picture.key for picture in self.pictures for _ in self.plan.tile_rows]:
            return self
        pictures = {source.key: source for source in sources}
        indices = {key: index for index, key in enumerate(pictures)}
        return replace(
            self,
            key=ItemKey(digest(b"tiles", *keys)),
            pictures=tuple(pictures.values()),
            sources=tuple(indices[key] for key in keys),
        )

    def places(self, tiles: range | None = None) -> list[tuple[int, int]]:
        """For these tiles or all of them, the index of the picture and the tile's number in it."""
        each = len(self.plan.tile_rows)
        tiles = range(len(self.plan.frames) * each) if tiles is None else tiles
        return [(self.sources[tile] if self.sources else tile // each, tile % each) for tile in tiles]

    def known_units(self) -> list[Unit | None]:
        """The units whose keys are cached, with `None` for each that must be decoded first."""
        return self._units([self.processor.tile_keys.peek(picture.key) for picture in self.pictures])

    async def make_units(
        self, on_early: Callable[[Pixels], None] | None = None
    ) -> tuple[tuple[Unit, ...], list[Pixels]]:
        """Return the units, and the pixels of those that had to be decoded to learn their keys.

        `on_early` is given each unit that is complete while other pictures are still being decoded.
        """
        known = [self.processor.tile_keys.get(picture.key) for picture in self.pictures]
        tiles, pixels = await self._decode_units([n for n, keys in enumerate(known) if not keys], on_early)
        for index in tiles:
            known[index] = keys = tuple(tile.unit for tile in tiles[index])
            self.processor.tile_keys.put(self.pictures[index].key, keys)
        return tuple(filter(None, self._units(known))), pixels

    async def make_pixels(self, units: Sequence[Unit], wanted: Collection[Unit]) -> list[Pixels]:
        """Return the pixels of those of the item's `units` that are wanted, decoding only their pictures."""
        numbers = {unit: number for number, unit in enumerate(units) if unit in wanted}
        indices = {index for number in numbers.values() for index, _ in self._places_of(number)}
        made = {pixels.unit: pixels for pixels in (await self._decode_units(sorted(indices)))[1]}
        if not numbers.keys() <= made.keys():
            for picture in self.pictures:
                self.processor.tile_keys.drop(picture.key)
            with blamed_on(self.part.param):
                raise MediaError("is damaged: it decodes differently each time")
        return [made[unit] for unit in numbers]

    async def decode(
        self, indices: Sequence[int], on_picture: Callable[[int, Tiles], None] = lambda *_: None
    ) -> dict[int, Tiles]:
        """Return the tiles of the pictures at these indices."""
        return await self._run(indices, on_picture, only_sketch=False)

    async def sketch(self) -> list[Sketch]:
        indices = range(len(self.pictures))
        made = await self._run(indices, lambda *_: None, only_sketch=True)
        return [made[index] for index in indices]

    async def _run(
        self, indices: Sequence[int], on_picture: Callable[[int, Any], None], only_sketch: bool
    ) -> dict[int, Any]:
        """Decode these pictures, with one job for all the frames of a video file."""

        async def run(group: Sequence[int]) -> list[Any]:
            pictures = [self.pictures[index] for index in group]
            first, frames = pictures[0], tuple(p.frame for p in pictures if p.frame is not None)
            transform = cast(AnyTransform, self.plan.transform)
            key = only_sketch, *(p.key for p in pictures)
            place = frames or None, first.file.raster, first.page, first.start
            job = Decode(transform, self.plan.tile_rows, self.tenant, *place, only_sketch)
            page = first.page.index if first.page else None
            with in_page(page) if first.listed is None else in_frame(first.listed):
                return await self.processor.run(
                    key, job, first.file, lambda n, made: on_picture(group[n], made)
                )

        groups: defaultdict[bytes | int, list[int]] = defaultdict(list)
        for index in sorted(indices, key=lambda index: self.pictures[index].frame or 0):
            picture = self.pictures[index]
            groups[index if picture.frame is None else picture.file.key].append(index)
        with blamed_on(self.part.param):
            try:
                made = await gather_in_order(map(run, groups.values()), self.processor.workers.size)
            except MediaError:
                self.processor.uuids.forget(self.part, self.tenant)
                raise
        return dict(zip(chain(*groups.values()), chain(*made), strict=True))

    async def _decode_units(
        self, indices: Sequence[int], on_early: Callable[[Pixels], None] | None = None
    ) -> tuple[dict[int, Tiles], list[Pixels]]:
        """Return these pictures' tiles, and the units that can be made of them."""
        arrived: dict[int, Tiles] = {}
        units: dict[int, Pixels] = {}
        users = defaultdict[int, dict[int, None]](dict)  # the units that each picture has a tile in
        for tile, (index, _) in enumerate(self.places() if indices else ()):
            users[index][tile // self.plan.stack] = None

        def take(index: int, tiles: Tiles) -> None:
            arrived[index] = tiles
            for number in users[index]:
                places = self._places_of(number)
                if all(picture in arrived for picture, _ in places):
                    pixels = _joined_pixels([arrived[picture][n] for picture, n in places])
                    units[number] = replace(pixels, unit=self._adapted(pixels.unit))
                    if on_early and len(arrived) < len(indices):
                        on_early(units[number])

        made = await self.decode(indices, take)
        on_early = None
        for index, tiles in made.items():
            if arrived.get(index) is not tiles:  # another request started the job
                take(index, tiles)
                await asyncio.sleep(0)  # joining copies, and a whole clip would hold up other streams
        return made, [*units.values(), *self._closing_units()]

    def _units(self, keys: Sequence[Sequence[Unit] | None]) -> list[Unit | None]:
        """Join the keys of each picture's tiles, as far as they are known, into the units' keys."""
        plan, closing = self.plan, self._closing_units()
        tiles = [known[n] if (known := keys[index]) else None for index, n in self.places()]
        groups = (tiles[first : first + plan.stack] for first in range(0, len(tiles), plan.stack))
        units = [
            None if None in group else self._adapted(_joined_unit(list(filter(None, group))))
            for group in groups
        ]
        return [*units, *(pixels.unit for pixels in closing)]

    def _places_of(self, unit: int) -> list[tuple[int, int]]:
        """The places of a unit's tiles. The last unit may have fewer, and a closing one has none."""
        stack, tiles = self.plan.stack, range(len(self.plan.frames) * len(self.plan.tile_rows))
        return self.places(tiles[unit * stack : (unit + 1) * stack])

    def _adapted(self, unit: Unit) -> Unit:
        if not self.tower_key:
            return unit
        return Unit(UnitKey(digest(b"adapter", self.tower_key, unit.key)), unit.rows)

    def _closing_units(self) -> list[Pixels]:
        return [
            replace(
                pixels,
                unit=self._adapted(Unit(UnitKey(digest(self.tenant, pixels.unit.key)), pixels.unit.rows)),
            )
            for pixels in self.plan.closing
        ]


def _joined_unit(tiles: Sequence[Unit]) -> Unit:
    """The encoder repeats a tile that comes alone, so equal tiles make the same unit as one of them."""
    if len(set(tiles)) == 1:
        return tiles[0]
    return Unit(UnitKey(digest(*(tile.key for tile in tiles))), tiles[0].rows)


def _joined_pixels(tiles: Sequence[Pixels]) -> Pixels:
    first, unit = tiles[0], _joined_unit([tile.unit for tile in tiles])
    if unit == first.unit:
        return first
    data = memoryview(b"".join(tile.data for tile in tiles))
    return replace(first, unit=unit, shape=(len(tiles), *first.shape), data=data)
