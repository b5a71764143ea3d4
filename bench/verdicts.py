"""Hold figures to their targets."""

import sys
from collections.abc import Iterable
from typing import Literal, NoReturn

Target = tuple[str, float, Literal["at most", "at least"], float]  # name, figure, side, bound


def judge(targets: Iterable[Target]) -> NoReturn:
    """Print each, and exit with status 1 if one is missed."""
    missed = False
    for name, value, side, bound in targets:
        holds = value <= bound if side == "at most" else value >= bound
        missed |= not holds
        print(f"{name:<44}{value:>8.3g}   {side} {bound:<7.3g}{'holds' if holds else 'MISSED'}")
    sys.exit(missed)
