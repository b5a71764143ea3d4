"""LFM2-VL: a small image keeps its shape as one unit, and a large one is a grid of tiles and a thumbnail."""

import functools
import math
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct
from msgspec.structs import replace

from foveal.errors import bad_request
from foveal.inputs.tokenizer import Tokenizer
from foveal.media.content import Size
from foveal.media.item import Plan
from foveal.media.options import BUDGET_KEYS, FLAG, Key, Stated, count_up_to, fixed, values_of
from foveal.media.transforms.processor import ModelSource
from foveal.media.transforms.resize import PIXEL_KEYS, Defaults, pixel_defaults
from foveal.media.transforms.views import Views
from foveal.models.families.base import Family, PlanBuilder, Planner, Planners, Settings
from foveal.models.families.squares import closest_grid
from foveal.models.families.tensors import PIXELS, ItemTiles, PaddedPacker, Sliced, Tensors, Values
from foveal_shared.config import Budget

_FIXED = ("tile_size", "encoder_patch_size", "downsample_factor")
_MARKED = "use_image_special_tokens"
# Each is a field of `_Options`.
_KEYS = {
    "do_image_splitting": FLAG,
    "use_thumbnail": FLAG,
    _MARKED: FLAG,
    **dict.fromkeys(("min_tiles", "max_tiles"), count_up_to(100)),
    **dict.fromkeys(("min_image_tokens", "max_image_tokens"), count_up_to(16384)),
    "max_pixels_tolerance": Key(Annotated[float, Meta(ge=0, le=1e6)], "a number from 0 to a million"),
}


class _Options(Struct, frozen=True):
    views: Views
    do_image_splitting: bool
    use_thumbnail: bool
    use_image_special_tokens: bool
    min_tiles: int
    max_tiles: int
    min_image_tokens: int  # of a whole image or a thumbnail
    max_image_tokens: int
    max_pixels_tolerance: float  # an image is split once it is this many times above `max_image_tokens`


class _Packer(PaddedPacker):
    def whole(self, items: Sequence[ItemTiles], values: Values) -> Tensors:
        pixels, shapes = self._padded(items, values)
        mask = (np.arange(pixels.shape[1]) < shapes.prod(1, keepdims=True)).astype(np.int64)
        return {PIXELS: pixels, "pixel_attention_mask": mask, "spatial_shapes": shapes}

    def sliced(self, items: Sequence[ItemTiles], values: Values) -> Sliced:
        tiles = dict(zip((PIXELS, "spatial_shapes"), self._padded(items, values), strict=True))
        return Sliced.of_tiles(tiles, "num_patches", items)


