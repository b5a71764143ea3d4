"""Lay weights out in panels, in the order that the native library reads them."""

import enum
from dataclasses import asdict
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from foveal_engine.kernels.grouped import Coding, GroupedWeight, Layout

_STEPS, _RANKS = 16, 8
# By the bits that a row keeps: the codings, bits and groups that `cpu/grouped.h` multiplies.
_LAYOUTS = {
    8: {(Coding.INTEGERS, *sizes) for sizes in [(4, 32), (5, 32), (6, 32), (4, 16), (6, 16)]},
    16: {(Coding.INTEGERS, *sizes) for sizes in [(4, 32), (5, 32), (8, 32), (8, 16)]}
    | {(Coding.LEVELS, 4, 32)},
    32: {(Coding.E4M3, 8, 32), (Coding.FLOAT16, 16, 32)},
}


class Arithmetic(enum.IntEnum):
    """How a product is computed. `cpu/tile.h` and `cpu/grouped.h` give each layout."""

    WIDENED = 0
    PAIRS = 1
    BYTES = 2
    FLOATS = 3
    GROUPED = 4


class Packed(NamedTuple):
    """A weight that is ready for use, in a form that can be kept on disk. The names are the C structs'."""

    facts: dict[str, int]
    tensors: dict[str, Tensor]


def pack_tiles(
    weight: Tensor,
    lanes: int,
    arithmetic: Arithmetic,
    gated: bool = False,
    scales: Tensor | None = None,
    inputs: int = 0,
) -> Packed:
    """Pack floats, or for `BYTES` rotated int8 with its `scales` and its `inputs` before the rotation.

    A `gated` weight begins with its gates.
    """
    dtype = {Arithmetic.BYTES: torch.int8, Arithmetic.FLOATS: torch.float32}.get(arithmetic, torch.bfloat16)
    if weight.dtype is not dtype or (arithmetic is Arithmetic.BYTES) == (scales is None):
        raise ValueError(f"a {weight.dtype} weight cannot be packed as {arithmetic.name}")
    panels, tensors = partial(in_panels, lanes=lanes, gated=gated), {}
    if scales is not None:
        weight = weight.view(torch.uint8) ^ 128  # each value plus 128
        tensors["scales"] = panels(scales).permute(0, 3, 1, 2)
    tensors["weight"] = _in_order(panels(weight), arithmetic)
    shape = torch.Size((len(weight), inputs or weight.shape[1]))
    return Packed(_facts(shape, arithmetic, gated), tensors)


def pack_groups(weight: GroupedWeight, lanes: int, gated: bool = False) -> Packed:
    layout = weight.layout
    if (layout.coding, layout.bits, layout.group) not in _LAYOUTS[row_bits(layout)]:
        return pack_groups(weight.widened(), lanes, gated)

    def panels(rows: Tensor) -> Tensor:
        return in_panels(rows.flatten(1), lanes, gated).permute(0, 3, 1, 2)

    unit = {Coding.E4M3: torch.uint8, Coding.FLOAT16: torch.int16}.get(layout.coding, torch.int32)
    is_wide = not torch.equal(narrow := weight.factors.half(), weight.factors)
    tensors = {
        "weight": panels(weight.codes.contiguous().view(unit)),
        "factors": panels(weight.factors if is_wide else narrow),
    }
    if weight.steps is not None:
        tensors["steps"] = panels(weight.steps)
    if weight.order is not None:
        tensors["order"] = weight.order
    facts = _facts(weight.shape, Arithmetic.GROUPED, gated) | asdict(layout)
    facts |= {"is_wide": is_wide, "row_bits": row_bits(layout)}
    return Packed({name: int(value) for name, value in facts.items()}, tensors)


def pack_update(
    down: Tensor, up: Tensor, gains: Tensor | None, lanes: int, gated: bool, in_bfloat16: bool
) -> Packed:
    """Pack a LoRA update. Each half of a panel keeps only the words of the rank that it reads."""
    dtype, parts = (torch.bfloat16, 2) if in_bfloat16 else (torch.float32, 1)
    missing = -len(down) % _RANKS
    down = pad(down, (0, -down.shape[1] % (parts * lanes), 0, missing)).to(dtype)
    halves = in_panels(pad(up, (0, missing)).to(dtype).contiguous().view(torch.int32), lanes, gated)
    is_read, words = halves.any(2).int(), halves.shape[3]
    firsts, lasts = is_read.argmax(2), words - 1 - is_read.flip(2).argmax(2)
    width = int(((lasts - firsts) * is_read.amax(2)).max()) + 1
    starts = firsts.clamp(max=words - width)
    columns = (starts[..., None] + torch.arange(width))[:, :, None].expand(-1, -1, lanes, -1)
    tensors = {
        "down": down.reshape(len(down) // _RANKS, _RANKS, -1, parts, lanes).permute(0, 2, 1, 4, 3),
        "up": halves.gather(3, columns).mT,
        "starts": starts.int(),
    }
    if gains is not None:
        tensors["gains"] = in_panels(gains[:, None], lanes, gated)
    arithmetic = Arithmetic.PAIRS if in_bfloat16 else Arithmetic.FLOATS
    facts = {"format": int(arithmetic), "rank": len(down), "width": width}
    return Packed(facts, tensors)


def row_bits(layout: Layout) -> int:
    """The bits that a row keeps beside such a weight.

    Eight are the fastest. They serve only the K-quants, for which llama.cpp rounds more coarsely.
    """
    if layout.coding in (Coding.E4M3, Coding.FLOAT16):
        return 32
    return 8 if layout.has_steps and layout.coding is Coding.INTEGERS else 16


def in_panels(rows: Tensor, lanes: int, gated: bool) -> Tensor:
    """`[outputs, n]` to `[panels, 2, lanes, n]`, filled with zeros."""
    if not gated:
        return pad(rows, (0, 0, 0, -len(rows) % (2 * lanes))).reshape(-1, 2, lanes, rows.shape[1])
    halves = pad(rows.unflatten(0, (2, -1)), (0, 0, 0, -(len(rows) // 2) % lanes))
    return halves.reshape(2, -1, lanes, rows.shape[1]).transpose(0, 1).contiguous()


def _facts(shape: torch.Size, arithmetic: Arithmetic, gated: bool) -> dict[str, int]:
    return {
        "format": int(arithmetic),
        "outputs": shape[0] // (1 + gated),
        "inputs": shape[1],
        "gated": int(gated),
    }


def _in_order(panels: Tensor, arithmetic: Arithmetic) -> Tensor:
    parts = {Arithmetic.PAIRS: 2, Arithmetic.BYTES: 4}.get(arithmetic, 1)
    if missing := -panels.shape[-1] % (parts * _STEPS):
        panels = pad(panels, (0, missing))
    chunks = panels.view(*panels.shape[:3], -1, parts, _STEPS)  # [panel, half, lane, chunk, part, step]
    if arithmetic is not Arithmetic.WIDENED:
        return chunks.permute(0, 3, 5, 1, 2, 4)
    runs: Tensor = chunks.unflatten(2, (-1, 4 if panels.shape[2] == 8 else 1))  # the halves take turns
    return runs.permute(0, 4, 6, 2, 1, 3, 5)
