"""Llama's decoder, which Mistral, PaddleOCR-VL and Qwen up to 3 share with small changes."""

from typing import NamedTuple

from foveal_engine.layers import Attention, HeadNorm, Norm, Rotary, Rotate
from foveal_engine.layers.activation import ACTIVATIONS
from foveal_engine.layers.base import Branch
from foveal_engine.layers.rotary import AxisRule, axes_by_turns, axes_in_runs
from foveal_engine.models.base import ModelConfig, heads_of, windows_of
from foveal_engine.models.decoder import TunedDecoder
from foveal_engine.models.feed_forward import gated_mlp, mixture
from foveal_engine.models.weights import Weights


class _Variant(NamedTuple):
    """How a decoder departs from Llama's."""

    head_norms: bool = False
    axis_rule: AxisRule | None = None  # for rotary positions on three axes
    reads_norm_topk_prob: bool = False  # the others always normalise the chosen experts' weights


VARIANTS = {
    "llama": _Variant(),
    "mistral": _Variant(),
    "paddleocr_vl_text": _Variant(axis_rule=axes_in_runs),
    "qwen2": _Variant(),
    "qwen2_vl_text": _Variant(axis_rule=axes_in_runs),
    "qwen2_5_vl_text": _Variant(axis_rule=axes_in_runs),
    "qwen3": _Variant(head_norms=True),
    "qwen3_moe": _Variant(head_norms=True, reads_norm_topk_prob=True),
    "qwen3_vl_moe_text": _Variant(head_norms=True, axis_rule=axes_by_turns),
    "qwen3_vl_text": _Variant(head_norms=True, axis_rule=axes_by_turns),
}


def fits(text: ModelConfig) -> bool:
    turns_all = text.rope_parameters.get("partial_rotary_factor", 1) == 1
    return text.hidden_act in ACTIVATIONS and turns_all


def load(weights: Weights, config: ModelConfig) -> TunedDecoder:
    text = config.get_text_config()
    variant, heads, windows = VARIANTS[text.model_type], heads_of(text), windows_of(text)
    rotary = Rotary(text, heads.size, weights.placement.device, variant.axis_rule)

    def norm(tensors: Weights, name: str) -> Norm:
        return tensors.rms_norm(name, text.rms_norm_eps)

    def head_norms(tensors: Weights) -> Branch:
        if not variant.head_norms:
            return []
        return [HeadNorm(heads, norm(tensors, "self_attn.q_norm"), norm(tensors, "self_attn.k_norm"))]

    def layer(tensors: Weights, index: int) -> list[Branch]:
        attention: Branch = [
            norm(tensors, "input_layernorm"),
            tensors.linear("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            *head_norms(tensors),
            Rotate(heads, rotary),
            Attention(heads, index, heads.size**-0.5, windows[index]),
            tensors.linear("self_attn.o_proj"),
        ]
        before, feed_forward = norm(tensors, "post_attention_layernorm"), tensors.under("mlp")
        if "gate.weight" in feed_forward:
            normalizes = getattr(text, "norm_topk_prob", True) or not variant.reads_norm_topk_prob
            return [attention, mixture(feed_forward, before, text, normalizes)]
        return [attention, [before, *gated_mlp(feed_forward, text.hidden_act)]]

    return TunedDecoder(weights, config, layer, norm)
