"""Have the engine encode the first units of a clip or a document while the others are still being decoded.

A `Submit` names all its units by their pixels, so it must wait for the last frame. Meanwhile the finished
units go in requests that only encode, and the real request then finds them in the encoder cache.
"""

from collections.abc import Iterator
from itertools import accumulate
from time import perf_counter

from msgspec.structs import replace

from foveal.backends.local.process import EngineProcess
from foveal.inputs.prompt import PreparedPrompt
from foveal_shared.messages import Abort, Pixels, Span, Submit, Token, Unit, Work
from foveal_shared.sampling import SamplingParams

_ENCODE_ONLY = SamplingParams(max_tokens=1, seed=0, extra_args={"ec_transfer_params": {"encode_only": True}})


class EarlyEncoding:
    """One request is in flight at a time, so a stream takes one slot. It carries all the units that wait."""

    def __init__(
        self, engine: EngineProcess, ids: Iterator[str], prompt: PreparedPrompt, owner: bytes, group: int
    ) -> None:
        self.request_id: str | None = None  # of the one in flight
        self.sent: set[Unit] = set()
        self._engine, self._ids = engine, ids
        # With a store, the engine holds back choice 0 until its rows are written. Nothing here needs that.
        self._submit = Submit(
            tokens=[],
            sampling=_ENCODE_ONLY,
            choice=1,
            tenant=prompt.tenant,
            adapter=prompt.adapter,
            owner=owner,
            group=group,
        )
        self._waiting: dict[Unit, Pixels] = {}
        self._stopped_at: float | None = None
        self._encoded_tokens, self._late_seconds = 0, 0.0

    def add(self, pixels: Pixels) -> None:
        self._waiting[pixels.unit] = pixels
        self._send()

    def stop(self) -> None:
        """Send no more. The units that wait go with the real request."""
        self._stopped_at = self._stopped_at or perf_counter()

    def finish(self, token: Token | None) -> None:
        """End the request in flight. If it failed, the real request meets the same error and reports it."""
        self.request_id = None
        if token is None:
            self.stop()
        else:
            self._encoded_tokens += token.encoded_tokens or 0
            self._late_seconds = token.work.encoder_seconds if token.work and self._stopped_at else 0
            self._send()

    def add_counts(self, token: Token, is_first_choice: bool) -> Token:
        """Count the early work in a token of the real request."""
        if token.work and self._stopped_at:
            # Passes that ran before the last frame was decoded have counted as the stage `cut` already.
            encoder, decoder = token.work.encoder_seconds, token.work.decoder_seconds
            waited = max(perf_counter() - self._stopped_at - encoder - decoder, 0)
            token = replace(token, work=Work(encoder + min(self._late_seconds, waited), decoder))
        return replace(
            token, encoded_tokens=(token.encoded_tokens or 0) + self._encoded_tokens * is_first_choice
        )

    def close(self) -> None:
        """Abort the request in flight, and give the room in the encoder cache back."""
        self.stop()
        if self.request_id:
            self._engine.send(self.request_id, Abort())
        self._engine.early_rows += sum(unit.rows for unit in self.sent)
        self.request_id, self.sent, self._waiting = None, set(), {}

    def _send(self) -> None:
        if self.request_id or self._stopped_at:
            return
        batch = {}
        for unit, pixels in self._waiting.items():
            if unit not in self.sent and unit.rows <= self._engine.early_rows:
                self._engine.early_rows -= unit.rows
                batch[unit] = pixels
        self.sent.update(batch)
        self._waiting.clear()
        if batch:
            starts = list(accumulate((unit.rows for unit in batch), initial=0))
            spans = tuple(Span(starts[number], unit.rows, number) for number, unit in enumerate(batch))
            units, tokens = tuple(batch), [0] * starts[-1]
            submit = replace(
                self._submit, tokens=tokens, units=units, spans=spans, pixels=tuple(batch.values())
            )
            self.request_id = next(self._ids)
            self._engine.send(self.request_id, submit)
