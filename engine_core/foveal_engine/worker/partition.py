"""One engine's part of the machine: a GPU, or some of the cores."""

import os
from collections.abc import Collection
from pathlib import Path

import torch

from foveal_engine.kernels.device import has_usable_gpu
from foveal_shared.cores import usable_cores

_TOPOLOGY = Path("/sys/devices/system/cpu")


def take_partition(device: str, number: int, engines: int, threads: int | None = None) -> str:
    """Choose this engine's device. On a CPU, also pin the calling thread and those that it will start.

    `threads` is `--threads`. Without it torch's own count, which obeys `OMP_NUM_THREADS`, is a bound too.
    """
    threads = threads or min(usable_cores(), torch.get_num_threads())
    torch.set_num_threads(max(threads // engines, 1))
    if engines == 1:
        return device
    if device.startswith("cuda:"):
        raise ValueError(
            f"--engines is {engines}, so choose the GPUs with CUDA_VISIBLE_DEVICES, not --device"
        )
    if device == "cuda" or (device == "auto" and has_usable_gpu(number)):
        if (gpus := torch.cuda.device_count()) < engines:
            raise ValueError(f"--engines is {engines}, one for each GPU, but torch finds {gpus} CUDA devices")
        return f"cuda:{number}"
    cpus = share_of(os.sched_getaffinity(0), number, engines)
    os.sched_setaffinity(0, cpus)
    torch.set_num_threads(min(torch.get_num_threads(), len(cpus)))
    return "cpu" if device == "auto" else device


def share_of(cpus: Collection[int], number: int, engines: int, topology: Path = _TOPOLOGY) -> list[int]:
    """One engine's CPUs. Those of one core or socket stay together. With too few, engines share them."""

    def place(cpu: int) -> list[int]:
        folder = topology / f"cpu{cpu}" / "topology"
        try:
            return [*(int((folder / n).read_text()) for n in ("physical_package_id", "core_id")), cpu]
        except (OSError, ValueError):
            return [cpu]

    first, end = (len(cpus) * n // engines for n in (number, number + 1))
    return sorted(cpus, key=place)[first : max(end, first + 1)]
