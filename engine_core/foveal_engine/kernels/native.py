"""Build `linear.c` for this processor with the system's C compiler, and call it."""

import ctypes
import functools
import logging
import os
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import pad

logger = logging.getLogger(__name__)

_SOURCE = Path(__file__).with_name("linear.c")
_TARGETS = {"AVX2": (8, ["-mavx2", "-mfma"]), "AVX512": (16, ["-mavx512f", "-mfma"])}


class Kernel:
    """The compiled library. It takes under a second to build, so no copy is kept on disk."""

    def __init__(self, lanes: int, flags: Sequence[str]) -> None:
        self.lanes = lanes
        compiler = shlex.split(os.environ.get("CC") or "cc")
        options = ["-O2", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC", f"-DLANES={lanes}", *flags]
        with tempfile.TemporaryDirectory(prefix="foveal-kernel-") as folder:
            library = os.path.join(folder, "linear.so")
            subprocess.run([*compiler, *options, _SOURCE, "-o", library], check=True, capture_output=True)
            self.linear = ctypes.CDLL(library).linear
        self.linear.argtypes = [ctypes.c_void_p] * 4 + [ctypes.c_int64] * 3 + [ctypes.c_int]
        self.linear.restype = None


@functools.cache
def load_kernel() -> Kernel | None:
    """The kernel for this processor, or `None` where there is none or it cannot be built."""
    target = _TARGETS.get(torch.backends.cpu.get_cpu_capability())
    if target is None:
        return None
    try:
        return Kernel(*target)
    except (OSError, subprocess.CalledProcessError) as error:
        reason = error.stderr.decode(errors="replace") if hasattr(error, "stderr") else error
        logger.warning(
            "decoding will be slower: the native kernel needs a C compiler with OpenMP (%s)", reason
        )
        return None


class NativeLinear:
    """A linear layer over a bfloat16 weight, packed as `linear.c` describes."""

    def __init__(self, kernel: Kernel, weight: Tensor, bias: Tensor | None) -> None:
        self._call = kernel.linear
        self._outputs, self._inputs = weight.shape
        padding = -self._outputs % (2 * kernel.lanes)
        self._width = self._outputs + padding
        panels = pad(weight, (0, 0, 0, padding)).view(-1, 2, kernel.lanes, self._inputs)
        self._weight = panels.permute(0, 3, 2, 1).contiguous()
        self._bias = torch.zeros(self._width) if bias is None else pad(bias.float(), (0, padding))
        self._threads = torch.get_num_threads()

    def __call__(self, x: Tensor) -> Tensor:
        rows, inputs = x.shape
        if inputs != self._inputs:
            raise ValueError(f"the layer takes {self._inputs} inputs, not {inputs}")
        wide = x.float().contiguous()
        out = torch.empty(rows, self._width)
        pointers = wide.data_ptr(), self._weight.data_ptr(), self._bias.data_ptr(), out.data_ptr()
        self._call(*pointers, rows, inputs, self._width, self._threads)
        if self._width != self._outputs:
            out = out[:, : self._outputs].contiguous()
        return out if x.dtype is torch.float32 else out.to(x.dtype)
