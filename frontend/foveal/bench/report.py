"""Run the workloads, and set their medians beside the machine's limits."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

import uvloop
from tqdm import tqdm

from foveal.bench.client import Target, connect
from foveal.bench.limits import limits, measure_rates
from foveal.bench.workloads import Workloads
from foveal_shared.rates import Rates


@dataclass(frozen=True)
class Report:
    model: str
    rates: Rates
    samples: dict[str, list[float]]

    def median(self, workload: str) -> float:
        return median(self.samples[workload])


def run_benchmark(target: Target, names: Sequence[str], repeats: int) -> Report:
    return uvloop.run(_run(target, list(dict.fromkeys(names)), repeats))


async def _run(target: Target, names: Sequence[str], repeats: int) -> Report:
    samples: dict[str, list[float]] = {name: [] for name in names}
    async with connect(target) as client:
        workloads = Workloads(client)
        with tqdm(total=len(names) * repeats, desc="warming up", leave=False, disable=None) as progress:
            await workloads.warm_up(with_photo=not all(map(is_a_rate, names)))
            progress.set_description("measuring the machine")
            rates = await asyncio.to_thread(measure_rates)
            for name in names:
                progress.set_description(name)
                for _ in range(repeats):
                    samples[name].append(await getattr(workloads, name)())
                    progress.update()
        return Report(client.model, rates, samples)


def is_a_rate(workload: str) -> bool:
    return workload.startswith("decode")


def format_rates(rates: Rates) -> str:
    return (
        f"this machine: {rates.device}\n"
        f"its best: {rates.flops / 1e9:.0f} GFLOP/s, {rates.bytes_per_second / 1e9:.1f} GB/s\n"
        "limits hold for SmolVLM2-256M served on this machine"
    )


def format_report(report: Report) -> str:
    bounds = limits(report.rates)
    lines = [
        f"model: {report.model}",
        format_rates(report.rates),
        "",
        f"{'workload':<15}{'unit':<10}{'median':>9}{'least':>9}{'most':>9}{'limit':>9}{'median/limit':>14}",
    ]
    for name, samples in report.samples.items():
        figures = "".join(f"{value:>9.4g}" for value in (report.median(name), min(samples), max(samples)))
        limit = f"{bounds[name]:>9.4g}{report.median(name) / bounds[name]:>14.2f}" if name in bounds else ""
        lines.append(f"{name:<15}{'tokens/s' if is_a_rate(name) else 's':<10}{figures}{limit}")
    return "\n".join(lines)
