"""Threads beside other programs, and a GPU that torch lists and cannot use."""

import asyncio
import os
import subprocess
import sys

import pytest
import torch

from foveal_engine.kernels.device import choose_placement
from foveal_engine.kernels.native import load_kernel
from tests.support.servers import eventually

# The helper is stopped for good, wherever it is outside a task. An OpenMP team would wait for it for ever.
WITHOUT_ITS_HELPER = """
import ctypes, os, signal, time, torch
from foveal_engine.kernels.native import NativeLinear, load_kernel
from foveal_engine.kernels.packing import Arithmetic, pack_tiles

torch.set_num_threads(1)
packed = pack_tiles(torch.randn(96, 64).bfloat16(), load_kernel().lanes, Arithmetic.WIDENED)
layer, x = NativeLinear(load_kernel(), packed), torch.randn(5, 64)
expected, before = layer(x), set(os.listdir("/proc/self/task"))
layer._threads = 2
assert torch.equal(layer(x), expected)
(helper,) = set(os.listdir("/proc/self/task")) - before
time.sleep(0.2)
libc = ctypes.CDLL(None)
libc.signal(signal.SIGUSR1, libc.pause)
assert libc.tgkill(os.getpid(), int(helper), signal.SIGUSR1) == 0
time.sleep(0.2)
assert all(torch.equal(layer(x), expected) for _ in range(100))
os._exit(0)
"""


@pytest.mark.skipif(load_kernel() is None, reason="no native kernel")
def test_a_thread_that_does_not_run_holds_nobody_up():
    assert subprocess.run([sys.executable, "-c", WITHOUT_ITS_HELPER], timeout=60).returncode == 0


async def test_torch_s_threads_fall_to_one_while_other_programs_have_the_cores():
    from foveal_engine.worker.contention import follow_free_cores

    processors, counts = sorted(os.sched_getaffinity(0))[:2], []
    busy = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in processors]  # noqa: ASYNC220
    for process, processor in zip(busy, processors, strict=True):
        os.sched_setaffinity(process.pid, [processor])
    following = asyncio.create_task(follow_free_cores(2, processors, counts.append))
    try:
        await eventually(lambda: counts)
    finally:
        following.cancel()
        for process in busy:
            process.kill()
            process.wait()
    assert counts == [1]


def test_a_gpu_that_torch_cannot_use_gives_way_to_the_cpu(monkeypatch, caplog):
    def start_cuda():
        raise RuntimeError("The NVIDIA driver on your system is too old\nPlease update it")

    if torch.cuda.is_available():
        pytest.skip("CUDA may have started already")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "_lazy_init", start_cuda)
    assert choose_placement("auto", "auto").device.type == "cpu"
    assert "cannot use the GPU: " in caplog.text
