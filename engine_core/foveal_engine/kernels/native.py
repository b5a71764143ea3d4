"""The native library in `cpu/`: choose its build for this CPU, and pack weights for it."""

import ctypes
import enum
import functools
import logging
import subprocess
from collections.abc import Sequence
from ctypes import c_int, c_int64, c_void_p

import torch
from torch import Tensor
from torch.nn.functional import pad

from foveal_engine.kernels.build import load_library
from foveal_engine.kernels.device import cpu_has_bf16, cpu_has_vnni
from foveal_engine.kernels.instructions import Matrix
from foveal_engine.kernels.pages import HugePages

logger = logging.getLogger(__name__)

AVX2 = ("-mavx2", "-mfma")
AVX512 = (*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")
_STEPS = 16


class Arithmetic(enum.IntEnum):
    """How a product is computed. `cpu/tile.h` gives each layout."""

    WIDENED = 0
    PAIRS = 1
    BYTES = 2
    FLOATS = 3  # attention's alone


class Kernel:
    def __init__(self, lanes: int, flags: Sequence[str]) -> None:
        self.lanes = lanes
        self.pages = HugePages()
        library = load_library([f"-DLANES={lanes}", *flags])
        self.linear, self.run_layer = library.linear, library.run_layer
        self.linear.argtypes = [c_void_p] * 3 + [c_int64, c_int]
        self.run_layer.argtypes = [c_void_p] * 2 + [c_int64] + [c_void_p] * 6 + [c_int]
        self.run_tower_half, self.kept_floats = library.run_tower_half, library.kept_floats
        pointer, count = c_void_p, c_int64
        self.run_tower_half.argtypes = [
            pointer,
            c_int,
            pointer,
            count,
            count,
            *[pointer] * 3,
            count,
            pointer,
            c_int,
        ]
        self.kept_floats.argtypes, self.kept_floats.restype = [pointer, pointer, count], count


def check(status: int) -> None:
    if status:
        raise MemoryError("the native kernel cannot allocate its scratch memory")


@functools.cache
def load_kernel() -> Kernel | None:
    """The kernel for this CPU, or `None` where there is none or it cannot be built."""
    extras = ["-mavx512vnni"] * cpu_has_vnni() + ["-mavx512bf16"] * cpu_has_bf16()
    target = {"AVX2": (8, AVX2), "AVX512": (16, (*AVX512, *extras))}.get(
        torch.backends.cpu.get_cpu_capability()
    )
    if target is None:
        return None
    try:
        return Kernel(*target)
    except (OSError, subprocess.CalledProcessError) as error:
        reason = error.stderr.decode(errors="replace") if hasattr(error, "stderr") else error
        logger.warning("serving will be slower: the native kernel needs a C compiler (%s)", reason)
        return None


class NativeLinear:
    """A linear map over a packed weight: int8 with `scales` for `BYTES`, and otherwise bfloat16.

    A `gated` weight holds gates and then as many outputs. Only a layer's instruction can apply it.
    """

    def __init__(
        self,
        kernel: Kernel,
        weight: Tensor,
        bias: Tensor | None,
        arithmetic: Arithmetic = Arithmetic.WIDENED,
        gated: bool = False,
        scales: Tensor | None = None,
    ) -> None:
        is_bytes = arithmetic is Arithmetic.BYTES
        if weight.dtype is not (torch.int8 if is_bytes else torch.bfloat16) or is_bytes == (scales is None):
            raise ValueError(f"a {weight.dtype} weight cannot be packed as {arithmetic.name}")
        self._kernel, self._threads = kernel, torch.get_num_threads()
        self._outputs, self._inputs = len(weight) // (1 + gated), weight.shape[1]
        panels = functools.partial(_in_panels, lanes=kernel.lanes, gated=gated)
        if scales is not None:
            weight, scales = weight.view(torch.uint8) ^ 128, panels(scales)  # each value plus 128
        bias = panels(torch.zeros(len(weight), 1) if bias is None else bias.float()[:, None])
        self._tensors = kernel.pages.copy_of(_in_order(panels(weight), arithmetic)), bias, scales
        addresses = (None if tensor is None else tensor.data_ptr() for tensor in self._tensors)
        self.matrix = Matrix(*addresses, arithmetic, self._inputs, self._outputs, len(bias))

    def __call__(self, x: Tensor) -> Tensor:
        rows, inputs = x.shape
        if inputs != self._inputs:
            raise ValueError(f"the layer takes {self._inputs} inputs, not {inputs}")
        wide, out = x.float().contiguous(), torch.empty(rows, self._outputs)
        matrix = ctypes.addressof(self.matrix)
        check(self._kernel.linear(matrix, wide.data_ptr(), out.data_ptr(), rows, self._threads))
        return out if x.dtype is torch.float32 else out.to(x.dtype)


def _in_panels(rows: Tensor, lanes: int, gated: bool) -> Tensor:
    """`[outputs, n]` to `[panels, 2, lanes, n]`, filled with zeros."""
    if not gated:
        return pad(rows, (0, 0, 0, -len(rows) % (2 * lanes))).view(-1, 2, lanes, rows.shape[1])
    halves = pad(rows.unflatten(0, (2, -1)), (0, 0, 0, -(len(rows) // 2) % lanes))
    return halves.view(2, -1, lanes, rows.shape[1]).transpose(0, 1).contiguous()


def _in_order(panels: Tensor, arithmetic: Arithmetic) -> Tensor:
    parts = {Arithmetic.WIDENED: 1, Arithmetic.PAIRS: 2, Arithmetic.BYTES: 4}[arithmetic]
    if missing := -panels.shape[-1] % (parts * _STEPS):
        panels = pad(panels, (0, missing))
    chunks = panels.view(*panels.shape[:3], -1, parts, _STEPS)  # [panel, half, lane, chunk, part, step]
    if arithmetic is not Arithmetic.WIDENED:
        return chunks.permute(0, 3, 5, 1, 2, 4)
    runs: Tensor = chunks.unflatten(2, (-1, 4 if panels.shape[2] == 8 else 1))  # the halves take turns
    return runs.permute(0, 4, 6, 2, 1, 3, 5)
