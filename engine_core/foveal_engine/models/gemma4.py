"""Gemma 4's decoder.

Its full and its sliding layers have heads of different sizes. In the small models the last layers read an
earlier one's keys and values, and each layer gets an embedding of its own. The large one has experts beside
its MLP.
"""

from dataclasses import replace

import torch
from torch import Tensor

from foveal_engine.layers import (
    Activation,
    Attention,
    HeadNorm,
    Heads,
    Norm,
    Plus,
    Rotary,
    Rotate,
    TimesLayerInput,
)
from foveal_engine.layers.activation import ACTIVATIONS
from foveal_engine.layers.base import Branch, ForwardContext
from foveal_engine.models.base import ModelConfig, windows_of
from foveal_engine.models.decoder import TunedDecoder
from foveal_engine.models.feed_forward import experts, gated_mlp
from foveal_engine.models.weights import Weights


def fits(text: ModelConfig) -> bool:
    return text.hidden_activation in ACTIVATIONS


class Gemma4Decoder(TunedDecoder):
    def __init__(self, weights: Weights, config: ModelConfig) -> None:
        self._text = text = config.get_text_config()
        self._heads = _heads_by_layer(text)
        self._input_width = text.hidden_size_per_layer_input  # 0 if the layers have no inputs of their own
        sizes = {kind: heads.size for kind, heads in zip(text.layer_types, self._heads, strict=True)}
        self._device = device = weights.placement.device
        self._rotaries = {kind: Rotary(text, size, device, layer_type=kind) for kind, size in sizes.items()}
        media = (getattr(config, f"{kind}_token_id", None) for kind in ("image", "video", "audio"))
        self._media = torch.tensor(
            [token for token in media if token is not None], dtype=torch.int64, device=device
        )
        super().__init__(weights, config, self._layer, self._rms, text.hidden_size**0.5)
        if self._input_width:
            body = weights.holding("embed_tokens.weight")
            self._input_table = body.table("embed_tokens_per_layer")
            self._input_projection = body.builder.operator(body.linear("per_layer_model_projection"))
            self._input_norm = self._rms(body, "per_layer_projection_norm")

    def embed(self, tokens: Tensor) -> Tensor:
        return super().embed(self._without_media(tokens))

    def logits(self, hidden: Tensor) -> Tensor:
        logits, cap = super().logits(hidden), self._text.final_logit_softcapping
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits

    def _layer_inputs(self, hidden: Tensor, tokens: Tensor | None, context: ForwardContext) -> Tensor | None:
        if not self._input_width:
            return None
        assert tokens is not None, "the runner passes them"
        projected = self._input_projection(hidden, context).mul_(self._text.hidden_size**-0.5)
        mixed = self._input_norm(projected.view(len(hidden), -1, self._input_width))
        looked_up = self._input_table(self._without_media(tokens), hidden.dtype)
        mixed.add_(looked_up.view_as(mixed), alpha=self._input_width**0.5).mul_(2**-0.5)
        return mixed.transpose(0, 1).contiguous()

    def _layer_scale(self, tensors: Weights) -> float:
        return float(tensors["layer_scalar"])

    def _without_media(self, tokens: Tensor) -> Tensor:
        """Replace media placeholders by the padding token, whose row the embedding tables give for them."""
        return tokens.masked_fill((tokens[:, None] == self._media).any(1), self._text.pad_token_id or 0)

    def _rms(self, tensors: Weights, name: str) -> Norm:
        return Norm(tensors.floats(f"{name}.weight"), None, self._text.rms_norm_eps, name)

    def _layer(self, tensors: Weights, index: int) -> list[Branch]:
        text = self._text
        attention = [
            self._rms(tensors, "input_layernorm"),
            *self._attention(tensors.under("self_attn"), index),
            self._rms(tensors, "post_attention_layernorm"),
        ]
        feed_forward: Branch = [
            self._rms(tensors, "pre_feedforward_layernorm"),
            *gated_mlp(tensors.under("mlp"), text.hidden_activation),
        ]
        if text.enable_moe_block:
            dense = Plus([*feed_forward, self._rms(tensors, "post_feedforward_layernorm_1")])
            feed_forward = [*self._mixture(tensors), dense]
        branches: list[Branch] = [
            attention,
            [*feed_forward, self._rms(tensors, "post_feedforward_layernorm")],
        ]
        if self._input_width:
            layer_input: Branch = [
                tensors.linear("per_layer_input_gate"),
                Activation(text.hidden_activation),
                TimesLayerInput(self._input_width),
                tensors.linear("per_layer_projection"),
                self._rms(tensors, "post_per_layer_input_norm"),
            ]
            branches.append(layer_input)
        return branches

    def _attention(self, tensors: Weights, index: int) -> Branch:
        text, heads = self._text, self._heads[index]
        kind, caching = text.layer_types[index], text.num_hidden_layers - text.num_kv_shared_layers
        window, query_norm = windows_of(text)[index], self._rms(tensors, "q_norm")
        attention = Attention(heads, index, 1.0, window, causal=window is None)
        if index >= caching:
            source = max(earlier for earlier in range(caching) if text.layer_types[earlier] == kind)
            attention, heads = replace(attention, layer=source, shared=True), replace(heads, kv=0)
            projection, norms = tensors.linear("q_proj"), HeadNorm(heads, query_norm)
        else:
            values = "k_proj" if text.attention_k_eq_v and window is None else "v_proj"
            value_norm = Norm(torch.ones(heads.size, device=self._device), None, text.rms_norm_eps)
            projection = tensors.linear("q_proj", "k_proj", values)
            norms = HeadNorm(heads, query_norm, self._rms(tensors, "k_norm"), value_norm)
        return [projection, norms, Rotate(heads, self._rotaries[kind]), attention, tensors.linear("o_proj")]

    def _mixture(self, tensors: Weights) -> Branch:
        text, router = self._text, tensors.under("router")
        before, scales = self._rms(tensors, "pre_feedforward_layernorm_2"), router.floats("per_expert_scale")
        return [
            Norm(router.floats("scale") * text.hidden_size**-0.5, None, text.rms_norm_eps, "router.scale"),
            replace(router.linear("proj"), exact=True),
            experts(tensors.under("experts"), before, text.hidden_activation, scales, text.top_k_experts),
            self._rms(tensors, "post_feedforward_layernorm_2"),
        ]


def _heads_by_layer(text: ModelConfig) -> list[Heads]:
    values = text.to_dict()
    changes = {int(index): change for index, change in (values.get("per_layer_config") or {}).items()}
    layers = (values | changes.get(index, {}) for index in range(text.num_hidden_layers))
    return [
        Heads(layer["num_attention_heads"], layer["num_key_value_heads"], layer["head_dim"])
        for layer in layers
    ]
