"""SmolVLM's tuned encoder, for both generations: a SigLIP tower, a pixel shuffle and a projection."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from foveal_engine.layers import Activation, Heads, TowerAttention
from foveal_engine.layers.activation import ACTIVATIONS
from foveal_engine.layers.base import Branch, ForwardContext, Layer
from foveal_engine.models.base import ModelConfig
from foveal_engine.models.inputs import normalize
from foveal_engine.models.weights import Weights

_TOWER = "model.vision_model"


def fits(config: ModelConfig) -> bool:
    """Whether this file can run the configuration. If not, transformers' own tower does."""
    return config.vision_config.hidden_act in ACTIVATIONS


def _layer(tensors: Weights, vision: ModelConfig) -> Layer:
    count, eps = vision.num_attention_heads, vision.layer_norm_eps
    heads = Heads(count, count, vision.hidden_size // count)
    attention: Branch = [
        tensors.layer_norm("layer_norm1", eps),
        tensors.linear("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        TowerAttention(heads, heads.size**-0.5),
        tensors.linear("self_attn.out_proj"),
    ]
    mlp: Branch = [
        tensors.layer_norm("layer_norm2", eps),
        tensors.linear("mlp.fc1"),
        Activation(vision.hidden_act),
        tensors.linear("mlp.fc2"),
    ]
    return tensors.layer(vision.hidden_size, [attention, mlp])


class SmolVLMEncoder:
    """A stage is one layer. The first also embeds the patches, and the last also projects the rows."""

    shares_passes = True

    def __init__(self, weights: Weights, config: ModelConfig) -> None:
        vision = config.vision_config
        count = vision.num_hidden_layers
        self._placement, self._inner_dtype = weights.placement, weights.builder.dtype
        self._patch, self._shuffle = vision.patch_size, config.scale_factor
        self._side = vision.image_size // vision.patch_size
        # The patch convolution's stride is its size, so it is a linear layer over cut-up pixels.
        self._patches = weights.product(f"{_TOWER}.embeddings.patch_embedding")
        self._positions = weights[f"{_TOWER}.embeddings.position_embedding.weight"]
        self._layers = [_layer(weights.under(f"{_TOWER}.encoder.layers.{i}"), vision) for i in range(count)]
        self._norm = weights.layer_norm(f"{_TOWER}.post_layernorm", vision.layer_norm_eps)
        self._project = weights.product("model.connector.modality_projection.proj")
        width, patches = vision.hidden_size, self._side**2
        per_patch = 4 * width * (2 * width + vision.intermediate_size + patches) * count
        self._row_flops: float = per_patch * self._shuffle**2

    def flops(self, rows: int) -> float:
        return rows * self._row_flops

    def stages(self, rows: int) -> int:
        return len(self._layers)

    def run(
        self, values: Sequence[Any], start: float, stop: float, progress: Callable[[], None]
    ) -> list[Any]:
        if start:
            hidden = values[0]
        else:
            tiles = torch.stack([normalize(pixels, self._placement) for pixels in values])
            hidden = self._embed(tiles.to(self._inner_dtype))
        for layer in self._layers[round(start * len(self._layers)) : round(stop * len(self._layers))]:
            layer(hidden.view(-1, hidden.shape[-1]), ForwardContext(units=len(hidden)))
            progress()
        if stop < 1:
            return [hidden]
        return [rows.to(self._placement.dtype, copy=True) for rows in self._rows(hidden)]

    def _embed(self, pixels: Tensor) -> Tensor:
        units, side, patch = len(pixels), self._side, self._patch
        grid = pixels[..., : side * patch, : side * patch].reshape(units, -1, side, patch, side, patch)
        patches = self._patches(grid.permute(0, 2, 4, 1, 3, 5).reshape(units * side * side, -1))
        return patches.view(units, side * side, -1).add_(self._positions)

    def _rows(self, hidden: Tensor) -> Tensor:
        """Turn each square of neighbouring patches into one row."""
        units, side = len(hidden), self._side // self._shuffle
        squares = self._norm(hidden).view(units * side, self._shuffle, side, -1).transpose(1, 2)
        return self._project(squares.reshape(units * side * side, -1)).view(units, side * side, -1)
