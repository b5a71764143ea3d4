"""Fill in a step's drafts with a draft model or an MTP head.

Each has a small cache of its own, with a seat for each of a few requests. It reads only text, and only the
latest: a second tower would cost a picture's time again, and lookups already cover the rest of the prompt.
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

_SEAT_TOKENS = 1024
_FIRST_TOKENS = 256  # a seat begins with at most so many, and begins again when it is full
_SLOTS = 4  # a seat's recurrent states: two take turns for the known tokens, and two for the guesses
_UNLIKELY = -1e4  # the logit of a token that the draft model lacks


@dataclass(slots=True)
class _Seat:
    """Positions are the request's."""

    number: int
    tokens: Sequence[int] = ()  # the request's own list
    first: int = 0  # the position at which its cache begins
    read: int = 0  # and up to which it has the known tokens
    state: int = NO_STATE
    rows: Tensor | None = None  # for an MTP head, the decoder's latest
    first_row: int = 0


class ModelDrafter:
    """`model` drafts for `target`. Raises `ValueError` if it cannot run."""

    def __init__(self, model: Model, target: Model, placement: Placement, options: RunnerOptions) -> None:
        self._head = model.decoder if isinstance(model.decoder, MTPHead) else None
        self._target, self._known_tokens = target, model.text.vocab_size
        self._device, self._groups = placement.device, len(model.kv_shape.groups)
        self.most_chunks_seen = MOST_MODEL_STREAMS if self._head else 0  # of a step whose rows it must `see`
        self._pass = DecoderPass(
            replace(model, context=_SEAT_TOKENS),
            placement,
            MOST_MODEL_STREAMS * self._groups * blocks_for(_SEAT_TOKENS),
            replace(options, graph_rows=min(options.graph_rows, MOST_MODEL_STREAMS)),
            lambda: None,
            MOST_MODEL_STREAMS * _SLOTS,
            self.most_chunks_seen,
        )
        self._seats: dict[str, _Seat] = {}  # the least recently used first
        self._try()

    @torch.inference_mode()
    def see(self, chunks: Sequence[Chunk], hidden: Tensor) -> None:
        """Keep the decoder's latest rows. Those of rejected drafts are replaced by the next step's."""
        decoder = self._target.decoder
        assert isinstance(decoder, TunedDecoder), "no other has an MTP head"
        most = _FIRST_TOKENS + MAX_DRAFTS + 1
        for chunk, own in zip(chunks, hidden.split([len(chunk.tokens) for chunk in chunks]), strict=True):
            seat, rows = self._seat(chunk), decoder.normalized(own[-most:])
            if seat.rows is not None and 0 <= chunk.start - seat.first_row <= len(seat.rows):
                rows = torch.cat([seat.rows[: chunk.start - seat.first_row], rows])[-most:]
            seat.rows, seat.first_row = rows, chunk.end - len(rows)

    def fill(self, chunks: Sequence[Chunk]) -> list[Chunk]:
        """Replace `PENDING` drafts by guesses. There may be fewer, and a failure only leaves none."""
        guesses: dict[str, list[int]] = {c.request_id: [] for c in chunks if c.lacks_drafts}
        try:
            self._guess([chunk for chunk in chunks if chunk.request_id in guesses], guesses)
        except Exception:
            check_device(self._device)
            logger.exception("drafts could not be made")
            self._seats.clear()
        return [c.with_drafts(guesses[c.request_id]) if c.request_id in guesses else c for c in chunks]

    @torch.inference_mode()
    def _guess(self, chunks: Sequence[Chunk], guesses: dict[str, list[int]]) -> None:
        """The first pass reads what is new of each request, and every later one reads a guess."""
        going = [(chunk, *reading) for chunk in chunks if (reading := self._catch_up(chunk))]
        while going:
            wanted, steps, before = zip(*going, strict=True)
            inputs = None
            if self._head:
                tokens = upload(
                    torch.tensor([token for step in steps for token in step.tokens]), self._device
                )
                inputs = self._head.inputs(tokens, torch.cat(before))
            logits, _, hidden, _ = self._pass.run(steps, embeddings=inputs)
            assert logits is not None, "every step draws"
            logits = pad(logits, (0, self._target.text.vocab_size - logits.shape[1]), value=_UNLIKELY)
            drawn, going, end = sample(logits, [step.draw for step in steps]), [], 0
            for chunk, step, guess in zip(wanted, steps, drawn, strict=True):
                own, end = guesses[chunk.request_id], end + len(step.tokens)
                if not guess or guess.token in step.draw.sampling.stop_token_ids:
                    continue
                own.append(guess.token)
                if len(own) < chunk.drafts:
                    row = (
                        self._head.normalized(hidden[end - 1 : end])
                        if self._head and hidden is not None
                        else None
                    )
                    going.append((chunk, self._after(step, own), row))

    def _catch_up(self, chunk: Chunk) -> tuple[Chunk, Tensor | None] | None:
        """A step over the tokens that the request's seat lacks, with the decoder's row before each."""
        draw = chunk.draw
        assert draw, "no other chunk has drafts"
        seat, end = self._seat(chunk), len(draw.tokens)
        earliest = max(draw.text_start, end - _FIRST_TOKENS)
        if self._head:
            if seat.rows is None or not 0 < chunk.start - seat.first_row <= len(seat.rows):
                return None  # its last step had too many streams
            earliest = max(earliest, seat.first_row + 1)
        is_full = end + chunk.drafts - seat.first > _SEAT_TOKENS
        if is_full or seat.tokens is not draw.tokens or not earliest <= seat.read < end:
            seat.tokens, seat.first, seat.read, seat.state = draw.tokens, earliest, earliest, NO_STATE
        each, slot = blocks_for(_SEAT_TOKENS), seat.number * _SLOTS
        starts = (each * (seat.number * self._groups + group) for group in range(self._groups))
        step = Chunk(
            chunk.request_id,
            seat.read - seat.first,
            self._readable(draw.tokens[seat.read :]),
            [range(start, start + each) for start in starts],
            draw=Draw(
                structs.replace(draw.sampling, logprobs=None), draw.choice, draw.tokens, draw.prompt_length
            ),
            state=seat.state,
            saves=[(end - seat.read, slot + (seat.state == slot))],
        )
        rows = (
            None
            if seat.rows is None
            else seat.rows[seat.read - 1 - seat.first_row : chunk.start - seat.first_row]
        )
        seat.read, seat.state = end, step.saves[0][1]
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
        return [min(token, self._known_tokens - 1) for token in tokens]

    def _seat(self, chunk: Chunk) -> _Seat:
        seats = self._seats
        if (seat := seats.pop(chunk.request_id, None)) is None:
            is_full = len(seats) == MOST_MODEL_STREAMS
            seat = _Seat(seats.pop(next(iter(seats))).number if is_full else len(seats))
        seats[chunk.request_id] = seat
        return seat

    def _try(self) -> None:
        draw = Draw(SamplingParams(temperature=0, seed=0), 0, [1, 1], 1)
        chunk, guesses = Chunk("", 1, [1, PENDING, PENDING], [], draw=draw, drafts=2), list[int]()
        try:
            if self._head:
                with torch.inference_mode():
                    self.see(
                        [Chunk("", 0, [1], [])], self._head.embed(torch.tensor([1], device=self._device))
                    )
            self._guess([chunk], {"": guesses})
        except Exception as error:
            raise ValueError(f"--speculative-config: its model loads, but fails to draft: {error}") from error
        if not guesses:
            raise ValueError("--speculative-config: its model's logits are not finite; try a wider --dtype")
