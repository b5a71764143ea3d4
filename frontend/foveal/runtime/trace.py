"""One request's time in each stage, and its counts of tokens. A trace holds none of its content."""

from collections import Counter
from time import perf_counter
from typing import Literal

Stage = Literal["receive", "identify", "prompt", "cut", "queue", "encode", "prefill", "worker", "decode"]


class Trace:
    """A request is in one stage at a time, so the stages add up to its whole time."""

    def __init__(self) -> None:
        self.first_token_seconds: float | None = None
        self.tokens: Counter[str] = Counter()
        self._began = self._entered = perf_counter()
        self._stage: Stage = "receive"
        self._seconds: dict[Stage, float] = {}

    @property
    def seconds(self) -> float:
        return perf_counter() - self._began

    def enter(self, stage: Stage) -> None:
        now = perf_counter()
        self._seconds[self._stage] = self._seconds.get(self._stage, 0) + now - self._entered
        self._stage, self._entered = stage, now

    def move(self, seconds: float, source: Stage, target: Stage) -> None:
        """Move seconds from one stage to another, for work that the engine reports once it is done."""
        if seconds := min(seconds, self._seconds.get(source, 0)):
            self._seconds[source] -= seconds
            self._seconds[target] = self._seconds.get(target, 0) + seconds

    def stages(self) -> dict[Stage, float]:
        """The seconds in each stage so far."""
        self.enter(self._stage)
        return dict(self._seconds)
