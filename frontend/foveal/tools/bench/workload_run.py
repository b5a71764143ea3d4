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
        if len(self.endpoints) == 1:
            return _one_server(self.results, self.machine)
        return _side_by_side(
            sorted(self.results, key=lambda each: self.names.index(each.workload)), self.machine
        )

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
                    result = Samples(server, client.model, name, "tokens/s" if is_a_rate(name) else "s", [])
                    for index in range(self.repeats):
                        result.samples.append(await getattr(workloads, name)())
                        if not index:
                            self.results.append(result)
                        progress.update()


def is_a_rate(workload: str) -> bool:
    return workload.startswith("decode")


def format_rates(rates: Rates, model: str = "SmolVLM2-256M") -> str:
    return (
        f"this machine: {rates.device}\n"
        f"its best: {rates.flops / 1e9:.0f} GFLOP/s, {rates.bytes_per_second / 1e9:.1f} GB/s"
        f" (its median read: {rates.usual_bytes_per_second / 1e9:.1f} GB/s)\n"
        f"limits hold for {model} served on this machine"
    )


def _one_server(results: Sequence[Samples], machine: Rates) -> str:
    bounds = limits(machine)
    lines = [
        f"model: {printable(results[0].model)}",
        format_rates(machine),
        "",
        f"{'workload':<15}{'unit':<10}{'median':>9}{'least':>9}{'most':>9}{'limit':>9}{'median/limit':>14}",
    ]
    for result in results:
        name, middle = result.workload, median(result.samples)
        figures = "".join(f" {value:>8.4g}" for value in (middle, min(result.samples), max(result.samples)))
        limit = f" {bounds[name]:>8.4g}{middle / bounds[name]:>14.2f}" if name in bounds else ""
        lines.append(f"{name:<15}{result.unit:<10}{figures}{limit}")
    return "\n".join(lines)


def _side_by_side(results: Sequence[Samples], machine: Rates) -> str:
    bounds = limits(machine)
    rows = [["workload", "unit", "server", "samples", "median", "least", "most", "limit", "median/limit"]]
    for result in results:
        middle, bound = median(result.samples), bounds.get(result.workload)
        row = [result.workload, result.unit, result.server, str(len(result.samples))]
        row += (f"{value:.4g}" for value in (middle, min(result.samples), max(result.samples)))
        rows.append(row + ([f"{bound:.4g}", f"{middle / bound:.2f}"] if bound else ["", ""]))
    models = {result.server: f"{result.server}: {printable(result.model)}" for result in results}
    return "\n".join([*models.values(), format_rates(machine), "", table(rows, 3)])
