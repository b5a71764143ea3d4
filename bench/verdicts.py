"""Check figures against their targets."""

import operator
import sys
from collections.abc import Iterable
from typing import Literal, NoReturn

Bound = Literal["at most", "at least", "under", "above"]
Target = tuple[str, float | None, Bound, float]  # name, figure if it was measured, side, bound

_HOLDS = {"at most": operator.le, "at least": operator.ge, "under": operator.lt, "above": operator.gt}


def judge(targets: Iterable[Target], failed: bool = False) -> NoReturn:
    """Print each verdict, and exit with status 1 if a target is missed or a measurement has `failed`."""
    for name, value, side, bound in targets:
        if value is None:
            figure, verdict = "", "not measured"
        else:
            holds = _HOLDS[side](value, bound)
            failed |= not holds
            figure, verdict = f"{value:.3g}", "holds" if holds else "MISSED"
        print(f"{name:<52}{figure:>8}   {f'{side} {bound:.3g}':<17}{verdict}")
    sys.exit(failed)
