"""What every decoder on the tuned path does around its layers: embed tokens, and give logits."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from foveal_engine.kernels.attention import AttentionBackend
from foveal_engine.kernels.kv_cache import KVShape, KVSpec
from foveal_engine.layers import Attention, Linear, Norm
from foveal_engine.layers.base import Branch, ForwardContext, Layer
from foveal_engine.layers.linear import as_bfloat16
from foveal_engine.layers.weight import FloatWeight
from foveal_engine.models.base import NO_EXTRAS, Extras, ModelConfig
from foveal_engine.models.weights import Weights


class TunedDecoder:
    """`layer` gives the branches of the layer with some index, from that layer's tensors.

    `norm` gives the last norm. Its layers' attention operators say what the KV cache must keep.
    """

    def __init__(
        self,
        weights: Weights,
        config: ModelConfig,
        layer: Callable[[Weights, int], Sequence[Branch]],
        norm: Callable[[Weights, str], Norm],
        embedding_scale: float = 1,
    ) -> None:
        text, body = config.get_text_config(), weights.holding("embed_tokens.weight")
        self._dtype, self._embedding_scale = weights.builder.dtype, embedding_scale
        self._table, self._head = _tables(weights, body, config)
        self._norm = norm(body, "norm")
        self._layers: list[Layer] = []
        cached: list[Attention] = []
        for index in range(text.num_hidden_layers):
            tensors = body.under(f"layers.{index}")
            branches = layer(tensors, index)
            cached += [
                operator for branch in branches for operator in branch if isinstance(operator, Attention)
            ]
            self._layers.append(tensors.layer(text.hidden_size, branches))
        self.kv_shape = KVShape(tuple(KVSpec(op.heads.kv, op.heads.size, op.window) for op in cached))

    def embed(self, tokens: Tensor) -> Tensor:
        hidden = self._table.index_select(0, tokens).to(self._dtype)
        return hidden if self._embedding_scale == 1 else hidden.mul_(self._embedding_scale)

    def forward(self, hidden: Tensor, attention: AttentionBackend, extras: Extras = NO_EXTRAS) -> Tensor:
        context = ForwardContext(attention, attention.positions if extras.axes is None else extras.axes)
        for index, layer in enumerate(self._layers):
            layer(hidden, context)
            if index < len(extras.deep):
                hidden += extras.deep[index]
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(self._norm(hidden))


def _tables(
    weights: Weights, body: Weights, config: ModelConfig
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """The embedding table, at 16 bits where that loses nothing, and the output head."""
    table, outer = body.matrix("embed_tokens"), weights.holding("lm_head.weight")
    tied = any(getattr(part, "tie_word_embeddings", False) for part in (config, config.get_text_config()))
    head = Linear(FloatWeight(table)) if tied and "lm_head.weight" not in outer else outer.linear("lm_head")
    narrow = as_bfloat16(table) if table.dtype is torch.float32 else None
    return table if narrow is None else narrow, weights.builder.product(head)
