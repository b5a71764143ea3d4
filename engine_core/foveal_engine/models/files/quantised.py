"""Read safetensors checkpoints in AWQ, GPTQ, FP8 and compressed-tensors.

Each keeps a matrix as codes, with scales and often zero points in tensors beside it. Scales for activations
are not read: the engine keeps those at 16 bits or more.
"""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from foveal_engine.kernels.grouped import CHUNK, Coding, GroupedWeight, Layout
from foveal_engine.layers.stored import StoredWeight
from foveal_engine.models.files.plain import PlainFiles
from foveal_shared.quantisation import Scheme

Index = slice | Tensor
Read = Callable[[Index], Tensor]  # gives these of a matrix's outputs, `[outputs, n]`

_CODES = ("qweight", "weight_packed")
_SCALES = ("weight_scale", "weight_scale_inv")  # both multiply, whatever the second's name says
_BESIDE = (*_SCALES, "scales", "qzeros", "g_idx", "weight_zero_point", "weight_shape", "weight_g_idx")
_AWQ_PLACES = torch.tensor([0, 4, 1, 5, 2, 6, 3, 7])  # of eight outputs in a word


class QuantisedFiles:
    is_quantised = True

    def __init__(self, folder: Path, scheme: Scheme) -> None:
        self._files, self._scheme = PlainFiles(folder), scheme
        self.names: dict[str, str | None] = {}  # to the module, if the tensor is its quantised matrix
        for name in self._files.names:
            module, _, last = name.rpartition(".")
            if last in _CODES or (last == "weight" and self._find(module, *_SCALES)):
                self.names[f"{module}.weight"] = module
            elif last not in _BESIDE:
                self.names[name] = None

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self.matrix(name).shape) if self.names.get(name) else self._files.shape(name)

    def tensor(self, name: str) -> Tensor:
        if self.names.get(name):
            return self.matrix(name).floats(torch.float32)
        if self._files.dtype(name).startswith("F8"):
            raise ValueError(f"the tensor {name} is FP8, but has no weight_scale beside it")
        return self._files.tensor(name)

    def matrix(self, name: str) -> StoredWeight:
        if not (module := self.names.get(name)):
            return self._stack(name) if f"{name}_scale_inv" in self._files.names else self._files.matrix(name)
        try:
            if self._find(module, "qweight"):
                return self._awq_or_gptq(module)
            return self._packed(module) if self._find(module, "weight_packed") else self._in_bytes(module)
        except (ValueError, IndexError, ZeroDivisionError) as error:
            raise ValueError(
                f"the tensors of {module} are no {self._scheme.method} matrix: {error}"
            ) from error

    def _awq_or_gptq(self, module: str) -> StoredWeight:
        """AWQ packs a word with outputs, and GPTQ with inputs. In both, an output is a column."""
        files, is_awq = self._files, self._scheme.method == "awq"
        codes, zeros, scales = (f"{module}.{part}" for part in ("qweight", "qzeros", "scales"))
        groups, outputs = files.shape(scales)
        bits = _known_bits(32 * files.shape(zeros)[1] // outputs)
        inputs = files.shape(codes)[0] * (1 if is_awq else 32 // bits)
        _expect(files, codes, (inputs, outputs // 8) if is_awq else (inputs * bits // 32, outputs))
        _expect(files, zeros, (groups, outputs * bits // 32))

        def across(name: str, rows: Index) -> Tensor:
            chosen, each = torch.arange(outputs)[rows], 32 // bits
            places = _AWQ_PLACES[chosen % each] if is_awq else chosen % each
            words = files.part(name, (..., chosen // each))
            return (words >> (places * bits).int()).T.to(torch.uint8) & (1 << bits) - 1

        return self._weight(
            (outputs, inputs, groups),
            Layout(bits, has_minimums=True),
            lambda rows: across(codes, rows) if is_awq else _fields(files.part(codes, (..., rows)).T, bits),
            lambda rows: files.part(scales, (..., rows)).T,
            lambda rows: (across(zeros, rows) + self._scheme.zero_offset) & (1 << bits) - 1,
            self._find(module, "g_idx"),
        )

    def _packed(self, module: str) -> StoredWeight:
        """compressed-tensors' words. A zero point's word holds outputs, and a code's inputs."""
        files, codes, zeros = self._files, f"{module}.weight_packed", self._find(module, "weight_zero_point")
        outputs, inputs = files.tensor(f"{module}.weight_shape").tolist()
        bits = 4 if files.shape(codes)[1] == -(-inputs // 8) else 8
        _expect(files, codes, (outputs, -(-inputs * bits // 32)))
        groups, scales = self._scales(f"{module}.weight_scale", outputs)

        def zero_points(rows: Index) -> Tensor:
            assert zeros, "only a layout with minimums reads them"
            if files.dtype(zeros) != "I32":  # early versions left them unpacked
                return self._scales(zeros, outputs)[1](rows).int() + (1 << bits - 1)
            return _fields(files.tensor(zeros).T, bits).T[:outputs][rows]

        return self._weight(
            (outputs, inputs, groups),
            Layout(bits, has_minimums=True) if zeros else Layout(bits, zero=2 ** (bits - 1)),
            lambda rows: _fields(files.part(codes, rows), bits)[:, :inputs],
            scales,
            zero_points,
            self._find(module, "weight_g_idx"),
        )

    def _in_bytes(self, module: str) -> StoredWeight:
        files, codes, zeros = self._files, f"{module}.weight", self._find(module, "weight_zero_point")
        (outputs, inputs), dtype = files.shape(codes), files.dtype(codes)
        if dtype not in ("I8", "F8_E4M3"):
            raise ValueError(f"its weight is {dtype}, and neither I8 nor F8_E4M3")
        groups, scales = self._scales(self._find(module, *_SCALES), outputs)
        layout = Layout(8, has_minimums=True) if zeros else Layout(8, zero=128)
        return self._weight(
            (outputs, inputs, groups),
            layout if dtype == "I8" else Layout(8, coding=Coding.E4M3),
            lambda rows: files.part(codes, rows).view(torch.uint8) ^ (128 if dtype == "I8" else 0),
            scales,
            lambda rows: self._scales(zeros, outputs)[1](rows).int() + 128,
            self._find(module, "weight_g_idx"),
        )

    def _stack(self, name: str) -> StoredWeight:
        """FP8 experts in one tensor, with scales by blocks."""
        files, scales = self._files, f"{name}_scale_inv"
        experts, outputs, inputs = files.shape(name)

        def expert(number: int) -> StoredWeight:
            groups, read = self._scales(scales, outputs, number)
            layout, sizes = Layout(8, coding=Coding.E4M3), (outputs, inputs, groups)
            return self._weight(
                sizes, layout, lambda rows: files.part(name, (number, rows)).view(torch.uint8), read
            )

        return StoredWeight.joined(map(expert, range(experts)))

    def _scales(self, name: str, outputs: int, *expert: int) -> tuple[int, Read]:
        """How many groups an output has, and their scales. A tensor or a block of outputs may share them."""
        down, across = (*self._files.shape(name)[len(expert) :], 1, 1)[:2]
        block = 1 if down == outputs else outputs if down == 1 else self._scheme.block_outputs
        if down != -(-outputs // block):
            raise ValueError(f"{down} rows of {name} do not fit {outputs} outputs")
        places = torch.arange(outputs) // block
        return across, lambda rows: self._files.part(name, expert).view(down, across)[places[rows]]

    def _weight(
        self,
        sizes: tuple[int, int, int],
        layout: Layout,
        codes: Read,
        scales: Read,
        zeros: Read | None = None,
        groups_of_inputs: str = "",
    ) -> StoredWeight:
        outputs, inputs, groups = sizes
        fitting = [size for size in self._scheme.groups if -(-inputs // size) == groups]
        span = inputs + -inputs % CHUNK if groups == 1 else min(fitting, default=0)
        if not span or span % (CHUNK if layout.coding else CHUNK // 2):
            raise ValueError(
                f"{groups} groups of {inputs} inputs are not as configured, or not of whole sixteens"
            )
        layout = replace(layout, span=span, group=CHUNK // 2 if span % CHUNK else CHUNK)
        order = self._order(groups_of_inputs, inputs, span) if groups_of_inputs else None

        def read(rows: Index) -> GroupedWeight:
            factors, values = scales(rows).float(), codes(rows)
            if layout.has_minimums and zeros:
                factors = torch.stack([factors, factors * zeros(rows)], 2)
            weight = GroupedWeight.of(layout, values if order is None else values[:, order], factors)
            return replace(weight, order=order)

        kind = layout, None if order is None else hashlib.sha256(order.numpy().data).digest()
        return StoredWeight.of(outputs, inputs, kind, read)

    def _order(self, name: str, inputs: int, span: int) -> Tensor | None:
        """Where groups were formed by activations, the order that brings each group's inputs together."""
        groups, order = self._files.tensor(name).long().sort(stable=True)
        if not torch.equal(groups, torch.arange(inputs) // span):
            raise ValueError(f"{name} does not give each group {span} inputs")
        return None if torch.equal(order, torch.arange(inputs)) else order.int()

    def _find(self, module: str, *parts: str) -> str:
        return next((name for part in parts if (name := f"{module}.{part}") in self._files.names), "")


def _fields(words: Tensor, bits: int) -> Tensor:
    """Split each int32 of a row into its codes, from the low bits up."""
    data = words.contiguous().view(-1).view(torch.uint8).view(len(words), -1)
    return data if bits == 8 else torch.stack([data & 15, data >> 4], 2).flatten(1)


def _known_bits(bits: int) -> int:
    if bits not in (4, 8):
        raise ValueError(f"its codes have {bits} bits, and neither 4 nor 8")
    return bits


def _expect(files: PlainFiles, name: str, shape: tuple[int, int]) -> None:
    if (files.dtype(name), files.shape(name)) != ("I32", shape):
        raise ValueError(
            f"{name} is {files.dtype(name)} of shape {files.shape(name)}, and not I32 of {shape}"
        )
