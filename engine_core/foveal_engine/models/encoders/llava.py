"""LLaVA's towers: CLIP or SigLIP up to some layer, and an MLP over each patch."""

from torch import Tensor

from foveal_engine.layers.activation import ACTIVATIONS
from foveal_engine.models.base import ModelConfig
from foveal_engine.models.encoders import siglip
from foveal_engine.models.encoders.encoder import TunedEncoder
from foveal_engine.models.encoders.parts import mlp
from foveal_engine.models.encoders.patches import Patching
from foveal_engine.models.encoders.positions import LearnedPositions
from foveal_engine.models.towers.onevision import OneVisionTower
from foveal_engine.models.weights import Weights
from foveal_shared.messages import Pixels

_CLIP, _SIGLIP = "clip_vision_model", "siglip_vision_model"
_ONLY_PATCHES = {_CLIP: "default", _SIGLIP: "full"}  # the strategy that keeps all patches, and no class row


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


class LlavaEncoder(TunedEncoder):
    def __init__(self, weights: Weights, config: ModelConfig) -> None:
        vision, tower = config.vision_config, siglip.find(weights)
        projector = weights.holding("multi_modal_projector.linear_1.weight").under("multi_modal_projector")
        table, norm, class_row = tower[siglip.POSITIONS], None, None
        if vision.model_type == _CLIP:
            norm, class_row, table = siglip.clip_start(tower, vision)
        super().__init__(
            weights,
            config,
            Patching(vision.patch_size),
            embedding=[tower.linear(siglip.PATCHES)],
            positions=LearnedPositions(table, vision.image_size // vision.patch_size),
            norm=norm,
            class_row=class_row,
            layers=siglip.layers(tower, vision, config.vision_feature_layer % (vision.num_hidden_layers + 1)),
            merger=mlp(projector, "linear_1", config.projector_hidden_act, "linear_2"),
        )


class OneVisionEncoder(LlavaEncoder):
    """Its unit may be many tiles. Each is encoded by itself, and then they are put together."""

    def __init__(self, weights: Weights, config: ModelConfig) -> None:
        super().__init__(weights, config)
        self._tower = OneVisionTower(config)
        self._line_end = weights.holding("image_newline")["image_newline"]
        self._tile_rows: int = (config.vision_config.image_size // config.vision_config.patch_size) ** 2

    def flops(self, rows: int) -> float:
        """It counts too few tiles for an image whose rows are shrunk, so that one takes longer steps."""
        tiles = max(round(rows / self._tile_rows), 1) if rows > 1 else 0
        return tiles * super().flops(self._tile_rows)

    def _finish(self, pixels: Pixels, rows: Tensor) -> Tensor:
        return self._tower.assemble(pixels, rows, self._line_end)
