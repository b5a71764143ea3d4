"""Send each request when it is due, however many are still open, and note what becomes of it."""

import asyncio
import gc
import resource
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import httpx

from foveal.errors import BenchError
from foveal.tools.bench.client import Client, Timing, cause


class Planned(NamedTuple):
    arrival: float  # seconds from the start
    body: bytes
    repeated: bool | None


@dataclass
class Outcome:
    """Filled in while the request runs. Its times are the clock's."""

    due: float
    repeated: bool | None = None
    timing: Timing = field(default_factory=Timing)
    ended: float | None = None
    error: str | None = "it was open when the run was interrupted"


async def attempt(client: Client, body: bytes, outcome: Outcome, patience: float) -> None:
    try:
        async with asyncio.timeout(patience):
            ending = (await client.send(body, outcome.timing)).ending
        if ending is None:
            raise BenchError("the stream stopped with no finish reason")
        if ending in ("abort", "error"):
            raise BenchError(f"the stream's finish reason is {ending!r}")
        outcome.error = None
    except (TimeoutError, httpx.TimeoutException):
        outcome.error = f"it had no whole answer after {patience:g} s"
    except (BenchError, httpx.HTTPError, OSError) as error:
        outcome.error = cause(error)
    finally:
        outcome.ended = time.perf_counter()


class OpenLoop:
    """Its outcomes outlive an interrupt."""

    def __init__(self, plan: Sequence[Planned], patience: float) -> None:
        self.plan, self._patience = plan, patience
        self.began = 0.0
        self.outcomes: list[Outcome] = []

    async def run(self, client: Client) -> None:
        _allow_many_connections()
        gc.freeze()  # a collection over all that was imported and prepared would count as the server's time
        try:
            async with asyncio.TaskGroup() as group:
                self.began = time.perf_counter()
                for arrival, body, repeated in self.plan:
                    outcome = Outcome(self.began + arrival, repeated)
                    while (wait := outcome.due - time.perf_counter()) > 0:  # noqa: ASYNC110
                        await asyncio.sleep(max(wait, 0.001))  # the loop's timers round to milliseconds
                    self.outcomes.append(outcome)
                    group.create_task(attempt(client, body, outcome, self._patience))
        finally:
            gc.unfreeze()


def _allow_many_connections() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
