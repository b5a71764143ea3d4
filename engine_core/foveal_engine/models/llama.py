"""The tuned Llama-style decoder: fused projections, rotary positions, paged attention."""

from typing import NamedTuple

import torch
from torch import Tensor

from foveal_engine.kernels.attention import Attention
from foveal_engine.kernels.blocks import Block
from foveal_engine.kernels.choice import DecoderLayer
from foveal_engine.kernels.linear import as_bfloat16
from foveal_engine.models.base import NO_EXTRAS, Extras, ModelConfig, head_size
from foveal_engine.models.rotary import AxisRule, Rotary, axes_by_turns, axes_in_runs
from foveal_engine.models.weights import Weights


class _Traits(NamedTuple):
    """How a decoder departs from Llama's."""

    head_norms: bool = False
    axis_rule: AxisRule | None = None


_TYPES = {
    "llama": _Traits(),
    "mistral": _Traits(),
    "qwen2": _Traits(),
    "qwen2_vl_text": _Traits(axis_rule=axes_in_runs),
    "qwen2_5_vl_text": _Traits(axis_rule=axes_in_runs),
    "qwen3": _Traits(head_norms=True),
    "qwen3_vl_text": _Traits(head_norms=True, axis_rule=axes_by_turns),
}


def fits(text: ModelConfig) -> bool:
    if text.model_type not in _TYPES:
        return False
    return bool(text.hidden_act == "silu" and text.rope_parameters.get("partial_rotary_factor", 1) == 1)


def _layer(weights: Weights, name: str, text: ModelConfig) -> DecoderLayer:
    normed = "qk" if _TYPES[text.model_type].head_norms else ""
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
        head_norms=tuple(weights.rms_norm(f"{name}.self_attn.{p}_norm", text.rms_norm_eps) for p in normed),
    )
    return weights.make.decoder_layer(name, block)


class LlamaDecoder:
    def __init__(self, weights: Weights, text: ModelConfig, tied: bool) -> None:
        self._dtype = weights.make.dtype
        prefix, head = weights.prefix_of("embed_tokens.weight"), weights.prefix_of("lm_head.weight")
        table = weights[f"{prefix}embed_tokens.weight"]
        shared = tied and f"{head}lm_head.weight" not in weights
        self._head = weights.make.linear(table) if shared else weights.linear(f"{head}lm_head")
        narrow = as_bfloat16(table) if table.dtype is torch.float32 else None
        self._table = table if narrow is None else narrow
        self._rotary = Rotary(text, weights.placement.device, _TYPES[text.model_type].axis_rule)
        self._layers = [_layer(weights, f"{prefix}layers.{i}", text) for i in range(text.num_hidden_layers)]
        self._norm = weights.rms_norm(f"{prefix}norm", text.rms_norm_eps)

    def embed(self, tokens: Tensor) -> Tensor:
        return self._table.index_select(0, tokens).to(self._dtype)

    def forward(self, hidden: Tensor, attention: Attention, extras: Extras = NO_EXTRAS) -> Tensor:
        cos, sin = self._rotary.at(attention.positions if extras.axes is None else extras.axes, self._dtype)
        for index, layer in enumerate(self._layers):
            layer(index, hidden, cos, sin, attention)
            if index < len(extras.deep):
                hidden += extras.deep[index]
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(self._norm(hidden))
