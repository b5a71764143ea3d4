"""The structs in which the native library takes a layer. `cpu/layers.c` explains each field."""

import ctypes
import enum
from collections.abc import Sequence
from ctypes import c_double, c_int64, c_void_p
from typing import Self

Kind = enum.IntEnum("Kind", "PROJECT NORMALIZE ROTATE REMEMBER ATTEND_CACHED ATTEND_ALL", start=0)
Place = enum.IntEnum("Place", "HIDDEN PROJECTED ATTENDED FIRST SECOND", start=0)
ACTIVATION_CODES = {"silu": 1, "gelu_pytorch_tanh": 2}


def _fields(kind: type, names: str) -> tuple[tuple[str, type], ...]:
    return tuple((name, kind) for name in names.split())


class Matrix(ctypes.Structure):
    _fields_ = (*_fields(c_void_p, "weight bias scales"), *_fields(c_int64, "format inputs outputs panels"))


class NormData(ctypes.Structure):
    _fields_ = (*_fields(c_void_p, "weight bias"), ("eps", c_double))


class Finish(ctypes.Structure):
    _fields_ = _fields(c_int64, "activation gated adds")


class HeadShape(ctypes.Structure):
    _fields_ = (*_fields(c_int64, "heads kv_heads size"), ("scale", c_double))


class Instruction(ctypes.Structure):
    _fields_ = (
        *_fields(c_int64, "kind source target inputs outputs"),
        ("finish", Finish),
        ("matrix", Matrix),
        ("norm", NormData),
        *_fields(c_int64, "first runs size"),
        ("heads", HeadShape),
        ("arithmetic", c_int64),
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
