"""What every tuned encoder does: embed patches, run the layers, and merge each cell of patches into a row.

All of it takes ranges of patches, so a stage can end anywhere. Units of any sizes can share the layers.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from foveal_engine.layers import Norm
from foveal_engine.layers.base import Branch, ForwardContext, Segments
from foveal_engine.layers.lora import LoadedAdapter, RowAdapters
from foveal_engine.layers.tower import TowerState
from foveal_engine.models.base import ModelConfig
from foveal_engine.models.encoders.jobs import Job, advance
from foveal_engine.models.encoders.parts import Chain, EncoderLayer
from foveal_engine.models.encoders.patches import Patches, Patching
from foveal_engine.models.encoders.positions import PositionEmbedding
from foveal_engine.models.weights import Weights
from foveal_shared.messages import Pixels

_STAGE_FLOPS = 4e9  # a hundredth of a second on two cores
_STEP = 96  # rows that are worth reading a matrix for
_MOST_PATCHES = {"cpu": 3072, "cuda": 2**17}  # in one call of a layer; the supervisor waits for each
_MOST_CELLS = {"cpu": _STEP, "cuda": 2**14}  # in one call of a chain


class Merger(NamedTuple):
    """Turns the patches, as they are after so many layers, into one part of each row."""

    after: int
    operators: Branch


@dataclass(frozen=True)
class UnitPass:
    """One unit, or several like ones that are embedded and merged together."""

    pixels: list[Pixels]
    patches: Patches
    hidden: Tensor  # its rows of the pass: the patches, and then any class row
    rows: Tensor  # [cells, mergers, the decoder's width]
    adapters: RowAdapters | None


class _Pass(NamedTuple):
    units: list[UnitPass]
    jobs: list[Job]


class TunedEncoder:
    """`embedding` takes a patch's values, and `norm` follows once the `positions` are added.

    A `class_row` joins each unit's patches, as it is. `merger` follows the last layer, and each of the `deep`
    ones adds a part to the rows. Without a merger, a subclass gives the `_results`.
    """

    shares_passes = True

    def __init__(
        self,
        weights: Weights,
        config: ModelConfig,
        patching: Patching,
        *,
        embedding: Branch,
        layers: Sequence[EncoderLayer],
        merger: Branch | None = None,
        positions: PositionEmbedding | None = None,
        norm: Norm | None = None,
        class_row: Tensor | None = None,
        deep: Sequence[Merger] = (),
    ) -> None:
        self._placement, self._dtype = weights.placement, weights.builder.dtype
        self._patching, self._cell, self._layers = patching, patching.merge**2, layers
        self._positions, self._norm, self._class_row = positions, norm, class_row
        self._embedding = Chain(weights, patching.values, embedding)
        self._width, self._outputs = self._embedding.outputs, config.get_text_config().hidden_size
        mergers = [Merger(len(layers), merger), *deep] if merger else []
        self._mergers = [(after, Chain(weights, self._width, operators)) for after, operators in mergers]
        if others := {chain.outputs for _, chain in self._mergers} - {self._outputs}:
            raise ValueError(
                f"the vision tower gives {min(others)} values, but the decoder takes {self._outputs}"
            )

    def flops(self, rows: int) -> float:
        patches = rows * self._cell
        chains = self._embedding.flops + sum(chain.flops for _, chain in self._mergers)
        window = min(self._patching.window**2 * self._cell, patches)
        layers = sum(
            layer.first_flops + layer.second_flops(window if layer.attention.in_windows else patches)
            for layer in self._layers
        )
        return patches * (chains + layers)

    def stages(self, rows: int) -> int:
        return max(math.ceil(self.flops(rows) / _STAGE_FLOPS), 2 * len(self._layers), 1)

    def run(
        self,
        values: Sequence[Any],
        start: float,
        stop: float,
        progress: Callable[[], None],
        adapter: LoadedAdapter | None = None,
    ) -> list[Any]:
        begun: _Pass = values[0] if start else self._begin(values, RowAdapters(adapter) if adapter else None)
        advance(begun.jobs, stop, progress)
        if stop < 1:
            return [begun]
        return [rows for unit in begun.units for rows in self._results(unit)]

    def _results(self, unit: UnitPass) -> list[Tensor]:
        """Split the rows among the units. They are copied, so that no cached entry keeps another's memory."""
        each = zip(unit.pixels, unit.rows.flatten(1).tensor_split(len(unit.pixels)), strict=True)
        return [self._finish(pixels, rows.clone() if len(unit.pixels) > 1 else rows) for pixels, rows in each]

    def _finish(self, pixels: Pixels, rows: Tensor) -> Tensor:
        """Turn the rows of a unit's cells, which come line by line, into the rows that the decoder gets."""
        return rows

    def _begin(self, given: Sequence[Pixels], adapters: RowAdapters | None) -> _Pass:
        device, extra = self._placement.device, int(self._class_row is not None)
        alike = [list(run) for _, run in groupby(given, attrgetter("shape", "mean", "std"))]
        if extra or self._patching.window:  # these belong to one unit
            alike = [[pixels] for pixels in given]
        cut = [Patches(run, self._patching, device) for run in alike]
        lengths = [len(patches) + extra for patches in cut]
        hidden = torch.empty(sum(lengths), self._width, dtype=self._dtype, device=device)
        units = []
        for pixels, patches, part in zip(alike, cut, hidden.split(lengths), strict=True):
            shape = len(patches.order.cells), len(self._mergers), self._outputs
            rows = hidden.new_empty(shape, dtype=self._placement.dtype)
            units.append(UnitPass(pixels, patches, part, rows, adapters))
            if self._class_row is not None:
                part[-1] = self._class_row
        tiles = [
            patches.grid.lines * patches.grid.columns + extra
            for patches in cut
            for _ in range(patches.grid.tiles)
        ]
        context = ForwardContext(
            positions=torch.cat([pad(patches.order.places[1:], (0, extra)) for patches in cut], 1),
            segments=[Segments(length, len(list(run))) for length, run in groupby(filter(None, tiles))],
            windows=[run for patches in cut for run in patches.order.windows],
            adapters=adapters,
        )
        return _Pass(units, list(self._jobs(units, TowerState(hidden, context))))

    def _jobs(self, units: Sequence[UnitPass], state: TowerState) -> Iterator[Job]:
        rows, device = len(state.hidden), self._placement.device.type
        # torch's operators may round a row by where it lies in a call, so a CPU always makes the same calls.
        chain_sizes = _STEP * self._cell, _MOST_CELLS[device] * self._cell
        for unit in units:
            yield Job(partial(self._embed, unit), len(unit.patches), self._embedding.flops, *chain_sizes)
        for depth in range(len(self._layers) + 1):
            if depth and rows:
                layer, sizes = self._layers[depth - 1], (_STEP, _MOST_PATCHES[device])
                seen = (
                    sum(run.number * run.length**2 for run in layer.attention.segments(state.context)) / rows
                )
                yield Job(partial(layer.halves.first_half, state), rows, layer.first_flops, *sizes)
                yield Job(partial(layer.halves.second_half, state), rows, layer.second_flops(seen), *sizes)
            for part, (after, chain) in enumerate(self._mergers):
                for unit in units if after == depth else ():
                    yield Job(partial(self._merge, unit, part), len(unit.patches), chain.flops, *chain_sizes)

    def _embed(self, unit: UnitPass, rows: slice) -> None:
        embedded = self._embedding(unit.patches[rows].to(self._dtype), unit.adapters)
        if self._positions:
            _, lines, columns = unit.patches.order.places[:, rows]
            embedded += self._positions(lines, columns, unit.patches.grid)
        unit.hidden[rows] = self._norm(embedded) if self._norm else embedded

    def _merge(self, unit: UnitPass, part: int, rows: slice) -> None:
        cells = unit.patches.order.cells[rows.start // self._cell : rows.stop // self._cell]
        _, chain = self._mergers[part]
        unit.rows[:, part].index_copy_(0, cells, chain(unit.hidden[rows], unit.adapters).to(unit.rows.dtype))
