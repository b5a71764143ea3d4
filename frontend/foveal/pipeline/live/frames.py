"""Read a connection's frames in turn. Each keeps the size and the tiles that it gets here."""

from typing import NamedTuple

from msgspec.structs import replace

from foveal.errors import bad_request
from foveal.media.content import Animation, Document, MediaFile, Region
from foveal.media.item import MediaPart
from foveal.pipeline.noise_filter import NoiseFilter
from foveal.pipeline.pipeline import Pipeline
from foveal.runtime.admission import Reservation


class Tile(NamedTuple):
    region: Region
    has_changed: bool


class Frame(NamedTuple):
    part: MediaPart
    tokens: int
    tiles: tuple[Tile, ...]  # none without `noise_tolerance`
    warning: str | None

    @property
    def is_unchanged(self) -> bool:
        return bool(self.tiles) and not any(tile.has_changed for tile in self.tiles)


class FrameReader:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._noise = pipeline, NoiseFilter(pipeline.threads)

    @property
    def nbytes(self) -> int:
        return self._noise.nbytes

    async def read(self, part: MediaPart, tenant: bytes, reservation: Reservation) -> Frame:
        """Raises `RequestError` for a file that is damaged or is not one picture."""
        planner = self._pipeline.planner
        (found,) = await planner.identify([part], tenant, reservation)
        _, content, header = found
        if isinstance(header, Document):
            raise bad_request(part.param, "has several pages, but a frame must be one picture")
        assert isinstance(content, MediaFile)
        warning = header.warning if isinstance(header, Animation) else None
        # It is planned as one image of several, so that later frames do not change its plan.
        found, _ = planner.adjust_for_counts([found.as_still()] * 2)
        limit = self._pipeline.pixel_limit([found])
        await limit.fit()
        plan = await limit.plan(found.part, found.header)
        item = planner.item(found, plan, tenant)
        reservation.share(item.key, plan.pixel_bytes)
        before = self._noise.kept
        await self._noise.apply(item, reservation)
        tiles: tuple[Tile, ...] = ()
        if part.noise_tolerance:
            regions = await self._noise.regions(item, reservation)
            changes = [not before[n:] or kept.key != before[n].key for n, kept in enumerate(self._noise.kept)]
            tiles = tuple(map(Tile, regions, changes))
        fixed = planner.with_budget(item.part, limit.pixels if plan.lowered else None)
        settled = replace(fixed, uuid=None, noise_tolerance=0, tile_sources=self._noise.kept)
        warning = plan.lowered or warning
        return Frame(settled, len(plan.tokens), tiles, warning and f"{part.param} {warning}")