class _Images(Planner[Size, _Options]):
    def __init__(self, defaults: Defaults, builder: PlanBuilder) -> None:
        self._defaults, self._builder = defaults, builder
        self._tile: int = defaults["tile_size"]
        self._patch: int = defaults["encoder_patch_size"]
        self._cell: int = self._patch * defaults["downsample_factor"]
        self._tile_rows = (self._tile // self._cell) ** 2
        self.keys = {
            **BUDGET_KEYS,
            **PIXEL_KEYS,
            **_KEYS,
            **{name: fixed(defaults[name]) for name in _FIXED},
            **dict.fromkeys(("do_resize", "do_pad"), fixed(True)),
        }
        self.packer = _Packer(self._patch, defaults["downsample_factor"], [self._most_rows(self._merged({}))])

    def resolve(self, stated: Mapping[str, Stated]) -> _Options:
        given = values_of(stated)
        options = self._merged(given)
        least, most = options.min_tiles, options.max_tiles
        if options.do_image_splitting and least > most:
            param = next((stated[n].param for n in ("min_tiles", "max_tiles") if n in stated), "min_tiles")
            raise bad_request(param, f"leaves min_tiles at {least}, above max_tiles at {most}")
        return self._within(options, given["max_pixels"]) if "max_pixels" in given else options

    def plan(self, facts: Size, options: _Options) -> Plan:
        row, defaults, marked = self._builder.row, self._defaults, options.use_image_special_tokens
        down, across = self._cells(facts, options)
        whole = (Size(down * self._cell, across * self._cell),)
        columns, lines = self._grid(facts, options)
        if columns * lines == 1:
            views, marks, rows = options.views.taking(whole), [""], [down * across]
        else:
            grid, thumbnails = (Size(lines * self._tile, columns * self._tile),), int(options.use_thumbnail)
            views = options.views.taking(grid, *[whole] * thumbnails, tile=self._tile, untiled=thumbnails)
            places = product(range(1, lines + 1), range(1, columns + 1))
            marks = [f"<|img_row_{line}_col_{column}|>" for line, column in places]
            marks += [defaults["thumbnail"]] * thumbnails
            rows = [self._tile_rows] * (lines * columns) + [down * across] * thumbnails
        inner = "".join(mark + row for mark in marks)
        text = f"{defaults['start']}{inner}{defaults['end']}" if marked else row * len(rows)
        return self._builder.plan(text, rows, views, pixel_bytes=views.nbytes)

    def budget(self, options: _Options) -> Budget:
        unit = self._most_rows(options)
        if not options.do_image_splitting or options.max_tiles == 1:
            return Budget(unit, unit)
        return Budget(max(options.max_tiles * self._tile_rows + unit * options.use_thumbnail, unit), unit)

    def _merged(self, given: Mapping[str, Any]) -> _Options:
        values = {**self._defaults, **given}
        return _Options(Views.of(self._defaults, given), **{name: values[name] for name in _KEYS})

    def _within(self, options: _Options, pixels: int) -> _Options:
        """Apply `max_pixels` to the grid, and to a whole image. Below two tiles, nothing is split."""
        tiles, cells = max(pixels // self._tile**2, 1), max(pixels // self._cell**2, 1)
        return replace(
            options,
            do_image_splitting=options.do_image_splitting and tiles > 1,
            min_tiles=min(options.min_tiles, tiles),
            max_tiles=min(options.max_tiles, tiles),
            min_image_tokens=min(options.min_image_tokens, cells),
            max_image_tokens=min(options.max_image_tokens, cells),
        )

    def _most_rows(self, options: _Options) -> int:
        """The most rows of a unit. transformers pads every unit to these, and fails on a larger one."""
        return max(options.max_image_tokens, self._tile_rows * options.do_image_splitting)

    def _cells(self, size: Size, options: _Options) -> tuple[int, int]:
        """The height and width of a whole image or a thumbnail in cells, with the processor's rounding."""
        cell, sides, area = self._cell, (size.height, size.width), size.height * size.width
        least, most = options.min_image_tokens, options.max_image_tokens
        down, across = (max(round(side / cell), 1) for side in sides)
        if down * across > most:
            shrink = math.sqrt(area / (most * cell**2))
            down, across = (max(math.floor(side / shrink / cell), 1) for side in sides)
        elif down * across < least:
            growth = math.sqrt(least * cell**2 / area)
            down, across = (math.ceil(side * growth / cell) for side in sides)
        # Rounding takes a strip past the limit, or an image that has grown. Its longer side is squeezed.
        limit = self._most_rows(options)
        short = min(down, across, math.isqrt(limit))
        long = min(max(down, across), limit // short)
        if down * across <= limit:
            return down, across
        return (short, long) if down < across else (long, short)

    def _grid(self, size: Size, options: _Options) -> tuple[int, int]:
        """The columns and lines of tiles."""
        cell, sides = self._cell, (size.height, size.width)
        area = math.prod(max(round(side / cell) * cell, self._patch) for side in sides)
        is_large = area > options.max_image_tokens * cell**2 * options.max_pixels_tolerance
        if not (options.do_image_splitting and is_large):
            return 1, 1
        return closest_grid(size, _grids(options.min_tiles, options.max_tiles), self._tile)


@functools.lru_cache(64)
def _grids(least: int, most: int) -> list[tuple[int, int]]:
    """List the grids by their tiles. Their order settles a tie, and the processor takes it from a set."""
    counts = range(1, most + 1)
    grids = [grid for grid in product(counts, counts) if least <= math.prod(grid) <= most]
    return sorted(set(sorted(grids, key=lambda grid: max(*grid, least))), key=math.prod)  # noqa: C414


class Lfm2VL(Family):
    adds_special_tokens = False

    @staticmethod
    def settings_of(processor: Any, config: Any) -> Settings:
        values = {
            **pixel_defaults(processor.image_processor, *_FIXED, *_KEYS),
            **{name: getattr(processor, f"image_{name}_token") for name in ("start", "thumbnail", "end")},
            _MARKED: getattr(processor, _MARKED, True),
        }
        return Settings({"image": processor.image_token}, values)

    def make_planners(self, values: Mapping[str, Any], tokenizer: Tokenizer, source: ModelSource) -> Planners:
        return {"image": _Images(values, PlanBuilder(tokenizer, self.placeholders["image"]))}
