"""Attention, over rows that hold the query heads, then the key heads, then the value heads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from foveal_engine.layers.base import ForwardContext, Segments, expect_width


@dataclass(frozen=True)
class Heads:
    query: int
    kv: int  # of keys, and as many of values; 0 for rows that hold only queries
    size: int

    def split(self, x: Tensor) -> Tensor:
        """View rows as `[rows, heads, size]`."""
        return x.view(len(x), -1, self.size)

    def check(self, width: int) -> None:
        if self.kv and self.query % self.kv:
            raise ValueError(f"{self.query} query heads cannot share {self.kv} key heads")
        name = f"attention with {self.query} query heads and {self.kv} key heads of {self.size}"
        expect_width(name, (self.query + 2 * self.kv) * self.size, width)


@dataclass(frozen=True)
class Attention:
    """A decoder's attention. It keeps its keys and values in the KV cache, as layer number `layer`.

    If that is `shared`, an earlier layer has filled it, and the rows hold only queries.
    """

    heads: Heads
    layer: int
    scale: float
    window: int | None = None  # a token sees only so many positions, its own included
    shared: bool = False
    causal: bool = False  # even for media whose rows see one another in the other layers

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        assert context.attention is not None, "a decoder passes it"
        query, keys_and_values = self.heads.split(x).tensor_split([self.heads.query], 1)
        return context.attention(self.layer, query, None if self.shared else keys_and_values, self.scale)

    def width_after(self, width: int) -> int:
        self.heads.check(width + 2 * self.heads.kv * self.heads.size * self.shared)
        return self.heads.query * self.heads.size


@dataclass(frozen=True)
class TowerAttention:
    """A tower's attention. Each row sees all those of its picture or its window, and nothing is kept."""

    heads: Heads
    scale: float
    in_windows: bool = False

    def segments(self, context: ForwardContext) -> Sequence[Segments]:
        return context.windows if self.in_windows else context.segments

    def __call__(self, x: Tensor, context: ForwardContext, rows: slice | None = None) -> Tensor:
        """Attend from `rows`, or from all. Segments of one length take one call, and none needs a mask."""
        parts = []
        for start, (length, number), queries in _covering(self.segments(context), rows or slice(0, len(x))):
            qkv = x[start : start + length * number].view(number, length, 3, self.heads.query, -1)
            query, keys, values = qkv.permute(2, 0, 3, 1, 4)
            attended = scaled_dot_product_attention(query[:, :, queries], keys, values, scale=self.scale)
            parts.append(attended.transpose(1, 2).flatten(2).flatten(0, 1))
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def width_after(self, width: int) -> int:
        self.heads.check(width)
        return self.heads.query * self.heads.size


def _covering(segments: Sequence[Segments], rows: slice) -> Iterator[tuple[int, Segments, slice]]:
    """Cut `rows` into whole segments and parts of one. Each comes with its start, and its rows."""
    row, end = rows.start, 0
    for length, number in segments:
        start, end = end, end + length * number
        while row < (stop := min(rows.stop, end)):
            offset = (row - start) % length
            whole = 0 if offset else (stop - row) // length
            count = whole * length or min(length - offset, stop - row)
            yield row - offset, Segments(length, whole or 1), slice(offset, offset + count)
            row += count
