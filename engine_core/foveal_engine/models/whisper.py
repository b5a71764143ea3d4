"""Whisper, the one model with cross-attention. A unit is a window of log-mel features.

The encoder's last stage projects its rows to each decoder layer's keys and values, and the cache keeps those.
"""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, pad, scaled_dot_product_attention

from foveal_engine.kernels.attention import AttentionBackend
from foveal_engine.kernels.device import Placement
from foveal_engine.kernels.kv_cache import KVShape
from foveal_engine.layers.linear import Linear, Product
from foveal_engine.layers.lora import LoadedAdapter
from foveal_engine.layers.weight import FloatWeight
from foveal_engine.models.base import NO_EXTRAS, Extras, Model, ModelConfig, Units
from foveal_engine.models.inputs import packed, unpack
from foveal_engine.models.weights import Weights
from foveal_shared.config import ModelImpl
from foveal_shared.messages import Pixels

_EPS = 1e-5


def load_whisper(folder: Path, config: ModelConfig, placement: Placement, impl: ModelImpl) -> Model:
    if placement.quantization or impl != "auto":
        raise ValueError("Whisper has one path, which takes neither --quantization nor --model-impl")
    if config.activation_function != "gelu":
        raise ValueError(f"Whisper runs here with gelu, not with {config.activation_function}")
    text = SimpleNamespace(
        vocab_size=config.vocab_size,
        hidden_size=config.d_model,
        intermediate_size=config.decoder_ffn_dim,
        num_hidden_layers=config.decoder_layers,
        num_attention_heads=config.decoder_attention_heads,
    )
    weights = Weights.open(folder, placement)
    decoder, encoder = WhisperDecoder(weights, config), _Encoder(weights, config)
    return Model(
        text,
        decoder,
        encoder,
        _Windows(config),
        f"Whisper's path, {weights.builder}",
        config.max_target_positions,
    )


class _Windows(Units):
    attends = True

    def __init__(self, config: ModelConfig) -> None:
        self._rows: int = config.max_source_positions
        self._bands: int = config.num_mel_bins

    def rows_for(self, pixels: Pixels) -> int:
        if len(pixels.shape) != 1:
            raise ValueError("the encoder takes the features of a window of sound")
        return self._rows

    def blank(self, rows: int) -> Pixels:
        return packed(self._rows, {"input_features": torch.zeros(1, self._bands, 2 * self._rows)})


def _projections(weights: Weights, name: str, parts: str) -> Product:
    """One linear map for the named projections, side by side. The keys' has no bias, so it gets zeros."""
    names = [f"{name}.{part}_proj" for part in parts]
    values_bias = weights[f"{name}.v_proj.bias"]
    biases = [
        weights[f"{n}.bias"] if f"{n}.bias" in weights else torch.zeros_like(values_bias) for n in names
    ]
    return weights.builder.product(Linear(weights.matrix(*(f"{n}.weight" for n in names)), torch.cat(biases)))


class _Layer:
    """What the encoder's and the decoder's layers share. Each call updates `hidden` in place."""

    def __init__(self, weights: Weights, name: str, heads: int) -> None:
        self._heads, self._attention_dtype = heads, weights.placement.dtype
        self._norm = weights.layer_norm(f"{name}.self_attn_layer_norm", _EPS)
        self._qkv = _projections(weights, f"{name}.self_attn", "qkv")
        self._out = weights.product(f"{name}.self_attn.out_proj")
        self._mlp_norm = weights.layer_norm(f"{name}.final_layer_norm", _EPS)
        self._up, self._down = weights.product(f"{name}.fc1"), weights.product(f"{name}.fc2")

    def _heads_of(self, hidden: Tensor) -> Tensor:
        """`[rows, query heads then key heads then value heads, head size]`."""
        return self._qkv(self._norm(hidden)).to(self._attention_dtype).view(len(hidden), 3 * self._heads, -1)

    def _mlp(self, hidden: Tensor) -> None:
        hidden += self._down(gelu(self._up(self._mlp_norm(hidden))))


def _attend(query: Tensor, keys: Tensor, values: Tensor, is_causal: bool = False) -> Tensor:
    """`[heads, rows, head size]` in, `[rows, width]` out."""
    out: Tensor = scaled_dot_product_attention(query[None], keys[None], values[None], is_causal=is_causal)[0]
    return out.transpose(0, 1).flatten(1)


class _EncoderLayer(_Layer):
    def __call__(self, hidden: Tensor) -> None:
        query, keys, values = self._heads_of(hidden).transpose(0, 1).chunk(3)
        hidden += self._out(_attend(query, keys, values).to(hidden.dtype))
        self._mlp(hidden)


class _DecoderLayer(_Layer):
    def __init__(self, weights: Weights, name: str, heads: int) -> None:
        super().__init__(weights, name, heads)
        self._cross_norm = weights.layer_norm(f"{name}.encoder_attn_layer_norm", _EPS)
        self._cross_query = weights.product(f"{name}.encoder_attn.q_proj")
        self._cross_out = weights.product(f"{name}.encoder_attn.out_proj")

    def __call__(
        self,
        index: int,
        hidden: Tensor,
        attention: AttentionBackend,
        contexts: Sequence[tuple[slice, Tensor]],
    ) -> None:
        query, keys_and_values = self._heads_of(hidden).tensor_split([self._heads], 1)
        attended = attention(index, query, keys_and_values, query.shape[2] ** -0.5)
        self._after_attention(index, hidden, attended, contexts)

    def without_cache(self, index: int, hidden: Tensor, context: Tensor) -> Tensor:
        """Run over one whole prompt. Returns the cross-attention's queries."""
        query, keys, values = self._heads_of(hidden).transpose(0, 1).chunk(3)
        attended = _attend(query, keys, values, is_causal=True)
        return self._after_attention(index, hidden, attended, [(slice(None), context)])

    def _after_attention(
        self, index: int, hidden: Tensor, attended: Tensor, contexts: Sequence[tuple[slice, Tensor]]
    ) -> Tensor:
        hidden += self._out(attended.to(hidden.dtype))
        query: Tensor = self._cross_query(self._cross_norm(hidden)).to(self._attention_dtype)
        query = query.unflatten(1, (self._heads, -1)).transpose(0, 1)
        heard = torch.cat(
            [_attend(query[:, rows], context[index, 0], context[index, 1]) for rows, context in contexts]
        )
        hidden += self._cross_out(heard.to(hidden.dtype))
        self._mlp(hidden)
        return query


