"""A weight that is still in its files. It is read only if its packed form is not on disk already."""

from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby
from typing import NamedTuple

import torch
from torch import Tensor

from foveal_engine.layers.weight import LoadedWeight, concatenated

FLOATS = "floats"  # the kind of every weight that is not quantised
_MOST_AT_ONCE = 2**22  # weights, so that unpacking and rounding them takes little memory


class _Piece(NamedTuple):
    read: Callable[[slice | Tensor], LoadedWeight]  # gives these of a tensor's outputs
    kind: Hashable  # pieces of one kind join without widening
    rows: range | Tensor


@dataclass(frozen=True)
class StoredWeight:
    """Outputs of tensors that share their inputs, one after another."""

    inputs: int
    _pieces: tuple[_Piece, ...]

    @classmethod
    def of(
        cls, outputs: int, inputs: int, kind: Hashable, read: Callable[[slice | Tensor], LoadedWeight]
    ) -> "StoredWeight":
        return cls(inputs, (_Piece(read, kind, range(outputs)),))

    @classmethod
    def joined(cls, weights: Iterable["StoredWeight"]) -> "StoredWeight":
        first, *others = weights
        for other in others:
            if other.inputs != first.inputs:
                raise ValueError(f"matrices of {first.inputs} and of {other.inputs} inputs cannot be joined")
        return cls(first.inputs, tuple(piece for weight in (first, *others) for piece in weight._pieces))

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self._starts[-1], self.inputs))

    @property
    def is_quantised(self) -> bool:
        return any(piece.kind != FLOATS for piece in self._pieces)

    def floats(self, dtype: torch.dtype) -> Tensor:
        return self.load().floats(dtype)

    def outputs(self, index: slice | Tensor) -> "StoredWeight":
        starts, pieces = self._starts, []
        if isinstance(index, slice):
            start, stop, _ = index.indices(starts[-1])
            for number in range(bisect_right(starts, start) - 1, bisect_right(starts, stop - 1)):
                piece, offset = self._pieces[number], starts[number]
                pieces.append(piece._replace(rows=piece.rows[max(start - offset, 0) : stop - offset]))
            return StoredWeight(self.inputs, tuple(pieces))
        chosen = torch.arange(starts[-1])[index.cpu()]
        numbers = torch.bucketize(chosen, torch.tensor(starts), right=True) - 1
        numbers, counts = numbers.unique_consecutive(return_counts=True)
        for number, run in zip(numbers.tolist(), chosen.split(counts.tolist()), strict=True):
            piece, run = self._pieces[number], run - starts[number]
            rows = run + piece.rows.start if isinstance(piece.rows, range) else piece.rows[run]
            pieces.append(piece._replace(rows=rows))
        return StoredWeight(self.inputs, tuple(pieces))

    def changed(
        self, change: Callable[[LoadedWeight], LoadedWeight], kind: Hashable = None
    ) -> "StoredWeight":
        """Apply a change, which treats each output by itself, to whatever is read. It may give a new kind."""

        def changed(piece: _Piece) -> _Piece:
            return _Piece(lambda rows: change(piece.read(rows)), kind or piece.kind, piece.rows)

        return StoredWeight(self.inputs, tuple(map(changed, self._pieces)))

    def runs(self) -> list["StoredWeight"]:
        """Its outputs in order, cut wherever the kind changes."""
        return [StoredWeight(self.inputs, tuple(run)) for _, run in groupby(self._pieces, lambda p: p.kind)]

    def load(self) -> LoadedWeight:
        size, parts = max(_MOST_AT_ONCE // max(self.inputs, 1), 1), []
        for piece in self._pieces:
            for start in range(0, len(piece.rows), size):
                rows = piece.rows[start : start + size]
                parts.append(piece.read(slice(rows.start, rows.stop) if isinstance(rows, range) else rows))
        return concatenated(parts)

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *accumulate(len(piece.rows) for piece in self._pieces)]


Weight = LoadedWeight | StoredWeight


def loaded(weight: Weight) -> LoadedWeight:
    return weight.load() if isinstance(weight, StoredWeight) else weight


def as_stored(weight: Weight) -> StoredWeight:
    if isinstance(weight, StoredWeight):
        return weight
    return StoredWeight.of(weight.shape[0], weight.shape[1], FLOATS, weight.outputs)
