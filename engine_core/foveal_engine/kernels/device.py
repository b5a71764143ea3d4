"""Choose the device and the dtype, and say how much memory is free there."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil
import torch

from foveal_shared.config import DType, Quantization
from foveal_shared.memory import trim_heap

logger = logging.getLogger(__name__)

# The limit and the use of this process's container: cgroup v2, then v1.
_CGROUPS = (
    ("memory.max", "memory.current"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"),
)


@dataclass(frozen=True)
class Placement:
    device: torch.device
    dtype: torch.dtype
    quantization: Quantization | Literal["quantised weights"] | None = None  # by flag, or in the files

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.") + (
            f" with {self.quantization}" if self.quantization else ""
        )
        if self.device.type == "cuda":
            return f"{dtype} on {torch.cuda.get_device_name(self.device)}"
        bf16 = " with bf16" if cpu_has_bf16() else ""
        vectors = torch.backends.cpu.get_cpu_capability()
        return f"{dtype} on the CPU ({vectors}{bf16}, {torch.get_num_threads()} threads)"


def is_out_of_memory(error: Exception) -> bool:
    """Whether an allocation failed. For main memory torch raises a plain `RuntimeError`."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "allocate memory" in str(error)


def check_device(device: torch.device) -> None:
    """Raises if an earlier error has left the device unusable to this process, as an illegal access does."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def cpu_has_bf16() -> bool:
    """Without these instructions a bfloat16 product is several times slower than a float32 one."""
    return _uses_avx512() and bool(torch.cpu._is_avx512_bf16_supported())


def cpu_has_vnni() -> bool:
    return _uses_avx512() and bool(torch.cpu._is_vnni_supported())


def cpu_has_amx() -> bool:
    return _uses_avx512() and bool(torch.cpu._is_amx_tile_supported())


def _uses_avx512() -> bool:
    """`ATEN_CPU_CAPABILITY=avx2` holds torch to AVX2, and Foveal with it."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


def choose_placement(
    device_name: str, dtype_name: DType, quantization: Quantization | None = None
) -> Placement:
    device = _choose_device(device_name)
    dtype = _fastest_dtype(device) if dtype_name == "auto" else getattr(torch, dtype_name)
    return Placement(device, dtype, quantization)


def set_up_gpu(device: torch.device) -> None:
    torch.cuda.set_device(device)  # Triton and graphs launch on the thread's current device
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would build a plan for every new shape
    torch.backends.cudnn.allow_tf32 = False  # it would round a float32 convolution's inputs to 10 bits


def has_tensor_cores(device: torch.device) -> bool:
    """Whether it has those that Triton and bfloat16 need, as from Ampere on. The interpreter needs none."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)


def _fastest_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        return torch.bfloat16 if has_tensor_cores(device) else torch.float16
    return torch.bfloat16 if cpu_has_bf16() else torch.float32


def has_usable_gpu(number: int = 0) -> bool:
    """Try a kernel on the GPU. torch also lists one that it has no kernels or no recent driver for."""
    if not torch.cuda.is_available():
        return False
    try:
        torch.ones(1, device=f"cuda:{number % max(torch.cuda.device_count(), 1)}").add_(1).item()
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        logger.warning("serving on the CPU, since torch %s cannot use the GPU: %s", torch.__version__, cause)
        return False
    return True


def _choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if has_usable_gpu() else "cpu"
    if name == "cpu":
        return torch.device(name)
    kind, _, index = name.partition(":")
    if kind != "cuda" or not (index or "0").isdecimal():
        raise ValueError(f"--device is {name!r}, but must be auto, cpu, cuda or cuda:N")
    if int(index or 0) >= torch.cuda.device_count():
        raise ValueError(f"--device is {name!r}, but torch finds {torch.cuda.device_count()} CUDA devices")
    return torch.device("cuda", int(index or 0))


def free_bytes(device: torch.device, cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """What is free once the allocators have given back the copies that loading left behind."""
    trim_heap()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    free = psutil.virtual_memory().available
    for limit_file, use_file in _CGROUPS:
        try:
            limit, use = int((cgroup / limit_file).read_text()), int((cgroup / use_file).read_text())
            stat = (cgroup / use_file).with_name("memory.stat").read_text().split()
        except (OSError, ValueError):  # no such container, or its limit is "max"
            continue
        counts = dict(zip(stat[::2], map(int, stat[1::2]), strict=True))
        # The files just read (the weights, above all) count as use, but the kernel drops them on demand.
        free = min(free, limit - use + counts.get("inactive_file", 0) + counts.get("active_file", 0))
    return free
