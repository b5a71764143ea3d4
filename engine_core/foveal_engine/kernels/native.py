"""The native library in `cpu/`: choose its build for this CPU, and call it."""

import ctypes
import functools
import logging
import subprocess
from collections.abc import Sequence
from ctypes import c_int, c_int64, c_void_p

import torch
from torch import Tensor

from foveal_engine.kernels.build import load_library
from foveal_engine.kernels.device import cpu_has_bf16, cpu_has_vnni
from foveal_engine.kernels.instructions import Matrix
from foveal_engine.kernels.packing import Packed, in_panels

logger = logging.getLogger(__name__)

AVX2 = ("-mavx2", "-mfma", "-mf16c")
AVX512 = (*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")


class Kernel:
    def __init__(self, lanes: int, flags: Sequence[str]) -> None:
        self.lanes = lanes
        library = load_library([f"-DLANES={lanes}", *flags])
        self.linear, self.run_layer = library.linear, library.run_layer
        self.linear.argtypes = [c_void_p] * 3 + [c_int64, c_int]
        self.run_layer.argtypes = [c_void_p] * 2 + [c_int64] + [c_void_p] * 8 + [c_int]
        self.run_tower_half, self.kept_floats = library.run_tower_half, library.kept_floats
        pointer, count = c_void_p, c_int64
        self.run_tower_half.argtypes = (
            *(pointer, c_int, pointer, count, count, pointer, pointer),
            *(pointer, count, pointer, pointer, c_int),
        )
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
    """A linear map over a packed weight. Only a layer's instruction can apply a gated one."""

    def __init__(self, kernel: Kernel, packed: Packed, bias: Tensor | None = None) -> None:
        self._kernel, self._threads = kernel, torch.get_num_threads()
        self._outputs, self._inputs = packed.facts["outputs"], packed.facts["inputs"]
        self._tensors = {name: tensor.contiguous() for name, tensor in packed.tensors.items()}
        if bias is not None:
            self._tensors["bias"] = in_panels(
                bias.float()[:, None], kernel.lanes, bool(packed.facts["gated"])
            )
        addresses = {name: tensor.data_ptr() for name, tensor in self._tensors.items()}
        self.matrix = Matrix(**packed.facts, **addresses, panels=len(self._tensors["weight"]))

    def __call__(self, x: Tensor) -> Tensor:
        rows, inputs = x.shape
        if inputs != self._inputs:
            raise ValueError(f"the layer takes {self._inputs} inputs, not {inputs}")
        wide, out = x.float().contiguous(), torch.empty(rows, self._outputs)
        matrix = ctypes.addressof(self.matrix)
        check(self._kernel.linear(matrix, wide.data_ptr(), out.data_ptr(), rows, self._threads))
        return out if x.dtype is torch.float32 else out.to(x.dtype)
