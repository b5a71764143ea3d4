"""Planning for Qwen, GLM and PaddleOCR: a picture keeps its shape on a grid of cells, one row each."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from msgspec import Struct
from msgspec.structs import replace

from foveal.media.content import Clip, Size
from foveal.media.item import MAX_PIXELS, MediaError, Modality, Plan
from foveal.media.options import BUDGET_KEYS, FLAG, Key, Stated, count_up_to, fixed, values_of
from foveal.media.transforms.resize import PIXEL_KEYS, Defaults, pixel_defaults
from foveal.media.transforms.views import Views
from foveal.models.families.base import Facts, Options, PlanBuilder, Planner
from foveal.models.families.frames import FRAME_KEYS, FrameSampling
from foveal.models.families.resolution import OwnResolution
from foveal.models.families.tensors import PatchPacker
from foveal_shared.config import Budget
from foveal_shared.messages import Grid

_MAX_ASPECT = 200
_FIXED = ("patch_size", "merge_size", "temporal_patch_size")


def grid_defaults(processor: Any, *names: str) -> Defaults:
    bounds = {f"size.{edge}": processor.size[edge] for edge in ("shortest_edge", "longest_edge")}
    return {**pixel_defaults(processor, "do_resize", *_FIXED, *names), **bounds}


class Bounds(Struct, frozen=True):
    """Limits on the total pixels of `frames` pictures."""

    least: int
    most: int
    frames: int = 1


class Cells(Struct, frozen=True):
    """The resolved options of images and frames. `least` and `most` are the processor's `size`, in pixels."""

    views: Views
    resize: bool
    least: int
    most: int


