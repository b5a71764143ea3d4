"""LoRA: what an adapter adds to each linear map, and which rows of a pass take which adapter.

The layers are built once, for the base model. Each linear map has a site, at which any adapter that is
loaded later can have an update. So a base weight keeps its format, and one pass serves many adapters.
"""

import ctypes
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor

from foveal_engine.kernels.instructions import AdaptersData, UpdateData
from foveal_engine.kernels.packing import pack_update
from foveal_engine.kernels.pages import HugePages


@dataclass(frozen=True, eq=False)
class Site:
    """The checkpoint's modules that a linear map joins, and which of their outputs it has."""

    modules: tuple[tuple[str, int], ...]  # each one's name in the checkpoint, and its count of outputs
    inputs: int
    chosen: Tensor | None = None  # of those outputs; `None` for all

    def outputs(self, index: slice | Tensor) -> Self:
        present = torch.arange(sum(size for _, size in self.modules)) if self.chosen is None else self.chosen
        return replace(self, chosen=present[index if isinstance(index, slice) else index.cpu()])


class UpdateLayout(NamedTuple):
    """What `pack_update` needs to know of a native matrix."""

    lanes: int
    gated: bool
    in_bfloat16: bool


@dataclass
class Sites:
    """The sites of the linear maps that have been built."""

    in_torch: list[Site] = field(default_factory=list)
    native: list[tuple[Site, UpdateLayout]] = field(default_factory=list)

    def number(self, site: Site, layout: UpdateLayout) -> int:
        """Add a native matrix's site. Its number counts from 1, since 0 stands for none."""
        self.native.append((site, layout))
        return len(self.native)

    def shapes(self) -> dict[str, tuple[int, int]]:
        """The outputs and inputs of each module that an adapter can change."""
        sites = (*self.in_torch, *(site for site, _ in self.native))
        return {name: (size, site.inputs) for site in sites for name, size in site.modules}


class Update(NamedTuple):
    """Turns a map's product `y` of `x`, which is without its bias, into `(y + up @ down @ x) * gains`."""

    down: Tensor  # [rank, inputs], float32 like the others
    up: Tensor  # [outputs, rank]
    gains: Tensor | None = None  # [outputs]


class LoadedAdapter:
    """`updates` are by module, on the CPU."""

    def __init__(self, updates: Mapping[str, Update], sites: Sites, device: torch.device) -> None:
        self.in_torch: dict[Site, Update] = {}
        self.table = (UpdateData * (1 + len(sites.native)))()  # by the sites' numbers
        self._kept: list[Tensor] = []
        pages = HugePages()
        for site in sites.in_torch:
            if update := _update_at(site, updates):
                down, up, gains = update
                self.in_torch[site] = Update(
                    down.to(device), up.to(device), None if gains is None else gains.to(device)
                )
        for number, (site, layout) in enumerate(sites.native, 1):
            if update := _update_at(site, updates):
                facts, tensors = pack_update(*update, *layout)
                tensors = {name: pages.copy_of(tensor) for name, tensor in tensors.items()}
                self._kept += tensors.values()
                self.table[number] = UpdateData(**facts, **{k: t.data_ptr() for k, t in tensors.items()})
        self.most_rank: int = max(entry.rank for entry in self.table)
        held = (*self._kept, *(part for update in self.in_torch.values() for part in update[:2]))
        self.nbytes = sum(tensor.nbytes for tensor in held)


def _update_at(site: Site, updates: Mapping[str, Update]) -> Update | None:
    """Join the updates of a site's modules. Each one's outputs read only its own part of the rank."""
    if not any(name in updates for name, _ in site.modules):
        return None
    parts = [
        updates.get(name) or Update(torch.empty(0, site.inputs), torch.empty(size, 0))
        for name, size in site.modules
    ]
    chosen = slice(None) if site.chosen is None else site.chosen
    up, gains = torch.block_diag(*(part.up for part in parts))[chosen], None
    if any(part.gains is not None for part in parts):
        gains = torch.cat([torch.ones(len(p.up)) if p.gains is None else p.gains for p in parts])[chosen]
    is_read = up.any(0)
    is_read[0] |= not is_read.any()  # gains alone still need a rank
    return Update(torch.cat([part.down for part in parts])[is_read], up[:, is_read], gains)


class RowAdapters:
    """The adapter of each row of a pass, or one adapter for however many rows there are."""

    def __init__(self, rows: Sequence[LoadedAdapter | None] | LoadedAdapter) -> None:
        self._rows = rows
        self._native: dict[int, tuple[AdaptersData, object]] = {}  # with the memory that each points to

    def of_rows(self, rows: Sequence[int]) -> "RowAdapters":
        return self if isinstance(self._rows, LoadedAdapter) else RowAdapters([self._rows[r] for r in rows])

    def apply(self, site: Site, x: Tensor, y: Tensor, bias: Tensor | None) -> None:
        """Change in place what the base model's map gave for `x`. As in PEFT, the update is in float32."""
        for adapter, rows in self._groups.items():
            if update := adapter.in_torch.get(site):
                changed = torch.addmm(y[rows].float(), x[rows].float() @ update.down.T, update.up.T)
                if update.gains is not None:
                    offset = 0 if bias is None else bias
                    changed = (changed - offset) * update.gains + offset
                y[rows] = changed.to(y.dtype)

    def address(self, rows: int) -> int:
        """The argument of a native call over so many rows. All of a pass's layers share it."""
        if rows not in self._native:
            self._native[rows] = self._for_native(rows)
        return ctypes.addressof(self._native[rows][0])

    def _for_native(self, rows: int) -> tuple[AdaptersData, object]:
        each = [self._rows] * rows if isinstance(self._rows, LoadedAdapter) else self._rows
        if len(each) != rows:
            raise ValueError(f"{len(each)} rows have adapters, but there are {rows}")
        tables = array("Q", [ctypes.addressof(adapter.table) if adapter else 0 for adapter in each])
        reduced = torch.empty(rows, max((adapter.most_rank for adapter in self._groups), default=0))
        order = array("q", sorted(range(rows), key=tables.__getitem__))
        data = tables.buffer_info()[0], reduced.data_ptr(), reduced.shape[1], order.buffer_info()[0]
        return AdaptersData(*data), (tables, reduced, order)

    @cached_property
    def _groups(self) -> dict[LoadedAdapter, slice | Tensor]:
        if isinstance(self._rows, LoadedAdapter):
            return {self._rows: slice(None)}
        groups: dict[LoadedAdapter, list[int]] = {}
        for row, adapter in enumerate(self._rows):
            if adapter:
                groups.setdefault(adapter, []).append(row)
        return {
            adapter: slice(rows[0], rows[-1] + 1) if rows[-1] - rows[0] < len(rows) else torch.tensor(rows)
            for adapter, rows in groups.items()
        }
