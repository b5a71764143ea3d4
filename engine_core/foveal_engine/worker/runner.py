"""Carry out one step's batch on the device. Whatever fails there fails only the requests that caused it."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from time import perf_counter

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from foveal_engine.kernels.cuda.copies import rows_of
from foveal_engine.kernels.device import Placement, check_device, is_out_of_memory
from foveal_engine.layers.lora import RowAdapters
from foveal_engine.models.adapters import Adapters
from foveal_engine.models.base import Model
from foveal_engine.scheduler.batch import Batch, Chunk, Encode, Result, Sample
from foveal_engine.worker.alignment import align
from foveal_engine.worker.decoding import DecoderPass, Outputs
from foveal_engine.worker.drafting import ModelDrafter
from foveal_engine.worker.logprobs import score
from foveal_engine.worker.options import RunnerOptions
from foveal_engine.worker.pooling import as_vector, pool
from foveal_engine.worker.sampler import Drawing
from foveal_engine.worker.verifying import NOT_FINITE, draw_tokens, record
from foveal_shared.adapters import Adapter
from foveal_shared.messages import NO_TOKEN

logger = logging.getLogger(__name__)

_WASTED = Sample(0)  # for the row of a request that failed in the step before


@dataclass(slots=True)
class Step:
    """A batch that is launched. A GPU may still be working on it."""

    chunks: Sequence[Chunk]
    result: Result
    encoded_at: float
    outputs: Outputs | None = None  # `None` if the decoder's pass failed, or there was none


class Runner:
    """Runs batches. A call raises only when the device is lost. That ends the engine."""

    def __init__(
        self,
        model: Model,
        placement: Placement,
        blocks: int,
        options: RunnerOptions,
        state_slots: int = 0,
        drafter: ModelDrafter | None = None,
        adapters: Adapters | None = None,
    ) -> None:
        self.layers = 0  # how many have run; it shows the supervisor that a long step is advancing
        self.threads = self._threads_in_use = torch.get_num_threads()  # it may be set from any thread
        self.model = model
        self._placement, self._adapters = placement, adapters or Adapters(None, Path(), placement)
        self._batches_units = options.batch_units and bool(model.encoder and model.encoder.shares_passes)
        self._drafter = drafter
        seen = drafter.most_chunks_seen if drafter else 0
        self._pass = DecoderPass(model, placement, blocks, options, self._count_layer, state_slots, seen)
        self.cache = self._pass.cache

    def run(self, batch: Batch) -> Result:
        return self.finish(self.launch(batch))

    def relay(self, step: Step, ahead: Batch) -> tuple[Result, Step]:
        """Finish a step, and launch the batch that was scheduled ahead of its tokens.

        The tokens pass on the device, so a GPU has that batch queued before the host learns them.
        """
        sampled = [chunk for chunk in step.chunks if chunk.draw]
        if not (begun := self._draw_for(step, sampled, ahead)):
            result = self.finish(step)
            return result, self.launch(ahead.after(result))
        (drawing, tokens), result = begun, step.result
        following = self.launch(ahead, tokens)
        for chunk, sample in zip(sampled, drawing.samples(), strict=True):
            record(chunk, sample, result)
        result.decoder_seconds = perf_counter() - step.encoded_at
        drawn = [result.samples.get(chunk.request_id, _WASTED).token for chunk in following.chunks]
        following.chunks = [replace(c, tokens=(t,)) for c, t in zip(following.chunks, drawn, strict=True)]
        return result, following

    def _draw_for(self, step: Step, sampled: Sequence[Chunk], ahead: Batch) -> tuple[Drawing, Tensor] | None:
        """Begin to draw a step's tokens, and select those of `ahead`. Failures are left to `finish`."""
        if not step.outputs or step.outputs.logits is None:
            return None
        try:
            drawing = Drawing(step.outputs.logits, [chunk.draw for chunk in sampled if chunk.draw])
            places = {chunk.request_id: row for row, chunk in enumerate(sampled)}
            tokens = rows_of(drawing.tokens, [places[chunk.request_id] for chunk in ahead.chunks])
        except Exception:
            return None
        return drawing, tokens

    def launch(self, batch: Batch, tokens: Tensor | None = None) -> Step:
        """Give the device its work, without waiting for it. `tokens` stand for the pending ones."""
        result, began = Result(), perf_counter()
        self._follow_threads()
        self._load_adapters(batch, result)
        for encodes in self._groups(batch.encodes):
            self._encode_or_isolate(encodes, result)
        encoded_at = perf_counter()
        result.encoder_seconds = encoded_at - began
        chunks = self._chunks_to_decode(batch, result)
        if self._drafter:
            chunks = self._drafter.fill(chunks)
            result.drafted = {chunk.request_id: chunk.drafts for chunk in chunks}
        try:
            return Step(chunks, result, encoded_at, self._decode(chunks, tokens) if chunks else None)
        except Exception:  # `finish` finds the request that caused it
            check_device(self._placement.device)
            return Step(chunks, result, encoded_at)

    def finish(self, step: Step) -> Result:
        """Wait for the step, and draw its tokens. The scheduler must have completed the step before."""
        self._draw_or_isolate(step)
        step.result.decoder_seconds = perf_counter() - step.encoded_at
        return step.result

    def _chunks_to_decode(self, batch: Batch, result: Result) -> list[Chunk]:
        """Leave out the chunks whose unit or adapter failed, and answer those that need no decoder."""
        chunks = [c for c in batch.chunks if result.failed_entries.keys().isdisjoint(c.entries)]
        if result.refused_adapters:
            chunks = [chunk for chunk in chunks if chunk.adapter not in result.refused_adapters]
        if not self.model.has_two_towers:
            return chunks
        for chunk in chunks:
            if chunk.feeds:  # a picture, whose one row is its vector
                _record_vector(chunk, as_vector(chunk.feeds[0].entry.value), result)
        return [chunk for chunk in chunks if not chunk.feeds]

    def _draw_or_isolate(self, step: Step) -> None:
        """Answer the chunks, or else repeat them one by one. A pass only overwrites its own KV slots."""
        outputs, step.outputs = step.outputs, None
        if outputs:
            try:
                self._answer(step.chunks, outputs, step.result)
                return
            except Exception:
                del outputs
        check_device(self._placement.device)
        for chunk in step.chunks:
            if chunk.request_id not in step.result.samples:  # else an earlier round has drawn it a token
                self._decode_alone(chunk, step.result)

    def _groups(self, encodes: Sequence[Encode]) -> list[list[Encode]]:
        """Group the units that are encoded whole. An entry's earlier stages stay before its later ones."""
        whole: dict[Adapter | None, list[Encode]] = {}
        others = []
        for encode in encodes:
            if self._batches_units and encode.shares == (0, 1):
                whole.setdefault(encode.adapter, []).append(encode)
            else:
                others.append([encode])
        return [*whole.values(), *others]

    def _load_adapters(self, batch: Batch, result: Result) -> None:
        parts: list[Encode | Chunk] = [*batch.encodes, *batch.chunks]
        if not (needed := {part.adapter for part in parts if part.adapter}):
            return
        for adapter in needed:
            try:
                self._adapters.load(adapter)
            except Exception as error:
                check_device(self._placement.device)
                result.refused_adapters[adapter] = message = f"cannot be used: {error}"
                failed = (encode.entry for encode in batch.encodes if encode.adapter == adapter)
                result.failed_entries |= dict.fromkeys(failed, message)
            self._count_layer()
        self._adapters.trim(needed)

    def _encode_or_isolate(self, encodes: Sequence[Encode], result: Result) -> None:
        """Encode a group, or else repeat it unit by unit. A group begins at the pixels, so that is safe."""
        if not (encodes := [encode for encode in encodes if encode.entry not in result.failed_entries]):
            return
        try:
            self._encode(encodes)
            return
        except Exception as error:
            check_device(self._placement.device)
            if len(encodes) == 1:
                logger.exception("a unit could not be encoded")
                result.failed_entries[encodes[0].entry] = f"the encoder failed: {error}"
                return
        # Past the handler, the traceback has let go of the failed group's tensors.
        for encode in encodes:
            self._encode_or_isolate([encode], result)

    @torch.inference_mode()
    def _encode(self, encodes: Sequence[Encode]) -> None:
        encoder, entries = self.model.encoder, [encode.entry for encode in encodes]
        assert encoder is not None, "validation refuses a unit for a text model"
        first, given = encodes[0], [entry.value for entry in entries]
        adapter = self._adapters[first.adapter] if first.adapter else None
        values = encoder.run(given, *first.shares, self._count_layer, adapter)
        for entry, value in zip(entries, values, strict=True):
            entry.value = value

    def _count_layer(self) -> None:
        self.layers += 1
        self._follow_threads()

    def _follow_threads(self) -> None:
        """Apply a new thread count. This is also called between layers, since a step can take seconds."""
        if (threads := self.threads) != self._threads_in_use:
            torch.set_num_threads(threads)
            self._threads_in_use = threads

    def _decode(self, chunks: Sequence[Chunk], tokens: Tensor | None = None) -> Outputs:
        each = [self._adapters[c.adapter] if c.adapter and c.adapter.decoder_key else None for c in chunks]
        rows = (adapter for adapter, chunk in zip(each, chunks, strict=True) for _ in chunk.tokens)
        outputs = self._pass.run(chunks, tokens, adapters=RowAdapters(list(rows)) if any(each) else None)
        if self._drafter and outputs.hidden is not None:
            self._drafter.see(chunks, outputs.hidden)
        return outputs

    def _decode_alone(self, chunk: Chunk, result: Result) -> None:
        try:
            self._answer([chunk], self._decode([chunk]), result)
        except Exception as error:
            check_device(self._placement.device)
            if chunk.request_id in result.samples:  # it failed only after a draft
                return
            result.failed_requests[chunk.request_id] = f"the decoder failed: {error}"
            if is_out_of_memory(error):
                logger.warning("out of memory for a chunk of %d tokens", len(chunk.tokens))
                result.out_of_memory.add(chunk.request_id)
            else:
                logger.exception("a request could not be decoded")

    def _answer(self, chunks: Sequence[Chunk], outputs: Outputs, result: Result) -> None:
        """Give each chunk the scores, the vector, the alignment and the token that it asks for."""
        for chunk in chunks:
            if chunk.score:
                scores = score(self._head, outputs.to_score[chunk.request_id], chunk.score)
                result.scores[chunk.request_id] = scores
                if not all(math.isfinite(logprobs.chosen) for logprobs in scores):
                    result.failed_requests[chunk.request_id] = NOT_FINITE
            if chunk.pool:
                vector = pool(self.model.decoder, outputs.to_pool[chunk.request_id], chunk.pool)
                _record_vector(chunk, vector, result)
            if chunk.align and chunk.context:
                rows = align(self.model.decoder, chunk.align, chunk.context.value, self._count_layer)
                result.samples[chunk.request_id] = Sample(NO_TOKEN, aligned_rows=rows)
        if outputs.logits is None:
            check_device(self._placement.device)  # it waits, so that steps do not pile up on a GPU
            return
        draw_tokens(outputs.logits, [chunk for chunk in chunks if chunk.draw], result)

    def _head(self, hidden: Tensor) -> Tensor:
        """Scoring a long chunk can take as long as its layers, so each piece counts as progress."""
        self._count_layer()
        return self.model.decoder.logits(hidden)


def _record_vector(chunk: Chunk, vector: NDArray[np.float32], result: Result) -> None:
    result.vectors[chunk.request_id] = vector
    if not np.isfinite(vector).all():
        result.failed_requests[chunk.request_id] = NOT_FINITE
