"""Take samples of several servers in turns. A workload that fails is noted, and the others go on."""

import asyncio
import contextlib
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from statistics import median

import aiohttp
import httpx
import psutil
import uvloop

from foveal.errors import BenchError
from foveal.tools.bench.client import Endpoint, connect
from foveal.tools.bench.limits import Work, limits, measure_rates
from foveal.tools.bench.workload_run import is_a_rate
from foveal.tools.bench.workloads import Workloads

START = "start-up"
_REPEATS = 3
_MORE_REPEATS = {"followup": 9, "followup_12mp": 9, "decode_1": 5}  # short, so noisy and cheap to repeat
_QUIET_SECONDS, _QUIET_PERCENT, _MOST_WAITS = 0.5, 15, 20

Sampler = Callable[[str], Awaitable[float]]


@dataclass
class Figures:
    name: str
    samples: dict[str, list[float]] = field(default_factory=dict)
    # Foveal's figure over this one's, as the median of their turns.
    ratios: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)

    @property
    def medians(self) -> dict[str, float]:
        return {name: median(samples) for name, samples in self.samples.items()}

    @contextlib.contextmanager
    def noting_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except (BenchError, aiohttp.ClientError, httpx.HTTPError) as error:
            self.failures[name] = str(error) or type(error).__name__


@dataclass(frozen=True)
class Side:
    """One side of a comparison: the server at a URL, or the machine's limit for some work."""

    figures: Figures
    source: str | Work
    workloads: Collection[str]

    @contextlib.asynccontextmanager
    async def sampler(self) -> AsyncIterator[Sampler]:
        if isinstance(source := self.source, Work):
            yield partial(_sample_limit, source)
            return
        async with connect(Endpoint(source)) as client:
            workloads = Workloads(client)
            await workloads.warm_up(with_photo=not all(map(is_a_rate, self.workloads)))
            yield partial(_sample_server, workloads)


async def _sample_limit(work: Work, name: str) -> float:
    return limits(await asyncio.to_thread(measure_rates), work)[name]


async def _sample_server(workloads: Workloads, name: str) -> float:
    await workloads.prepare(name)
    return float(await getattr(workloads, name)())


def take_turns(ours: Side, others: Sequence[Side], seconds: float) -> None:
    """Sample our workloads on each side in turn. Repeats stop once a workload has taken `seconds` a side."""

    async def run() -> None:
        async with contextlib.AsyncExitStack() as stack:
            samplers = []
            for side in (side for side in (ours, *others) if side.workloads):
                with side.figures.noting_failure("every workload"):
                    samplers.append((side, await stack.enter_async_context(side.sampler())))
            for name in ours.workloads:
                taking_part = [(side.figures, sample) for side, sample in samplers if name in side.workloads]
                _record(name, ours.figures, await _samples(name, taking_part, seconds))

    uvloop.run(run())


async def _samples(
    name: str, sides: Sequence[tuple[Figures, Sampler]], seconds: float
) -> list[tuple[Figures, list[float]]]:
    found: list[list[float]] = [[] for _ in sides]
    deadline = time.perf_counter() + seconds * len(sides)
    for _ in range(_MORE_REPEATS.get(name, _REPEATS)):
        for (figures, sample), values in zip(sides, found, strict=True):
            if name not in figures.failures:
                await asyncio.to_thread(_wait_for_quiet)
                with figures.noting_failure(name):
                    values.append(await sample(name))
        if time.perf_counter() > deadline:
            break
    return [(f, values) for (f, _), values in zip(sides, found, strict=True) if name not in f.failures]


def _wait_for_quiet() -> None:
    """A server's threads spin after its answer, vLLM's for a second, which would slow the next side."""
    for _ in range(_MOST_WAITS):
        if max(psutil.cpu_percent(_QUIET_SECONDS, percpu=True)) < _QUIET_PERCENT:
            return
    print("the machine is not idle, so this sample may be slow", file=sys.stderr)


def _record(name: str, ours: Figures, found: Sequence[tuple[Figures, list[float]]]) -> None:
    our_values = next((values for figures, values in found if figures is ours), None)
    for figures, values in found:
        print(f"{figures.name}, {name}:", *(f"{value:.4g}" for value in values), file=sys.stderr)
        figures.samples.setdefault(name, []).extend(values)
        if our_values and figures is not ours:
            figures.ratios[name] = median(a / b for a, b in zip(our_values, values, strict=True))
