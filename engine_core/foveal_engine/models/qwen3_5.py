"""Qwen3.5's decoder, dense or with experts.

Most of its layers mix tokens with a gated delta net. The others attend, turn only a part of each head by
its position, and gate the result. A norm's weight is stored as its difference from one.
"""

import torch

from foveal_engine.kernels.specs import DeltaSpec
from foveal_engine.layers import Activation, Attention, DeltaRule, HeadNorm, Norm, Rotary, Rotate, Times
from foveal_engine.layers.base import Branch
from foveal_engine.layers.recurrent import StateLayout
from foveal_engine.layers.rotary import axes_by_turns
from foveal_engine.models.base import ModelConfig, heads_of
from foveal_engine.models.decoder import LayerOf, NormOf, TunedDecoder, turned_size
from foveal_engine.models.feed_forward import gated_mlp, mixture
from foveal_engine.models.mtp import MTPHead
from foveal_engine.models.weights import Weights


def fits(text: ModelConfig) -> bool:
    return bool(text.hidden_act == "silu")


def load(weights: Weights, config: ModelConfig) -> TunedDecoder:
    text = config.get_text_config()
    return TunedDecoder(weights, config, *_parts(weights, text, text.layer_types))


def load_mtp(decoder: TunedDecoder, weights: Weights, config: ModelConfig) -> MTPHead:
    text = config.get_text_config()
    return MTPHead(
        decoder,
        weights,
        text,
        *_parts(weights, text, ["full_attention"]),
        embedding_norm="pre_fc_norm_embedding",
        hidden_norm="pre_fc_norm_hidden",
        projection="fc",
        block="layers.0",
        last_norm="norm",
    )


def _parts(weights: Weights, text: ModelConfig, kinds: list[str]) -> tuple[LayerOf, NormOf]:
    layout = StateLayout()
    heads, device = heads_of(text), weights.placement.device
    rotary = Rotary(
        text,
        turned_size(text),
        device,
        lambda sections, count: axes_by_turns(sections or (11, 11, 10), count),
    )
    delta = DeltaSpec(
        text.linear_num_key_heads,
        text.linear_key_head_dim,
        text.linear_num_value_heads,
        text.linear_value_head_dim,
    )

    def norm(tensors: Weights, name: str) -> Norm:
        return tensors.offset_norm(name, text.rms_norm_eps)

    def delta_net(before: Norm, tensors: Weights) -> Branch:
        rates, bias = -tensors.floats("A_log").exp(), tensors.floats("dt_bias")
        after = Norm(tensors.floats("norm.weight"), None, text.rms_norm_eps, "norm")
        return [
            before,
            tensors.linear("in_proj_qkv", "in_proj_b", "in_proj_a"),
            tensors.convolution("conv1d", layout, with_silu=True),
            DeltaRule(layout.add(delta.state_size), delta, rates, bias, after),
            Times([before, tensors.linear("in_proj_z"), Activation("silu")]),
            tensors.linear("out_proj"),
        ]

    def attention(before: Norm, tensors: Weights, index: int) -> Branch:
        # In `q_proj`, each head's query is followed by its gate.
        joined = tensors.linear("q_proj", "k_proj", "v_proj")
        outputs = torch.arange(joined.weight.shape[0], device=device)
        is_gate = (outputs < 2 * heads.query * heads.size) & (outputs // heads.size % 2 == 1)
        return [
            before,
            joined.outputs(~is_gate),
            HeadNorm(heads, norm(tensors, "q_norm"), norm(tensors, "k_norm")),
            Rotate(heads, rotary),
            Attention(heads, kinds[:index].count("full_attention"), heads.size**-0.5),
            Times([before, joined.outputs(is_gate), Activation("sigmoid")]),
            tensors.linear("o_proj"),
        ]

    def layer(tensors: Weights, index: int) -> list[Branch]:
        first, second = norm(tensors, "input_layernorm"), norm(tensors, "post_attention_layernorm")
        if kinds[index] == "linear_attention":
            mixer = delta_net(first, tensors.under("linear_attn"))
        else:
            mixer = attention(first, tensors.under("self_attn"), index)
        if text.model_type == "qwen3_5_moe_text":
            return [mixer, mixture(tensors.under("mlp"), second, text)]
        return [mixer, [second, *gated_mlp(tensors.under("mlp"), "silu")]]

    return layer, norm
