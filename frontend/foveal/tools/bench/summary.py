"""Summarise the outcomes of one server at one rate. These structs also define `--output-json`."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise

import numpy as np
from msgspec import Struct

from foveal.tools.bench.open_loop import Outcome

PERCENTILES = (50, 90, 99)
LATENCIES = {
    "ttft": "first token",
    "ttft_new": "first token, new media",
    "ttft_repeated": "first token, repeated media",
    "itl": "between tokens",
    "tpot": "per output token",
    "e2el": "end to end",
}


class Record(Struct, frozen=True):
    """One request. Its latencies count from when it was due, and a failed one has none."""

    due_s: float
    late_ms: float
    repeated: bool | None
    error: str | None
    ttft_ms: float | None = None
    tpot_ms: float | None = None
    e2el_ms: float | None = None
    itl_ms: tuple[float, ...] = ()
    output_tokens: int = 0
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    multimodal_tokens: int | None = None
    encoded_tokens: int | None = None

    def meets(self, goals: Mapping[str, float]) -> bool:
        """Whether it meets every goal. A one-token answer has no time per output token, so it meets that."""
        return not self.error and all((getattr(self, f"{name}_ms") or 0) <= ms for name, ms in goals.items())


class Spread(Struct, frozen=True):
    samples: int
    p50: float | None = None
    p90: float | None = None
    p99: float | None = None

    def at(self, percentile: int) -> float | None:
        return {50: self.p50, 90: self.p90, 99: self.p99}[percentile]

    def supports(self, percentile: int) -> bool:
        """Whether at least one sample lies beyond the percentile. If not, it is nearly the maximum."""
        return self.samples * (100 - percentile) >= 100


class Summary(Struct, frozen=True):
    server: str
    model: str
    request_rate: float
    interrupted: bool
    duration_s: float
    sent: int
    failed: int
    errors: dict[str, int]
    achieved_rate: float
    output_tokens_per_s: float
    goodput: float | None
    good_share: float | None
    repeated_share: float
    cached_share: float | None
    encoded_share: float | None
    most_late_ms: float
    latency_ms: dict[str, Spread]
    requests: list[Record]


def summarize(
    server: str,
    model: str,
    rate: float,
    began: float,
    outcomes: Sequence[Outcome],
    goals: Mapping[str, float],
    interrupted: bool = False,
) -> Summary:
    records = [_record(outcome, began) for outcome in outcomes]
    answered = [record for record in records if not record.error]
    duration = max(outcome.ended or outcome.due for outcome in outcomes) - began or float("inf")
    good = sum(record.meets(goals) for record in records)
    # Some servers state their cached tokens only when there are any.
    unstated = 0 if any(record.cached_tokens is not None for record in answered) else None
    return Summary(
        server=server,
        model=model,
        request_rate=rate,
        interrupted=interrupted,
        duration_s=duration,
        sent=len(records),
        failed=len(records) - len(answered),
        errors=dict(Counter(record.error for record in records if record.error).most_common()),
        achieved_rate=len(answered) / duration,
        output_tokens_per_s=sum(record.output_tokens for record in answered) / duration,
        goodput=good / duration if goals else None,
        good_share=good / len(records) if goals else None,
        repeated_share=sum(bool(record.repeated) for record in records) / len(records),
        cached_share=_share((record.cached_tokens or unstated, record.prompt_tokens) for record in answered),
        encoded_share=_share((record.encoded_tokens, record.multimodal_tokens) for record in answered),
        most_late_ms=max(record.late_ms for record in records),
        latency_ms={
            "ttft": _spread(record.ttft_ms for record in answered),
            "ttft_new": _spread(record.ttft_ms for record in answered if record.repeated is False),
            "ttft_repeated": _spread(record.ttft_ms for record in answered if record.repeated),
            "itl": _spread(gap for record in answered for gap in record.itl_ms),
            "tpot": _spread(record.tpot_ms for record in answered),
            "e2el": _spread(record.e2el_ms for record in answered),
        },
        requests=records,
    )


def _record(outcome: Outcome, began: float) -> Record:
    timing, due = outcome.timing, outcome.due
    start = due - began, 1000 * max(timing.sent - due, 0), outcome.repeated, outcome.error
    if outcome.error:
        return Record(*start)
    # Many servers send the finish reason just after the last token. That is not a gap between tokens.
    chunks, tokens = timing.arrivals, _count(timing.usage, "completion_tokens")
    if timing.ends_empty and 1 < len(chunks) != tokens:
        chunks = chunks[:-1]
    tokens = tokens or len(chunks)
    first, last = timing.arrivals[0], timing.arrivals[-1]
    details = timing.usage.get("prompt_tokens_details")
    return Record(
        *start,
        ttft_ms=1000 * (first - due),
        tpot_ms=1000 * (last - first) / (tokens - 1) if tokens > 1 else None,
        e2el_ms=1000 * (last - due),
        itl_ms=tuple(1000 * (after - before) for before, after in pairwise(chunks)),
        output_tokens=tokens,
        prompt_tokens=_count(timing.usage, "prompt_tokens"),
        cached_tokens=_count(details, "cached_tokens"),
        multimodal_tokens=_count(details, "multimodal_tokens"),
        encoded_tokens=_count(details, "encoded_tokens"),
    )


def _count(usage: object, name: str) -> int | None:
    """Read a count from `usage`, summing it if it is given by modality."""
    value = usage.get(name) if isinstance(usage, dict) else None
    if isinstance(value, dict):
        return sum(_count(value, modality) or 0 for modality in value)
    return value if isinstance(value, int) else None


def _share(pairs: Iterable[tuple[int | None, int | None]]) -> float | None:
    """The sum of the parts over the sum of the wholes. None if a part is unknown, which would bias it."""
    known = [(part, whole) for part, whole in pairs if whole]
    if not known or any(part is None for part, _ in known):
        return None
    return sum(part or 0 for part, _ in known) / sum(whole for _, whole in known)


def _spread(values: Iterable[float | None]) -> Spread:
    samples = [value for value in values if value is not None]
    return Spread(len(samples), *map(float, np.percentile(samples, PERCENTILES))) if samples else Spread(0)
