"""The Triton kernels against the torch path: interpreted, compiled for an H100, and on a GPU."""

import sys

import pytest
import torch

from foveal_engine.kernels import cuda
from foveal_engine.kernels.cuda.attention import TritonKernels
from foveal_engine.kernels.cuda.check import checked_kernels, compare
from foveal_engine.kernels.device import Placement
from foveal_engine.kernels.kv_cache import KVCache, KVShape
from foveal_engine.scheduler.batch import Chunk
from tests.support.kernels import compiled_for, interpreted, needs_cuda

CPU = Placement(torch.device("cpu"), torch.float32)
SMALL = KVShape.uniform((None,), heads=1, head_size=8)

# Query heads, key heads and head size.
HEADS = {"plain": (2, 2, 16), "groups of 3, size 24": (6, 2, 24), "one group, size 72": (20, 1, 72)}
# A chunk is its first position and its count of tokens.
STEPS = {
    "prefill": [(0, 33), (61, 6)],
    "decode at the edges of blocks and rounds": [(0, 1), (15, 1), (16, 1), (63, 1), (64, 1)],
    "split decode": [(330, 1)],
    "mixed": [(5, 1), (17, 2), (130, 1)],
}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(
    ("name", "dtype"),
    # The interpreter cannot multiply bfloat16, which takes the same branches as float16.
    [*zip(HEADS, [torch.float32, torch.float16, torch.float32], strict=True)],
    ids=str,
)
def test_the_kernels_equal_the_torch_path_and_read_no_foreign_or_unwritten_slot(name, dtype, step):
    heads, *sizes = HEADS[name]
    shape, placement = KVShape.uniform((None,), *sizes), Placement(CPU.device, dtype)
    with interpreted():
        compare(TritonKernels(heads, shape, placement), heads, shape, placement, STEPS[step])


@pytest.mark.parametrize("step", ["prefill", "split decode", "mixed"])
@pytest.mark.parametrize(("window", "both_ways"), [(1, False), (20, True), (100, False), (None, True)])
def test_windows_and_spans_that_attend_both_ways_equal_the_torch_path(step, window, both_ways):
    shape = KVShape.uniform((window,), 1, 24)
    with interpreted():
        compare(TritonKernels(3, shape, CPU), 3, shape, CPU, STEPS[step], window, both_ways)


@needs_cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "sizes", [*HEADS.values(), (9, 3, 64), (32, 32, 64), (32, 8, 128), (8, 4, 256)], ids=str
)
def test_on_a_gpu_the_kernels_equal_the_torch_path(sizes, dtype):
    heads, shape, placement = (
        sizes[0],
        KVShape.uniform((None,), *sizes[1:]),
        Placement(torch.device("cuda", 0), dtype),
    )
    kernels = TritonKernels(heads, shape, placement)
    for step in [*STEPS.values(), [(9000, 1)], [(700, 900)], [(7 * n, 1) for n in range(64)]]:
        for window, both_ways in ((None, False), (None, True), (200, True)):
            compare(kernels, heads, shape, placement, step, window, both_ways)


@pytest.mark.parametrize(
    ("heads", "shape"),
    [(9, KVShape.uniform((None,), 3, 64)), (8, KVShape.uniform((1024, None), 4, 256))],
    ids=["SmolVLM", "Gemma 3 at 4B"],
)
def test_three_binaries_for_an_h100_serve_every_step_and_use_its_tensor_cores(tmp_path, heads, shape):
    placement = Placement(CPU.device, torch.bfloat16)
    cache, spec = KVCache(shape, 32, placement), shape.attention[0]
    with compiled_for(90, tmp_path) as binaries:
        kernels = TritonKernels(heads, shape, placement)
        for step in [*STEPS.values(), [(n, 1) for n in range(16)]]:
            chunks = [Chunk("", start, [0] * count, [range(32)] * 2) for start, count in step]
            size = sum(count for _, count in step), heads + 2 * spec.heads, spec.head_size
            new = torch.zeros(size, dtype=torch.bfloat16)
            for layer in range(shape.layers):
                kernels.attention(cache, chunks)(layer, new[:, :heads], new[:, heads:], 0.125)
    assert max(binary.metadata.shared for binary in binaries) <= 227 * 1024
    assert sorted(binary.name for binary in binaries) == ["attend", "attend", "merge"]
    assert all("mma" in binary.asm["ptx"] for binary in binaries if binary.name == "attend")


def test_the_check_refuses_kernels_that_disagree(monkeypatch, caplog):
    attend = TritonKernels.attend
    monkeypatch.setattr(TritonKernels, "attend", lambda *given: attend(*given[:-1], given[-1] * 1.01))
    with interpreted():
        assert checked_kernels(1, SMALL, CPU) is None
    assert "without Triton's attention" in caplog.text
    assert "differ from torch" in caplog.text


def test_the_check_refuses_kernels_that_read_an_unwritten_slot(monkeypatch, caplog):
    attend = TritonKernels.attend

    def also_read_the_first_slot(kernels, query, cache, *rest):
        return attend(kernels, query, cache, *rest) + 0 * cache[0, 0, 0]

    monkeypatch.setattr(TritonKernels, "attend", also_read_the_first_slot)
    with interpreted():
        assert checked_kernels(1, SMALL, CPU) is None
    assert "differ from torch by nan" in caplog.text


def test_without_triton_the_check_warns_and_gives_no_kernels(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, f"{cuda.__name__}.programs", raising=False)
    monkeypatch.delattr(cuda, "programs", raising=False)
    assert checked_kernels(1, SMALL, CPU) is None
    assert "import of triton" in caplog.text
