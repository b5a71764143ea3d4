"""A checkpoint's multi-token prediction head: one more layer, which guesses the token after the next."""

import torch
from torch import Tensor

from foveal_engine.models.base import ModelConfig
from foveal_engine.models.decoder import LayerOf, NormOf, TunedDecoder
from foveal_engine.models.weights import Weights


class MTPHead(TunedDecoder):
    """It shares the embeddings and the output head of `decoder`. The keywords name its own tensors."""

    def __init__(
        self,
        decoder: TunedDecoder,
        weights: Weights,
        text: ModelConfig,
        layer: LayerOf,
        norm: NormOf,
        *,
        embedding_norm: str,
        hidden_norm: str,
        projection: str,
        block: str | None,
        last_norm: str,
    ) -> None:
        tensors = weights.holding(f"{hidden_norm}.weight")
        if f"{hidden_norm}.weight" not in tensors:
            raise ValueError("its weights are not in the checkpoint's files")
        self._table, self._head = decoder._table, decoder._head
        self._dtype, self._embedding_scale = decoder._dtype, decoder._embedding_scale
        self._norms = norm(tensors, embedding_norm), norm(tensors, hidden_norm)
        self._projection, self._norm = tensors.product(projection), norm(tensors, last_norm)
        self._build(text, [tensors.under(block) if block else tensors], layer)

    def inputs(self, tokens: Tensor, before: Tensor) -> Tensor:
        """Join each token with the `normalized` row that it was drawn from."""
        parts = self._norms[0](self.embed(tokens)), self._norms[1](before)
        return self._projection(torch.cat(parts, 1))
