"""The tuned Llama-style decoder: fused projections, rotary positions, paged attention."""

import torch
from torch import Tensor
from torch.nn.functional import silu

from foveal_engine.kernels.attention import PagedAttention
from foveal_engine.kernels.linear import as_bfloat16
from foveal_engine.models.base import ModelConfig, head_size
from foveal_engine.models.rotary import Rotary
from foveal_engine.models.weights import Weights


def fits(text: ModelConfig) -> bool:
    return bool(text.hidden_act == "silu" and text.rope_parameters.get("partial_rotary_factor", 1) == 1)


class DecoderLayer:
    def __init__(self, weights: Weights, prefix: str, index: int, text: ModelConfig) -> None:
        self._index = index
        self._heads, self._kv_heads = text.num_attention_heads, text.num_key_value_heads
        self._head_size = head_size(text)
        name = f"{prefix}layers.{index}"
        self._attention_norm = weights.rms_norm(f"{name}.input_layernorm", text.rms_norm_eps)
        self._qkv = weights.linear(*(f"{name}.self_attn.{part}_proj" for part in "qkv"))
        self._out = weights.linear(f"{name}.self_attn.o_proj")
        self._mlp_norm = weights.rms_norm(f"{name}.post_attention_layernorm", text.rms_norm_eps)
        self._gate_up = weights.linear(f"{name}.mlp.gate_proj", f"{name}.mlp.up_proj")
        self._down = weights.linear(f"{name}.mlp.down_proj")

    def update(self, hidden: Tensor, cos: Tensor, sin: Tensor, attention: PagedAttention) -> None:
        qkv = self._qkv(self._attention_norm(hidden)).unflatten(1, (-1, self._head_size))
        qk = qkv[:, : self._heads + self._kv_heads]
        turned = qk.roll(self._head_size // 2, -1)
        qk.mul_(cos).addcmul_(turned, sin)
        query, keys_and_values = qkv[:, : self._heads], qkv[:, self._heads :]
        hidden += self._out(attention(self._index, query, keys_and_values, self._head_size**-0.5))
        gate, up = self._gate_up(self._mlp_norm(hidden)).chunk(2, -1)
        hidden += self._down(silu(gate).mul_(up))


class LlamaDecoder:
    def __init__(self, weights: Weights, prefix: str, text: ModelConfig, tied: bool) -> None:
        self._dtype = weights.placement.dtype
        table = weights[f"{prefix}embed_tokens.weight"]
        shared = tied and "lm_head.weight" not in weights
        self._head = weights.make_linear(table) if shared else weights.linear("lm_head")
        narrow = as_bfloat16(table) if self._dtype is torch.float32 else None
        self._table = table if narrow is None else narrow
        self._rotary = Rotary(text, weights.placement.device)
        self._layers = [DecoderLayer(weights, prefix, index, text) for index in range(text.num_hidden_layers)]
        self._norm = weights.rms_norm(f"{prefix}norm", text.rms_norm_eps)

    def embed(self, tokens: Tensor) -> Tensor:
        return self._table[tokens].to(self._dtype)

    def forward(self, hidden: Tensor, attention: PagedAttention, wanted: Tensor) -> Tensor:
        cos, sin = self._rotary.at(attention.positions, self._dtype)
        for layer in self._layers:
            layer.update(hidden, cos, sin, attention)
        if not len(wanted):
            return hidden.new_empty(0, len(self._table))
        return self._head(self._norm(hidden[wanted]))
