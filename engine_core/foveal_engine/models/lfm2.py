"""LFM2's decoder. Most of its layers mix tokens with a short convolution, gated before and after."""

import torch

from foveal_engine.layers import Activation, Attention, HeadNorm, Norm, Rotary, Rotate, Times
from foveal_engine.layers.base import Branch
from foveal_engine.layers.recurrent import StateLayout
from foveal_engine.models.base import ModelConfig, heads_of
from foveal_engine.models.decoder import TunedDecoder
from foveal_engine.models.weights import Weights


def fits(text: ModelConfig) -> bool:
    return set(text.layer_types) <= {"conv", "full_attention"}


def load(weights: Weights, config: ModelConfig) -> TunedDecoder:
    text, layout = config.get_text_config(), StateLayout()
    heads, device = heads_of(text), weights.placement.device
    rotary = Rotary(text, heads.size, device)

    def norm(tensors: Weights, name: str) -> Norm:
        return tensors.rms_norm(name, text.norm_eps)

    def convolution(before: Norm, tensors: Weights) -> Branch:
        # `in_proj` gives the first gate, the second gate, and the values.
        joined = tensors.linear("in_proj")
        is_second = torch.arange(joined.weight.shape[0], device=device) // text.hidden_size == 1
        return [
            before,
            joined.outputs(~is_second),
            Activation("linear", gated=True),
            tensors.convolution("conv", layout),
            Times([before, joined.outputs(is_second)]),
            tensors.linear("out_proj"),
        ]

    def attention(before: Norm, tensors: Weights, index: int) -> Branch:
        return [
            before,
            tensors.linear("q_proj", "k_proj", "v_proj"),
            HeadNorm(heads, norm(tensors, "q_layernorm"), norm(tensors, "k_layernorm")),
            Rotate(heads, rotary),
            Attention(heads, text.layer_types[:index].count("full_attention"), heads.size**-0.5),
            tensors.linear("out_proj"),
        ]

    def layer(tensors: Weights, index: int) -> list[Branch]:
        before = norm(tensors, "operator_norm")
        if text.layer_types[index] == "conv":
            mixer = convolution(before, tensors.under("conv"))
        else:
            mixer = attention(before, tensors.under("self_attn"), index)
        feed_forward: Branch = [
            norm(tensors, "ffn_norm"),
            tensors.linear("feed_forward.w1", "feed_forward.w3"),
            Activation("silu", gated=True),
            tensors.linear("feed_forward.w2"),
        ]
        return [mixer, feed_forward]

    return TunedDecoder(weights, config, layer, lambda tensors, name: norm(tensors, f"embedding_{name}"))
