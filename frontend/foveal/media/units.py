"""A planned item, which makes its own units when a backend asks for them.

A transform makes tiles of each picture. Usually a tile is a unit, but Qwen's unit joins two frames' tiles.
"""

import asyncio
from collections.abc import Callable, Collection, Sequence
from typing import cast

from msgspec import Struct
from msgspec.structs import replace

from foveal.media.content import MediaFile
from foveal.media.item import MediaError, MediaPart, Plan, blamed_on, in_frame, in_page
from foveal.media.processor import MediaProcessor
from foveal.media.transforms import AnyTransform
from foveal.media.workers.jobs import Decode, Tiles
from foveal.runtime.tasks import gather_in_order
from foveal_shared.keys import ItemKey, UnitKey, digest
from foveal_shared.messages import Pixels, Unit


class Picture(Struct, frozen=True):
    """An image, a frame or a sound. Its key covers its content, its transform and the tenant."""

    key: bytes
    file: MediaFile
    frame: int | None = None  # its number, if `file` is a video


class Item(Struct, frozen=True):
    """One image, clip or sound, read and planned. It keeps its encoded bytes until the request ends."""

    part: MediaPart  # its source is the content that was read
    key: ItemKey
    tenant: bytes
    pictures: tuple[Picture, ...]
    plan: Plan
    processor: MediaProcessor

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
        each = len(self.plan.tile_rows)
        indices = {tile // each for number in numbers.values() for tile in self._tiles_of(number)}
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
        """Return the tiles of the pictures at these indices. A video file is decoded in one job."""

        async def run(group: Sequence[int]) -> list[Tiles]:
            pictures = [self.pictures[index] for index in group]
            file, frames = pictures[0].file, tuple(p.frame for p in pictures if p.frame is not None)
            transform, key = cast(AnyTransform, self.plan.transform), tuple(p.key for p in pictures)
            job = Decode(
                transform, self.plan.tile_rows, self.tenant, frames or None, file.raster, self.part.page
            )
            is_in_a_list = self.part.modality == "video" and not frames
            with in_frame(self.plan.frames[group[0]]) if is_in_a_list else in_page(self.part.page_index):
                return await self.processor.run(key, job, file, lambda n, tiles: on_picture(group[n], tiles))

        groups = [indices] if indices and self.pictures[0].frame is not None else [[n] for n in indices]
        with blamed_on(self.part.param):
            try:
                made = await gather_in_order(map(run, groups), self.processor.workers.size)
            except MediaError:
                self.processor.uuids.forget(self.part, self.tenant)
                raise
        return dict(zip(indices, (tiles for answers in made for tiles in answers), strict=True))

    async def _decode_units(
        self, indices: Sequence[int], on_early: Callable[[Pixels], None] | None = None
    ) -> tuple[dict[int, Tiles], list[Pixels]]:
        """Return these pictures' tiles, and the units that can be made of them."""
        each, arrived = len(self.plan.tile_rows), dict[int, Tiles]()
        units: dict[int, Pixels] = {}

        def take(index: int, tiles: Tiles) -> None:
            arrived[index] = tiles
            for number in dict.fromkeys((index * each + n) // self.plan.stack for n in range(each)):
                places = [divmod(tile, each) for tile in self._tiles_of(number)]
                if all(picture in arrived for picture, _ in places):
                    units[number] = _joined_pixels([arrived[picture][n] for picture, n in places])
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
        tiles = [known[n] if known else None for known in keys for n in range(len(plan.tile_rows))]
        groups = ([tiles[n] for n in self._tiles_of(u)] for u in range(len(plan.unit_rows) - len(closing)))
        units = [None if None in group else _joined_unit(list(filter(None, group))) for group in groups]
        return [*units, *(pixels.unit for pixels in closing)]

    def _tiles_of(self, unit: int) -> range:
        """A unit's tiles, numbered through all pictures. The last may have fewer, and a closing one none."""
        stack = self.plan.stack
        return range(len(self.pictures) * len(self.plan.tile_rows))[unit * stack : (unit + 1) * stack]

    def _closing_units(self) -> list[Pixels]:
        return [
            replace(pixels, unit=Unit(UnitKey(digest(self.tenant, pixels.unit.key)), pixels.unit.rows))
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
