"""Measure one server. A workload that fails is recorded, and the others are still measured."""

import contextlib
import sys
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import median

import aiohttp
import httpx
import uvloop

from foveal.errors import BenchError
from foveal.tools.bench.client import Endpoint, connect
from foveal.tools.bench.workload_run import is_a_rate
from foveal.tools.bench.workloads import Workloads

START = "start-up"
_REPEATS = 3
_MORE_REPEATS = {"followup": 9, "followup_12mp": 9, "decode_1": 5}  # short, so noisy and cheap to repeat


@dataclass
class Figures:
    name: str
    seconds: float  # a workload is not repeated once it has taken this long
    medians: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)

    def measure(self, url: str, workloads: Sequence[str]) -> None:
        if workloads:
            with self.noting_failure("every workload"):
                uvloop.run(self._measure(url, workloads))

    @contextlib.contextmanager
    def noting_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except (BenchError, aiohttp.ClientError, httpx.HTTPError) as error:
            self.failures[name] = str(error) or type(error).__name__

    async def _measure(self, url: str, names: Sequence[str]) -> None:
        async with connect(Endpoint(url)) as client:
            workloads = Workloads(client)
            await workloads.warm_up(with_photo=not all(map(is_a_rate, names)))
            for name in names:
                with self.noting_failure(name):
                    await workloads.prepare(name)
                    samples = await self._sample(getattr(workloads, name), _MORE_REPEATS.get(name, _REPEATS))
                    self.medians[name] = median(samples)
                    print(f"{self.name}, {name}:", *(f"{value:.4g}" for value in samples), file=sys.stderr)

    async def _sample(self, workload: Callable[[], Awaitable[float]], repeats: int) -> list[float]:
        deadline = time.perf_counter() + self.seconds
        samples = [await workload()]
        while len(samples) < repeats and time.perf_counter() < deadline:
            samples.append(await workload())
        return samples
