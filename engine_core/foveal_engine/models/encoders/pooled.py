"""The vision towers of CLIP and SigLIP, which pool a picture into one vector: its unit's only row."""

import math

import torch
from torch import Tensor

from foveal_engine.layers.base import Branch
from foveal_engine.models.base import ModelConfig
from foveal_engine.models.encoders import siglip
from foveal_engine.models.encoders.encoder import TunedEncoder, UnitPass
from foveal_engine.models.encoders.parts import Chain
from foveal_engine.models.encoders.patches import Patching
from foveal_engine.models.encoders.positions import LearnedPositions
from foveal_engine.models.feed_forward import mlp
from foveal_engine.models.weights import Weights


def fits(config: ModelConfig) -> bool:
    return siglip.fits(config) and getattr(config.vision_config, "vision_use_head", True)


class _PooledEncoder(TunedEncoder):
    _patches: int  # of a picture, or of a usual one

    def flops(self, rows: int) -> float:
        return super().flops(self._patches)


class ClipEncoder(_PooledEncoder, siglip.SquareEncoder):
    """The vector is a projection of the class row."""

    def __init__(self, weights: Weights, config: ModelConfig) -> None:
        super().__init__(weights, config)
        vision, tower = config.vision_config, siglip.find(weights)
        self._patches = (vision.image_size // vision.patch_size) ** 2
        end: Branch = [
            tower.layer_norm("post_layernorm", vision.layer_norm_eps),
            weights.linear("visual_projection"),
        ]
        self._end = Chain(weights, vision.hidden_size, end)

    def _results(self, unit: UnitPass) -> list[Tensor]:
        return [self._end(unit.hidden[-1:], unit.adapters).to(self._placement.dtype)]


class SiglipEncoder(_PooledEncoder):
    """A learned query attends to the patches, and an MLP follows. SigLIP 2's NaFlex takes any grid."""

    def __init__(self, weights: Weights, config: ModelConfig) -> None:
        vision, tower = config.vision_config, siglip.find(weights)
        is_flexible = config.model_type == "siglip2"
        width, eps, head = vision.hidden_size, vision.layer_norm_eps, tower.under("head")
        self._patches = vision.num_patches if is_flexible else (vision.image_size // vision.patch_size) ** 2
        super().__init__(
            weights,
            config,
            Patching(vision.patch_size, channels_last=is_flexible),
            embedding=[tower.linear(siglip.PATCHES)],
            positions=LearnedPositions(tower[siglip.POSITIONS], math.isqrt(self._patches), antialias=True),
            layers=siglip.layers(tower, vision),
        )
        self._last_norm = tower.layer_norm("post_layernorm", eps)
        # With one query, the keys' map folds into it, and the values' map can follow the weighted sum.
        shape = 3, vision.num_attention_heads, -1
        queries, keys, values = head.floats("attention.in_proj_weight").view(*shape, width)
        query_bias, _, value_bias = head.floats("attention.in_proj_bias").view(shape)
        query = queries @ head.floats("probe").flatten() + query_bias
        self._probes = torch.einsum("hs,hsw->hw", query, keys) * query.shape[1] ** -0.5
        self._values, self._value_bias = values.clone(), value_bias
        self._output = head.product("attention.out_proj")
        rest = [head.layer_norm("layernorm", eps), *mlp(head, "mlp.fc1", vision.hidden_act, "mlp.fc2")]
        self._mlp = Chain(weights, width, rest)

    def _results(self, unit: UnitPass) -> list[Tensor]:
        patches = self._last_norm(unit.hidden).float().unflatten(0, (len(unit.pixels), -1))
        mixed = (self._probes @ patches.mT).softmax(2) @ patches
        values = torch.einsum("uhw,hsw->uhs", mixed, self._values) + self._value_bias
        pooled = self._output(values.flatten(1).to(self._dtype))
        vectors = (pooled + self._mlp(pooled, unit.adapters)).to(self._placement.dtype)
        return [vector.clone() for vector in vectors.split(1)]
