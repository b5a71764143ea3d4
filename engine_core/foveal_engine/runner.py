"""Carry out one step's batch on the device. Whatever fails there fails only the requests that caused it."""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_forward_hook

from foveal_engine.batch import Batch, Chunk, Encode, Result
from foveal_engine.kernels.attention import PagedAttention
from foveal_engine.kernels.device import Placement, check_device, is_out_of_memory
from foveal_engine.models.base import Model, normalize
from foveal_engine.sampler import sample

logger = logging.getLogger(__name__)


class Runner:
    """`run` raises only when the device is lost. That ends the engine, and a new one takes over."""

    def __init__(self, model: Model, placement: Placement, blocks: int) -> None:
        self.layers = 0  # run so far; the supervisor's sign of progress inside a long step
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
                check_device(self._placement.device)
                result.failed_entries[encode.entry] = f"the encoder failed: {error}"
        chunks = [c for c in batch.chunks if not any(feed.entry in result.failed_entries for feed in c.feeds)]
        if chunks:
            self._decode_or_isolate(chunks, result)
        return result

    def _encode(self, encode: Encode) -> None:
        entry, encoder = encode.entry, self._model.encoder
        assert encoder is not None, "the door admits no unit for a text model"
        # On the reference path a stage is the whole tower, so its modules count too.
        with register_module_forward_hook(self._count_layer):
            for stage in encode.stages:
                value = entry.value if stage else normalize(entry.value, self._placement)
                entry.value = encoder.run(stage, value[None])[0]
                self._count_layer()

    def _count_layer(self, *unused: object) -> None:
        self.layers += 1

    def _decode_or_isolate(self, chunks: Sequence[Chunk], result: Result) -> None:
        """A failed pass is repeated chunk by chunk. That is safe: a pass only overwrites its own slots."""
        try:
            self._decode(chunks, result)
            return
        except Exception as error:
            check_device(self._placement.device)
            if len(chunks) == 1:
                result.failed_requests[chunks[0].request_id] = f"the decoder failed: {error}"
                if is_out_of_memory(error):
                    logger.warning("out of memory for a chunk of %d tokens", len(chunks[0].tokens))
                    result.out_of_memory.add(chunks[0].request_id)
                else:
                    logger.exception("a request could not be decoded")
                return
        # Past the handler, the traceback has let go of the failed pass's tensors.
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
        attention = PagedAttention(self._cache, chunks, self._count_layer)
        return decoder.forward(
            hidden, attention, torch.tensor(wanted, dtype=torch.int64, device=device)
        ).float()
