"""Gemma 4's tower for pictures: layers like its decoder's, often clipped, and the mean of each cell."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from foveal_engine.layers import Activation, Clipped, HeadNorm, Heads, Norm, Rotate, TowerAttention
from foveal_engine.layers.activation import ACTIVATIONS
from foveal_engine.layers.base import Branch, ForwardContext, Operator
from foveal_engine.layers.clipped import Bounds
from foveal_engine.layers.rotary import PatchRotary
from foveal_engine.models.base import ModelConfig
from foveal_engine.models.encoders.encoder import TunedEncoder
from foveal_engine.models.encoders.parts import Average, EncoderLayer
from foveal_engine.models.encoders.patches import Patching
from foveal_engine.models.weights import Weights

_POSITIONS = "patch_embedder.position_embedding_table"
_ALL = slice(None)
_PROJECTION = "embed_vision.embedding_projection"


@dataclass(frozen=True)
class _Centre:
    """Take a pixel's values from between 0 and 1 to between -1 and 1."""

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        return x.sub(0.5).mul_(2)

    def width_after(self, width: int) -> int:
        return width


@dataclass(frozen=True)
class _Standardize:
    """Scale, shift and normalise a cell's mean. Until the norm, float16 would overflow."""

    bias: Tensor | float
    scale: Tensor | float
    eps: float

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        wide = (x.float() * x.shape[1] ** 0.5 - self.bias) * self.scale
        return torch.rms_norm(wide, wide.shape[1:], None, self.eps).to(x.dtype)

    def width_after(self, width: int) -> int:
        return width


def fits(config: ModelConfig) -> bool:
    vision = config.vision_config
    return bool(
        vision
        and vision.hidden_activation in ACTIVATIONS
        and vision.num_key_value_heads == vision.num_attention_heads
    )


def load(weights: Weights, config: ModelConfig) -> TunedEncoder:
    vision, tower = config.vision_config, weights.holding(_POSITIONS)
    heads = Heads(vision.num_attention_heads, vision.num_attention_heads, vision.head_dim)
    rotate = Rotate(heads, PatchRotary(vision, heads.size, weights.placement.device))
    across, down = tower.stored(_POSITIONS)
    bias, scale = (tower.floats("std_bias"), tower.floats("std_scale")) if vision.standardize else (0, 1)
    return TunedEncoder(
        weights,
        config,
        Patching(vision.patch_size, vision.pooling_kernel_size, channels_last=True),
        embedding=[_Centre(), tower.linear("patch_embedder.input_proj")],
        positions=lambda lines, columns, grid: across[columns].float() + down[lines],
        layers=[
            _layer(tower.under(f"encoder.layers.{i}"), vision, rotate)
            for i in range(vision.num_hidden_layers)
        ],
        merger=[
            Average(vision.pooling_kernel_size**2),
            _Standardize(bias, scale, vision.rms_norm_eps),
            weights.holding(f"{_PROJECTION}.weight").linear(_PROJECTION),
        ],
    )


def _layer(tensors: Weights, vision: ModelConfig, rotate: Rotate) -> EncoderLayer:
    heads, eps = rotate.heads, vision.rms_norm_eps
    # Each half of a head turns within itself, by the column and by the line. `Rotate` turns a head's halves
    # with one another, the line first. Queries and keys in that order give the same scores.
    order = torch.arange(heads.size).view(4, -1)[[2, 0, 3, 1]].flatten()
    indices = torch.arange(3 * heads.query * heads.size).view(3, heads.query, heads.size)
    in_order = torch.cat([indices[:2, :, order], indices[2:]]).flatten()

    def linear(*names: str, outputs: slice | Tensor = _ALL) -> Operator:
        joined = tensors.linear(*(f"{name}.linear" for name in names)).outputs(outputs)
        if not vision.use_clipped_linears:
            return joined
        size = joined.weight.shape[0] // len(names)
        parts = [joined.outputs(slice(index * size, (index + 1) * size)) for index in range(len(names))]
        bounds = [Bounds(*(float(tensors[f"{name}.{end}"]) for end in Bounds._fields)) for name in names]
        return Clipped(parts, bounds)

    def norm(name: str) -> Norm:
        return tensors.rms_norm(name, eps)

    query, key = (
        replace(each, weight=each.weight[order])
        for each in map(norm, ("self_attn.q_norm", "self_attn.k_norm"))
    )
    mix: Branch = [
        norm("input_layernorm"),
        linear("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", outputs=in_order),
        HeadNorm(heads, query, key, Norm(torch.ones_like(key.weight), None, eps)),
        rotate,
        TowerAttention(heads, scale=1),
        linear("self_attn.o_proj"),
        norm("post_attention_layernorm"),
    ]
    feed_forward: Branch = [
        norm("pre_feedforward_layernorm"),
        linear("mlp.gate_proj", "mlp.up_proj"),
        Activation(vision.hidden_activation, gated=True),
        linear("mlp.down_proj"),
        norm("post_feedforward_layernorm"),
    ]
    return EncoderLayer(tensors, vision.hidden_size, [mix, feed_forward])
