"""Gemma 3's decoder.

Most of its layers see a sliding window, with rotary frequencies of their own. Each branch has a norm at
both ends, and a norm's weight is stored as its difference from one.
"""

from foveal_engine.layers import Attention, HeadNorm, Norm, Rotary, Rotate
from foveal_engine.layers.activation import ACTIVATIONS
from foveal_engine.layers.base import Branch
from foveal_engine.models.base import ModelConfig, heads_of, windows_of
from foveal_engine.models.decoder import TunedDecoder
from foveal_engine.models.feed_forward import gated_mlp
from foveal_engine.models.weights import Weights


def fits(text: ModelConfig) -> bool:
    return text.hidden_activation in ACTIVATIONS


def load(weights: Weights, config: ModelConfig) -> TunedDecoder:
    text, device = config.get_text_config(), weights.placement.device
    heads, windows = heads_of(text), windows_of(text)
    rotaries = {kind: Rotary(text, heads.size, device, layer_type=kind) for kind in set(text.layer_types)}

    def norm(tensors: Weights, name: str) -> Norm:
        return tensors.offset_norm(name, text.rms_norm_eps)

    def layer(tensors: Weights, index: int) -> list[Branch]:
        attention: Branch = [
            norm(tensors, "input_layernorm"),
            tensors.linear("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            HeadNorm(heads, norm(tensors, "self_attn.q_norm"), norm(tensors, "self_attn.k_norm")),
            Rotate(heads, rotaries[text.layer_types[index]]),
            Attention(heads, index, text.query_pre_attn_scalar**-0.5, windows[index]),
            tensors.linear("self_attn.o_proj"),
            norm(tensors, "post_attention_layernorm"),
        ]
        feed_forward: Branch = [
            norm(tensors, "pre_feedforward_layernorm"),
            *gated_mlp(tensors.under("mlp"), text.hidden_activation),
            norm(tensors, "post_feedforward_layernorm"),
        ]
        return [attention, feed_forward]

    return TunedDecoder(weights, config, layer, norm, embedding_scale=text.hidden_size**0.5)
