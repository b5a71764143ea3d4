"""Compare Foveal's figures with the machine's limits and with its peers: the table and the speed targets."""

from collections.abc import Sequence
from dataclasses import dataclass

from figures import START, Figures
from verdicts import Bound, Target

from foveal.cli.bench import WORKLOADS
from foveal.tools.bench.terminal import table
from foveal.tools.bench.workload_run import is_a_rate, unit_of

INT8, OVERHEAD = "cold_int8", "overhead"


@dataclass(frozen=True)
class Comparison:
    ours: Figures
    peers: Sequence[Figures]
    limit: Figures
    int8: Figures | None = None

    def table(self) -> str:
        servers = [self.limit, self.ours, *filter(None, [self.int8]), *self.peers]
        rows = [["workload", "unit", *(server.name for server in servers)]]
        for name in (*WORKLOADS, START, OVERHEAD):
            cells = ["failed" if name in s.failures else _cell(s.medians.get(name)) for s in servers]
            if any(cells):
                rows.append([name, unit_of(name), *cells])
        failures = (f"{s.name} failed at {name}: {why}" for s in servers for name, why in s.failures.items())
        return "\n".join([table(rows, 2), *failures])

    def targets(self, has_vnni: bool, is_default: bool) -> list[Target]:
        """The speed targets. Some depend on the default model's tiles and size, and apply only to it."""
        int8 = self.int8.ratios.get("cold") if self.int8 else None
        shared: list[Target] = [
            (f"{INT8} / cold", int8 and 1 / int8, "at most", 0.6 if has_vnni else 0.8),
            self.to_peers("followup", "at most", 0.5),
            self._to_cold("stall", 1 / 25),
            ("live / clip", self._over("live", self.ours.medians.get("clip")), "at most", 1 / 50),
            self.to_peers(START, "at most", 0.25, only="vllm"),
        ]
        if not is_default:
            return [
                self.to_limit("cold", "at most", 1.25),
                self.to_peers("cold", "at most", 0.8),
                self.to_peers("decode_1", "above", 1),
                self.to_peers("decode_8", "at least", 1.3),
                *shared,
            ]
        return [
            self.to_limit("cold", "at most", 1.35),
            self.to_peers("cold", "under", 1),
            self._to_cold("followup", 1 / 80),
            self.to_peers("followup_12mp", "at most", 0.5),
            self._to_cold("followup_12mp", 1 / 80),
            self._to_cold("moved", 0.1),
            self.to_peers("moved", "under", 1),
            self._to_cold("screen", 0.22),
            self.to_peers("camera", "at most", 0.25),
            self.to_limit("decode_1", "at least", 0.7),
            self.to_peers("decode_1", "above", 1, only="llama"),
            self.to_peers("decode_16", "at least", 1.2),
            ("overhead of a cached text request, ms", self._over(OVERHEAD, 1e-3), "under", 3),
            *shared,
        ]

    def to_limit(self, name: str, side: Bound, bound: float) -> Target:
        return f"{name} / its limit", self.limit.ratios.get(name), side, bound

    def to_peers(self, name: str, side: Bound, bound: float, only: str = "") -> Target:
        """A target against the strongest of the peers whose names start with `only`."""
        rivals = [peer for peer in self.peers if name in peer.ratios and peer.name.lower().startswith(only)]
        if not rivals:
            return f"{name} / {only or 'the best peer'}", None, side, bound
        best = (min if is_a_rate(name) else max)(rivals, key=lambda peer: peer.ratios[name])
        label = best.name if only else f"the best peer, {best.name}"
        return f"{name} / {label}", best.ratios[name], side, bound

    def _to_cold(self, name: str, bound: float) -> Target:
        return f"{name} / cold", self._over(name, self.ours.medians.get("cold")), "at most", bound

    def _over(self, name: str, other: float | None) -> float | None:
        return self.ours.medians[name] / other if other and name in self.ours.medians else None


def _cell(value: float | None) -> str:
    return "" if value is None else f"{value:.4g}"
