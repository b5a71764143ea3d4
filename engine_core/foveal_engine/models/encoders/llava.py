"""LLaVA's towers: CLIP or SigLIP up to some layer, and an MLP over each patch."""

from torch import Tensor

from foveal_engine.layers.activation import ACTIVATIONS
from foveal_engine.models.base import ModelConfig
from foveal_engine.models.encoders import siglip
from foveal_engine.models.encoders.parts import find_projector
from foveal_engine.models.feed_forward import mlp
from foveal_engine.models.towers.onevision import OneVisionTower
from foveal_engine.models.weights import Weights
from foveal_shared.messages import Pixels

_SIGLIP = "siglip_vision_model"
# The strategy that keeps all patches, and no class row.
_ONLY_PATCHES = {siglip.CLIP: "default", _SIGLIP: "full"}


def fits(config: ModelConfig) -> bool:
    vision, layer = config.vision_config, config.vision_feature_layer
    return (
        _ONLY_PATCHES.get(vision.model_type) == config.vision_feature_select_strategy
        and layer in range(-vision.num_hidden_layers - 1, vision.num_hidden_layers + 1)
        and siglip.fits(config)
        and config.projector_hidden_act in ACTIVATIONS
    )


def fits_onevision(config: ModelConfig) -> bool:
    return config.vision_config.model_type == _SIGLIP and fits(config)


class LlavaEncoder(siglip.SquareEncoder):
    def __init__(self, weights: Weights, config: ModelConfig) -> None:
        projector = find_projector(weights)
        count = config.vision_feature_layer % (config.vision_config.num_hidden_layers + 1)
        super().__init__(
            weights, config, count, mlp(projector, "linear_1", config.projector_hidden_act, "linear_2")
        )


class OneVisionEncoder(LlavaEncoder):
    """Its unit may be many tiles. Each is encoded by itself, and then they are put together."""

    def __init__(self, weights: Weights, config: ModelConfig) -> None:
        super().__init__(weights, config)
        self._tower = OneVisionTower(config)
        self._line_end = weights.holding("image_newline")["image_newline"]
        self._tile_rows: int = (config.vision_config.image_size // config.vision_config.patch_size) ** 2

    def flops(self, rows: int) -> float:
        """Estimate the tiles from the rows. An image whose rows are shrunk has more, and longer steps."""
        tiles = max(round(rows / self._tile_rows), 1) if rows > 1 else 0
        return tiles * super().flops(self._tile_rows)

    def _finish(self, pixels: Pixels, rows: Tensor) -> Tensor:
        return self._tower.assemble(pixels, rows, self._line_end)
