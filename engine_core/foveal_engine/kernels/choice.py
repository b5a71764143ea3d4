"""Give each layer the fastest kernels that the placement allows."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from foveal_engine.kernels.attention import Attention
from foveal_engine.kernels.blocks import Block, Dense
from foveal_engine.kernels.device import Placement, processor_has_amx, processor_has_bf16
from foveal_engine.kernels.fused import FusedDecoderLayer, FusedEncoderLayer
from foveal_engine.kernels.layers import TorchDecoderLayer, TorchEncoderLayer
from foveal_engine.kernels.linear import LinearMaker, as_bfloat16
from foveal_engine.kernels.native import Format, Kernel, load_kernel

# Both update `hidden` in place: `[units, rows, width]` for an encoder, and `[tokens, width]` for a decoder,
# whose layer also takes its index, the rotary cosines and sines, and the step's attention.
EncoderLayer = Callable[[Tensor], None]
DecoderLayer = Callable[[int, Tensor, Tensor, Tensor, Attention], None]

_ARITHMETIC = {Format.WIDENED: "float32", Format.PAIRS: "bfloat16", Format.BYTES: "int8"}


class LayerMaker:
    """Makes a model's layers, and counts the paths that it chose."""

    def __init__(self, placement: Placement) -> None:
        self.linear = LinearMaker(placement)
        self._placement = placement
        self._kernel = _kernel_for(placement)
        pairs = placement.dtype is torch.bfloat16 and processor_has_bf16()
        self._attention = Format.PAIRS if pairs else Format.FLOATS
        self._matrices = Format.BYTES if placement.quantization else Format.PAIRS if pairs else Format.WIDENED
        self._counts: Counter[str] = Counter()

    def __str__(self) -> str:
        return ", ".join([*(f"{count} {path}" for path, count in self._counts.items()), str(self.linear)])

    @property
    def dtype(self) -> torch.dtype:
        """That of the activations between layers."""
        return torch.float32 if self._kernel else self._placement.dtype

    def encoder_layer(self, name: str, block: Block) -> EncoderLayer:
        block.check(name, gated=False)
        if native := self._native(block):
            return FusedEncoderLayer(*native, self._matrices, self._attention)
        return TorchEncoderLayer(block, self.linear)

    def decoder_layer(self, name: str, block: Block) -> DecoderLayer:
        block.check(name, gated=True)
        if native := self._native(block):
            return FusedDecoderLayer(*native, self._matrices, self._attention)
        return TorchDecoderLayer(block, self.linear)

    def _native(self, block: Block) -> tuple[Block, Kernel] | None:
        """No weight is rounded unless the user asked for it."""
        if self._kernel and (ready := block if self._placement.quantization else _in_bfloat16(block)):
            self._counts[f"native layers in {_ARITHMETIC[self._matrices]}"] += 1
            return ready, self._kernel
        self._counts["layers of torch operators"] += 1
        return None


def _in_bfloat16(block: Block) -> Block | None:
    """The same block with its matrices at 16 bits, or `None` if one would be rounded."""
    narrow = []
    for matrix in block.matrices:
        if (weight := as_bfloat16(matrix.weight)) is None:
            return None
        narrow.append(Dense(weight, matrix.bias))
    qkv, out, up, down = narrow
    return replace(block, qkv=qkv, out=out, up=up, down=down)


def _kernel_for(placement: Placement) -> Kernel | None:
    on_cpu, dtype = placement.device.type == "cpu", placement.dtype
    if not placement.quantization:
        # oneDNN can use AMX's matrix unit, which the native kernel cannot.
        suits = dtype is torch.float32 or (dtype is torch.bfloat16 and not processor_has_amx())
        return load_kernel() if on_cpu and suits else None
    if not on_cpu:
        raise ValueError("--quantization int8 runs only on the CPU; leave it out, or add --device cpu")
    if dtype is torch.float16:
        raise ValueError("--quantization int8 needs --dtype auto, float32 or bfloat16, not float16")
    if (kernel := load_kernel()) is None:
        raise ValueError("--quantization int8 needs a processor with AVX2, and a C compiler")
    return kernel
