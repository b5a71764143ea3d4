"""Time and count a generation's tokens as they come, for the metrics and for the request's trace."""

from time import perf_counter

from foveal.backends.base import Choice
from foveal.runtime.metrics import Metrics
from foveal.runtime.trace import Trace
from foveal_shared.messages import NO_TOKEN, Token


class Meter:
    def __init__(self, metrics: Metrics, trace: Trace) -> None:
        self._metrics, self._trace = metrics, trace
        self._last: dict[int, float] = {}  # when each choice had its last token

    def note(self, index: int, choice: Choice, token: Token) -> None:
        now, is_token = perf_counter(), token.token != NO_TOKEN
        if not (self._last or choice.is_background):
            self._note_first_token(token)
        if index not in self._last:
            self._count_prompt(choice, token)
        elif is_token:
            self._metrics.inter_token.observe(now - self._last[index])
        self._last[index] = now
        self._metrics.generation_tokens.inc(is_token)
        if token.drafts:
            self._metrics.drafts.inc(token.drafts.accepted + token.drafts.rejected)
            self._metrics.accepted_drafts.inc(token.drafts.accepted)
        self._trace.tokens["completion"] += is_token

    def _note_first_token(self, token: Token) -> None:
        trace = self._trace
        trace.enter("decode")
        if token.work:
            trace.move(token.work.encoder_seconds, "queue", "encode")
            trace.move(token.work.decoder_seconds, "queue", "prefill")
        if trace.first_token_seconds is None:  # a transcription has a generation for each window
            trace.first_token_seconds = trace.seconds
            self._metrics.first_token.observe(trace.first_token_seconds)

    def _count_prompt(self, choice: Choice, token: Token) -> None:
        """Count a choice's first token event. As in `usage`, a prompt counts once for all its choices."""
        length, caches = len(choice.prompt.tokens), self._metrics.caches
        rows = sum(sum(item.plan.unit_rows) for item in choice.prompt.items)
        if choice.number == 0:
            self._trace.tokens.update(prompt=length, cached=token.cached_tokens, media=rows)
            self._metrics.prompt_tokens.inc(length)
            caches["kv"].count(token.cached_tokens, length)
        if token.encoded_tokens is not None:
            self._trace.tokens.update(encoded=token.encoded_tokens)
            if choice.number == 0:
                caches["encoder"].count(max(rows - token.encoded_tokens, 0), rows)
