"""Load-test each server at each request rate, one server at a time."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NoReturn

import uvloop
from tqdm import tqdm

from foveal.errors import BenchError
from foveal.runtime.tasks import first_of
from foveal.tools.bench.client import Endpoint, connect, new_salts
from foveal.tools.bench.load_report import format_load
from foveal.tools.bench.open_loop import OpenLoop, Outcome, Planned, arrivals, attempt
from foveal.tools.bench.summary import Summary, summarize
from foveal.tools.bench.terminal import warn
from foveal.tools.bench.traffic import Request, Traffic


@dataclass
class LoadRun:
    """A load test. Results are added as it runs, so an interrupt does not lose them."""

    endpoints: Mapping[str, Endpoint]
    traffic: Traffic
    rates: Sequence[float]
    seed: int
    overrides: Mapping[str, object]
    goodput: Mapping[str, float]
    timeout_s: float
    results: list[Summary] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)

    def measure(self) -> None:
        for rate in self.rates:
            prepare = cache(self._prepare)  # only one rate's requests are in memory at a time
            for name, salt in new_salts(self.endpoints).items():
                if name not in self.failures:
                    self._measure(name, rate, salt, prepare)

    def text(self) -> str:
        return format_load(self.results, self.goodput)

    def document(self) -> dict[str, object]:
        return {"mode": "load", "results": self.results}

    def _prepare(self, salt: int) -> list[Request]:
        requests = self.traffic.requests(salt)
        return list(tqdm(requests, "preparing requests", self.traffic.count, leave=False, disable=None))

    def _measure(self, name: str, rate: float, salt: int, prepare: Callable[[int], list[Request]]) -> None:
        endpoint = self.endpoints[name]
        try:
            model = uvloop.run(self._warm_up(endpoint, self.traffic.warm_ups(salt)))
        except BenchError as error:
            self.failures[name] = str(error)
            if len(self.failures) < len(self.endpoints):
                warn(f"{name} is left out from here on: {error}")
            return
        plan = [
            Planned(arrival, request.body(model, self.overrides), request.repeated)
            for arrival, request in zip(
                arrivals(self.traffic.count, rate, self.seed), prepare(salt), strict=True
            )
        ]
        loop, interrupted = OpenLoop(plan, self.timeout_s), True
        try:
            uvloop.run(self._send(replace(endpoint, model=model), loop, f"{name} at {rate:g}/s"))
            interrupted = False
        finally:
            if loop.outcomes:
                summary = summarize(name, model, rate, loop.began, loop.outcomes, self.goodput, interrupted)
                self.results.append(summary)

    async def _warm_up(self, endpoint: Endpoint, requests: Sequence[Request]) -> str:
        """Send requests until one succeeds, and return the model's name."""
        async with connect(endpoint, self.timeout_s) as client:
            for request in requests:
                outcome = Outcome(0)
                await attempt(client, request.body(client.model, self.overrides), outcome, self.timeout_s)
                if not outcome.error:
                    return client.model
        hint = "; try --no-ignore-eos" if "ignore_eos" in str(outcome.error) else ""
        raise BenchError(f"the warm-up request failed: {outcome.error}{hint}")

    async def _send(self, endpoint: Endpoint, loop: OpenLoop, title: str) -> None:
        async with connect(endpoint, self.timeout_s) as client:
            await first_of(loop.run(client), _show_progress(title, loop))


async def _show_progress(title: str, loop: OpenLoop) -> NoReturn:
    with tqdm(desc=title, total=len(loop.plan), leave=False, disable=None) as bar:
        while True:
            await asyncio.sleep(1)
            ended = [outcome for outcome in loop.outcomes if outcome.ended]
            bar.n, failed = len(ended), sum(bool(outcome.error) for outcome in ended)
            bar.set_postfix(open=len(loop.outcomes) - len(ended), failed=failed)
