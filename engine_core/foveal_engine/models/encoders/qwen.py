"""Qwen's towers. Qwen2.5's attends in windows. Qwen3's, which Qwen3.5 shares, adds learned positions."""

import math
from collections.abc import Callable

from foveal_engine.layers import Norm, Rotate
from foveal_engine.layers.activation import ACTIVATIONS
from foveal_engine.layers.base import Branch
from foveal_engine.layers.rotary import PatchRotary
from foveal_engine.models.base import ModelConfig
from foveal_engine.models.encoders.encoder import Merger, TunedEncoder
from foveal_engine.models.encoders.parts import Concatenate, EncoderLayer, attention, equal_heads
from foveal_engine.models.encoders.patches import Patching
from foveal_engine.models.encoders.positions import LearnedPositions
from foveal_engine.models.feed_forward import gated_mlp, mlp
from foveal_engine.models.weights import Weights

_EPS = 1e-6
_PATCHES = "patch_embed.proj"


def fits(config: ModelConfig) -> bool:
    vision, deep = config.vision_config, _deep_layers(config.vision_config)
    return vision.hidden_act in ACTIVATIONS and deep == sorted({*deep} & {*range(vision.depth)})


def load_qwen2(weights: Weights, config: ModelConfig) -> TunedEncoder:
    vision, tower = config.vision_config, weights.holding(f"{_PATCHES}.weight")

    def feed_forward(tensors: Weights) -> Branch:
        return mlp(tensors, "fc1", vision.hidden_act, "fc2")

    return TunedEncoder(
        weights,
        config,
        _patching(vision),
        embedding=[tower.linear(_PATCHES)],
        layers=_layers(tower, vision, vision.embed_dim, Weights.layer_norm, feed_forward),
        merger=[tower.layer_norm("merger.ln_q", _EPS), *_projection(tower.under("merger.mlp"), vision)],
    )


def load_qwen2_5(weights: Weights, config: ModelConfig) -> TunedEncoder:
    vision, tower = config.vision_config, weights.holding(f"{_PATCHES}.weight")

    def feed_forward(tensors: Weights) -> Branch:
        return gated_mlp(tensors, vision.hidden_act)

    return TunedEncoder(
        weights,
        config,
        _patching(vision, window=vision.window_size // vision.spatial_merge_size // vision.patch_size),
        embedding=[tower.linear(_PATCHES)],
        layers=_layers(tower, vision, vision.hidden_size, Weights.rms_norm, feed_forward, has_windows=True),
        merger=[tower.rms_norm("merger.ln_q", _EPS), *_projection(tower.under("merger.mlp"), vision)],
    )


def load_qwen3(weights: Weights, config: ModelConfig) -> TunedEncoder:
    vision, tower = config.vision_config, weights.holding(f"{_PATCHES}.weight")
    cell = Concatenate(vision.spatial_merge_size**2)

    def feed_forward(tensors: Weights) -> Branch:
        return mlp(tensors, "linear_fc1", vision.hidden_act, "linear_fc2")

    def merger(tensors: Weights, is_deep: bool) -> Branch:
        norm = tensors.layer_norm("norm", _EPS)
        return [
            *((cell, norm) if is_deep else (norm, cell)),
            *mlp(tensors, "linear_fc1", "gelu", "linear_fc2"),
        ]

    side = math.isqrt(vision.num_position_embeddings)
    return TunedEncoder(
        weights,
        config,
        _patching(vision),
        embedding=[tower.linear(_PATCHES)],
        positions=LearnedPositions(tower["pos_embed.weight"], side, align_corners=True),
        layers=_layers(tower, vision, vision.hidden_size, Weights.layer_norm, feed_forward),
        merger=merger(tower.under("merger"), is_deep=False),
        deep=[
            Merger(layer + 1, merger(tower.under(f"deepstack_merger_list.{index}"), is_deep=True))
            for index, layer in enumerate(_deep_layers(vision))
        ],
    )


def _deep_layers(vision: ModelConfig) -> list[int]:
    return [*getattr(vision, "deepstack_visual_indexes", ())]


def _patching(vision: ModelConfig, window: int = 0) -> Patching:
    return Patching(vision.patch_size, vision.spatial_merge_size, vision.temporal_patch_size, window)


def _layers(
    tower: Weights,
    vision: ModelConfig,
    width: int,
    norm: Callable[[Weights, str, float], Norm],
    feed_forward: Callable[[Weights], Branch],
    has_windows: bool = False,
) -> list[EncoderLayer]:
    heads = equal_heads(width, vision.num_heads)
    rotate = Rotate(heads, PatchRotary(vision, heads.size, tower.placement.device))

    def layer(tensors: Weights, index: int) -> EncoderLayer:
        mix: Branch = [
            norm(tensors, "norm1", _EPS),
            tensors.linear("attn.qkv"),
            rotate,
            attention(heads, in_windows=has_windows and index not in vision.fullatt_block_indexes),
            tensors.linear("attn.proj"),
        ]
        return EncoderLayer(
            tensors, width, [mix, [norm(tensors, "norm2", _EPS), *feed_forward(tensors.under("mlp"))]]
        )

    return [layer(tower.under(f"blocks.{index}"), index) for index in range(vision.depth)]


def _projection(tensors: Weights, vision: ModelConfig) -> Branch:
    return [Concatenate(vision.spatial_merge_size**2), *mlp(tensors, "0", "gelu", "2")]
