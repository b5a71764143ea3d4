"""Draw a run's results. Only this file needs matplotlib."""

import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from statistics import median

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from foveal.tools.bench.load import LoadRun
from foveal.tools.bench.load_report import format_goodput
from foveal.tools.bench.summary import LATENCIES, PERCENTILES, Summary
from foveal.tools.bench.terminal import figure
from foveal.tools.bench.workload_run import WorkloadRun, is_a_rate

_MARKERS = "osD^vP"


def save_plot(run: LoadRun | WorkloadRun, path: Path) -> None:
    # Dollar signs in a server's name must not be parsed as math.
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        drawing = _load(run) if isinstance(run, LoadRun) else _workloads(run)
        drawing.savefig(path, dpi=120)


def _load(run: LoadRun) -> Figure:
    """Draw a row for each latency and a column for each percentile, above a row of throughput."""
    drawing = Figure((12, 11), layout=ConstrainedLayoutEngine(w_pad=0.1, h_pad=0.08))
    grid = drawing.subplots(4, 3)
    rates = sorted({result.request_rate for result in run.results})
    places = _places(rates)
    for index, server in enumerate(run.endpoints):
        results = sorted(
            (each for each in run.results if each.server == server), key=lambda each: each.request_rate
        )
        across = [places[result.request_rate] for result in results]
        for row, name in zip(grid, ("ttft", "itl", "e2el"), strict=False):
            for axes, percentile in zip(row, PERCENTILES, strict=True):
                spreads = [result.latency_ms[name] for result in results]
                solid = [
                    spread.supports(percentile) and not result.failed and not result.interrupted
                    for spread, result in zip(spreads, results, strict=True)
                ]
                _line(axes, index, across, [spread.at(percentile) for spread in spreads], solid)
                axes.set(title=f"{LATENCIES[name]}, p{percentile}", ylabel="ms")
        for axes, (title, unit, values) in zip(grid[3], _totals(results, bool(run.goodput)), strict=True):
            _line(axes, index, across, values, [not result.interrupted for result in results])
            axes.set(title=title, ylabel=unit)
    margin = (max(places.values()) - min(places.values())) / 15 or 1
    for axes in grid.flat:
        axes.set_xticks(list(places.values()), [f"{rate:g}" for rate in rates])
        axes.set_xlabel("requests offered a second, log scale")
        axes.set_xlim(min(places.values()) - margin, max(places.values()) + margin)
        axes.set_ylim(0, 1.1 * axes.dataLim.y1 if axes.dataLim.y1 > 0 else 1)
        axes.grid(alpha=0.3)
        if not math.isfinite(axes.dataLim.y1):
            axes.set_yticks([])
            axes.text(0.5, 0.5, "no samples", ha="center", transform=axes.transAxes)
    notes = [f"{run.traffic.count} requests at each rate"]
    notes += [f"good: {format_goodput(run.goodput)}"] if run.goodput else []
    hollow = "hollow: too few samples for the percentile, or requests that failed or were interrupted"
    drawing.supxlabel(f"{'; '.join(notes)}\n{hollow}", fontsize="medium")
    _legend(drawing, run)
    return drawing


def _places(rates: Sequence[float]) -> dict[float, float]:
    """Each rate's position on a log axis. Infinity is one step past the rest."""
    places = {rate: math.log2(rate) for rate in rates if rate < math.inf}
    return places | ({math.inf: max(places.values(), default=0) + 1} if math.inf in rates else {})


def _totals(results: Sequence[Summary], with_goodput: bool) -> list[tuple[str, str, Sequence[float | None]]]:
    return [
        ("achieved rate", "answers a second", [result.achieved_rate for result in results]),
        ("goodput", "good answers a second", [result.goodput for result in results])
        if with_goodput
        else ("output", "tokens a second", [result.output_tokens_per_s for result in results]),
        ("failed", "% of requests", [100 * result.failed / result.sent for result in results]),
    ]


def _line(
    axes: Axes, index: int, across: Sequence[float], values: Sequence[float | None], solid: Sequence[bool]
) -> None:
    colour, heights = f"C{index}", [math.nan if value is None else value for value in values]
    axes.plot(across, heights, color=colour)
    for place, height, is_solid in zip(across, heights, solid, strict=True):
        face = colour if is_solid else "white"
        axes.plot(place, height, marker=_marker(index), color=colour, markerfacecolor=face, clip_on=False)


def _workloads(run: WorkloadRun) -> Figure:
    """Draw a panel for each workload, since their scales differ widely."""
    names, servers = list(dict.fromkeys(result.workload for result in run.results)), list(run.endpoints)
    columns = min(len(names), 4)
    rows = math.ceil(len(names) / columns)
    drawing = Figure((max(3 * columns, 6), 3 * rows + 1), layout="constrained")
    panels = {name: drawing.add_subplot(rows, columns, place) for place, name in enumerate(names, 1)}
    for result in run.results:
        axes, index, middle = panels[result.workload], servers.index(result.server), median(result.samples)
        reach = [[middle - min(result.samples)], [max(result.samples) - middle]]
        bars = axes.bar(index, middle, yerr=reach, color=f"C{index}", capsize=4)
        axes.bar_label(bars, [figure(middle)], padding=2)
        better = "more" if is_a_rate(result.workload) else "less"
        axes.set(title=result.workload, ylabel=f"{result.unit} ({better} is better)", xticks=[])
        axes.set_xlim(-0.7, len(servers) - 0.3)
        axes.margins(y=0.15)
    drawing.supxlabel(
        f"the median of up to {run.repeats} samples, with the least and the most", fontsize="medium"
    )
    _legend(drawing, run)
    return drawing


def _legend(drawing: Figure, run: LoadRun | WorkloadRun) -> None:
    count = len(run.endpoints)
    keys = [
        Line2D([], [], color=f"C{index}", marker=_marker(index))
        if isinstance(run, LoadRun)
        else Patch(color=f"C{index}")
        for index in range(count)
    ]
    letters = int(11 * drawing.get_figwidth())  # 11 fit in an inch
    fitting = max(letters // (max(map(len, run.endpoints)) + 18), 1)
    legend = drawing.legend(keys, ["-"] * count, loc="outside upper center", ncols=min(count, fitting))
    # The names are set afterwards, because matplotlib may skip a label that starts with an underscore.
    for text, name in zip(legend.get_texts(), run.endpoints, strict=True):
        text.set_text(f"{name} (failed)" if name in run.failures else name)


def _marker(index: int) -> str:
    return _MARKERS[index % len(_MARKERS)]
