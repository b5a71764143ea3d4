"""A layer that runs as one call of the native library."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from foveal_engine.kernels.attention import PagedAttention
from foveal_engine.kernels.native import check
from foveal_engine.layers.attention import TowerAttention
from foveal_engine.layers.base import Branch, ForwardContext
from foveal_engine.layers.linear import Packer
from foveal_engine.layers.translation import NoNativeForm, Translation


class NativeLayer:
    """A layer over float32 activations. Raises `NoNativeForm` if the library cannot run it."""

    def __init__(self, branches: Sequence[Branch], width: int, packer: Packer, scale: float = 1) -> None:
        self._kernel, self._threads, self._width = packer.kernel, torch.get_num_threads(), width
        if any(isinstance(operator, TowerAttention) for branch in branches for operator in branch):
            raise NoNativeForm  # `tower.py` runs those
        self._layer = Translation(branches, width, packer, scale)
        self._address = ctypes.addressof(self._layer.program)

    def __call__(self, hidden: Tensor, context: ForwardContext) -> None:
        """Run the layer. Tensors are checked only once a pass, since torch is slow on cold CPU caches."""
        layer, backend = self._layer, context.attention
        if (key := (id(hidden), self._width, layer.rotary)) not in context.checked:
            context.checked[key] = self._checked_addresses(hidden, context)
        _, rows, address, cos, sin, media = context.checked[key]
        step = cache = states = layer_input = None
        if attention := layer.attention:
            assert isinstance(backend, PagedAttention), "on a CPU there is no other"
            step, cache = backend.addresses(attention.layer, rows, attention.heads.kv, attention.heads.size)
        if layer.state_floats:
            assert isinstance(backend, PagedAttention), "on a CPU there is no other"
            states = backend.states.address(rows, layer.state_floats)
        if layer.input_width:
            assert context.layer_input is not None, "a decoder with such layers passes it"
            layer_input = address_of(context.layer_input, rows, layer.input_width)
        adapters = context.adapters and context.adapters.address(rows)
        others = cos, sin, step, cache, states, layer_input, media, adapters
        check(self._kernel.run_layer(self._address, address, rows, *others, self._threads))

    def _checked_addresses(
        self, hidden: Tensor, context: ForwardContext
    ) -> tuple[Tensor, int, int, int, int, int]:
        """Returns the hidden state, which keeps its id in use, its rows, and four addresses."""
        rows, cos, sin = len(hidden), 0, 0
        if rotary := self._layer.rotary:
            cos, sin = (
                address_of(part, rows, 1, rotary.size) for part in context.angles(rotary, torch.float32)
            )
        media = 0 if context.media is None else address_of(context.media, rows, dtype=torch.bool)
        return hidden, rows, address_of(hidden, rows, self._width), cos, sin, media


def address_of(tensor: Tensor, *shape: int, dtype: torch.dtype = torch.float32) -> int:
    if tensor.shape != shape or tensor.dtype is not dtype or not tensor.is_contiguous():
        raise ValueError(
            f"the layer takes contiguous {dtype} of shape {shape}, not {tensor.dtype} {tuple(tensor.shape)}"
        )
    return tensor.data_ptr()
