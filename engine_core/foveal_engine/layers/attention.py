"""Attention, over rows that hold the query heads, then the key heads, then the value heads."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from foveal_engine.layers.base import ForwardContext, expect_width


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
    """A tower's attention. Each row sees all the rows of its unit, and nothing is kept."""

    heads: Heads
    scale: float

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        qkv = x.view(context.units, -1, 3, self.heads.query, self.heads.size)
        query, keys, values = qkv.permute(2, 0, 3, 1, 4)
        attended: Tensor = scaled_dot_product_attention(query, keys, values, scale=self.scale)
        return attended.transpose(1, 2).reshape(len(x), -1)

    def width_after(self, width: int) -> int:
        self.heads.check(width)
        return self.heads.query * self.heads.size
