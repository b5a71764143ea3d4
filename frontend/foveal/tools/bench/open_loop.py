"""Send each request when it is due, however many are still open, and record its outcome."""

import asyncio
import gc
import resource
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import aiohttp
import numpy as np

from foveal.errors import BenchError
from foveal.tools.bench.client import Client, Timing, cause


def arrivals(count: int, rate: float, seed: int) -> list[float]:
    """Poisson arrival times in seconds from the start, scaled to give exactly this rate.

    Unscaled, 100 arrivals would miss the rate by a tenth on average, and by the same tenth at every rate.
    """
    times = np.random.default_rng([seed, 0]).exponential(size=count).cumsum()
    return [float(time) for time in times / times[-1] * count / rate]


class Planned(NamedTuple):
    arrival: float  # seconds from the start
    body: bytes
    repeated: bool | None


@dataclass
class Outcome:
    """The outcome of one request, filled in while it runs. Times are from `time.perf_counter`."""

    due: float
    repeated: bool | None = None
    timing: Timing = field(default_factory=Timing)
    ended: float | None = None
    error: str | None = "it was open when the run was interrupted"


async def attempt(client: Client, body: bytes, outcome: Outcome, timeout_s: float) -> None:
    try:
        async with asyncio.timeout(timeout_s):
            ending = (await client.send(body, outcome.timing)).ending
        if ending is None:
            raise BenchError("the stream stopped with no finish reason")
        if ending in ("abort", "error"):
            raise BenchError(f"the stream's finish reason is {ending!r}")
        outcome.error = None
    except TimeoutError:
        outcome.error = f"it had no whole answer after {timeout_s:g} s"
    except (BenchError, aiohttp.ClientError, OSError) as error:
        outcome.error = cause(error)
    finally:
        outcome.ended = time.perf_counter()


class OpenLoop:
    """Sends a planned list of requests. Outcomes are added as it runs, so an interrupt does not lose them."""

    def __init__(self, plan: Sequence[Planned], timeout_s: float) -> None:
        self.plan, self._timeout_s = plan, timeout_s
        self.began = 0.0
        self.outcomes: list[Outcome] = []

    async def run(self, client: Client) -> None:
        _allow_many_connections()
        gc.freeze()  # a full garbage collection would pause the client, and count as the server's latency
        try:
            async with asyncio.TaskGroup() as group:
                self.began = time.perf_counter()
                for arrival, body, repeated in self.plan:
                    outcome = Outcome(self.began + arrival, repeated)
                    while (wait := outcome.due - time.perf_counter()) > 0:  # noqa: ASYNC110
                        await asyncio.sleep(max(wait, 0.001))  # the loop's timers round to milliseconds
                    self.outcomes.append(outcome)
                    group.create_task(attempt(client, body, outcome, self._timeout_s))
        finally:
            gc.unfreeze()


def _allow_many_connections() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
