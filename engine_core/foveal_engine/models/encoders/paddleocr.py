"""PaddleOCR-VL's tower: SigLIP with rotary positions, at a picture's own size, and an MLP over each cell."""

from foveal_engine.models.base import ModelConfig
from foveal_engine.models.encoders import siglip
from foveal_engine.models.encoders.encoder import TunedEncoder
from foveal_engine.models.encoders.parts import Concatenate
from foveal_engine.models.encoders.patches import Patching
from foveal_engine.models.feed_forward import mlp
from foveal_engine.models.weights import Weights

_PROJECTOR_EPS = 1e-5


def load(weights: Weights, config: ModelConfig) -> TunedEncoder:
    vision, tower, projector = config.vision_config, siglip.find(weights), weights.holding("pre_norm.weight")
    return TunedEncoder(
        weights,
        config,
        Patching(vision.patch_size, vision.spatial_merge_size),
        embedding=[tower.linear(siglip.PATCHES)],
        positions=siglip.positions(tower, vision),
        layers=siglip.layers(tower, vision, rotates=True),
        merger=[
            tower.layer_norm("post_layernorm", vision.layer_norm_eps),
            projector.layer_norm("pre_norm", _PROJECTOR_EPS),
            Concatenate(vision.spatial_merge_size**2),
            *mlp(projector, "linear_1", "gelu", "linear_2"),
        ],
    )
