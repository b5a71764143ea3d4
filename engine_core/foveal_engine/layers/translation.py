"""Translate a layer's operators into the native library's instructions.

Neighbours are fused on the way: a norm with the linear map after it, and that with its activation or with
the sum or product that ends a branch.
"""

import ctypes
from collections.abc import Iterator, Sequence
from dataclasses import astuple
from itertools import groupby, zip_longest
from typing import TypeVar

import torch
from torch import Tensor

from foveal_engine.kernels.instructions import (
    ACTIVATION_CODES,
    ConvolutionData,
    DeltaRuleData,
    ExpertsData,
    Finish,
    HeadShape,
    Instruction,
    Join,
    Kind,
    Matrix,
    NormData,
    Place,
    Program,
)
from foveal_engine.kernels.packing import Arithmetic
from foveal_engine.layers import (
    Activation,
    Attention,
    Clipped,
    Convolve,
    DeltaRule,
    Experts,
    HeadNorm,
    Linear,
    Norm,
    Rotary,
    Rotate,
    Scale,
    Times,
    TimesLayerInput,
    TowerAttention,
)
from foveal_engine.layers.base import Branch, Operator
from foveal_engine.layers.clipped import Bounds
from foveal_engine.layers.joins import Side
from foveal_engine.layers.linear import Packer
from foveal_engine.layers.lora import UpdateLayout
from foveal_engine.layers.recurrent import StateSlice
from foveal_engine.layers.weight import RUN

T = TypeVar("T")

_OnHeads = HeadNorm | Rotate | Attention | TowerAttention
_Mixer = _OnHeads | Convolve | DeltaRule | Experts  # these take their rows from `Place.PROJECTED`
_WHOLE = (Place.PROJECTED, Place.ATTENDED)


class NoNativeForm(Exception):
    """The library cannot run these operators in this order."""


