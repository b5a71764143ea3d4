"""The text tower of CLIP and SigLIP. It stands in for a decoder, and takes each prompt whole."""

from itertools import groupby

import torch
from torch import Tensor

from foveal_engine.kernels.attention import AttentionBackend
from foveal_engine.kernels.kv_cache import KVShape
from foveal_engine.layers import Attention
from foveal_engine.layers.activation import ACTIVATIONS
from foveal_engine.layers.base import ForwardContext, Layer, Segments
from foveal_engine.layers.tower import TowerLayer, TowerState
from foveal_engine.models.base import NO_EXTRAS, Extras, ModelConfig, flops_of
from foveal_engine.models.encoders import siglip
from foveal_engine.models.encoders.parts import Chain, attention, equal_heads
from foveal_engine.models.weights import Weights


def fits(text: ModelConfig) -> bool:
    return text.hidden_act in ACTIVATIONS


class TextTower:
    """CLIP's tokens see those before them, through the KV cache. SigLIP's see the whole prompt."""

    def __init__(self, weights: Weights, config: ModelConfig) -> None:
        text, body, is_causal = config.text_config, weights.under("text_model"), config.model_type == "clip"
        width, heads = text.hidden_size, equal_heads(text.hidden_size, text.num_attention_heads)
        self._dtype, self._table = weights.builder.dtype, body.table("embeddings.token_embedding")
        self._positions = body[siglip.POSITIONS].to(self._dtype)
        self._causal: list[Layer] = []
        self._whole: list[TowerLayer] = []
        for index in range(text.num_hidden_layers):
            tensors = body.under(f"encoder.layers.{index}")
            if is_causal:
                mixer = Attention(heads, index, heads.size**-0.5)
                self._causal.append(tensors.layer(width, siglip.branches(tensors, text, [mixer])))
            else:
                branches = siglip.branches(tensors, text, [attention(heads)])
                self._whole.append(tensors.tower_layer(width, branches))
        projection = weights.linear("text_projection") if is_causal else body.linear("head")
        self._end = Chain(
            weights, width, [body.layer_norm("final_layer_norm", text.layer_norm_eps), projection]
        )
        shape = KVShape.uniform([None] * text.num_hidden_layers, heads.kv, heads.size)
        self.flops_per_token = flops_of(text, shape)
        self.kv_shape = shape if is_causal else KVShape(shape.attention[:1])  # the scheduler needs blocks

    def embed(self, tokens: Tensor) -> Tensor:
        return self._table(tokens, self._dtype)

    def forward(self, hidden: Tensor, attention: AttentionBackend, extras: Extras = NO_EXTRAS) -> Tensor:
        hidden += self._positions[attention.positions]
        context = ForwardContext(attention, attention.positions, adapters=extras.adapters)
        for layer in self._causal:
            layer(hidden, context)
        if self._whole:
            starts = (attention.positions == 0).nonzero().flatten().cpu()
            lengths = starts.diff(append=torch.tensor([len(hidden)])).tolist()
            context.segments = [Segments(length, len(list(run))) for length, run in groupby(lengths)]
            state, rows = TowerState(hidden, context), slice(0, len(hidden))
            for halves in self._whole:
                halves.first_half(state, rows)
                halves.second_half(state, rows)
        return self._end(hidden, extras.adapters)

    def normalized(self, hidden: Tensor) -> Tensor:
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        raise ValueError("the model gives vectors, and no tokens")
