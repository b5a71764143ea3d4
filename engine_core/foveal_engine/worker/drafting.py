"""Fill in a step's drafts with a draft model or an MTP head.

Each has a small KV cache, with a fixed region for each of a few requests. It reads only the latest text: a
second tower would encode every picture again, and n-gram lookups already cover the rest of the prompt.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from msgspec import structs
from torch import Tensor
from torch.nn.functional import pad

from foveal_engine.kernels.cuda.copies import upload
from foveal_engine.kernels.device import Placement, check_device
from foveal_engine.models.base import Model
from foveal_engine.models.decoder import TunedDecoder
from foveal_engine.models.mtp import MTPHead
from foveal_engine.scheduler.batch import NO_STATE, PENDING, Chunk, Draw
from foveal_engine.scheduler.cache.pool import blocks_for
from foveal_engine.scheduler.speculation import MOST_MODEL_STREAMS
from foveal_engine.worker.decoding import DecoderPass
from foveal_engine.worker.options import RunnerOptions
from foveal_engine.worker.sampler import sample
from foveal_shared.config import MAX_DRAFTS
from foveal_shared.sampling import SamplingParams

logger = logging.getLogger(__name__)

_REGION_TOKENS = 1024
_FIRST_TOKENS = 256  # a region starts with at most so many, and starts over when it is full
_SLOTS = 4  # a region's recurrent states: two alternate for the known tokens, and two for the guesses
_UNLIKELY = -1e4  # the logit of a token that the draft model lacks


@dataclass(slots=True)
class _Region:
    """One request's part of the drafter's cache. Positions count from the start of that request."""

    number: int
    tokens: Sequence[int] = ()  # the request's own list
    first: int = 0  # the position at which its cache begins
    read: int = 0  # the position up to which it has read the request's tokens
    state: int = NO_STATE
    rows: Tensor | None = None  # for an MTP head, the target decoder's latest rows, from `first_row` on
    first_row: int = 0


class ModelDrafter:
    """`model` drafts for `target`. Raises `ValueError` if it cannot run."""

    def __init__(self, model: Model, target: Model, placement: Placement, options: RunnerOptions) -> None:
        self._head = model.decoder if isinstance(model.decoder, MTPHead) else None
        self._target, self._known_tokens = target, model.text.vocab_size
        self._device, self._groups = placement.device, len(model.kv_shape.groups)
        # An MTP head must `see` the target's rows after each step of up to so many chunks.
        self.most_chunks_seen = MOST_MODEL_STREAMS if self._head else 0
        self._pass = DecoderPass(
            replace(model, context=_REGION_TOKENS),
            placement,
            MOST_MODEL_STREAMS * self._groups * blocks_for(_REGION_TOKENS),
            replace(options, graph_rows=min(options.graph_rows, MOST_MODEL_STREAMS)),
            lambda: None,
            MOST_MODEL_STREAMS * _SLOTS,
            self.most_chunks_seen,
        )
        self._regions: dict[str, _Region] = {}  # the least recently used first
        self._try()

    @torch.inference_mode()
    def see(self, chunks: Sequence[Chunk], hidden: Tensor) -> None:
        """Keep the decoder's latest rows. Those of rejected drafts are replaced by the next step's."""
        decoder = self._target.decoder
        assert isinstance(decoder, TunedDecoder), "no other has an MTP head"
        most = _FIRST_TOKENS + MAX_DRAFTS + 1
        for chunk, latest in zip(chunks, hidden.split([len(chunk.tokens) for chunk in chunks]), strict=True):
            region, rows = self._region(chunk), decoder.normalized(latest[-most:])
            if region.rows is not None and 0 <= chunk.start - region.first_row <= len(region.rows):
                rows = torch.cat([region.rows[: chunk.start - region.first_row], rows])[-most:]
            region.rows, region.first_row = rows, chunk.end - len(rows)

    def fill(self, chunks: Sequence[Chunk]) -> list[Chunk]:
        """Replace `PENDING` drafts by guesses. There may be fewer, and a failure only leaves none."""
        guesses: dict[str, list[int]] = {c.request_id: [] for c in chunks if c.lacks_drafts}
        try:
            self._guess([chunk for chunk in chunks if chunk.request_id in guesses], guesses)
        except Exception:
            check_device(self._device)
            logger.exception("drafts could not be made")
            self._regions.clear()
        return [c.with_drafts(guesses[c.request_id]) if c.request_id in guesses else c for c in chunks]

    @torch.inference_mode()
    def _guess(self, chunks: Sequence[Chunk], guesses: dict[str, list[int]]) -> None:
        """The first pass reads what is new of each request, and every later one reads a guess."""
        going = [(chunk, *reading) for chunk in chunks if (reading := self._catch_up(chunk))]
        while going:
            wanted, steps, before = zip(*going, strict=True)
            inputs = None
            if self._head:
                tokens = torch.tensor([token for step in steps for token in step.tokens])
                inputs = self._head.inputs(upload(tokens, self._device), torch.cat(before))
            logits, _, hidden, _ = self._pass.run(steps, embeddings=inputs)
            assert logits is not None, "every step draws"
            logits = pad(logits, (0, self._target.text.vocab_size - logits.shape[1]), value=_UNLIKELY)
            drawn, going, end = sample(logits, [step.draw for step in steps]), [], 0
            for chunk, step, guess in zip(wanted, steps, drawn, strict=True):
                drafts, end = guesses[chunk.request_id], end + len(step.tokens)
                if not guess or guess.token in step.draw.sampling.stop_token_ids:
                    continue
                drafts.append(guess.token)
                if len(drafts) < chunk.drafts:
                    row = None
                    if self._head and hidden is not None:
                        row = self._head.normalized(hidden[end - 1 : end])
                    going.append((chunk, self._after(step, drafts), row))

    def _catch_up(self, chunk: Chunk) -> tuple[Chunk, Tensor | None] | None:
        """A step over the tokens that the request's region lacks, with the decoder's row before each."""
        draw = chunk.draw
        assert draw, "no other chunk has drafts"
        region, end = self._region(chunk), len(draw.tokens)
        earliest = max(draw.text_start, end - _FIRST_TOKENS)
        if self._head:
            if region.rows is None or not 0 < chunk.start - region.first_row <= len(region.rows):
                return None  # its last step had too many streams
            earliest = max(earliest, region.first_row + 1)
        is_full = end + chunk.drafts - region.first > _REGION_TOKENS
        if is_full or region.tokens is not draw.tokens or not earliest <= region.read < end:
            region.tokens, region.first, region.read, region.state = draw.tokens, earliest, earliest, NO_STATE
        each, slot = blocks_for(_REGION_TOKENS), region.number * _SLOTS
        starts = (each * (region.number * self._groups + group) for group in range(self._groups))
        sampling = structs.replace(draw.sampling, logprobs=None)
        step = Chunk(
            chunk.request_id,
            region.read - region.first,
            self._readable(draw.tokens[region.read :]),
            [range(start, start + each) for start in starts],
            draw=Draw(sampling, draw.choice, draw.tokens, draw.prompt_length),
            state=region.state,
            saves=[(end - region.read, slot + (region.state == slot))],
        )
        rows = None
        if region.rows is not None:
            rows = region.rows[region.read - 1 - region.first_row : chunk.start - region.first_row]
        region.read, region.state = end, step.saves[0][1]
        return step, rows

    def _after(self, step: Chunk, guesses: Sequence[int]) -> Chunk:
        """The step that reads the last guess. It draws with the noise that the request will have there."""
        assert step.draw, "every step draws"
        state = step.saves[0][1]
        return replace(
            step,
            start=step.end,
            tokens=self._readable(guesses[-1:]),
            draw=replace(step.draw, tokens=[*step.draw.tokens, guesses[-1]]),
            state=state,
            saves=[(1, state - state % _SLOTS + 2 + len(guesses) % 2)],
        )

    def _readable(self, tokens: Sequence[int]) -> list[int]:
        """Clamp tokens to the draft model's vocabulary, which may be smaller than the target's."""
        return [min(token, self._known_tokens - 1) for token in tokens]

    def _region(self, chunk: Chunk) -> _Region:
        regions = self._regions
        if (region := regions.pop(chunk.request_id, None)) is None:
            is_full = len(regions) == MOST_MODEL_STREAMS
            region = _Region(regions.pop(next(iter(regions))).number if is_full else len(regions))
        regions[chunk.request_id] = region
        return region

    def _try(self) -> None:
        """Draft once, so that a model which cannot run stops the start."""
        draw = Draw(SamplingParams(temperature=0, seed=0), 0, [1, 1], 1)
        chunk, guesses = Chunk("", 1, [1, PENDING, PENDING], [], draw=draw, drafts=2), list[int]()
        try:
            if self._head:
                with torch.inference_mode():
                    row = self._head.embed(torch.tensor([1], device=self._device))
                    self.see([Chunk("", 0, [1], [])], row)
            self._guess([chunk], {"": guesses})
        except Exception as error:
            raise ValueError(f"--speculative-config: its model loads, but fails to draft: {error}") from error
        if not guesses:
            raise ValueError("--speculative-config: its model's logits are not finite; try a wider --dtype")
