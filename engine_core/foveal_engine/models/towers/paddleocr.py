"""PaddleOCR-VL's tower, which takes single images, with their patches line by line."""

from torch import Tensor

from foveal_engine.models.base import ModelConfig
from foveal_engine.models.towers.grids import GridTower


class PaddleTower(GridTower):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config, frames=1)  # the published configuration says 2, which nothing reads

    def patches(self, picture: Tensor) -> Tensor:
        patch = self._patch
        lines = picture.reshape(3, -1, patch, picture.shape[-1] // patch, patch)
        return lines.permute(1, 3, 0, 2, 4).reshape(-1, 3, patch, patch)
