"""Transformer layers that are one native call each, over float32 activations."""

import ctypes
from ctypes import c_double, c_int64, c_void_p

import torch
from torch import Tensor

from foveal_engine.kernels.attention import Attention, PagedAttention
from foveal_engine.kernels.blocks import Block, Norm
from foveal_engine.kernels.native import Format, Kernel, Matrix, NativeLinear, check


class _Norm(ctypes.Structure):
    _fields_ = (("weight", c_void_p), ("bias", c_void_p), ("eps", c_double))


class _Parts(ctypes.Structure):
    _fields_ = (
        *((name, _Norm) for name in ("attention_norm", "mlp_norm")),
        *((name, Matrix) for name in ("qkv", "out", "up", "down")),
        *((name, c_int64) for name in ("heads", "kv_heads", "head_size", "attention_format")),
        *((name, _Norm) for name in ("query_norm", "key_norm")),
    )


def _norm(norm: Norm) -> _Norm:
    return _Norm(norm.weight.data_ptr(), None if norm.bias is None else norm.bias.data_ptr(), norm.eps)


def _address(tensor: Tensor, *shape: int) -> int:
    if tensor.shape != shape or tensor.dtype is not torch.float32 or not tensor.is_contiguous():
        raise ValueError(
            f"the layer takes contiguous float32 of shape {shape}, not {tensor.dtype} {tuple(tensor.shape)}"
        )
    return tensor.data_ptr()


class _Layer:
    _gated = False

    def __init__(self, block: Block, kernel: Kernel, matrices: Format, attention: Format) -> None:
        """The block must have passed its `check`."""
        self._kernel, self._threads = kernel, torch.get_num_threads()
        self._width, self._slot = len(block.mlp_norm.weight), (2 * block.kv_heads, block.head_size)
        # These two own the memory that the struct points to.
        self._norms = [n.to(torch.float32) for n in (block.attention_norm, block.mlp_norm, *block.head_norms)]
        self._linears = [
            NativeLinear(kernel, m.weight, m.bias, matrices, self._gated and m is block.up)
            for m in block.matrices
        ]
        self._parts = _Parts(
            *map(_norm, self._norms[:2]),
            *(linear.matrix for linear in self._linears),
            *(block.heads, block.kv_heads, block.head_size, attention),
            *map(_norm, self._norms[2:]),
        )
        self._layer = ctypes.addressof(self._parts)


class FusedEncoderLayer(_Layer):
    def __call__(self, hidden: Tensor) -> None:
        for unit in hidden:
            address = _address(unit, len(unit), self._width)
            check(self._kernel.encoder_layer(self._layer, address, len(unit), self._threads))


class FusedDecoderLayer(_Layer):
    _gated = True

    def __call__(self, index: int, hidden: Tensor, cos: Tensor, sin: Tensor, attention: Attention) -> None:
        assert isinstance(attention, PagedAttention), "on the CPU there is no other"
        rows, size = attention.rows, self._slot[1]
        addresses = (
            _address(hidden, rows, self._width),
            _address(cos, rows, 1, size),
            _address(sin, rows, 1, size),
        )
        step, cache = attention.addresses(index, self._slot)
        check(self._kernel.decoder_layer(self._layer, *addresses, step, cache, self._threads))
