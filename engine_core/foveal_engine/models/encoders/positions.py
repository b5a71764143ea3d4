"""A learned table of positions, resized to a picture's patches."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, interpolate

from foveal_engine.kernels.cuda.copies import upload
from foveal_engine.models.encoders.patches import PatchGrid

# From some patches' lines and columns to their `[patches, width]`.
PositionEmbedding = Callable[[Tensor, Tensor, PatchGrid], Tensor]


class LearnedPositions:
    """`table` is `[side * side, width]`. The options are those of torch's `interpolate`.

    Only the patches that are asked for are computed, since a large picture is embedded in pieces.
    """

    def __init__(
        self,
        table: Tensor,
        side: int,
        mode: str = "bilinear",
        align_corners: bool = False,
        antialias: bool = False,
    ) -> None:
        if len(table) != side**2:
            raise ValueError(f"the tower has {len(table)} positions, but its configuration says {side**2}")
        self._table, self._side, self._options = table.float(), side, (mode, align_corners, antialias)

    def __call__(self, lines: Tensor, columns: Tensor, grid: PatchGrid) -> Tensor:
        side, device = self._side, self._table.device
        if grid.lines == grid.columns == side:
            return self._table[lines * side + columns]
        y, y_weights = (part[lines, :, None] for part in _taps(side, grid.lines, device, *self._options))
        x, x_weights = (part[columns, None] for part in _taps(side, grid.columns, device, *self._options))
        weights = (y_weights * x_weights).flatten(1)
        return embedding_bag((y * side + x).flatten(1), self._table, mode="sum", per_sample_weights=weights)


@functools.lru_cache(32)
def _taps(
    side: int, count: int, device: torch.device, mode: str, align_corners: bool, antialias: bool
) -> tuple[Tensor, Tensor]:
    """Which of an axis's `side` entries each of `count` places reads, and with what weights."""
    identity = torch.eye(side)[None, None]
    weights = interpolate(identity, (count, side), None, mode, align_corners, antialias=antialias)[0, 0]
    taps = weights.abs().topk(int(weights.count_nonzero(1).max())).indices
    return upload(taps, device), upload(weights.gather(1, taps), device)
