"""Carry out one step's batch on the device. Whatever fails there fails only the requests that caused it."""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from foveal_engine.batch import Batch, Chunk, Encode, Result
from foveal_engine.kernels.attention import PagedAttention
from foveal_engine.kernels.device import Placement
from foveal_engine.models.base import Model, normalize
from foveal_engine.sampler import sample

logger = logging.getLogger(__name__)


class Runner:
    def __init__(self, model: Model, placement: Placement, blocks: int) -> None:
        self._model = model
        self._placement = placement
        self._cache = model.kv_shape.allocate(blocks, placement)

    @torch.inference_mode()
    def run(self, batch: Batch) -> Result:
        result = Result()
        for encode in batch.encodes:
            try:
                self._encode(encode)
            except Exception as error:
                logger.exception("a unit could not be encoded")
                result.failed_entries[encode.entry] = f"the encoder failed: {error}"
        chunks = [c for c in batch.chunks if not any(feed.entry in result.failed_entries for feed in c.feeds)]
        if chunks:
            self._decode_or_isolate(chunks, result)
        return result

    def _encode(self, encode: Encode) -> None:
        entry, encoder = encode.entry, self._model.encoder
        assert encoder is not None, "the door admits no unit for a text model"
        for stage in encode.stages:
            entry.value = encoder.run(
                stage, entry.value if stage else normalize(entry.value, self._placement)
            )

    def _decode_or_isolate(self, chunks: Sequence[Chunk], result: Result) -> None:
        """A failed pass is repeated chunk by chunk. That is safe: a pass only overwrites its own slots."""
        try:
            self._decode(chunks, result)
            return
        except Exception as error:
            if len(chunks) == 1:
                logger.exception("a request could not be decoded")
                result.failed_requests[chunks[0].request_id] = f"the decoder failed: {error}"
                return
        for chunk in chunks:
            self._decode_or_isolate([chunk], result)

    def _decode(self, chunks: Sequence[Chunk], result: Result) -> None:
        draws = [(chunk.request_id, chunk.draw) for chunk in chunks if chunk.draw]
        logits = self._logits(chunks)
        # A sum is finite only if every term is, and it is one pass.
        for (request_id, draw), row, finite in zip(
            draws, logits, logits.sum(1).isfinite().tolist(), strict=True
        ):
            if finite:
                result.samples[request_id] = sample(row, draw)
            else:
                result.failed_requests[request_id] = "the model's logits are not finite; try a wider --dtype"

    def _logits(self, chunks: Sequence[Chunk]) -> Tensor:
        """One float32 row for each chunk that draws."""
        decoder, device = self._model.decoder, self._placement.device
        hidden = decoder.embed(
            torch.tensor([token for chunk in chunks for token in chunk.tokens], device=device)
        )
        wanted, first = [], 0
        for chunk in chunks:
            for feed in chunk.feeds:
                start = first + feed.offset
                hidden[start : start + feed.length] = feed.entry.value[feed.row : feed.row + feed.length]
            first += len(chunk.tokens)
            if chunk.draw:
                wanted.append(first - 1)
        attention = PagedAttention(self._cache, chunks)
        return decoder.forward(
            hidden, attention, torch.tensor(wanted, dtype=torch.int64, device=device)
        ).float()
