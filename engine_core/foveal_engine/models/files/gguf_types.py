"""Turn the blocks of GGUF's tensor types into the engine's weights, with their values unchanged."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from foveal_engine.kernels.grouped import Coding, GroupedWeight, Layout
from foveal_engine.layers.weight import FloatWeight

FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_Parts = tuple[Tensor, Tensor] | tuple[Tensor, Tensor, Tensor]  # of `[blocks, bytes]`: codes, factors, steps


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` of bytes holds that many values in its lowest bits, then as many in the next, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)[:, None]
    return torch.flatten(data.unflatten(1, (-1, 1, run)) >> shifts & (1 << bits) - 1, 1)


def _halves(data: Tensor) -> Tensor:
    return data.contiguous().view(torch.float16)


def _legacy(blocks: Tensor, factors: int, bits: int) -> _Parts:
    """Q4_0 to Q5_1, and IQ4_NL. Their minimum is added."""
    codes, scaling = _fields(blocks[:, -16:], 4, 16), _halves(blocks[:, : 2 * factors])
    if bits == 5:
        codes |= _fields(blocks[:, -20:-16], 1, 1) << 4
    return codes, scaling * scaling.new_tensor([1, -1][:factors])


def _q8_0(blocks: Tensor) -> _Parts:
    return blocks[:, 2:] ^ 128, _halves(blocks[:, :2])


def _q2_k(blocks: Tensor) -> _Parts:
    return _fields(blocks[:, 16:80], 2, 32), _halves(blocks[:, 80:]), _fields(blocks[:, :16], 4, 1)


def _q3_k(blocks: Tensor) -> _Parts:
    codes = _fields(blocks[:, 32:96], 2, 32) | _fields(blocks[:, :32], 1, 32) << 2
    steps = _fields(blocks[:, 96:104], 4, 8) | _fields(blocks[:, 104:108], 2, 4) << 4
    return codes, _halves(blocks[:, 108:]), steps.char() - 32


def _q4_k(blocks: Tensor) -> _Parts:
    """Q5_K too, which has the top bits before the others. Eight scales and minimums share twelve bytes."""
    codes = _fields(blocks[:, -128:], 4, 32)
    if blocks.shape[1] > 144:
        codes |= _fields(blocks[:, 16:48], 1, 32) << 4
    first, later = blocks[:, 4:12].unflatten(1, (2, 4)), _fields(blocks[:, 12:16], 4, 4).unflatten(1, (2, 4))
    return codes, _halves(blocks[:, :4]), torch.cat([first & 63, later | first >> 6 << 4], 2).mT


def _q6_k(blocks: Tensor) -> _Parts:
    codes = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) << 4
    return codes, _halves(blocks[:, 208:]), blocks[:, 192:208].view(torch.int8)


def _iq4_xs(blocks: Tensor) -> _Parts:
    steps = _fields(blocks[:, 4:8], 4, 1) | _fields(blocks[:, 2:4], 2, 1) << 4
    return _fields(blocks[:, 8:], 4, 16), _halves(blocks[:, :2]), steps.char() - 32


_K = partial(Layout, span=256, has_steps=True)
# A type's layout, the bytes of a span, and how to take those apart.
_TYPES: dict[str, tuple[Layout, int, Callable[[Tensor], _Parts]]] = {
    "Q4_0": (Layout(4, zero=8), 18, partial(_legacy, factors=1, bits=4)),
    "Q4_1": (Layout(4, has_minimums=True), 20, partial(_legacy, factors=2, bits=4)),
    "Q5_0": (Layout(5, zero=16), 22, partial(_legacy, factors=1, bits=5)),
    "Q5_1": (Layout(5, has_minimums=True), 24, partial(_legacy, factors=2, bits=5)),
    "Q8_0": (Layout(8, zero=128), 34, _q8_0),
    "Q2_K": (_K(4, group=16, has_minimums=True), 84, _q2_k),
    "Q3_K": (_K(4, group=16, zero=4), 110, _q3_k),
    "Q4_K": (_K(4, has_minimums=True), 144, _q4_k),
    "Q5_K": (_K(5, has_minimums=True), 176, _q4_k),
    "Q6_K": (_K(6, group=16, zero=32), 210, _q6_k),
    "IQ4_NL": (Layout(4, zero=128, coding=Coding.LEVELS), 18, partial(_legacy, factors=1, bits=4)),
    "IQ4_XS": (_K(4, zero=128, coding=Coding.LEVELS), 136, _iq4_xs),
}
_BY_LIBRARY = Layout(8, 16, 16, zero=128)


def widened_bits(kind: str) -> int | None:
    """The bits that a type's codes take here, if that is more than in the file."""
    return 4 if kind in ("Q2_K", "Q3_K") else None if kind in _TYPES or kind in FLOAT_TYPES else 8


def weight_of(kind: str, data: Tensor) -> FloatWeight | GroupedWeight:
    """Take the bytes of whole outputs, as `[outputs, bytes]`."""
    if kind in FLOAT_TYPES:
        return FloatWeight(data.view(FLOAT_TYPES[kind]))
    if kind not in _TYPES:
        return _by_library(kind, data)
    layout, size, split = _TYPES[kind]
    codes, *scaling = split(data.view(-1, size))
    return GroupedWeight.of(layout, codes.view(len(data), -1), *scaling)


def _by_library(kind: str, data: Tensor) -> FloatWeight | GroupedWeight:
    """Read a rare type through the gguf library, and pack it again if that keeps every value.

    In these types, sixteen neighbours are small multiples of their greatest common divisor.
    """
    import gguf  # late: most files need none of it

    values = gguf.dequantize(data.numpy(), gguf.GGMLQuantizationType[kind]).reshape(len(data), -1, 16)
    exponents = np.frexp(np.abs(values).max(2, keepdims=True))[1] - 30
    whole = np.ldexp(values, -exponents).astype(np.int32)
    divisors = np.maximum(np.gcd.reduce(whole, 2, keepdims=True), 1)
    codes, scales = whole // divisors, np.ldexp(divisors.astype(np.float32), exponents)
    if np.abs(codes).max() > 127 or not np.array_equal(codes.astype(np.float32) * scales, values):
        return FloatWeight(torch.from_numpy(values).flatten(1))
    shifted = torch.from_numpy((codes + 128).astype(np.uint8)).flatten(1)
    return GroupedWeight.of(_BY_LIBRARY, shifted, torch.from_numpy(scales))
