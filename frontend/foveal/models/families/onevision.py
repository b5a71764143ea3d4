"""LLaVA-OneVision. A prompt's only image becomes an overview and a grid of tiles, which are one unit."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from msgspec import Meta, Struct
from msgspec.structs import replace

from foveal.errors import bad_request
from foveal.inputs.tokenizer import Tokenizer
from foveal.media.content import Clip, Size
from foveal.media.item import Plan
from foveal.media.options import FLAG, Key, Stated, values_of
from foveal.media.transforms.processor import ModelSource
from foveal.media.transforms.views import Views, Window
from foveal.models.families.base import Family, PlanBuilder, Planners, Settings
from foveal.models.families.squares import FrameOptions, SquarePlanner, SquareVideos, square_defaults
from foveal_shared.config import Budget
from foveal_shared.keys import UnitKey
from foveal_shared.messages import Pixels, Unit

_PINPOINTS = "image_grid_pinpoints"
_MAX_PINPOINTS, _MAX_EDGE = 256, 4096
_LEEWAY = 1.1  # the model shrinks an image only once its sides exceed the limit by this factor
_FRAME_FORM = (1,)
_LINE_END = Pixels(Unit(UnitKey(b"line end"), 1), (3, 1, 1), (0.0,) * 3, (1.0,) * 3, memoryview(bytes(3)))


class _Options(Struct, frozen=True):
    views: Views
    canvases: tuple[Size, ...]  # empty if the prompt has several images


class _Images(SquarePlanner[Size, _Options]):
    extra_keys: ClassVar[Mapping[str, Key]] = {
        _PINPOINTS: Key(
            Annotated[list[list[int]], Meta(min_length=1, max_length=_MAX_PINPOINTS)],
            f"a list of up to {_MAX_PINPOINTS} pairs of a height and a width",
        ),
        "do_pad": FLAG,
    }

    def resolve(self, stated: Mapping[str, Stated]) -> _Options:
        given, tile = values_of(stated), self._tile
        for pair in given.get(_PINPOINTS, ()):
            if len(pair) != 2 or any(side % tile or not 0 < side <= _MAX_EDGE for side in pair):
                problem = f"must hold pairs of multiples of {tile} up to {_MAX_EDGE}"
                raise bad_request(stated[_PINPOINTS].param, problem)
        canvases = given.get(_PINPOINTS) or self._defaults[_PINPOINTS]
        limit = max(given.get("max_pixels", math.inf), min(map(math.prod, canvases)))
        return _Options(
            self._views(given), tuple(Size(*pair) for pair in canvases if math.prod(pair) <= limit)
        )

    def for_item_count(self, options: _Options, count: int) -> _Options:
        return options if count == 1 else replace(options, canvases=())

    def plan(self, facts: Size, options: _Options) -> Plan:
        if not options.canvases:
            square = Window.square_around(facts, self._defaults["image_mean"])
            views, rows = options.views.taking((square, self._square)), self._rows + 1
        else:
            canvas = max(options.canvases, key=lambda canvas: _fitness(canvas, facts))
            inside, grid = _inside(canvas, facts), (canvas.height // self._tile, canvas.width // self._tile)
            kept = self._unpadded(grid, facts)
            height, width = self._shrunk(*kept)
            tiles = (inside, Window.centred(canvas, inside))
            views = options.views.taking(
                (self._square,), tiles, together=True, form=(*grid, *kept, height, width)
            )
            rows = self._rows + height * (width + 1)  # a learned row ends each line
        return self._builder.plan(self._builder.row, [rows], views, pixel_bytes=views.nbytes)

    def budget(self, options: _Options) -> Budget:
        """Padding is removed, so the largest image is the one just too small to be shrunk."""
        side, unshrunk = math.isqrt(self._rows), _LEEWAY**2 * self._defaults["max_tiles"] * self._rows
        sizes = [
            (canvas.height // self._tile * side, canvas.width // self._tile * side)
            for canvas in options.canvases
        ]
        rows = self._rows + max(int(min(height * width, unshrunk)) + height for height, width in sizes)
        return Budget(rows, rows)

    def _unpadded(self, grid: tuple[int, int], picture: Size) -> tuple[int, int]:
        """The grid's height and width in patches, without the padding around the picture."""
        height, width = (tiles * math.isqrt(self._rows) for tiles in grid)
        if picture.width / picture.height > width / height:
            return height - (height - int(round(picture.height * (width / picture.width), 7))) // 2 * 2, width
        return height, width - (width - int(round(picture.width * (height / picture.height), 7))) // 2 * 2

    def _shrunk(self, height: int, width: int) -> tuple[int, int]:
        ratio = math.sqrt(height * width / (self._defaults["max_tiles"] * self._rows))
        return (int(height // ratio), int(width // ratio)) if ratio > _LEEWAY else (height, width)


def _fitness(canvas: Size, picture: Size) -> tuple[int, int]:
    """Rank a canvas: by the picture's pixels that it keeps, and then by smaller area."""
    scale = min(canvas.width / picture.width, canvas.height / picture.height)
    kept = min(int(picture.width * scale) * int(picture.height * scale), picture.width * picture.height)
    return kept, -canvas.width * canvas.height


def _inside(canvas: Size, picture: Size) -> Size:
    across, down = canvas.width / picture.width, canvas.height / picture.height
    if across < down:
        return Size(min(math.ceil(picture.height * across), canvas.height), canvas.width)
    return Size(canvas.height, min(math.ceil(picture.width * down), canvas.width))


class _Videos(SquareVideos):
    def plan(self, facts: Clip, options: FrameOptions) -> Plan:
        frames, views = options.sampling.choose(facts), replace(options.views, form=_FRAME_FORM)
        rows = [self._rows] * len(frames) + [_LINE_END.unit.rows]
        rest = {"frames": frames, "closing": (_LINE_END,), "pixel_bytes": views.nbytes * len(frames)}
        return self._builder.plan(self._builder.row * len(rows), rows, views, (), **rest)

    def budget(self, options: FrameOptions) -> Budget:
        frames = options.sampling.frame_limit
        return Budget(frames * self._rows + _LINE_END.unit.rows, self._rows, frames)


class OneVision(Family):
    @staticmethod
    def settings_of(processor: Any, config: Any) -> Settings:
        if config.vision_feature_select_strategy != "full":
            raise ValueError("vision_feature_select_strategy must be full in a llava_onevision model")
        side = config.vision_config.image_size // config.vision_config.patch_size
        tile_limit = {"max_tiles": int(config.vision_aspect_ratio.removeprefix("anyres_max_"))}
        pooled = math.ceil(side / 2) ** 2
        values = {
            "image": {
                **square_defaults(processor.image_processor, config, side**2, _PINPOINTS),
                **tile_limit,
            },
            "video": square_defaults(processor.video_processor, config, pooled, "fps", "num_frames"),
        }
        return Settings({"image": processor.image_token, "video": processor.video_token}, values)

    def make_planners(self, values: Mapping[str, Any], tokenizer: Tokenizer, source: ModelSource) -> Planners:
        return {
            "image": _Images(values["image"], PlanBuilder(tokenizer, self.placeholders["image"])),
            "video": _Videos(values["video"], PlanBuilder(tokenizer, self.placeholders["video"])),
        }
