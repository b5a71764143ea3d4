"""Rotary positions in a prompt whose spans are grids, as in Qwen's and GLM's models.

A grid's rows count from its origin on each axis, and what follows it goes on from its largest position.
"""

from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from foveal_shared.messages import Grid, Span

Axes = NDArray[np.int64]  # [3, tokens]: time, height and width


class _Placed(NamedTuple):
    start: int
    end: int
    grid: Grid
    origin: int
    shift: int  # of the tokens after it


class Positions:
    def __init__(self, spans: Sequence[Span]) -> None:
        self.shift = 0  # of the tokens after the last grid
        self._grids: list[_Placed] = []
        origin = 0
        for span in spans:
            if grid := span.grid:
                origin = origin if grid.continues else span.start + self.shift
                extent = max(grid.time + 1, grid.columns, -(-span.length // grid.columns))
                self.shift = origin + extent - span.end
                self._grids.append(_Placed(span.start, span.end, grid, origin, self.shift))

    def between(self, start: int, end: int) -> tuple[int, Axes | None]:
        """The shift at `start`, and the axes of every place up to `end` if a grid reaches among them."""
        if not self._grids or start >= self._grids[-1].end:
            return self.shift, None
        first = bisect_right(self._grids, start, key=lambda placed: placed.end)
        shift = self._grids[first - 1].shift if first else 0
        if self._grids[first].start >= end:
            return shift, None
        places = np.arange(start, end)
        axes = np.tile(places + shift, (3, 1))
        for placed in self._grids[first:]:
            if placed.start >= end:
                break
            rows = slice(max(placed.start - start, 0), placed.end - start)
            later = slice(rows.stop, None)
            axes[0, rows] = placed.origin + placed.grid.time
            axes[1:, rows] = placed.origin + np.stack(
                np.divmod(places[rows] - placed.start, placed.grid.columns)
            )
            axes[:, later] = places[later] + placed.shift
        return shift, axes
