"""CLIP, SigLIP and SigLIP 2: a prompt is one text or one image, and an image counts as one token."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct

from foveal.inputs.tokenizer import Tokenizer
from foveal.media.content import Size
from foveal.media.item import Plan, Transform
from foveal.media.options import BUDGET_KEYS, Stated, count_up_to, fixed, values_of
from foveal.media.transforms.processor import ModelSource
from foveal.media.transforms.resize import PIXEL_KEYS, Defaults, pixel_defaults
from foveal.media.transforms.views import Views
from foveal.models.families.base import Family, PlanBuilder, Planner, Planners, Settings
from foveal.models.families.llava import CroppedImages, cropping_defaults
from foveal_shared.architecture import MOST_FLEXIBLE_PATCHES
from foveal_shared.config import Budget
from foveal_shared.messages import Grid, Span

_PRECISION = 1e-5  # of the scale that transformers searches for


class _OneRow(PlanBuilder):
    """The engine never reads the token, so any will do."""

    def __init__(self) -> None:
        self.row = ""

    def plan(
        self, text: str, rows: Sequence[int], transform: Transform, grids: Sequence[Grid] = (), **rest: Any
    ) -> Plan:
        return Plan((0,), (Span(0, 1, 0),), (1,), transform, **rest)


class _SquareImages(CroppedImages):
    packer = None


class _Options(Struct, frozen=True):
    views: Views
    patches: int


class _FlexibleImages(Planner[Size, _Options]):
    """NaFlex keeps a picture's shape, and scales it to fill a number of patches."""

    def __init__(self, defaults: Defaults) -> None:
        self._defaults, self._patch = defaults, int(defaults["patch_size"])
        self.keys = {
            **BUDGET_KEYS,
            **PIXEL_KEYS,
            "max_num_patches": count_up_to(MOST_FLEXIBLE_PATCHES),
            "patch_size": fixed(self._patch),
            "do_resize": fixed(True),
        }

    def resolve(self, stated: Mapping[str, Stated]) -> _Options:
        given = values_of(stated)
        bounds = [given.get("max_num_patches")]
        if "max_pixels" in given:
            bounds.append(max(given["max_pixels"] // self._patch**2, 1))
        patches = min(filter(None, bounds), default=self._defaults["max_num_patches"])
        return _Options(Views.of(self._defaults, given), min(patches, MOST_FLEXIBLE_PATCHES))

    def plan(self, facts: Size, options: _Options) -> Plan:
        def grid(scale: float) -> list[int]:
            return [max(math.ceil(side * scale / self._patch), 1) for side in (facts.height, facts.width)]

        low, high = _PRECISION / 10, 100.0
        while high - low >= _PRECISION:
            middle = (low + high) / 2
            low, high = (middle, high) if math.prod(grid(middle)) <= options.patches else (low, middle)
        views = options.views.taking((Size(*(side * self._patch for side in grid(low))),))
        return _OneRow().plan("", [1], views, pixel_bytes=views.nbytes)

    def budget(self, options: _Options) -> Budget:
        return Budget(1, 1)


class TwoTowers(Family):
    has_two_towers = True

    def __init__(self, settings: Settings, tokenizer: Tokenizer, source: ModelSource) -> None:
        super().__init__(settings, tokenizer, source)
        self._length, self._pad, self._end = (settings.values[name] for name in ("length", "pad", "end"))
        self._pads_left = settings.values["padding_side"] == "left"

    @staticmethod
    def settings_of(processor: Any, config: Any) -> Settings:
        images, tokenizer = processor.image_processor, processor.tokenizer
        if config.model_type == "siglip2":
            values = pixel_defaults(images, "patch_size", "max_num_patches")
        else:
            values = cropping_defaults(images, config, 1)
        pad = None if config.model_type == "clip" else tokenizer.pad_token_id
        text = {
            "length": config.text_config.max_position_embeddings,
            "pad": pad,
            "padding_side": tokenizer.padding_side,
            "end": tokenizer.eos_token_id,
        }
        return Settings({"image": "<image>"}, {**values, **text})

    def make_planners(self, values: Mapping[str, Any], tokenizer: Tokenizer, source: ModelSource) -> Planners:
        return {
            "image": _FlexibleImages(values)
            if "max_num_patches" in values
            else _SquareImages(values, _OneRow())
        }

    def as_trained(self, tokens: list[int]) -> list[int]:
        """The engine pools the last position: CLIP's first end token, or that of SigLIP's padded text."""
        if self._pad is None:
            return tokens[: tokens.index(self._end) + 1] if self._end in tokens else tokens
        padding = [self._pad] * (self._length - len(tokens))
        return padding + tokens if self._pads_left else tokens + padding
