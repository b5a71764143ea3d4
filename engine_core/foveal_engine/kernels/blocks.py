"""A transformer layer's tensors, as a model hands them to the kernels."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Dense:
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None


@dataclass(frozen=True)
class Norm:
    """Layer normalisation if it has a bias, and RMS normalisation if not."""

    weight: Tensor
    bias: Tensor | None
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        if self.bias is None:
            return torch.rms_norm(x, self.weight.shape, self.weight, self.eps)
        return torch.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)

    def to(self, dtype: torch.dtype) -> "Norm":
        return Norm(self.weight.to(dtype), None if self.bias is None else self.bias.to(dtype), self.eps)


@dataclass(frozen=True, kw_only=True)
class Block:
    """Attention and an MLP, each behind its norm and added to its input."""

    heads: int
    kv_heads: int
    head_size: int
    attention_norm: Norm
    qkv: Dense
    out: Dense
    mlp_norm: Norm
    up: Dense  # a decoder's has the gates, then the outputs that they weigh
    down: Dense
    head_norms: tuple[Norm, ...] = ()  # a decoder may have one for each query head, and one for each key head

    @property
    def matrices(self) -> tuple[Dense, ...]:
        return self.qkv, self.out, self.up, self.down

    def check(self, name: str, gated: bool) -> None:
        """Native code trusts these shapes, and a checkpoint may contradict its configuration."""
        if self.heads % self.kv_heads or (gated and self.head_size % 2):
            raise ValueError(
                f"{name} cannot run {self.heads} heads of {self.head_size} over {self.kv_heads} key heads"
            )
        width, middle = len(self.attention_norm.weight), self.down.weight.shape[-1]
        expected = {
            "attention_norm": (width,),
            "qkv": ((self.heads + 2 * self.kv_heads) * self.head_size, width),
            "out": (width, self.heads * self.head_size),
            "mlp_norm": (width,),
            "up": (middle * (1 + gated), width),
            "down": (width, middle),
        }
        parts = [(part, getattr(self, part), shape) for part, shape in expected.items()]
        for part, own, shape in [*parts, *(("head norm", n, (self.head_size,)) for n in self.head_norms)]:
            for found, wanted in ((own.weight, shape), (own.bias, shape[:1])):
                if found is not None and found.shape != wanted:
                    raise ValueError(
                        f"{name} has a {part} tensor of shape {tuple(found.shape)}, where the "
                        f"configuration and its other tensors give {wanted}"
                    )
