"""PaddleOCR-VL, a document reader. It sizes an image as Qwen2-VL does, and reads no video."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from foveal.inputs.tokenizer import Tokenizer
from foveal.media.transforms.processor import ModelSource
from foveal.media.transforms.resize import Defaults
from foveal.models.families.base import Family, PlanBuilder, Planners, Settings
from foveal.models.families.grids import GridImages, grid_defaults
from foveal.models.families.tensors import PIXELS, ItemTiles, PatchPacker, Sliced, Tensors, Values


class _Packer(PatchPacker):
    """Each patch is a small picture, and they run line by line over the whole image."""

    def __init__(self, patch: int) -> None:
        super().__init__("image", patch, merge=1, stack=1)
        self._patch_shape = 3, patch, patch

    def whole(self, items: Sequence[ItemTiles], values: Values) -> Tensors:
        tensors = super().whole(items, values)
        return tensors | {PIXELS: tensors[PIXELS].reshape(-1, *self._patch_shape)}

    def sliced(self, items: Sequence[ItemTiles], values: Values) -> Sliced:
        """vLLM wants an entry for each image. They are padded alike, and it reads each by its grid."""
        tensors = self.whole(items, values)
        counts = tensors["image_grid_thw"].prod(1)
        padded = np.zeros((len(items), counts.max(), *self._patch_shape), values.dtype)
        padded[np.arange(counts.max()) < counts[:, None]] = tensors[PIXELS]
        return Sliced(tensors | {PIXELS: padded}, tuple(tensors), {})


class _Images(GridImages):
    def __init__(self, defaults: Defaults, builder: PlanBuilder) -> None:
        super().__init__(defaults, builder)
        self.packer = _Packer(defaults["patch_size"])

    def thickened(self, height: int, width: int) -> tuple[int, int]:
        cell = self._cell
        if height < cell:
            height, width = cell, round(width * cell / height)
        if width < cell:
            height, width = round(height * cell / width), cell
        return height, width


class PaddleOCR(Family):
    @staticmethod
    def settings_of(processor: Any, config: Any) -> Settings:
        values = {"image": grid_defaults(processor.image_processor)}
        return Settings({"image": str(processor.image_token)}, values)

    def make_planners(self, values: Mapping[str, Any], tokenizer: Tokenizer, source: ModelSource) -> Planners:
        return {"image": _Images(values["image"], PlanBuilder(tokenizer, self.placeholders["image"]))}
