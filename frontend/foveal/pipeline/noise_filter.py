"""`noise_tolerance`: put an earlier picture's tile in the place of each that differs from it only by noise.

This changes the input before any unit is keyed, and depends on the pictures alone. So the answer is the exact
one for the pictures that result, whatever a cache holds.
"""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from foveal.errors import RequestError
from foveal.media.content import Picture, Region, Size
from foveal.media.noise import Cells, Sketch, has_changed
from foveal.media.units import Item
from foveal.runtime.admission import Reservation
from foveal_shared.fairness import FairThreads
from foveal_shared.keys import digest

_SKETCHES_AT_ONCE = 16


class _Tile(NamedTuple):
    size: Size  # of its picture
    region: Region
    cells: Cells


class NoiseFilter:
    """Follows one prompt's or one connection's pictures. A tile is compared with the last that was kept."""

    def __init__(self, threads: FairThreads) -> None:
        self._threads = threads
        self._scope: object = None  # what two pictures must share for their tiles to be comparable
        self._kept: list[Picture] = []  # for each tile, the picture in which it last changed
        self._cells: dict[int, _Tile] = {}  # of those tiles, once they have been needed

    @property
    def kept(self) -> tuple[Picture, ...]:
        return tuple(self._kept)

    @property
    def nbytes(self) -> int:
        files = {id(picture.file): picture.file.nbytes for picture in self._kept}
        return sum(files.values()) + sum(tile.cells.nbytes for tile in self._cells.values())

    async def apply(self, item: Item, reservation: Reservation) -> Item:
        """Return the item with its unchanged tiles replaced. Raises `RequestError` for a damaged file."""
        if item.part.modality == "audio":
            return item
        if self._scope != (scope := (item.tenant, item.plan.transform, item.plan.tile_rows)):
            self._scope, self._kept, self._cells = scope, [], {}
        sources: list[Picture] = []
        for first in range(0, len(item.pictures), _SKETCHES_AT_ONCE):
            batch, sketches = item.pictures[first : first + _SKETCHES_AT_ONCE], dict[bytes, Sketch]()
            with reservation.temporary_claims():
                for number in range(len(batch)):
                    await self._take(item, batch[number:], sketches, reservation)
                    sources += self._kept
        return item.with_tiles_of(sources)

    async def regions(self, item: Item, reservation: Reservation) -> list[Region]:
        """The part of the picture that each tile shows. `item` is the last that was applied."""
        try:
            await self._sketch(item, [], {}, reservation)
        except RequestError:
            self._kept, self._cells = [], {}  # or its damage would be blamed on every later picture
            raise
        return [tile.region for _, tile in sorted(self._cells.items())]

    async def _take(
        self, item: Item, pictures: Sequence[Picture], sketches: dict[bytes, Sketch], reservation: Reservation
    ) -> None:
        """Take the first picture. If it must be sketched, the others are too, in one pass over the file."""
        picture, tolerance, verdicts = pictures[0], item.part.noise_tolerance, item.processor.changes
        if not (self._kept and tolerance):
            self._kept, self._cells = [picture] * len(item.plan.tile_rows), {}
            return
        key = digest(picture.key, msgspec.msgpack.encode(tolerance), *(kept.key for kept in self._kept))
        if (changes := verdicts.get(key)) is None:
            await self._sketch(item, pictures, sketches, reservation)
            sketch = sketches[picture.key]
            changes = await self._threads.run(_compare, self._cells, sketch, tolerance, cost=len(sketch.data))
            verdicts.put(key, changes)
        for tile in (tile for tile, is_changed in enumerate(changes) if is_changed):
            self._kept[tile] = picture
            self._cells.pop(tile, None)
        self._keep_cells(sketches)

    async def _sketch(
        self, item: Item, pictures: Sequence[Picture], sketches: dict[bytes, Sketch], reservation: Reservation
    ) -> None:
        """Add the sketches of these pictures, and get the cells of every kept tile."""
        lacking = [kept for tile, kept in enumerate(self._kept) if tile not in self._cells]
        wanted = {picture.key: picture for picture in (*lacking, *pictures) if picture.key not in sketches}
        made = await replace(item, pictures=tuple(wanted.values())).sketch()
        reservation.hold(sum(len(sketch.data) for sketch in made))
        sketches.update(zip(wanted, made, strict=True))
        self._keep_cells(sketches)

    def _keep_cells(self, sketches: dict[bytes, Sketch]) -> None:
        for tile, kept in enumerate(self._kept):
            if tile not in self._cells and (sketch := sketches.get(kept.key)):
                self._cells[tile] = _Tile(sketch.size, sketch.regions[tile], sketch.cells(tile).copy())


def _compare(kept: dict[int, _Tile], sketch: Sketch, tolerance: float) -> tuple[bool, ...]:
    """Whether each tile has changed."""
    return tuple(
        size != sketch.size or has_changed(cells, sketch.cells(tile), tolerance)
        for tile, (size, _, cells) in sorted(kept.items())
    )
