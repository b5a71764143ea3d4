"""SmolVLM and SmolVLM2: their options, and the tokens of an image's tiles and of a clip's frames."""

import math
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
from msgspec import Struct
from num2words import num2words

from foveal.errors import bad_request
from foveal.inputs.tokenizer import Tokenizer
from foveal.media.content import Clip, Size
from foveal.media.item import MAX_UNITS, MediaError, Modality, Plan
from foveal.media.options import BUDGET_KEYS, FLAG, Stated, count_up_to, fixed, values_of
from foveal.media.transforms.processor import ModelSource
from foveal.media.transforms.resize import PIXEL_KEYS, Defaults, normalization, pixel_defaults, resizer
from foveal.media.transforms.tiling import Tiling
from foveal.models.families.base import Family, PlanBuilder, Planner, Planners, Settings
from foveal.models.families.frames import FRAME_KEYS, FrameSampling, check_frames
from foveal.models.families.tensors import PIXELS, ItemTiles, Tensors, TilePacker, Values
from foveal_shared.config import Budget

_MAX_EDGE = 4096
_ROW, _EDGE, _WHOLE = "<image>", "<fake_token_around_image>", "<global-img>"
_WHOLE_TILE = f"{_EDGE}{_WHOLE}{_ROW}{_EDGE}"


def _defaults_of(processor: Any, *names: str) -> Defaults:
    return {**pixel_defaults(processor, "do_resize", *names), "longest_edge": processor.size["longest_edge"]}


class _Tiles:
    """The tile size, options and tokens that images and clips share."""

    def __init__(self, tokenizer: Tokenizer, rows: int, tile: int) -> None:
        self.keys = {
            **BUDGET_KEYS,
            **PIXEL_KEYS,
            **dict.fromkeys(["size.longest_edge", "size.height", "size.width"], count_up_to(_MAX_EDGE)),
            "do_resize": FLAG,
            "do_pad": FLAG,  # tiles are all of one size, so it changes nothing
            "max_image_size.longest_edge": fixed(tile, "the tile size of the weights"),
        }
        self.rows, self._tile, self._builder = rows, tile, PlanBuilder(tokenizer, _ROW)

    def tiling(self, defaults: Defaults, stated: Mapping[str, Stated], split: bool) -> Tiling:
        given = values_of(stated)
        longest: int = min(defaults["longest_edge"], _MAX_EDGE)
        size: int | Size = given.get("size.longest_edge", longest)
        sides = [stated[name] for name in ("size.height", "size.width") if name in stated]
        if sides and "size.longest_edge" not in stated:
            if len(sides) == 1:
                raise bad_request(sides[0].param, "needs both height and width, or give longest_edge")
            size = Size(*(side.value for side in sides))
        mean, std = normalization(defaults, given)
        return Tiling(
            size=size if given.get("do_resize", defaults["do_resize"]) else None,
            tile=self._tile,
            split=split,
            resize=resizer(defaults, given),
            mean=mean,
            std=std,
        )

    def plan(self, text: str, tiling: Tiling, **rest: Any) -> Plan:
        count = text.count(_ROW)
        return self._builder.plan(
            text, [self.rows] * count, tiling, pixel_bytes=3 * self._tile**2 * count, **rest
        )


class _Packer(TilePacker):
    def whole(self, items: Sequence[ItemTiles], values: Values) -> Tensors:
        return {name: tiles[None] for name, tiles in self._tiles(items, values).items()}

    def nbytes(self, plans: Sequence[Plan], value_bytes: int) -> int:
        mask_bytes = sum(plan.pixel_bytes for plan in plans) // 3 * np.int64().itemsize
        return super().nbytes(plans, value_bytes) + mask_bytes

    def _tiles(self, items: Sequence[ItemTiles], values: Values) -> Tensors:
        tiles = super()._tiles(items, values)
        count, _, *sides = tiles[PIXELS].shape
        return tiles | {"pixel_attention_mask": np.ones((count, *sides), np.int64)}


class _ImageOptions(Struct, frozen=True):
    tiling: Tiling
    max_pixels: int | None


