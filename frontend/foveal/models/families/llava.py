"""LLaVA-1.5: an image is one square crop of its centre, so no option changes its token count."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from foveal.errors import bad_request
from foveal.inputs.tokenizer import Tokenizer
from foveal.media.content import Size
from foveal.media.item import Plan
from foveal.media.options import FLAG, Stated, count_up_to, values_of
from foveal.media.transforms.processor import ModelSource
from foveal.media.transforms.views import View, Views, Window
from foveal.models.families.base import Family, PlanBuilder, Planners, Settings
from foveal.models.families.squares import SquarePlanner, square_defaults
from foveal.models.families.tensors import Packer, TilePacker
from foveal_shared.config import Budget

_SIDES = ("size.shortest_edge", "size.height", "size.width")
_FLAGS = ("do_resize", "do_center_crop", "do_pad")


class _Options(Struct, frozen=True):
    views: Views
    size: int | Size | None  # the size before the crop: the shorter edge, both edges, or None to keep it
    pad_with: tuple[float, ...] | float | None


class CroppedImages(SquarePlanner[Size, _Options]):
    packer: Packer | None = TilePacker(None)
    extra_keys = dict.fromkeys(_SIDES, count_up_to(4096)) | dict.fromkeys(_FLAGS, FLAG)

    def resolve(self, stated: Mapping[str, Stated]) -> _Options:
        given = values_of(stated)
        merged, sides = {**self._defaults, **given}, given if given.keys() & _SIDES else self._defaults
        shortest, height, width = (sides.get(name) for name in _SIDES)
        if not shortest and not (height and width):
            lone = stated["size.height" if height else "size.width"]
            raise bad_request(lone.param, "needs both height and width, or give shortest_edge")
        size = (shortest or Size(sides["size.height"], sides["size.width"])) if merged["do_resize"] else None
        pads = merged["do_pad"] and self._defaults["pads_to_a_square"]
        if not (merged["do_center_crop"] or size == self._square or (pads and size == self._tile)):
            param = next((stated[name].param for name in (*_FLAGS, *_SIDES) if name in stated), "size")
            raise bad_request(
                param, f"leaves an image uncropped, and the weights take only {self._tile}x{self._tile}"
            )
        mean = merged["image_mean"]
        return _Options(
            self._views(given), size, (tuple(mean) if isinstance(mean, list) else mean) if pads else None
        )

    def plan(self, facts: Size, options: _Options) -> Plan:
        view: View = ()
        if options.pad_with is not None:
            square = Window.square_around(facts, options.pad_with)
            view, facts = (square,), square.size
        if (size := options.size) is not None:
            if isinstance(size, int):
                shorter = min(facts.height, facts.width)
                size = Size(int(size * facts.height / shorter), int(size * facts.width / shorter))
            view, facts = (*view, size), size
        views = options.views.taking((*view, Window.centred(self._square, facts)))
        return self._builder.plan(self._builder.row, [self._rows], views, pixel_bytes=views.nbytes)

    def budget(self, options: _Options) -> Budget:
        return Budget(self._rows, self._rows)


def cropping_defaults(images: Any, config: Any, rows: int) -> dict[str, Any]:
    return {
        **square_defaults(images, config, rows, *_FLAGS),
        **{name: images.size.get(name.removeprefix("size.")) for name in _SIDES},
        "pads_to_a_square": hasattr(images, "pad_to_square"),
    }


class Llava(Family):
    @staticmethod
    def settings_of(processor: Any, config: Any) -> Settings:
        """The row count comes from the configuration, because older processor files leave it out."""
        images, vision = processor.image_processor, config.vision_config
        rows = (vision.image_size // vision.patch_size) ** 2 + (not vision.model_type.startswith("siglip"))
        rows -= config.vision_feature_select_strategy == "default"
        return Settings({"image": processor.image_token}, cropping_defaults(images, config, rows))

    def make_planners(self, values: Mapping[str, Any], tokenizer: Tokenizer, source: ModelSource) -> Planners:
        return {"image": CroppedImages(values, PlanBuilder(tokenizer, self.placeholders["image"]))}