class _GridPlanner(Planner[Facts, Options]):
    modality: ClassVar[Modality]
    # Whether the processor first enlarges a picture that is thinner than one cell.
    grows_thin_pictures: ClassVar[bool] = False

    def __init__(self, defaults: Defaults, builder: PlanBuilder) -> None:
        self.keys: dict[str, Key] = {
            **BUDGET_KEYS,
            **PIXEL_KEYS,
            **{name: fixed(defaults[name]) for name in _FIXED},
            **dict.fromkeys(["min_pixels", "size.shortest_edge"], count_up_to(MAX_PIXELS)),
            "size.longest_edge": BUDGET_KEYS["max_pixels"],
            "do_resize": FLAG,
        }
        self._defaults, self._builder = defaults, builder
        self._cell: int = defaults["patch_size"] * defaults["merge_size"]
        self._stack: int = defaults["temporal_patch_size"]
        self.packer = PatchPacker(self.modality, *(defaults[name] for name in _FIXED))

    def thickened(self, height: int, width: int) -> tuple[int, int]:
        """The size that the processor takes a picture to have, if it is thinner than one cell."""
        if not self.grows_thin_pictures:
            return height, width
        scale = self._cell / min(height, width)
        return int(height * scale), int(width * scale)

    def _cells(self, given: Mapping[str, Any], copies: int | None = 1) -> Cells:
        """Resolve the size. `size` bounds `copies` pictures, or a clip if None; `max_pixels` bounds one."""
        bounds = {}
        for name, edge, pick in (("min_pixels", "shortest_edge", max), ("max_pixels", "longest_edge", min)):
            stated = [given.get(f"size.{edge}"), copies and given.get(name, 0) * copies]
            bounds[name] = pick(filter(None, stated), default=self._defaults[f"size.{edge}"])
        resize = given.get("do_resize", self._defaults["do_resize"])
        return Cells(Views.of(self._defaults, given), resize, bounds["min_pixels"], bounds["max_pixels"])

    def _fit(self, size: Size, cells: Cells, bounds: Bounds) -> tuple[Views, int, int]:
        """Return the transform, embedding rows and grid columns, with the processor's float rounding."""
        cell, sides = self._cell, [size.height, size.width]
        if not cells.resize:
            if any(side % cell for side in sides):
                raise MediaError(
                    f"is {size.width}x{size.height}; without do_resize, both must divide by {cell}"
                )
            grid = [side // cell for side in sides]
        else:
            if min(sides) < cell:
                sides = list(self.thickened(*sides))
            if max(sides) / min(sides) > _MAX_ASPECT:
                raise MediaError(
                    f"is {size.width}x{size.height}; this model takes shapes up to {_MAX_ASPECT}:1"
                )
            grid, area = [round(side / cell) for side in sides], bounds.frames * math.prod(sides)
            rounded = bounds.frames * math.prod(grid) * cell**2
            if rounded > bounds.most:
                grid = [max(math.floor(side / math.sqrt(area / bounds.most) / cell), 1) for side in sides]
            elif rounded < bounds.least:
                grid = [math.ceil(side * math.sqrt(bounds.least / area) / cell) for side in sides]
        return cells.views.taking((Size(grid[0] * cell, grid[1] * cell),)), math.prod(grid), grid[1]

    def _max_rows(self, cells: Cells, bounds: Bounds) -> int:
        """The most rows of any picture. Rounding takes thin ones past `most`, and small ones past `least`."""
        largest = MAX_PIXELS // self._cell**2
        if not cells.resize:
            return largest
        least, most = (
            min(bound // bounds.frames, MAX_PIXELS) / self._cell**2 for bound in (bounds.least, bounds.most)
        )
        grown = (math.sqrt(least * _MAX_ASPECT) + 1) * (math.sqrt(least / _MAX_ASPECT) + 1)
        return min(int(max(most, math.sqrt(most * _MAX_ASPECT), grown)), largest)


class GridImages(_GridPlanner[Size, Cells], OwnResolution[Cells]):
    modality = "image"
    counts_both_copies: ClassVar[bool] = False  # the encoder sees an image as a pair of equal frames

    def resolve(self, stated: Mapping[str, Stated]) -> Cells:
        return self._cells(values_of(stated), self._copies)

    def plan(self, facts: Size, options: Cells) -> Plan:
        views, rows, columns = self._fit(facts, options, self._bounds(options))
        return self._builder.plan(self._builder.row, [rows], views, [Grid(columns)], pixel_bytes=views.nbytes)

    def budget(self, options: Cells) -> Budget:
        rows = self._max_rows(options, self._bounds(options))
        return Budget(rows, rows)

    def within(self, options: Cells, pixels: int) -> Cells:
        return replace(options, most=min(options.most, max(pixels * self._copies, options.least)))

    def _bounds(self, cells: Cells) -> Bounds:
        return Bounds(cells.least, cells.most, self._copies)

    @property
    def _copies(self) -> int:
        return self._stack if self.counts_both_copies else 1


class ClipOptions(Struct, frozen=True):
    cells: Cells
    sampling: FrameSampling
    # The limits on one frame, in families where `size` limits the whole clip.
    min_pixels: int | None = None
    max_pixels: int | None = None
    max_video_tokens: int | None = None  # with `cap_pixels_per_frame`


class GridVideos(_GridPlanner[Clip, ClipOptions]):
    """A unit is a pair of frames. Here `size` bounds the whole clip, and `max_pixels` one frame."""

    modality = "video"
    needs_frame_size = True
    grows_thin_pictures = True
    extra_keys: ClassVar[Mapping[str, Key]] = {}

    def __init__(self, defaults: Defaults, builder: PlanBuilder) -> None:
        super().__init__(defaults, builder)
        self.keys |= {**FRAME_KEYS, **self.extra_keys}

    def plan(self, facts: Clip, options: ClipOptions) -> Plan:
        assert facts.size is not None
        frames = options.sampling.choose(facts)
        views, rows, columns = self._fit(facts.size, options.cells, self.bounds(options, len(frames)))
        text, grids = self.write(facts, options.sampling, frames, columns)
        rest = {"frames": frames, "stack": self._stack, "pixel_bytes": views.nbytes * len(frames)}
        seconds = self.unit_seconds(facts, options.sampling, frames)
        return self._builder.plan(text, [rows] * len(grids), views, grids, unit_seconds=seconds, **rest)

    def budget(self, options: ClipOptions) -> Budget:
        limit = options.sampling.frame_limit
        rows = {n: self._max_rows(options.cells, self.bounds(options, n)) for n in range(1, limit + 1)}
        tokens = max(math.ceil(frames / self._stack) * each for frames, each in rows.items())
        return Budget(tokens, max(rows.values()), limit)

    def bounds(self, options: ClipOptions, frames: int) -> Bounds:
        padded = math.ceil(frames / self._stack) * self._stack
        least = options.min_pixels * padded if options.min_pixels else options.cells.least
        most = min(options.cells.most, (options.max_pixels or options.cells.most) * padded)
        return Bounds(least, most, padded)

    def write(
        self, clip: Clip, sampling: FrameSampling, frames: Sequence[int], columns: int
    ) -> tuple[str, list[Grid]]:
        """Return the clip's text, and the grid of each unit."""
        seconds = sampling.seconds_of(clip, frames)
        pairs = [seconds[first : first + self._stack] for first in range(0, len(frames), self._stack)]
        return "".join(self.write_unit(pair[0], pair[-1]) for pair in pairs), [Grid(columns)] * len(pairs)

    def unit_seconds(self, clip: Clip, sampling: FrameSampling, frames: Sequence[int]) -> float | None:
        return None

    def write_unit(self, start: float, end: float) -> str:
        return self._builder.row
