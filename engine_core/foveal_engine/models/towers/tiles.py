"""Towers whose unit is one square of their own size."""

from torch import Tensor

from foveal_engine.kernels.device import Placement
from foveal_engine.models.base import ModelConfig, Module, Tower
from foveal_engine.models.inputs import black, normalize
from foveal_shared.messages import Pixels


def _side(size: int | list[int]) -> int:
    return size if isinstance(size, int) else size[0]


class _TileTower(Tower):
    def __init__(self, config: ModelConfig) -> None:
        side = _side(config.vision_config.image_size)
        patches = (side // _side(config.vision_config.patch_size)) ** 2
        self._shape, self._rows = (3, side, side), self._rows_of(config, patches)
        self.patches_per_row = patches / self._rows

    def _rows_of(self, config: ModelConfig, patches: int) -> int:
        return patches

    def rows_for(self, pixels: Pixels) -> int:
        if pixels.shape != self._shape:
            raise ValueError(f"the encoder takes tiles of shape {self._shape}, not {pixels.shape}")
        return self._rows

    def encode(self, model: Module, pixels: Pixels, placement: Placement) -> Tensor:
        out = model.get_image_features(normalize(pixels, placement)[None], return_dict=True)
        rows: Tensor = out.pooler_output[0]
        return rows

    def blank(self, rows: int) -> Pixels:
        return black(self._rows, self._shape)


class SmolVLMTower(_TileTower):
    def _rows_of(self, config: ModelConfig, patches: int) -> int:
        return int(patches // config.scale_factor**2)

    def encode(self, model: Module, pixels: Pixels, placement: Placement) -> Tensor:
        out = model.get_image_features(normalize(pixels, placement)[None, None], return_dict=True)
        rows: Tensor = out.pooler_output[0]
        return rows


class LlavaTower(_TileTower):
    def _rows_of(self, config: ModelConfig, patches: int) -> int:
        has_class_row = not config.vision_config.model_type.startswith("siglip")
        return patches + has_class_row - bool(config.vision_feature_select_strategy == "default")


class InternVLTower(_TileTower):
    def _rows_of(self, config: ModelConfig, patches: int) -> int:
        return int(patches * config.downsample_ratio**2)


class Gemma3Tower(_TileTower):
    both_ways = True

    def _rows_of(self, config: ModelConfig, patches: int) -> int:
        return int(config.mm_tokens_per_image)
