"""PaddleOCR-VL's tower."""

from foveal_engine.models.towers.grids import GridTower


class PaddleTower(GridTower):
    """Its unit is a whole image, at any size."""
