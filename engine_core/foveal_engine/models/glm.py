"""The dense decoder of GLM-4, GLM-4.1V and GLM-OCR.

Each branch has a norm at both ends, and rotary positions turn neighbouring values.
"""

from foveal_engine.layers import Activation, Attention, Norm, Rotary, Rotate
from foveal_engine.layers.activation import ACTIVATIONS
from foveal_engine.layers.base import Branch
from foveal_engine.layers.rotary import axes_in_runs
from foveal_engine.models.base import ModelConfig, heads_of
from foveal_engine.models.decoder import LayerOf, NormOf, TunedDecoder, turned_size
from foveal_engine.models.mtp import MTPHead
from foveal_engine.models.weights import Weights


def fits(text: ModelConfig) -> bool:
    return text.hidden_act in ACTIVATIONS


def load(weights: Weights, config: ModelConfig) -> TunedDecoder:
    return TunedDecoder(weights, config, *_parts(weights, config))


def load_mtp(decoder: TunedDecoder, weights: Weights, config: ModelConfig) -> MTPHead:
    """The files hold it as one more layer."""
    return MTPHead(
        decoder,
        weights,
        config.get_text_config(),
        *_parts(weights, config),
        embedding_norm="enorm",
        hidden_norm="hnorm",
        projection="eh_proj",
        block=None,
        last_norm="shared_head.norm",
    )


def _parts(weights: Weights, config: ModelConfig) -> tuple[LayerOf, NormOf]:
    text = config.get_text_config()
    heads = heads_of(text)
    rule = None if text is config else lambda sections, count: axes_in_runs(sections or (8, 12, 12), count)
    rotary = Rotary(text, turned_size(text), weights.placement.device, rule, in_pairs=True)

    def norm(tensors: Weights, name: str) -> Norm:
        return tensors.rms_norm(name, text.rms_norm_eps)

    def layer(tensors: Weights, index: int) -> list[Branch]:
        attention: Branch = [
            norm(tensors, "input_layernorm"),
            tensors.linear("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            Rotate(heads, rotary),
            Attention(heads, index, heads.size**-0.5),
            tensors.linear("self_attn.o_proj"),
            norm(tensors, "post_self_attn_layernorm"),
        ]
        feed_forward: Branch = [
            norm(tensors, "post_attention_layernorm"),
            tensors.linear("mlp.gate_up_proj"),
            Activation(text.hidden_act, gated=True),
            tensors.linear("mlp.down_proj"),
            norm(tensors, "post_mlp_layernorm"),
        ]
        return [attention, feed_forward]

    return layer, norm
