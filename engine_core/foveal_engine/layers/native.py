"""Translate a layer's operators into the native library's instructions, so that it runs as one call.

Neighbours are fused on the way: a norm with the linear map after it, and that with its activation or with
the sum that ends a branch.
"""

import ctypes
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from foveal_engine.kernels.attention import PagedAttention
from foveal_engine.kernels.instructions import (
    ACTIVATION_CODES,
    Finish,
    HeadShape,
    Instruction,
    Kind,
    NormData,
    Place,
    Program,
)
from foveal_engine.kernels.native import Arithmetic, Kernel, check
from foveal_engine.layers import Activation, Attention, HeadNorm, Linear, Norm, Rotary, Rotate, TowerAttention
from foveal_engine.layers.base import Branch, ForwardContext, Operator
from foveal_engine.layers.linear import pack

_OnHeads = HeadNorm | Rotate | Attention | TowerAttention
_FLOAT_BYTES = 4


class NoNativeForm(Exception):
    """The library cannot run these operators in this order, or not without rounding a weight."""


class NativeLayer:
    """A layer over float32 activations. Its operators' widths must have been checked."""

    def __init__(self, branches: Sequence[Branch], width: int, kernel: Kernel, in_bfloat16: bool) -> None:
        self._kernel, self._threads = kernel, torch.get_num_threads()
        self._width, self._in_bfloat16 = width, in_bfloat16
        self._rotary: Rotary | None = None
        self._head_size = 0  # of the heads that are rotated
        self._attention: Attention | None = None
        self._kept: list[object] = []  # what the instructions point to
        self._program = Program.of([step for branch in branches for step in self._translate(branch)])
        self._address = ctypes.addressof(self._program)

    def __call__(self, hidden: Tensor, context: ForwardContext) -> None:
        """Check the tensors once a pass. Each layer leaves the CPU's caches cold, so torch calls are slow."""
        if (key := (id(hidden), self._width, self._rotary, self._head_size)) not in context.checked:
            context.checked[key] = self._checked_addresses(hidden, context)
        _, rows, address, cos, sin = context.checked[key]
        step = cache = None
        if attention := self._attention:
            assert isinstance(context.attention, PagedAttention), "on a CPU there is no other"
            step, cache = context.attention.addresses(
                attention.layer, rows, attention.heads.kv, attention.heads.size
            )
        rows //= context.units
        for unit in range(context.units):
            first = address + unit * rows * self._width * _FLOAT_BYTES
            check(self._kernel.run_layer(self._address, first, rows, cos, sin, step, cache, self._threads))

    def _checked_addresses(
        self, hidden: Tensor, context: ForwardContext
    ) -> tuple[Tensor, int, int, int, int]:
        """Returns the hidden state, which keeps its id in use, its rows, and three addresses."""
        rows, cos, sin = len(hidden), 0, 0
        if self._rotary:
            angles = context.angles(self._rotary, torch.float32)
            cos, sin = (_address(part, rows, 1, self._head_size) for part in angles)
        return hidden, rows, _address(hidden, rows, self._width), cos, sin

    def _translate(self, branch: Branch) -> Iterator[Instruction]:
        rest, place, width = list(branch), Place.HIDDEN, self._width
        while rest:
            operator = rest.pop(0)
            if isinstance(operator, _OnHeads) and place is Place.PROJECTED and rest:
                yield from self._on_heads(operator, width)
                if isinstance(operator, Attention | TowerAttention):
                    place, width = Place.ATTENDED, operator.width_after(width)
                continue
            instruction, target = self._on_rows(operator, rest, width), _place_for(rest, place)
            if target is place:  # a product cannot overwrite its input
                raise NoNativeForm
            instruction.source, instruction.target, instruction.finish.adds = place, target, not rest
            yield instruction
            place, width = target, instruction.outputs

    def _on_rows(self, operator: Operator, rest: list[Operator], width: int) -> Instruction:
        """Translate a norm or a linear map. The operators that are fused with it are taken from `rest`."""
        instruction = Instruction(Kind.PROJECT, inputs=width)
        if isinstance(operator, Norm):
            if not (rest and isinstance(rest[0], Linear)):
                return self._normalize(operator, width)
            instruction.norm, operator = self._norm(operator), rest.pop(0)
        if rest and isinstance(activation := rest[0], Activation) and activation.name in ACTIVATION_CODES:
            instruction.finish = Finish(ACTIVATION_CODES[activation.name], activation.gated)
            del rest[0]
        gated = bool(instruction.finish.gated)
        if not (
            isinstance(operator, Linear)
            and (packed := pack(operator, self._kernel, self._in_bfloat16, gated))
        ):
            raise NoNativeForm
        self._kept.append(packed)
        instruction.matrix, instruction.outputs = packed.matrix, packed.matrix.outputs
        return instruction

    def _on_heads(self, operator: _OnHeads, width: int) -> list[Instruction]:
        """Translate an operator on the projected heads. All but attention work in place."""
        heads = operator.heads

        def instruction(kind: Kind, scale: float = 1, target: Place = Place.PROJECTED) -> Instruction:
            outputs = operator.width_after(width) if target is Place.ATTENDED else width
            shape = HeadShape(heads.query, heads.kv, heads.size, scale)
            arithmetic = Arithmetic.PAIRS if self._in_bfloat16 else Arithmetic.FLOATS
            return Instruction(
                kind, Place.PROJECTED, target, width, outputs, heads=shape, arithmetic=arithmetic
            )

        match operator:
            case HeadNorm():
                return [
                    self._normalize(operator.query, width, 0, heads.query),
                    self._normalize(operator.key, width, heads.query * heads.size, heads.kv),
                ]
            case Rotate() if not self._rotary:
                self._rotary, self._head_size = operator.rotary, heads.size
                return [instruction(Kind.ROTATE)]
            case Attention() if not self._attention:
                self._attention = operator
                return [
                    instruction(Kind.REMEMBER),
                    instruction(Kind.ATTEND_CACHED, operator.scale, Place.ATTENDED),
                ]
            case TowerAttention():
                return [instruction(Kind.ATTEND_ALL, operator.scale, Place.ATTENDED)]
        raise NoNativeForm  # a call has one set of angles, and one layer of the cache

    def _normalize(self, norm: Norm, width: int, first: int = 0, runs: int = 1) -> Instruction:
        """It works in place on the projected heads, unless the caller gives it other places."""
        instruction = Instruction(Kind.NORMALIZE, Place.PROJECTED, Place.PROJECTED, width, width)
        instruction.norm, instruction.size = self._norm(norm), norm.weight.numel()
        instruction.first, instruction.runs = first, runs
        return instruction

    def _norm(self, norm: Norm) -> NormData:
        tensors = [None if tensor is None else tensor.float() for tensor in (norm.weight, norm.bias)]
        self._kept += tensors
        return NormData(*(None if tensor is None else tensor.data_ptr() for tensor in tensors), norm.eps)


def _place_for(rest: Branch, source: Place) -> Place:
    """Choose where a result goes, by the operators that are still to come."""
    if not rest:
        return Place.HIDDEN
    if isinstance(rest[0], _OnHeads):
        return Place.PROJECTED
    return Place.SECOND if source is Place.FIRST else Place.FIRST


def _address(tensor: Tensor, *shape: int) -> int:
    if tensor.shape != shape or tensor.dtype is not torch.float32 or not tensor.is_contiguous():
        raise ValueError(
            f"the layer takes contiguous float32 of shape {shape}, not {tensor.dtype} {tuple(tensor.shape)}"
        )
    return tensor.data_ptr()