class Translation:
    """A layer's program, and what a call of it needs. Its operators' widths must have been checked."""

    def __init__(self, branches: Sequence[Branch], width: int, packer: Packer, scale: float = 1) -> None:
        self._packer, self._width = packer, width
        self.rotary: Rotary | None = None
        self.attention: Attention | None = None
        self.state_floats = 0  # where the last of its recurrent states ends
        self.input_width = 0  # of the layer's own input
        self._kept: list[object] = []  # what the instructions point to
        instructions = [step for branch in branches for step in self._branch(branch, Place.HIDDEN, Join.ADD)]
        if scale != 1:
            instructions.append(_scale(Place.HIDDEN, Place.HIDDEN, width, Join.REPLACE, scale))
        _check_places(instructions)
        self.program = Program.of(instructions)

    def _branch(self, branch: Branch, into: Place, join: Join) -> Iterator[Instruction]:
        """Translate a branch that begins at the hidden state, and whose result joins the rows at `into`."""
        rest, place, width = list(branch), Place.HIDDEN, self._width
        while rest:
            operator = rest.pop(0)
            if isinstance(operator, _Mixer) and place is Place.PROJECTED and into is Place.HIDDEN:
                *others, last = self._mixer(operator, width)
                yield from (*others, last)
                place, width = Place(last.target), last.outputs
            elif isinstance(operator, Side) and place in _WHOLE and into is Place.HIDDEN:
                yield from self._branch(
                    operator.branch, place, Join.MULTIPLY if isinstance(operator, Times) else Join.ADD
                )
            elif isinstance(operator, TimesLayerInput) and place is not Place.HIDDEN and not self.input_width:
                self.input_width = width
                yield _scale(Place.LAYER_INPUT, place, width, Join.MULTIPLY)
            else:
                steps = self._on_rows(operator, rest, width)
                target = _place_for(rest[0], place) if rest else into
                if target is place or (rest and target is into):  # it would overwrite an input
                    raise NoNativeForm
                for step in steps:
                    if step.finish.join and not rest:
                        raise NoNativeForm
                    step.source, step.target = place, target
                    step.finish.join = step.finish.join if rest else join
                yield from steps
                place, width = target, steps[-1].outputs
        if place is not into:
            yield _scale(place, into, width, join)

    def _on_rows(self, operator: Operator, rest: list[Operator], width: int) -> list[Instruction]:
        """Translate a norm, a scale or a linear map. What is fused with it is taken from `rest`."""
        instruction = Instruction(Kind.PROJECT, inputs=width)
        if isinstance(operator, Scale):
            factors = NormData(*self._floats(operator.weight))
            return [Instruction(Kind.SCALE, inputs=width, outputs=width, norm=factors)]
        if isinstance(operator, Norm):
            if not (rest and isinstance(rest[0], Linear | Clipped)):
                return [self._normalize(operator, width)]
            instruction.norm, operator = self._norm(operator), rest.pop(0)
        if rest and isinstance(activation := rest[0], Activation) and activation.name in ACTIVATION_CODES:
            instruction.finish = Finish(ACTIVATION_CODES[activation.name], activation.gated)
            del rest[0]
        gated = bool(instruction.finish.gated)
        if isinstance(operator, Clipped):
            return self._side_by_side(operator.linears, instruction, operator.bounds)
        if isinstance(operator, Linear) and len(runs := operator.runs()) > 1:
            return self._side_by_side(runs, instruction)
        instruction.matrix = self._matrix(operator, gated)
        instruction.outputs = instruction.matrix.outputs
        return [instruction]

    def _side_by_side(
        self, linears: Branch, common: Instruction, bounds: Sequence[Bounds] = ()
    ) -> list[Instruction]:
        """Each map writes its own columns of the target. Under a gate, the second multiplies the first's."""
        steps, first, gated = [], 0, common.finish.gated
        outputs = sum(linear.width_after(common.inputs) for linear in linears) // (1 + gated)
        for linear, limits in zip_longest(linears, bounds):
            step = Instruction.from_buffer_copy(common)
            step.matrix, step.outputs, step.first = self._matrix(linear), outputs, first % outputs
            multiplies = gated and first
            activation, join = (0, Join.MULTIPLY) if multiplies else (common.finish.activation, Join.REPLACE)
            gap = outputs - step.matrix.outputs
            step.finish = Finish(activation, False, join, gap, *self._floats(limits and torch.tensor(limits)))
            if gated and step.finish.gap:
                raise NoNativeForm
            steps.append(step)
            first += step.matrix.outputs
        return steps

    def _mixer(self, operator: _Mixer, width: int) -> list[Instruction]:
        def over_rows(kind: Kind, details: ctypes.Structure, target: Place = Place.ATTENDED) -> Instruction:
            address = ctypes.addressof(self._keep(details))
            return Instruction(
                kind, Place.PROJECTED, target, width, operator.width_after(width), details=address
            )

        match operator:
            case Convolve(state, weight, bias, with_silu):
                taps, channels = weight.shape
                data = ConvolutionData(
                    self._offset(state), channels, taps, with_silu, *self._floats(weight, bias)
                )
                return [over_rows(Kind.CONVOLVE, data, Place.PROJECTED)]
            case DeltaRule(state, spec, rates, bias, norm):
                rule = DeltaRuleData(self._offset(state), *astuple(spec), *self._floats(rates, bias))
                query, key = operator.unit_norms
                return [
                    self._normalize(query, width, 0, spec.key_heads),
                    self._normalize(key, width, spec.parts[0], spec.key_heads),
                    over_rows(Kind.DELTA_RULE, rule),
                    self._normalize(norm, spec.heads * spec.size, 0, spec.heads, Place.ATTENDED),
                ]
            case Experts():
                return [over_rows(Kind.EXPERTS, self._experts(operator))]
        return self._on_heads(operator, width)

    def _on_heads(self, operator: _OnHeads, width: int) -> list[Instruction]:
        """Translate an operator on the projected heads. All but attention work in place."""
        heads, shared = operator.heads, isinstance(operator, Attention) and operator.shared

        def instruction(
            kind: Kind, scale: float = 1, target: Place = Place.PROJECTED, size: int = 0
        ) -> Instruction:
            outputs = operator.width_after(width) if target is Place.ATTENDED else width
            shape = HeadShape(heads.query, heads.kv, heads.size, scale, shared)
            arithmetic = Arithmetic.PAIRS if self._packer.in_bfloat16 else Arithmetic.FLOATS
            return Instruction(
                kind, Place.PROJECTED, target, width, outputs, size=size, heads=shape, arithmetic=arithmetic
            )

        match operator:
            case HeadNorm():
                return [
                    self._normalize(norm, width, first * heads.size, count)
                    for norm, first, count in operator.runs()
                ]
            case Rotate(rotary=rotary) if not self.rotary:
                self.rotary = rotary
                return [instruction(Kind.ROTATE_PAIRS if rotary.in_pairs else Kind.ROTATE, size=rotary.size)]
            case Attention() if not self.attention:
                self.attention = operator
                attend = instruction(Kind.ATTEND_CACHED, operator.scale, Place.ATTENDED)
                return [attend] if shared else [instruction(Kind.REMEMBER), attend]
            case TowerAttention():
                attend = instruction(Kind.ATTEND_ALL, operator.scale, Place.ATTENDED)
                if self._packer.attends_in_bytes and not heads.size % RUN:
                    attend.arithmetic = Arithmetic.BYTES
                return [attend]
        raise NoNativeForm  # a call has one set of angles, and one layer of the cache

    def _experts(self, experts: Experts) -> ExpertsData:
        if experts.activation.name not in ACTIVATION_CODES or not experts.activation.gated:
            raise NoNativeForm
        pairs = [(self._packed(up, gated=True), self._packed(down)) for up, down in experts.each()]
        ups, downs = (self._keep((Matrix * len(pairs))(*side)) for side in zip(*pairs, strict=True))
        addresses = ctypes.addressof(ups), ctypes.addressof(downs), *self._floats(experts.scales)
        sizes = len(experts.scales), experts.top, bool(experts.shared), max(up.outputs for up, _ in pairs)
        activation = ACTIVATION_CODES[experts.activation.name]
        return ExpertsData(*addresses, *sizes, activation, experts.normalizes, self._norm(experts.norm))

    def _matrix(self, linear: Operator, gated: bool = False) -> Matrix:
        matrix = self._packed(linear, gated)
        if isinstance(linear, Linear) and linear.site:
            layout = UpdateLayout(self._packer.kernel.lanes, gated, self._packer.in_bfloat16)
            matrix.site = self._packer.sites.number(linear.site, layout)
        return matrix

    def _packed(self, linear: Operator, gated: bool = False) -> Matrix:
        if not isinstance(linear, Linear):
            raise NoNativeForm
        return self._keep(self._packer.pack(linear, gated)).matrix

    def _normalize(
        self, norm: Norm, width: int, first: int = 0, runs: int = 1, place: Place = Place.PROJECTED
    ) -> Instruction:
        """It works in place, unless the caller then gives it other places."""
        instruction = Instruction(Kind.NORMALIZE, place, place, width, width)
        instruction.norm, instruction.size = self._norm(norm), norm.weight.numel()
        instruction.first, instruction.runs = first, runs
        return instruction

    def _norm(self, norm: Norm) -> NormData:
        return NormData(*self._floats(norm.weight, norm.bias), norm.eps)

    def _offset(self, state: StateSlice) -> int:
        self.state_floats = max(self.state_floats, state.offset + state.size)
        return state.offset

    def _floats(self, *tensors: Tensor | None) -> list[int | None]:
        return [
            None if part is None else self._keep(part.float().contiguous()).data_ptr() for part in tensors
        ]

    def _keep(self, value: T) -> T:
        self._kept.append(value)
        return value


def _scale(source: Place, target: Place, width: int, join: Join, factor: float = 1) -> Instruction:
    return Instruction(
        Kind.SCALE, source, target, width, width, Finish(join=join), heads=HeadShape(scale=factor)
    )


def _place_for(following: Operator, source: Place) -> Place:
    """Choose where a result goes, by the operator that takes it."""
    if isinstance(following, _Mixer | Side):
        return Place.PROJECTED
    return Place.SECOND if source is Place.FIRST else Place.FIRST


def _check_places(instructions: Sequence[Instruction]) -> None:
    """Refuse a run of instructions that keeps rows of two widths at one place.

    Blocks of rows pass through the run at different times, so such rows would overwrite one another.
    """
    for on_rows, run in groupby(instructions, lambda step: step.kind < Kind.ATTEND_CACHED):
        used = {pair for step in run for pair in ((step.source, step.inputs), (step.target, step.outputs))}
        places = [place for place, _ in used if place in _WHOLE]
        if on_rows and len(places) > len(set(places)):
            raise NoNativeForm
