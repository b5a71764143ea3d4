"""Qwen's and GLM's towers, whose unit is a whole image, or a pair of frames, at any size."""

import math

import torch
from torch import Tensor

from foveal_engine.kernels.device import Placement
from foveal_engine.models.base import ModelConfig, Module, Tower
from foveal_engine.models.inputs import black, normalize
from foveal_shared.messages import Pixels


class GridTower(Tower):
    """Attention never crosses from one pair of frames to the next, so a pair is encoded as an image is."""

    any_size = True
    has_grids = True

    def __init__(self, config: ModelConfig, frames: int | None = None) -> None:
        vision = config.vision_config
        self._patch: int = vision.patch_size
        self._merge: int = vision.spatial_merge_size
        self._frames: int = frames or vision.temporal_patch_size
        self._cell: int = self._patch * self._merge
        self.depth = len(getattr(vision, "deepstack_visual_indexes", ()))
        self.patches_per_row = self._merge**2

    def rows_for(self, pixels: Pixels) -> int:
        shape, cell = pixels.shape, self._cell
        if shape[:-2] not in ((3,), (self._frames, 3)) or any(side < 1 or side % cell for side in shape[-2:]):
            raise ValueError(
                f"the encoder takes 1 or {self._frames} pictures in cells of {cell}, not {shape}"
            )
        return shape[-2] // cell * (shape[-1] // cell)

    def encode(self, model: Module, pixels: Pixels, placement: Placement) -> Tensor:
        (height, width), patch = pixels.shape[-2:], self._patch
        patches = self.patches(normalize(pixels, placement))
        grid = torch.tensor([[1, height // patch, width // patch]], device=placement.device)
        out = model.get_image_features(patches, grid, return_dict=True)
        parts = [out.pooler_output, *(out.deepstack_features if self.depth else ())]
        return torch.cat([part if isinstance(part, Tensor) else part[0] for part in parts], 1)

    def patches(self, picture: Tensor) -> Tensor:
        """Cut an image or a unit's frames as the processor does: cell by cell, with a line for each patch."""
        (height, width), patch, merge = picture.shape[-2:], self._patch, self._merge
        frames = picture.expand(self._frames, 3, height, width)
        cells = frames.reshape(self._frames, 3, -1, merge, patch, width // self._cell, merge, patch)
        return cells.permute(2, 5, 3, 6, 1, 0, 4, 7).reshape(height * width // patch**2, -1)

    def blank(self, rows: int) -> Pixels:
        columns = math.isqrt(rows)
        lines = -(-rows // columns)
        return black(lines * columns, (3, lines * self._cell, columns * self._cell))
