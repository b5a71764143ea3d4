"""Transformer layers in torch operators, for any device. `fused.py` is held to these."""

from collections.abc import Callable

from torch import Tensor
from torch.nn.functional import gelu, scaled_dot_product_attention, silu

from foveal_engine.kernels.attention import Attention
from foveal_engine.kernels.blocks import Block
from foveal_engine.kernels.linear import Linear


class _Layer:
    def __init__(self, block: Block, make_linear: Callable[[Tensor, Tensor | None], Linear]) -> None:
        self._heads, self._kv_heads, self._head_size = block.heads, block.kv_heads, block.head_size
        self._attention_norm, self._mlp_norm = block.attention_norm, block.mlp_norm
        self._head_norms = block.head_norms
        self._qkv, self._out, self._up, self._down = (make_linear(m.weight, m.bias) for m in block.matrices)


class TorchEncoderLayer(_Layer):
    def __call__(self, hidden: Tensor) -> None:
        rows = hidden.flatten(0, 1)
        qkv = self._qkv(self._attention_norm(rows)).view(*hidden.shape[:2], 3, self._heads, -1)
        query, keys, values = qkv.permute(2, 0, 3, 1, 4)
        attended = scaled_dot_product_attention(query, keys, values).transpose(1, 2)
        rows += self._out(attended.reshape(len(rows), -1))
        rows += self._down(gelu(self._up(self._mlp_norm(rows)), approximate="tanh"))


class TorchDecoderLayer(_Layer):
    def __call__(self, index: int, hidden: Tensor, cos: Tensor, sin: Tensor, attention: Attention) -> None:
        qkv = self._qkv(self._attention_norm(hidden)).unflatten(1, (-1, self._head_size))
        qk = qkv[:, : self._heads + self._kv_heads]
        for norm, heads in zip(self._head_norms, qk.tensor_split([self._heads], 1), strict=False):
            heads.copy_(norm(heads))
        turned = qk.roll(self._head_size // 2, -1)
        qk.mul_(cos).addcmul_(turned, sin)
        query, keys_and_values = qkv[:, : self._heads], qkv[:, self._heads :]
        hidden += self._out(attention(index, query, keys_and_values, self._head_size**-0.5))
        gate, up = self._up(self._mlp_norm(hidden)).chunk(2, -1)
        hidden += self._down(silu(gate).mul_(up))
