"""InternVL: an image is the grid of tiles closest to its aspect ratio, then one tile of the whole image."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from msgspec import Struct

from foveal.errors import bad_request
from foveal.inputs.tokenizer import Tokenizer
from foveal.media.content import Clip, Size
from foveal.media.item import Plan
from foveal.media.options import FLAG, Key, Stated, count_up_to, values_of
from foveal.media.transforms.processor import ModelSource
from foveal.media.transforms.views import Views
from foveal.models.families.base import Family, PlanBuilder, Planners, Settings
from foveal.models.families.frames import FrameSampling
from foveal.models.families.squares import (
    FrameOptions,
    SquarePlanner,
    SquareVideos,
    closest_grid,
    square_defaults,
)
from foveal.models.families.tensors import ItemTiles, Sliced, TilePacker, Values
from foveal_shared.config import Budget

_COUNTS = ("min_patches", "max_patches")
_MAX_TILES = 128


class _Options(Struct, frozen=True):
    views: Views
    min_tiles: int
    max_tiles: int


class _Packer(TilePacker):
    def sliced(self, items: Sequence[ItemTiles], values: Values) -> Sliced:
        sliced = super().sliced(items, values)
        sliced.tensors["image_token_id"] = np.array([items[0].plan.row_token], np.int64)
        return sliced


class _Images(SquarePlanner[Size, _Options]):
    packer = _Packer("image_num_patches")
    extra_keys: ClassVar[Mapping[str, Key]] = {
        "crop_to_patches": FLAG,
        **dict.fromkeys(_COUNTS, count_up_to(_MAX_TILES)),
    }

    def resolve(self, stated: Mapping[str, Stated]) -> _Options:
        given = values_of(stated)
        min_tiles, max_tiles = (given.get(name) or self._defaults[name] for name in _COUNTS)
        if min_tiles > max_tiles:
            param = next((stated[name].param for name in _COUNTS if name in stated), "min_patches")
            raise bad_request(param, f"leaves min_patches at {min_tiles}, above max_patches at {max_tiles}")
        max_tiles = self._tiles_within(given, max_tiles) if given.get("crop_to_patches", True) else 1
        return _Options(self._views(given), min(min_tiles, max_tiles), max_tiles)

    def plan(self, facts: Size, options: _Options) -> Plan:
        columns, rows = self._grid(facts, options)
        whole = [(self._square,)] if columns * rows > 1 else []
        views = options.views.taking((Size(rows * self._tile, columns * self._tile),), *whole)
        tiles = columns * rows + len(whole)
        text = f"{self._defaults['start']}{self._builder.row * tiles}{self._defaults['end']}"
        return self._builder.plan(text, [self._rows] * tiles, views, pixel_bytes=views.nbytes)

    def budget(self, options: _Options) -> Budget:
        return Budget((options.max_tiles + (options.max_tiles > 1)) * self._rows, self._rows)

    def _grid(self, size: Size, options: _Options) -> tuple[int, int]:
        counts = range(options.min_tiles, options.max_tiles + 1)
        grids = ((n, tiles // n) for tiles in counts for n in range(1, tiles + 1) if not tiles % n)
        return closest_grid(size, grids, self._tile)


class _MiddleSampling(FrameSampling, frozen=True):
    """Divides the clip into equal parts, and takes the middle frame of each."""

    def indices(self, total: int, count: int) -> Sequence[int]:
        return [(2 * number + 1) * total // (2 * count) for number in range(count)]


class _Videos(SquareVideos):
    extra_keys: ClassVar[Mapping[str, Key]] = {**SquareVideos.extra_keys, "initial_shift": FLAG}

    def sampling_kind(self, given: Mapping[str, Any]) -> type[FrameSampling]:
        return (
            _MiddleSampling if given.get("initial_shift", self._defaults["initial_shift"]) else FrameSampling
        )

    def plan(self, facts: Clip, options: FrameOptions) -> Plan:
        frames, views = options.sampling.choose(facts), options.views
        tile = f"{self._defaults['start']}{self._builder.row}{self._defaults['end']}"
        text = "\n".join(f"Frame{number + 1}: {tile}" for number in range(len(frames)))
        rows = [self._rows] * len(frames)
        return self._builder.plan(text, rows, views, frames=frames, pixel_bytes=views.nbytes * len(frames))

    def budget(self, options: FrameOptions) -> Budget:
        frames = options.sampling.frame_limit
        return Budget(frames * self._rows, self._rows, frames)


class InternVL(Family):
    @staticmethod
    def settings_of(processor: Any, config: Any) -> Settings:
        rows = processor.image_seq_length
        ends = {"start": processor.start_image_token, "end": processor.end_image_token}
        clips = square_defaults(processor.video_processor, config, rows, "fps", "num_frames", "initial_shift")
        values = {
            "image": {**square_defaults(processor.image_processor, config, rows, *_COUNTS), **ends},
            "video": {**clips, **ends},
        }
        return Settings({"image": processor.image_token, "video": processor.video_token}, values)

    def make_planners(self, values: Mapping[str, Any], tokenizer: Tokenizer, source: ModelSource) -> Planners:
        builder = PlanBuilder(tokenizer, self.placeholders["image"])
        return {"image": _Images(values["image"], builder), "video": _Videos(values["video"], builder)}
