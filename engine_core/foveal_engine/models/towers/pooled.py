"""The units of CLIP and SigLIP: a picture gives one row, which is its vector."""

import math

from foveal_engine.models.base import ModelConfig, Units
from foveal_engine.models.inputs import black
from foveal_shared.architecture import MOST_FLEXIBLE_PATCHES
from foveal_shared.messages import Pixels


class PooledUnits(Units):
    def __init__(self, config: ModelConfig) -> None:
        vision, self._is_flexible = config.vision_config, config.model_type == "siglip2"
        self._patch: int = vision.patch_size
        side = math.isqrt(vision.num_patches) * self._patch if self._is_flexible else vision.image_size
        self._shape = 3, side, side
        is_clip = config.model_type == "clip"
        self.vector_size = config.projection_dim if is_clip else vision.hidden_size

    def rows_for(self, pixels: Pixels) -> int:
        if pixels.shape == self._shape:
            return 1
        if not self._is_flexible:
            raise ValueError(f"the encoder takes pictures of shape {self._shape}, not {pixels.shape}")
        has_whole_patches = not any(side % self._patch for side in pixels.shape[1:])
        patches = math.prod(pixels.shape[1:]) // self._patch**2
        is_picture = len(pixels.shape) == 3 and pixels.shape[0] == 3
        if not (is_picture and has_whole_patches and 0 < patches <= MOST_FLEXIBLE_PATCHES):
            limit = f"{MOST_FLEXIBLE_PATCHES} whole patches of {self._patch} pixels"
            raise ValueError(f"the encoder takes up to {limit}, not the shape {pixels.shape}")
        return 1

    def blank(self, rows: int) -> Pixels:
        return black(1, self._shape)
