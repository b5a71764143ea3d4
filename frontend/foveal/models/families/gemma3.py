"""Gemma 3: an image is one tile. With pan and scan, a long image is followed by crops along its length."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from msgspec import Meta, Struct

from foveal.inputs.tokenizer import Tokenizer
from foveal.media.content import Size
from foveal.media.item import Plan
from foveal.media.options import FLAG, Key, Stated, count_up_to, values_of
from foveal.media.transforms.processor import ModelSource
from foveal.media.transforms.views import Views, Window
from foveal.models.families.base import Family, PlanBuilder, Planners, Settings
from foveal.models.families.squares import SquarePlanner, square_defaults
from foveal.models.families.tensors import TilePacker
from foveal_shared.config import Budget

# Each option's default and type. transformers' processor uses these defaults, whatever the checkpoint says.
_PAN_AND_SCAN: dict[str, tuple[object, Key]] = {
    "do_pan_and_scan": (False, FLAG),
    "pan_and_scan_min_crop_size": (256, count_up_to(2**16)),
    "pan_and_scan_max_num_crops": (4, count_up_to(128)),
    "pan_and_scan_min_ratio_to_activate": (
        1.2,
        Key(Annotated[float, Meta(ge=0, le=1e6)], "a ratio from 0 to a million"),
    ),
}


class _Options(Struct, frozen=True):
    views: Views
    max_crops: int
    min_side: int
    min_ratio: float


class _Images(SquarePlanner[Size, _Options]):
    packer = TilePacker("num_patches")
    extra_keys: ClassVar[Mapping[str, Key]] = {name: key for name, (_, key) in _PAN_AND_SCAN.items()}

    def resolve(self, stated: Mapping[str, Stated]) -> _Options:
        given = values_of(stated)
        pans, side, crops, ratio = (given.get(name, default) for name, (default, _) in _PAN_AND_SCAN.items())
        within = self._tiles_within(given, crops)
        return _Options(self._views(given), within if pans and within >= min(crops, 2) else 0, side, ratio)

    def plan(self, facts: Size, options: _Options) -> Plan:
        crops = _crops(facts, options)
        views = options.views.taking((self._square,), *((crop, self._square) for crop in crops))
        text = one = f"\n\n{self._defaults['start']}{self._builder.row}{self._defaults['end']}\n\n"
        if crops:
            text = f"Here is the original image {one} and here are some crops to help you see better "
            text += " ".join([one] * len(crops))
        return self._builder.plan(text, [self._rows] * (1 + len(crops)), views, pixel_bytes=views.nbytes)

    def budget(self, options: _Options) -> Budget:
        return Budget((1 + options.max_crops) * self._rows, self._rows)


def _crops(size: Size, options: _Options) -> list[Window]:
    short, long = sorted((size.height, size.width))
    if not options.max_crops or long / short < options.min_ratio:
        return []
    count = min(max(min(long // options.min_side, int(long / short + 0.5)), 2), options.max_crops)
    step = math.ceil(long / count)
    if min(step, short) < options.min_side:
        return []
    extents = [(start, min(step, long - start)) for start in range(0, long, step)]
    if size.width >= size.height:
        return [Window(0, start, Size(short, length)) for start, length in extents]
    return [Window(start, 0, Size(length, short)) for start, length in extents]


class Gemma3(Family):
    @staticmethod
    def settings_of(processor: Any, config: Any) -> Settings:
        tokenizer = processor.tokenizer
        tokens = {"start": tokenizer.boi_token, "row": tokenizer.image_token, "end": tokenizer.eoi_token}
        values = {**square_defaults(processor.image_processor, config, config.mm_tokens_per_image), **tokens}
        return Settings({"image": tokens["start"]}, values, row_tokens=(tokens["row"],))

    def make_planners(self, values: Mapping[str, Any], tokenizer: Tokenizer, source: ModelSource) -> Planners:
        return {"image": _Images(values, PlanBuilder(tokenizer, values["row"]))}
