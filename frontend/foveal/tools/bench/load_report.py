"""The tables of a run under load."""

from collections.abc import Iterator, Mapping, Sequence

from foveal.tools.bench.summary import LATENCIES, PERCENTILES, Spread, Summary
from foveal.tools.bench.terminal import figure, printable, table

_SHOWN_ERRORS = 3
_LATE_MS = 20


def format_load(results: Sequence[Summary], goodput: Mapping[str, float]) -> str:
    models = {result.server: f"{result.server}: {printable(result.model)}" for result in results}
    latencies = _latencies(results)
    notes = [note for result in results for note in _notes(result)]
    if any(cell.endswith("*") for row in latencies for cell in row[3:]):
        notes.insert(0, "* too few samples: p90 needs 10 and p99 needs 100; raise --num-prompts")
    head = [*models.values(), *([f"good: {format_goodput(goodput)}"] if goodput else [])]
    blocks = "\n".join(head), table(_totals(results, bool(goodput)), 2), table(latencies, 3), "\n".join(notes)
    return "\n\n".join(filter(None, blocks))


def format_goodput(goodput: Mapping[str, float]) -> str:
    return ", ".join(f"{LATENCIES[name]} within {ms:g} ms" for name, ms in goodput.items())


def _totals(results: Sequence[Summary], with_goodput: bool) -> list[list[str]]:
    head = ["rate", "server", "sent", "failed", "achieved/s", "tokens/s", "repeated", "cached", "encoded"]
    rows = [head + ["goodput/s", "good"] * with_goodput]
    for result in results:
        row = [f"{result.request_rate:g}", result.server, str(result.sent), str(result.failed)]
        row += map(figure, (result.achieved_rate, result.output_tokens_per_s))
        row += map(_percent, (result.repeated_share, result.cached_share, result.encoded_share))
        rows.append(row + [figure(result.goodput), _percent(result.good_share)] * with_goodput)
    return rows


def _latencies(results: Sequence[Summary]) -> list[list[str]]:
    rows = [["latency, ms", "rate", "server", "samples", *(f"p{percentile} " for percentile in PERCENTILES)]]
    is_mixed = any(0 < result.repeated_share < 1 for result in results)
    for name, title in LATENCIES.items():
        if is_mixed or not name.startswith("ttft_"):
            for index, result in enumerate(results):
                start = ["" if index else title, f"{result.request_rate:g}", result.server]
                rows.append(start + _cells(result.latency_ms[name]))
    return rows


def _cells(spread: Spread) -> list[str]:
    marks = ("*" if spread.samples and not spread.supports(each) else " " for each in PERCENTILES)
    return [str(spread.samples), *(figure(spread.at(each)) + next(marks) for each in PERCENTILES)]


def _notes(result: Summary) -> Iterator[str]:
    where = f"{result.server} at {result.request_rate:g}/s"
    if result.interrupted:
        yield f"{where}: interrupted, so its latencies lack the slowest requests"
    errors = list(result.errors.items())
    for error, count in errors[:_SHOWN_ERRORS]:
        yield f"{where}: {count} failed: {printable(error[:300])}"
    if others := sum(count for _, count in errors[_SHOWN_ERRORS:]):
        yield f"{where}: {others} failed in other ways, which --output-json lists"
    if result.most_late_ms > max(_LATE_MS, (result.latency_ms["ttft"].p50 or 0) / 10):
        yield f"{where}: this client sent up to {result.most_late_ms:.0f} ms late, which counts as latency"


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"
