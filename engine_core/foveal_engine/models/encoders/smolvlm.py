"""SmolVLM's tower, for both generations: SigLIP, a pixel shuffle and a projection."""

from foveal_engine.models.base import ModelConfig
from foveal_engine.models.encoders import siglip
from foveal_engine.models.encoders.encoder import TunedEncoder
from foveal_engine.models.encoders.parts import Concatenate
from foveal_engine.models.encoders.patches import Patching
from foveal_engine.models.weights import Weights

_CONNECTOR = "connector.modality_projection.proj"


def load(weights: Weights, config: ModelConfig) -> TunedEncoder:
    vision, tower = config.vision_config, siglip.find(weights)
    return TunedEncoder(
        weights,
        config,
        Patching(vision.patch_size, config.scale_factor),
        embedding=[tower.linear(siglip.PATCHES)],
        positions=siglip.positions(tower, vision),
        layers=siglip.layers(tower, vision),
        merger=[
            tower.layer_norm("post_layernorm", vision.layer_norm_eps),
            Concatenate(config.scale_factor**2),
            weights.holding(f"{_CONNECTOR}.weight").linear(_CONNECTOR),
        ],
    )
