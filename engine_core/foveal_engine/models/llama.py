"""The tuned Llama-style decoder: fused projections, rotary positions, paged attention."""

import torch
from torch import Tensor

from foveal_engine.kernels.attention import Attention
from foveal_engine.kernels.blocks import Block
from foveal_engine.kernels.choice import DecoderLayer
from foveal_engine.kernels.linear import as_bfloat16
from foveal_engine.models.base import ModelConfig, head_size
from foveal_engine.models.rotary import Rotary
from foveal_engine.models.weights import Weights


def fits(text: ModelConfig) -> bool:
    return bool(text.hidden_act == "silu" and text.rope_parameters.get("partial_rotary_factor", 1) == 1)


def _layer(weights: Weights, name: str, text: ModelConfig) -> DecoderLayer:
    block = Block(
        heads=text.num_attention_heads,
        kv_heads=text.num_key_value_heads,
        head_size=head_size(text),
        attention_norm=weights.rms_norm(f"{name}.input_layernorm", text.rms_norm_eps),
        qkv=weights.dense(*(f"{name}.self_attn.{part}_proj" for part in "qkv")),
        out=weights.dense(f"{name}.self_attn.o_proj"),
        mlp_norm=weights.rms_norm(f"{name}.post_attention_layernorm", text.rms_norm_eps),
        up=weights.dense(f"{name}.mlp.gate_proj", f"{name}.mlp.up_proj"),
        down=weights.dense(f"{name}.mlp.down_proj"),
    )
    return weights.make.decoder_layer(name, block)


class LlamaDecoder:
    def __init__(self, weights: Weights, prefix: str, text: ModelConfig, tied: bool) -> None:
        self._dtype = weights.make.dtype
        table = weights[f"{prefix}embed_tokens.weight"]
        shared = tied and "lm_head.weight" not in weights
        self._head = weights.make.linear(table) if shared else weights.linear("lm_head")
        narrow = as_bfloat16(table) if table.dtype is torch.float32 else None
        self._table = table if narrow is None else narrow
        self._rotary = Rotary(text, weights.placement.device)
        self._layers = [_layer(weights, f"{prefix}layers.{i}", text) for i in range(text.num_hidden_layers)]
        self._norm = weights.rms_norm(f"{prefix}norm", text.rms_norm_eps)

    def embed(self, tokens: Tensor) -> Tensor:
        return self._table.index_select(0, tokens).to(self._dtype)

    def forward(self, hidden: Tensor, attention: Attention, wanted: Tensor) -> Tensor:
        cos, sin = self._rotary.at(attention.positions, self._dtype)
        for index, layer in enumerate(self._layers):
            layer(index, hidden, cos, sin, attention)
        if not len(wanted):
            return hidden.new_empty(0, len(self._table))
        return self._head(self._norm(hidden if len(wanted) == len(hidden) else hidden[wanted]))
