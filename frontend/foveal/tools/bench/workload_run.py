"""Run the named workloads on each server in turn, and report their medians beside the machine's limits."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median

import uvloop
from tqdm import tqdm

from foveal.errors import BenchError
from foveal.tools.bench.client import Endpoint, connect, new_salts
from foveal.tools.bench.limits import limits, measure_rates
from foveal.tools.bench.terminal import printable, table, warn
from foveal.tools.bench.workloads import Workloads
from foveal_shared.rates import Rates


@dataclass(frozen=True)
class Samples:
    """The measurements of one workload on one server."""

    server: str
    model: str
    workload: str
    unit: str
    samples: list[float]


@dataclass
class WorkloadRun:
    """A run of the named workloads. Results are added as it runs, so an interrupt does not lose them."""

    endpoints: Mapping[str, Endpoint]
    names: Sequence[str]
    repeats: int
    machine: Rates | None = None
    results: list[Samples] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)

    def measure(self) -> None:
        for server, salt in new_salts(self.endpoints).items():
            try:
                uvloop.run(self._measure(server, salt))
            except BenchError as error:
                self.failures[server] = str(error)
                if server != list(self.endpoints)[-1]:
                    warn(f"{server} is left out from here on: {error}")

    def text(self) -> str:
        assert self.machine
        results = sorted(self.results, key=lambda result: self.names.index(result.workload))
        return _report(results, self.machine, several_servers=len(self.endpoints) > 1)

    def document(self) -> dict[str, object]:
        assert self.machine
        results = [vars(result) | {"median": median(result.samples)} for result in self.results]
        return {
            "mode": "workloads",
            "machine": self.machine,
            "limits": limits(self.machine),
            "results": results,
        }

    async def _measure(self, server: str, salt: int) -> None:
        async with connect(self.endpoints[server]) as client:
            workloads, total = Workloads(client, salt), len(self.names) * self.repeats
            with tqdm(total=total, desc="warming up", leave=False, disable=None) as progress:
                await workloads.warm_up(with_photo=not all(map(is_a_rate, self.names)))
                progress.set_description("measuring the machine")
                self.machine = self.machine or await asyncio.to_thread(measure_rates)
                for name in self.names:
                    progress.set_description(f"{server}, {name}")
                    result = Samples(server, client.model, name, unit_of(name), [])
                    for index in range(self.repeats):
                        result.samples.append(await getattr(workloads, name)())
                        if not index:
                            self.results.append(result)
                        progress.update()


def is_a_rate(workload: str) -> bool:
    return workload.startswith("decode")


def unit_of(workload: str) -> str:
    return "tokens/s" if is_a_rate(workload) else "s"


def format_rates(rates: Rates, model: str = "SmolVLM2-256M") -> str:
    return (
        f"this machine: {rates.device}\n"
        f"its best: {rates.flops / 1e9:.0f} GFLOP/s, {rates.bytes_per_second / 1e9:.1f} GB/s"
        f" (its median read: {rates.usual_bytes_per_second / 1e9:.1f} GB/s)\n"
        f"limits hold for {model} served on this machine"
    )


def _report(results: Sequence[Samples], machine: Rates, several_servers: bool) -> str:
    bounds = limits(machine)
    rows = [["workload", "unit", "server", "samples", "median", "least", "most", "limit", "median/limit"]]
    for result in results:
        middle, bound = median(result.samples), bounds.get(result.workload)
        row = [result.workload, result.unit, result.server, str(len(result.samples))]
        row += (f"{value:.4g}" for value in (middle, min(result.samples), max(result.samples)))
        rows.append(row + ([f"{bound:.4g}", f"{middle / bound:.2f}"] if bound else ["", ""]))
    if not several_servers:
        rows = [[workload, unit, *figures] for workload, unit, _server, _samples, *figures in rows]
    models = {result.server if several_servers else "model": printable(result.model) for result in results}
    heading = (f"{label}: {model}" for label, model in models.items())
    return "\n".join([*heading, format_rates(machine), "", table(rows, 3 if several_servers else 2)])
