"""Put each server under each rate of requests, one server at a time."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NoReturn

import uvloop
from tqdm import tqdm

from foveal.errors import BenchError
from foveal.runtime.tasks import first_of
from foveal.tools.bench.client import Target, connect
from foveal.tools.bench.load_report import format_load
from foveal.tools.bench.open_loop import OpenLoop, Outcome, Planned, attempt
from foveal.tools.bench.salts import new_salts
from foveal.tools.bench.schedule import arrivals
from foveal.tools.bench.summary import Summary, summarize
from foveal.tools.bench.terminal import warn
from foveal.tools.bench.traffic import Request, Traffic


@dataclass
class LoadRun:
    """Its results and failures grow as it runs, so they outlive an interrupt."""

    targets: Mapping[str, Target]
    traffic: Traffic
    rates: Sequence[float]
    seed: int
    overrides: Mapping[str, object]
    goodput: Mapping[str, float]
    patience: float
    results: list[Summary] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)

    def measure(self) -> None:
        for rate in self.rates:
            prepare = cache(self._prepare)  # one rate's requests are held at a time
            for name, salt in new_salts(self.targets).items():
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
        target = self.targets[name]
        try:
            model = uvloop.run(self._warm_up(target, self.traffic.warm_ups(salt)))
        except BenchError as error:
            self.failures[name] = str(error)
            if len(self.failures) < len(self.targets):
                warn(f"{name} is left out from here on: {error}")
            return
        plan = [
            Planned(arrival, request.body(model, self.overrides), request.repeated)
            for arrival, request in zip(
                arrivals(self.traffic.count, rate, self.seed), prepare(salt), strict=True
            )
        ]
        loop, interrupted = OpenLoop(plan, self.patience), True
        try:
            uvloop.run(self._send(replace(target, model=model), loop, f"{name} at {rate:g}/s"))
            interrupted = False
        finally:
            if loop.outcomes:
                summary = summarize(name, model, rate, loop.began, loop.outcomes, self.goodput, interrupted)
                self.results.append(summary)

    async def _warm_up(self, target: Target, requests: Sequence[Request]) -> str:
        """Gives the model's name."""
        async with connect(target, self.patience) as client:
            for request in requests:
                outcome = Outcome(0)
                await attempt(client, request.body(client.model, self.overrides), outcome, self.patience)
                if not outcome.error:
                    return client.model
        hint = "; try --no-ignore-eos" if "ignore_eos" in str(outcome.error) else ""
        raise BenchError(f"the warm-up request failed: {outcome.error}{hint}")

    async def _send(self, target: Target, loop: OpenLoop, title: str) -> None:
        async with connect(target, self.patience) as client:
            await first_of(loop.run(client), _show_progress(title, loop))


async def _show_progress(title: str, loop: OpenLoop) -> NoReturn:
    with tqdm(desc=title, total=len(loop.plan), leave=False, disable=None) as bar:
        while True:
            await asyncio.sleep(1)
            ended = [outcome for outcome in loop.outcomes if outcome.ended]
            bar.n, failed = len(ended), sum(bool(outcome.error) for outcome in ended)
            bar.set_postfix(open=len(loop.outcomes) - len(ended), failed=failed)
