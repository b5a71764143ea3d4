"""LFM2-VL's tower: SigLIP 2 at a picture's own size, a pixel shuffle and an MLP."""

import math

from foveal_engine.layers.activation import ACTIVATIONS
from foveal_engine.models.base import ModelConfig
from foveal_engine.models.encoders import siglip
from foveal_engine.models.encoders.encoder import TunedEncoder
from foveal_engine.models.encoders.parts import Concatenate, find_projector
from foveal_engine.models.encoders.patches import Patching
from foveal_engine.models.encoders.positions import LearnedPositions
from foveal_engine.models.feed_forward import mlp
from foveal_engine.models.weights import Weights

_PROJECTOR_EPS = 1e-5


def fits(config: ModelConfig) -> bool:
    is_siglip2 = config.vision_config.model_type == "siglip2_vision_model"
    return is_siglip2 and siglip.fits(config) and config.projector_hidden_act in ACTIVATIONS


def load(weights: Weights, config: ModelConfig) -> TunedEncoder:
    vision, tower = config.vision_config, siglip.find(weights)
    projector = find_projector(weights)
    return TunedEncoder(
        weights,
        config,
        Patching(vision.patch_size, config.downsample_factor, channels_last=True),
        embedding=[tower.linear(siglip.PATCHES)],
        positions=LearnedPositions(tower[siglip.POSITIONS], math.isqrt(vision.num_patches), antialias=True),
        layers=siglip.layers(tower, vision),
        merger=[
            tower.layer_norm("post_layernorm", vision.layer_norm_eps),
            Concatenate(config.downsample_factor**2),
            *([projector.layer_norm("layer_norm", _PROJECTOR_EPS)] if config.projector_use_layernorm else []),
            *mlp(projector, "linear_1", config.projector_hidden_act, "linear_2"),
        ],
    )
