"""Run one choice to its end, moving it to another remote worker whenever one is lost."""

import asyncio
import logging
import math
import uuid
from array import array
from collections.abc import Awaitable, Callable

from grpc import StatusCode
from msgspec.structs import replace

from foveal.backends.base import Choice
from foveal.backends.quarantine import MAX_CRASHES
from foveal.backends.remote.dialect import KV_TRANSFER, Attempt, Progress
from foveal.backends.remote.pictures import Pictures
from foveal.backends.remote.pool import Pool
from foveal.backends.remote.worker import Interrupted, RemoteWorker
from foveal.errors import EngineError, Quarantined, RequestError, quoted
from foveal.runtime.metrics import Metrics
from foveal_shared.messages import NO_TOKEN, FinishReason, Handover, Logprobs, Token
from foveal_shared.sampling import MAX_CHOICES

logger = logging.getLogger(__name__)

_CALLERS_FAULT = (StatusCode.INVALID_ARGUMENT, StatusCode.OUT_OF_RANGE)
_TRANSIENT = (StatusCode.UNAVAILABLE, StatusCode.RESOURCE_EXHAUSTED, StatusCode.ABORTED, StatusCode.CANCELLED)
_ROUNDS, _PAUSE_SECONDS = 3, 0.2  # of asking workers that are busy
_LEAST_TOP_P = 1e-30  # the protocols have 32-bit floats, and read 0 as no limit


class Relay:
    def __init__(
        self,
        choice: Choice,
        pool: Pool,
        pictures: Pictures,
        metrics: Metrics,
        give: Callable[[Token], Awaitable[None]],
    ) -> None:
        self._choice, self._pool, self._pictures, self._give = choice, pool, pictures, give
        self._metrics = metrics
        self._generated: list[int] = []
        self._last: Token | None = None  # it waits for the worker's closing message
        self._cached: int | None = None  # as the first worker counted
        self._refusals: dict[str, RequestError] = {}  # by kind, since workers of one kind refuse alike
        # These two count from the last token.
        self._busy: list[RemoteWorker] = []
        self._crashes = 0

    async def run(self) -> None:
        """Run the choice. Raises `RequestError` and `EngineError`."""
        while True:
            attempt = self._attempt()
            try:
                worker = await self._pool.choose(attempt, self._refusals, self._busy)
            except RequestError as error:
                if not self._generated:
                    raise
                raise EngineError(f"the worker was lost, and no other can go on: {error}") from error
            try:
                return await self._finish(await worker.generate(attempt, self._pictures, self._take))
            except RequestError as error:
                self._refusals[worker.address.kind] = error
            except Interrupted as interruption:
                if self._last:
                    return await self._finish(None)
                await self._judge(worker, interruption)

    def _attempt(self) -> Attempt:
        params, done = self._choice.sampling, len(self._generated)
        assert params.max_tokens is not None
        extra_args = {
            key: value for key, value in (params.extra_args or {}).items() if not done or key != KV_TRANSFER
        }
        sampling = replace(
            params,
            max_tokens=params.max_tokens - done,
            min_tokens=max(params.min_tokens - done, 0),
            # With the same seed, a second worker would draw the answer's first numbers again.
            seed=None if params.seed is None else params.seed + self._choice.number + done * MAX_CHOICES,
            top_k=params.top_k if 0 < params.top_k < 2**31 else 0,
            top_p=max(params.top_p, _LEAST_TOP_P),
            ignore_eos=params.ignore_eos and not params.constraint,
            extra_args=extra_args,  # what was handed over is gone once it has been read
        )
        return Attempt(uuid.uuid4().hex, self._choice.prompt, tuple(self._generated), sampling)

    async def _take(self, progress: Progress) -> bool:
        """Pass on a message's tokens. Returns False if the worker goes on past the end of the answer."""
        sampling = self._choice.sampling
        for place, token in enumerate(progress.tokens):
            if self._last:
                return False
            self._cached = progress.cached_tokens if self._cached is None else self._cached
            scores = progress.logprobs[place] if place < len(progress.logprobs) else None
            if len(self._generated) >= sampling.min_tokens and token in sampling.stop_token_ids:
                self._last = self._token(token, scores, "stop")
            elif len(self._generated) + 1 == sampling.max_tokens:
                self._last = self._token(token, scores, "length")
            else:
                await self._give(self._token(token, scores, None))
                self._generated.append(token)
                self._busy, self._crashes = [], 0
        return True

    async def _finish(self, closing: Progress | None) -> None:
        reason: FinishReason = "length" if closing and closing.finish_reason == "length" else "stop"
        last = self._last or self._token(NO_TOKEN, None, reason)
        if closing and closing.kv_transfer_params is not None:
            last = replace(last, handover=Handover(None, None, closing.kv_transfer_params))
        if closing and closing.vector is not None:
            if not (closing.vector and all(map(math.isfinite, closing.vector))):
                raise EngineError("the worker's vector is empty or not finite")
            last = replace(last, vector=array("f", closing.vector).tobytes())
        await self._give(last)

    def _token(self, token: int, scores: Logprobs | None, reason: FinishReason | None) -> Token:
        """Make a token's event. No worker says what it encoded, but it is 0 if all media was a prefix hit."""
        prompt, wanted = self._choice.prompt, self._choice.sampling.logprobs
        cached = min(self._cached or 0, len(prompt.tokens))
        encoded = None if prompt.spans and prompt.spans[-1].end > cached else 0
        scores = Logprobs(scores.chosen, scores.top[:wanted]) if scores and wanted is not None else None
        return Token("", token, scores, reason, cached, encoded)

    async def _judge(self, worker: RemoteWorker, interruption: Interrupted) -> None:
        """Raise the error for an interruption, or return to try again. No error has a worker's address."""
        name, said = worker.dialect.name, quoted(str(interruption), 500)
        if interruption.code in _CALLERS_FAULT:
            self._refusals[worker.address.kind] = RequestError(f"{name} refused the request: {said}")
            return
        if interruption.code is StatusCode.UNIMPLEMENTED and self._choice.sampling.pooling:
            self._refusals[worker.address.kind] = RequestError(f"{name} gives no embeddings: {said}")
            return
        if not await worker.has_survived():
            self._crashes += interruption.was_sent
            self._metrics.interruptions.inc(interruption.was_sent)
            if self._crashes == MAX_CRASHES:
                cause = f"{MAX_CRASHES} workers were lost under it, with no token between"
                logger.error("a request is quarantined: %s", cause)
                self._metrics.quarantines.inc()
                raise Quarantined(f"this request is quarantined: {cause}")
        elif interruption.code not in _TRANSIENT:
            raise EngineError(f"{name} failed the request: {said}")
        else:
            self._busy.append(worker)
            if self._busy.count(worker) == _ROUNDS:
                logger.warning("%s turned a request away %d times: %s", worker.address, _ROUNDS, said)
                raise EngineError("the workers are too busy for this request; try again", 503)
            await asyncio.sleep(_PAUSE_SECONDS * (self._busy.count(worker) - 1))
