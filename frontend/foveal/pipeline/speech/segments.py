"""Read a window's tokens as timed segments. Times are in timestamps, from the window's start."""

from collections.abc import Sequence
from itertools import pairwise

from msgspec import Struct


class Timed(Struct, frozen=True):
    start: int
    end: int
    tokens: Sequence[int]


def split_window(tokens: Sequence[int], first: int, length: int) -> tuple[list[Timed], int]:
    """The segments, and where the next window starts. `first` is the token of the first timestamp.

    Two timestamps in a row part segments. A last one that is left open was cut off by the window's end,
    so it is dropped, and the next window starts where it did.
    """
    cuts = [index for index, pair in enumerate(pairwise(tokens), 1) if min(pair) >= first]
    is_closed = len(tokens) > 1 and tokens[-2] < first <= tokens[-1]
    if not cuts:
        start = max(tokens[0] - first, 0) if tokens else 0
        return [Timed(start, tokens[-1] - first if is_closed else length, tokens)], length
    runs = [tokens[start:end] for start, end in pairwise([0, *cuts, *[len(tokens)] * is_closed])]
    segments = [Timed(run[0] - first, run[-1] - first, run) for run in runs]
    return segments, length if is_closed else segments[-1].end
