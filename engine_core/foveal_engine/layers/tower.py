"""A tower's layer, which runs in two halves around its attention.

Each half takes any range of rows, so a large picture can pause inside a layer. All rows must pass the first
half, in order, before any enters the second.
"""

import ctypes
from abc import ABC, abstractmethod
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from foveal_engine.kernels.instructions import Kind, Place
from foveal_engine.kernels.native import check
from foveal_engine.kernels.pages import empty_in_huge_pages
from foveal_engine.layers.attention import TowerAttention
from foveal_engine.layers.base import Branch, ForwardContext, run_branch
from foveal_engine.layers.linear import Packer
from foveal_engine.layers.native import address_of
from foveal_engine.layers.translation import NoNativeForm, Translation


@dataclass(slots=True)
class TowerState:
    """Some units' patches on their way through the layers."""

    hidden: Tensor  # [rows, width]
    context: ForwardContext
    kept: Tensor | None = None  # what a layer's first half leaves for its second


def split_at_attention(branches: Sequence[Branch]) -> tuple[Branch, TowerAttention, list[Branch]]:
    """The operators before the first branch's attention, that attention, and the branches after it."""
    first, *others = branches
    for index, operator in enumerate(first):
        if isinstance(operator, TowerAttention):
            return first[:index], operator, [first[index + 1 :], *others]
    raise ValueError("a tower's layer begins with its attention")


class TowerLayer(ABC):
    @abstractmethod
    def first_half(self, state: TowerState, rows: slice) -> None:
        """Give these rows their queries, keys and values."""

    @abstractmethod
    def second_half(self, state: TowerState, rows: slice) -> None:
        """Take these rows through attention and the rest of the layer, in place."""


class TorchTowerLayer(TowerLayer):
    def __init__(self, branches: Sequence[Branch]) -> None:
        self._before, self._attention, (self._after, *self._others) = split_at_attention(branches)

    def first_half(self, state: TowerState, rows: slice) -> None:
        total, context = len(state.hidden), state.context
        is_whole = rows == slice(0, total)
        if not is_whole and context.positions is not None:
            context = ForwardContext(positions=context.positions[..., rows], adapters=context.adapters)
        context.hidden = state.hidden[rows]
        projected = run_branch(self._before, context)
        if is_whole:
            state.kept = projected
            return
        if state.kept is None or not rows.start:
            state.kept = projected.new_empty(total, projected.shape[1])
        state.kept[rows] = projected

    def second_half(self, state: TowerState, rows: slice) -> None:
        assert state.kept is not None, "the first half leaves it"
        hidden, adapters = state.hidden[rows], state.context.adapters
        attended = self._attention(state.kept, state.context, rows)
        if rows.stop == len(state.hidden):
            state.kept = None
        hidden += run_branch(self._after, ForwardContext(adapters=adapters, hidden=attended))
        for branch in self._others:
            hidden += run_branch(branch, ForwardContext(adapters=adapters, hidden=hidden))


class NativeTowerLayer(TowerLayer):
    """A layer over float32 activations. Raises `NoNativeForm` if the library cannot run it."""

    def __init__(self, branches: Sequence[Branch], width: int, packer: Packer) -> None:
        self._kernel, self._threads, self._width = packer.kernel, torch.get_num_threads(), width
        _, self._attention, _ = split_at_attention(branches)
        self._layer = Translation(branches, width, packer)
        self._address = ctypes.addressof(program := self._layer.program)
        steps = program.instructions[: program.count]
        middle = next(index for index, step in enumerate(steps) if step.kind >= Kind.ATTEND_CACHED)
        if any(step.target == Place.PROJECTED for step in steps[middle:]):  # other rows still read those
            raise NoNativeForm

    def first_half(self, state: TowerState, rows: slice) -> None:
        self._run(False, state, rows)

    def second_half(self, state: TowerState, rows: slice) -> None:
        self._run(True, state, rows)

    def _run(self, is_second: bool, state: TowerState, rows: slice) -> None:
        """Native code trusts its arguments, so they are checked here."""
        segments = self._attention.segments(state.context)
        total, count = sum(run.length * run.number for run in segments), rows.stop - rows.start
        if len(state.hidden) != total:
            raise ValueError(f"the segments hold {total} rows, but there are {len(state.hidden)}")
        hidden, cos, sin = address_of(state.hidden[rows], count, self._width), 0, 0
        if rotary := self._layer.rotary:
            angles = state.context.angles(rotary, torch.float32)
            cos, sin = (address_of(part[rows], count, 1, rotary.size) for part in angles)
        table = array("q", chain(*segments))
        runs = table.buffer_info()[0], len(segments)
        floats = self._kernel.kept_floats(self._address, *runs)
        if state.kept is None or state.kept.numel() < floats:
            state.kept = empty_in_huge_pages(4 * floats).view(torch.float32)
        arguments = is_second, hidden, rows.start, count, cos, sin, *runs, state.kept.data_ptr()
        adapters = state.context.adapters and state.context.adapters.address(count)
        check(self._kernel.run_tower_half(self._address, *arguments, adapters, self._threads))