class _Encoder:
    """A stage is one layer. It ends with `[decoder layers, keys and values, heads, rows, head size]`."""

    shares_passes = False

    def __init__(self, weights: Weights, config: ModelConfig) -> None:
        name, width = "model.encoder", config.d_model
        self._placement, self._dtype = weights.placement, weights.builder.dtype
        self._convolutions = [weights.product(f"{name}.conv{number}") for number in (1, 2)]
        self._positions = weights[f"{name}.embed_positions.weight"]
        self._shape = (1, config.num_mel_bins, 2 * len(self._positions))
        heads, self._decoder_heads = config.encoder_attention_heads, config.decoder_attention_heads
        self._layers = [
            _EncoderLayer(weights, f"{name}.layers.{i}", heads) for i in range(config.encoder_layers)
        ]
        self._norm = weights.layer_norm(f"{name}.layer_norm", _EPS)
        self._keys_and_values = [
            _projections(weights, f"model.decoder.layers.{i}.encoder_attn", "kv")
            for i in range(config.decoder_layers)
        ]
        self._layer_flops: int = 4 * width * (2 * width + config.encoder_ffn_dim + len(self._positions))

    def flops(self, rows: int) -> float:
        return rows * self._layer_flops * len(self._layers)

    def stages(self, rows: int) -> int:
        return len(self._layers)

    def _frames(self, pixels: Pixels) -> Tensor:
        features = unpack(pixels, self._placement)["input_features"]
        if features.shape != self._shape:
            raise ValueError(f"the features have shape {tuple(features.shape)}, not {self._shape}")
        return features[0].T.to(self._dtype)

    def run(
        self,
        values: Sequence[Any],
        start: float,
        stop: float,
        progress: Callable[[], None],
        adapter: LoadedAdapter | None = None,
    ) -> list[Any]:
        (value,), count = values, len(self._layers)
        hidden = value if start else self._embed(self._frames(value))
        for layer in self._layers[round(start * count) : round(stop * count)]:
            layer(hidden)
            progress()
        return [self._context(self._norm(hidden)) if stop == 1 else hidden]

    def _embed(self, frames: Tensor) -> Tensor:
        """A convolution over time is a linear layer over each three neighbouring frames."""
        for stride, convolution in enumerate(self._convolutions, 1):
            frames = gelu(convolution(pad(frames, (0, 0, 1, 1)).unfold(0, 3, stride).flatten(1)))
        return frames.add_(self._positions)

    def _context(self, rows: Tensor) -> Tensor:
        layers = (project(rows).to(self._placement.dtype) for project in self._keys_and_values)
        return torch.stack([kv.unflatten(1, (2, self._decoder_heads, -1)).movedim(0, 2) for kv in layers])


class WhisperDecoder:
    def __init__(self, weights: Weights, config: ModelConfig) -> None:
        name, heads = "model.decoder", config.decoder_attention_heads
        self.kv_shape = KVShape.uniform((None,) * config.decoder_layers, heads, config.d_model // heads)
        self.flops_per_token = (
            2.0 * config.decoder_layers * config.d_model * (4 * config.d_model + 3 * config.decoder_ffn_dim)
        )
        self._dtype = weights.builder.dtype
        self._table = weights[f"{name}.embed_tokens.weight"]
        has_head = "proj_out.weight" in weights
        self._head = (
            weights.product("proj_out")
            if has_head
            else weights.builder.product(Linear(FloatWeight(self._table)))
        )
        self._positions = weights[f"{name}.embed_positions.weight"]
        self._layers = [
            _DecoderLayer(weights, f"{name}.layers.{i}", heads) for i in range(config.decoder_layers)
        ]
        self._norm = weights.layer_norm(f"{name}.layer_norm", _EPS)

    def embed(self, tokens: Tensor) -> Tensor:
        return self._table.index_select(0, tokens).to(self._dtype)

    def forward(self, hidden: Tensor, attention: AttentionBackend, extras: Extras = NO_EXTRAS) -> Tensor:
        hidden += self._positions[attention.positions]
        for index, layer in enumerate(self._layers):
            layer(index, hidden, attention, extras.contexts)
        return hidden

    def cross_attention(
        self, tokens: Tensor, context: Tensor, heads: Sequence[tuple[int, int]]
    ) -> Iterator[Tensor]:
        """Yield the weights of these heads, layer by layer, as `[heads, tokens, rows]`."""
        hidden = self.embed(tokens) + self._positions[: len(tokens)]
        for index in range(max(layer for layer, _ in heads) + 1):
            query = self._layers[index].without_cache(index, hidden, context)
            if chosen := [head for layer, head in heads if layer == index]:
                scores = query[chosen].float() @ context[index, 0, chosen].float().mT
                yield (scores * query.shape[2] ** -0.5).softmax(2)

    def normalized(self, hidden: Tensor) -> Tensor:
        return self._norm(hidden)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(self._norm(hidden))