class _Images(Planner[Size, _ImageOptions]):
    packer = _Packer("num_patches")

    def __init__(self, defaults: Defaults, tiles: _Tiles) -> None:
        self.keys = tiles.keys | {"do_image_splitting": FLAG}
        self._defaults, self._tiles = defaults, tiles

    def resolve(self, stated: Mapping[str, Stated]) -> _ImageOptions:
        given = values_of(stated)
        split = bool(given.get("do_image_splitting", self._defaults["do_image_splitting"]))
        return _ImageOptions(self._tiles.tiling(self._defaults, stated, split), given.get("max_pixels"))

    def plan(self, facts: Size, options: _ImageOptions) -> Plan:
        tiling = options.tiling.within(options.max_pixels, facts) if options.max_pixels else options.tiling
        rows, columns = tiling.grid(facts)
        if rows * columns >= MAX_UNITS:
            raise MediaError(f"would be {rows * columns + 1} tiles, above the limit of {MAX_UNITS}")
        lines = [
            "".join(f"{_EDGE}<row_{row + 1}_col_{column + 1}>{_ROW}" for column in range(columns)) + "\n"
            for row in range(rows)
        ]
        return self._tiles.plan("".join(lines) + ("\n" if lines else "") + _WHOLE_TILE, tiling)

    def budget(self, options: _ImageOptions) -> Budget:
        """The budget of a square image, which has the most tiles."""
        tiling = options.tiling
        tiles = math.prod(tiling.grid(Size(_MAX_EDGE, _MAX_EDGE))) if tiling.size else MAX_UNITS - 1
        tiles = min(tiles, options.max_pixels // tiling.tile**2) if options.max_pixels else tiles
        return Budget(
            (min(tiles, MAX_UNITS - 1) + 1 if tiles > 1 else 1) * self._tiles.rows, self._tiles.rows
        )


class _Sampling(FrameSampling, frozen=True, kw_only=True):
    """The processor's rule, except that `num_frames` alone is an exact count and not a cap."""

    default_fps: float
    max_frames: int

    def choose(self, clip: Clip) -> tuple[int, ...]:
        count, first, last = self._frame_range(clip)
        check_frames(count)
        return tuple(np.unique(np.linspace(first, last, count, dtype=int)).tolist())

    def duration_of(self, clip: Clip) -> float:
        return clip.duration or clip.frames / self.rate_of(clip)

    def _frame_range(self, clip: Clip) -> tuple[int, int, int]:
        """The number of evenly spaced frames to take, the first and the last."""
        last = clip.frames - 1
        if not self.sample:
            return clip.frames, 0, last
        if clip.sampled:
            return min(self.num_frames or clip.frames, clip.frames), 0, last
        rate, duration = self.rate_of(clip), self.duration_of(clip)
        fps, limit = self.fps or self.default_fps, self.num_frames or self.max_frames
        count = limit if self._is_a_count else max(min(round(fps * duration), limit), 1)
        inner = int(rate), min(int(clip.frames - rate), last)  # without the first and the last second
        return (count, *inner) if duration - 2 > limit * fps and inner[0] < inner[1] else (count, 0, last)


class _ClipOptions(Struct, frozen=True):
    tiling: Tiling
    sampling: _Sampling


class _Videos(Planner[Clip, _ClipOptions]):
    """Each frame is one tile, so `size` and `max_pixels` do not change the token count."""

    def __init__(self, defaults: Defaults, tiles: _Tiles) -> None:
        self.keys = tiles.keys | FRAME_KEYS
        self._defaults, self._tiles = defaults, tiles

    def resolve(self, stated: Mapping[str, Stated]) -> _ClipOptions:
        defaults = self._defaults
        sampling = _Sampling.of(
            values_of(stated), default_fps=defaults["fps"] or 1, max_frames=defaults["num_frames"] or 64
        )
        return _ClipOptions(self._tiles.tiling(defaults, stated, split=False), sampling)

    def plan(self, facts: Clip, options: _ClipOptions) -> Plan:
        sampling = options.sampling
        frames = sampling.choose(facts)
        seconds = map(int, sampling.seconds_of(facts, frames))
        labels = [f"\nFrame from {second // 60:02d}:{second % 60:02d}:" for second in seconds]
        duration = timedelta(seconds=int(facts.whole_seconds or sampling.duration_of(facts)))
        intro = (
            f"You are provided the following series of {num2words(len(frames))} frames "
            f"from a {duration} [H:MM:SS] video.\n"
        )
        text = intro + "".join(label + _WHOLE_TILE for label in labels) + "\n\n"
        return self._tiles.plan(text, options.tiling, frames=frames)

    def budget(self, options: _ClipOptions) -> Budget:
        frames = options.sampling.frame_limit
        return Budget(frames * self._tiles.rows, self._tiles.rows, frames)


class SmolVLM(Family):
    @staticmethod
    def settings_of(processor: Any, config: Any) -> Settings:
        from transformers.models.smolvlm.processing_smolvlm import DEFAULT_CHAT_TEMPLATE

        images, videos = processor.image_processor, getattr(processor, "video_processor", None)
        values = {
            "rows": processor.image_seq_len,
            "tile": images.max_image_size["longest_edge"],
            "image": _defaults_of(images, "do_image_splitting"),
            "video": None if videos is None else _defaults_of(videos, "fps", "num_frames"),
        }
        return Settings({"image": _ROW, "video": "<video>"}, values, video_template=DEFAULT_CHAT_TEMPLATE)

    def make_planners(self, values: Mapping[str, Any], tokenizer: Tokenizer, source: ModelSource) -> Planners:
        images, videos = values["image"], values["video"]
        if images["do_resize"] and images["longest_edge"] > _MAX_EDGE:
            raise ValueError(f"size.longest_edge is {images['longest_edge']}, above the limit of {_MAX_EDGE}")
        tiles = _Tiles(tokenizer, values["rows"], values["tile"])
        planners: dict[Modality, Planner[Any, Any]] = {"image": _Images(images, tiles)}
        if videos is not None:
            planners["video"] = _Videos(videos, tiles)
        return planners
