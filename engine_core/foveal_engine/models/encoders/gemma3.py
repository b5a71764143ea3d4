"""Gemma 3's tower: SigLIP, the mean of each cell, and a projection."""

import math

from foveal_engine.layers import Linear
from foveal_engine.layers.weight import FloatWeight
from foveal_engine.models.base import ModelConfig
from foveal_engine.models.encoders import siglip
from foveal_engine.models.encoders.encoder import TunedEncoder
from foveal_engine.models.encoders.parts import Average
from foveal_engine.models.encoders.patches import Patching
from foveal_engine.models.weights import Weights

_PROJECTION = "mm_input_projection_weight"


def fits(config: ModelConfig) -> bool:
    side = config.vision_config.image_size // config.vision_config.patch_size
    return siglip.fits(config) and side**2 == config.mm_tokens_per_image * _merge(config) ** 2


def load(weights: Weights, config: ModelConfig) -> TunedEncoder:
    vision, tower, projector = config.vision_config, siglip.find(weights), weights.holding(_PROJECTION)
    return TunedEncoder(
        weights,
        config,
        Patching(vision.patch_size, _merge(config)),
        embedding=[tower.linear(siglip.PATCHES)],
        positions=siglip.positions(tower, vision),
        layers=siglip.layers(tower, vision),
        merger=[
            tower.layer_norm("post_layernorm", vision.layer_norm_eps),
            Average(_merge(config) ** 2),
            projector.offset_norm("mm_soft_emb_norm", vision.layer_norm_eps),
            Linear(FloatWeight(projector.stored(_PROJECTION).T.contiguous()), name=_PROJECTION),
        ],
    )


def _merge(config: ModelConfig) -> int:
    side: int = config.vision_config.image_size // config.vision_config.patch_size
    return side // math.isqrt(config.mm_tokens_per_image)
