"""What each fault cost, as a table."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from foveal.tools.drill.load import Tally

_COLUMNS = ("times", "answers", "lost", "changed", "restarts", "interrupted", "recovery s", "pause s")


@dataclass(frozen=True)
class Outcome:
    fault: str
    times: int
    tally: Tally
    restarts: int
    interrupted: int
    recoveries: list[float]
    problems: list[str]
    not_run: str | None = None  # the reason, if it was skipped

    @property
    def failures(self) -> list[str]:
        changed = [f"{self.tally.changed} answers changed"] if self.tally.changed else []
        lost = [f"an answer was lost: {reason}" for reason in self.tally.lost]
        return list(dict.fromkeys([*self.problems, *lost, *changed]))


def format_outcomes(outcomes: Sequence[Outcome]) -> str:
    lines = [_row("fault", *_COLUMNS)]
    for each in outcomes:
        if each.not_run:
            lines.append(f"{each.fault:<9}  not run: {each.not_run}")
            continue
        counts = each.times, each.tally.answers, len(each.tally.lost), each.tally.changed
        recovery = f"{median(each.recoveries):.2f}" if each.recoveries else "-"
        pause = f"{each.tally.longest_pause:.2f}"
        lines.append(_row(each.fault, *counts, each.restarts, each.interrupted, recovery, pause))
    failures = [f"{each.fault}: {failure}" for each in outcomes for failure in each.failures]
    return "\n".join([*lines, "", *(failures or ["Nothing was lost, changed or leaked."])])


def _row(fault: str, *cells: object) -> str:
    return f"{fault:<9}" + "".join(f"{c:>{len(name) + 2}}" for name, c in zip(_COLUMNS, cells, strict=True))
