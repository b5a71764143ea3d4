"""A weight that is kept as small codes, with a scale for each group of inputs.

All the quantised formats become this one, with their values unchanged. `floats` is the oracle of the native
and the Triton products, which read the same arrays.
"""

import enum
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

CHUNK = 32  # inputs whose codes are packed together
LEVELS = (1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241)  # IQ4's, plus 128


class Coding(enum.IntEnum):
    INTEGERS = 0
    LEVELS = 1  # a code picks one of `LEVELS`
    E4M3 = 2
    FLOAT16 = 3


@dataclass(frozen=True)
class Layout:
    """A weight is `scale * (code - zero) - minimum`. A layout has a zero or minimums, and not both.

    A span of inputs has a factor for the scale, and one for the minimum. With steps, each group of the span
    multiplies those by small integers of its own.
    """

    bits: int
    span: int = CHUNK
    group: int = CHUNK  # or half of that
    zero: int = 0
    has_minimums: bool = False
    has_steps: bool = False
    coding: Coding = Coding.INTEGERS


@dataclass(frozen=True)
class GroupedWeight:
    layout: Layout
    inputs: int
    codes: Tensor  # [outputs, chunks * 4 * bits] bytes, as `packed` gives them
    factors: Tensor  # [outputs, spans, 1 + has_minimums], float16 or float32
    steps: Tensor | None = None  # [outputs, groups, 1 + has_minimums], int8
    order: Tensor | None = None  # [inputs], int32: the input that each stored one stands for

    @classmethod
    def of(cls, layout: Layout, codes: Tensor, factors: Tensor, steps: Tensor | None = None) -> Self:
        """Take one code for each weight. Factors and steps may have any shape with the right order."""
        (outputs, inputs), parts = codes.shape, 1 + layout.has_minimums
        whole = inputs + -inputs % CHUNK

        def filled(values: Tensor, size: int) -> Tensor:
            values = values.reshape(outputs, -1, parts)
            if values.shape[1] != -(-inputs // size):
                raise ValueError(f"{values.shape[1]} scales do not fit {inputs} inputs in groups of {size}")
            return pad(values, (0, 0, 0, -(-whole // size) - values.shape[1]))

        return cls(
            layout,
            inputs,
            packed(codes, layout.bits),
            filled(factors if factors.dtype is torch.float16 else factors.float(), layout.span),
            None if steps is None else filled(steps.to(torch.int8), layout.group),
        )

    @classmethod
    def joined(cls, parts: Sequence["GroupedWeight"]) -> "GroupedWeight":
        """The outputs of weights with one layout and order, one after another."""
        first = parts[0]
        return replace(
            first,
            codes=torch.cat([part.codes for part in parts]),
            factors=torch.cat([part.factors for part in parts]),
            steps=None if first.steps is None else torch.cat([p.steps for p in parts if p.steps is not None]),
        )

    @property
    def shape(self) -> torch.Size:
        return torch.Size((len(self.codes), self.inputs))

    def floats(self, dtype: torch.dtype) -> Tensor:
        scaling, values = self._scaling(), self._values().unflatten(1, (-1, self.layout.group))
        wide: Tensor = (values.float() - self.layout.zero).mul_(scaling[..., :1])
        if self.layout.has_minimums:
            wide -= scaling[..., 1:]
        wide = wide.flatten(1)[:, : self.inputs].to(dtype)
        return wide if self.order is None else wide[:, self.order.argsort()]

    def outputs(self, index: slice | Tensor) -> "GroupedWeight":
        return self._each(lambda part: part[index])

    def to(self, device: torch.device) -> "GroupedWeight":
        order = None if self.order is None else self.order.to(device)
        return replace(self._each(lambda part: part.to(device)), order=order)

    def widened(self) -> "GroupedWeight":
        """The same integer codes and scales, in a layout that can hold those of any other."""
        layout, scaling = self.layout, self._scaling()
        if not layout.has_minimums:
            scaling = torch.cat([scaling, scaling * layout.zero], 2)
        scaling = scaling.repeat_interleave(2 * layout.group // CHUNK, 1)
        return replace(self, layout=WIDEST, codes=self._values(), factors=scaling, steps=None)

    def _each(self, change: Callable[[Tensor], Tensor]) -> "GroupedWeight":
        steps = None if self.steps is None else change(self.steps)
        return replace(self, codes=change(self.codes), factors=change(self.factors), steps=steps)

    def _values(self) -> Tensor:
        match self.layout.coding:
            case Coding.E4M3:
                return self.codes.view(torch.float8_e4m3fn)
            case Coding.FLOAT16:
                return self.codes.view(torch.float16)
            case Coding.LEVELS:
                codes = _unpacked(self.codes, 4)
                return _levels(codes.device)[codes.int()]
        return _unpacked(self.codes, self.layout.bits)

    def _scaling(self) -> Tensor:
        """Each group's scale, and its minimum if it has one."""
        layout = self.layout
        groups = self.codes.shape[1] * 8 // layout.bits // layout.group
        scaling = self.factors.float().repeat_interleave(layout.span // layout.group, 1)[:, :groups]
        return scaling if self.steps is None else scaling * self.steps


WIDEST = Layout(8, CHUNK // 2, CHUNK // 2, has_minimums=True)


def packed(codes: Tensor, bits: int) -> Tensor:
    """Pack `[outputs, inputs]` codes into bytes. At 8 and 16 bits they stay in order.

    A chunk's first 16 bytes hold the low four bits of inputs `i` and `i + 16`. At 5 bits, bit `s` of the next
    four bytes is the top bit of inputs `4s` to `4s + 3`. At 6 bits each half of the chunk has four such
    bytes, with two bits for each `s`.
    """
    codes = pad(codes.contiguous().view(torch.uint8), (0, -codes.shape[1] % CHUNK * codes.itemsize))
    if bits >= 8:
        return codes
    chunks = codes.unflatten(1, (-1, CHUNK))
    parts = [chunks[..., :16] & 15 | chunks[..., 16:] << 4]
    if extra := bits - 4:
        tops = (chunks >> 4).unflatten(2, (extra, -1, 4))
        parts.append((tops << _shifts(extra, codes)).sum(3, dtype=torch.uint8).flatten(2))
    return torch.cat(parts, 2).flatten(1)


def _unpacked(data: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return data
    chunks = data.unflatten(1, (-1, 4 * bits))
    codes = torch.cat([chunks[..., :16] & 15, chunks[..., :16] >> 4], 2)
    if extra := bits - 4:
        tops = chunks[..., 16:].unflatten(2, (extra, 1, 4)) >> _shifts(extra, data)
        codes |= (tops & (2**extra - 1)).flatten(2) << 4
    return codes.flatten(1)


@functools.cache
def _levels(device: torch.device) -> Tensor:
    """Made once, since a CUDA graph cannot record a copy from the host."""
    return torch.tensor(LEVELS, dtype=torch.uint8, device=device)


def _shifts(width: int, like: Tensor) -> Tensor:
    return torch.arange(0, 8, width, dtype=torch.uint8, device=like.device)[:, None]
