"""The structs in which the native library takes a layer. The files in `cpu/` explain each field."""

import ctypes
import enum
from collections.abc import Sequence
from ctypes import c_double, c_int64, c_void_p
from typing import Self

Kind = enum.IntEnum(
    "Kind",
    "PROJECT NORMALIZE ROTATE ROTATE_PAIRS REMEMBER SCALE "
    "ATTEND_CACHED ATTEND_ALL CONVOLVE DELTA_RULE EXPERTS",
    start=0,
)
Place = enum.IntEnum("Place", "HIDDEN LAYER_INPUT PROJECTED ATTENDED FIRST SECOND", start=0)
Join = enum.IntEnum("Join", "REPLACE ADD MULTIPLY", start=0)
ACTIVATION_CODES = {"linear": 0, "silu": 1, "gelu_pytorch_tanh": 2, "sigmoid": 3, "gelu": 4, "quick_gelu": 5}


def _fields(kind: type, names: str) -> tuple[tuple[str, type], ...]:
    return tuple((name, kind) for name in names.split())


class Matrix(ctypes.Structure):
    """The fields from `factors` on are those of its `grouping`."""

    _fields_ = (
        *_fields(c_void_p, "weight bias scales"),
        *_fields(c_int64, "format inputs outputs panels site"),
        *_fields(c_void_p, "factors steps order"),
        *_fields(c_int64, "coding bits group span zero has_minimums is_wide row_bits"),
    )


class UpdateData(ctypes.Structure):
    _fields_ = (*_fields(c_void_p, "down up starts gains"), *_fields(c_int64, "format rank width"))


class AdaptersData(ctypes.Structure):
    _fields_ = (*_fields(c_void_p, "tables reduced"), ("stride", c_int64), ("order", c_void_p))


class NormData(ctypes.Structure):
    _fields_ = (*_fields(c_void_p, "weight bias"), ("eps", c_double))


class Finish(ctypes.Structure):
    _fields_ = (*_fields(c_int64, "activation gated join gap"), ("bounds", c_void_p))


class HeadShape(ctypes.Structure):
    _fields_ = (*_fields(c_int64, "heads kv_heads size"), ("scale", c_double), ("shared", c_int64))


class ConvolutionData(ctypes.Structure):
    _fields_ = (*_fields(c_int64, "offset channels taps silu"), *_fields(c_void_p, "weight bias"))


class DeltaRuleData(ctypes.Structure):
    _fields_ = (*_fields(c_int64, "offset key_heads key_size heads size"), *_fields(c_void_p, "rates bias"))


class ExpertsData(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "up down scales"),
        *_fields(c_int64, "routed top shared middle activation normalizes"),
        ("norm", NormData),
    )


class Instruction(ctypes.Structure):
    _fields_ = (
        *_fields(c_int64, "kind source target inputs outputs"),
        ("finish", Finish),
        ("matrix", Matrix),
        ("norm", NormData),
        *_fields(c_int64, "first runs size"),
        ("heads", HeadShape),
        ("arithmetic", c_int64),
        ("details", c_void_p),
    )


class Program(ctypes.Structure):
    _fields_ = (
        ("instructions", ctypes.POINTER(Instruction)),
        ("count", c_int64),
        ("widths", c_int64 * len(Place)),
        ("widest_input", c_int64),
    )

    @classmethod
    def of(cls, instructions: Sequence[Instruction]) -> Self:
        program = cls((Instruction * len(instructions))(*instructions), len(instructions))
        for instruction in instructions:
            program.widths[instruction.target] = max(program.widths[instruction.target], instruction.outputs)
            program.widest_input = max(program.widest_input, instruction.matrix.inputs)
        return program
