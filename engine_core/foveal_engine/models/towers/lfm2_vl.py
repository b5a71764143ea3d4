"""LFM2-VL's tower. A unit is a tile, a thumbnail or a whole small image, and all are encoded alike."""

import torch
from torch import Tensor

from foveal_engine.kernels.device import Placement
from foveal_engine.models.base import ModelConfig, Module
from foveal_engine.models.towers.patches import PatchTower
from foveal_shared.messages import Pixels


class Lfm2Tower(PatchTower):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config.vision_config.patch_size, config.downsample_factor)

    def encode(self, model: Module, pixels: Pixels, placement: Placement) -> Tensor:
        patches = self._patches(pixels, placement)
        grid = torch.tensor([patches.shape[:2]], device=placement.device)
        out = model.get_image_features(patches.flatten(0, 1)[None], grid, None, return_dict=True)
        rows: Tensor = out.pooler_output[0]
        return rows
