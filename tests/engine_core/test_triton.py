"""The Triton kernels against the torch path: interpreted, compiled for GPUs, and on a GPU."""

import sys

import pytest
import torch

from foveal_engine.kernels.cuda import check, experts, programs
from foveal_engine.kernels.cuda.attention import TritonKernels
from foveal_engine.kernels.cuda.check import (
    checked_kernels,
    compare_attention,
    compare_experts,
    compare_states,
)
from foveal_engine.kernels.cuda.states import TritonStates
from foveal_engine.kernels.device import Placement
from foveal_engine.kernels.kv_cache import KVCache, KVShape, KVSpec
from foveal_engine.kernels.specs import ConvolutionSpec, DeltaSpec, ExpertsSpec
from foveal_engine.layers.activation import ACTIVATIONS
from foveal_engine.scheduler.batch import Chunk
from tests.support.kernels import compiled_for, interpreted, needs_cuda, spills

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
LARGE_STEPS = [[(700, 900)], [(7 * n, 1) for n in range(64)]]
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def experts_of(count, top, width, middle, activation="silu"):
    return ExpertsSpec(count, top, width, middle, activation, ACTIVATIONS[activation])


def gemma_4(sliding, full):
    return KVShape((KVSpec(sliding, 256, 512), KVSpec(full, 512, causal=True)))


# Query heads, each kind of attention layer, and the other operators.
PUBLISHED = {
    "Qwen3.5-35B-A3B": (
        16,
        KVShape((KVSpec(2, 256),)),
        [ConvolutionSpec(4, 8192, True), DeltaSpec(16, 128, 32, 128), experts_of(256, 8, 2048, 512)],
    ),
    "Gemma 4 26B-A4B": (16, gemma_4(8, 2), [experts_of(128, 8, 2816, 704, "gelu_pytorch_tanh")]),
    "Gemma 4 E2B": (8, gemma_4(1, 1), []),
    "LFM2-VL-450M": (16, KVShape((KVSpec(8, 64),)), [ConvolutionSpec(3, 1024, False)]),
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
        compare_attention(TritonKernels(heads, placement), heads, shape, placement, STEPS[step])


@pytest.mark.parametrize("step", ["prefill", "split decode", "mixed"])
@pytest.mark.parametrize(("window", "both_ways"), [(1, False), (20, True), (100, False), (None, True)])
def test_windows_and_spans_that_attend_both_ways_equal_the_torch_path(step, window, both_ways):
    shape = KVShape.uniform((window,), 1, 24)
    with interpreted():
        compare_attention(TritonKernels(3, CPU), 3, shape, CPU, STEPS[step], both_ways)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_layers_of_unlike_heads_lie_side_by_side_and_a_causal_one_ignores_spans(dtype):
    shape = KVShape((KVSpec(2, 8, 20), KVSpec(1, 136, causal=True), KVSpec(1, 16, 20)))
    placement = Placement(CPU.device, dtype)
    assert shape.slot_stride > shape.attention[0].width
    with interpreted():
        compare_attention(TritonKernels(4, placement), 4, shape, placement, [(30, 19), (70, 1)], True)


@pytest.mark.parametrize(
    ("spec", "dtype"),
    [
        (ConvolutionSpec(4, 136, True), torch.float32),
        (ConvolutionSpec(3, 24, False), torch.float16),
        (DeltaSpec(2, 12, 4, 8), torch.float32),
        (DeltaSpec(1, 16, 1, 24), torch.float32),
    ],
    ids=str,
)
def test_recurrent_mixers_equal_the_torch_path_and_write_only_the_slots_that_they_save_to(spec, dtype):
    placement = Placement(CPU.device, dtype)
    with interpreted():
        compare_states(
            TritonKernels(1, placement), spec, placement, [(0, 3), (9, 1), (15, 18), (0, 1), (4, 2)]
        )


@pytest.mark.parametrize(
    ("spec", "rows", "dtype"),
    [
        (experts_of(9, 3, 72, 40), 1, torch.float32),
        (experts_of(5, 2, 24, 8, "gelu_pytorch_tanh"), 39, torch.float32),
        (experts_of(4, 2, 72, 24), 140, torch.float16),
        (experts_of(3, 2, 8, 8), 520, torch.float32),
    ],
    ids=["one row", "several narrow tiles", "several wide tiles", "more pairs than a round gathers"],
)
def test_experts_give_the_sums_of_float32_and_read_no_expert_that_is_not_chosen(spec, rows, dtype):
    with interpreted():
        compare_experts(spec, Placement(CPU.device, dtype), rows)


@needs_cuda
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "sizes", [*HEADS.values(), (9, 3, 64), (32, 32, 64), (32, 8, 128), (8, 4, 256)], ids=str
)
def test_on_a_gpu_the_kernels_equal_the_torch_path(sizes, dtype):
    heads, placement = sizes[0], Placement(torch.device("cuda", 0), dtype)
    kernels, shape = TritonKernels(heads, placement), KVShape.uniform((None, 200), *sizes[1:])
    for step in [*STEPS.values(), *LARGE_STEPS, [(9000, 1)]]:
        for both_ways in (False, True):
            compare_attention(kernels, heads, shape, placement, step, both_ways)


@needs_cuda
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", PUBLISHED)
def test_on_a_gpu_the_kernels_equal_the_torch_path_at_published_shapes(name, dtype):
    (heads, shape, operators), placement = PUBLISHED[name], Placement(torch.device("cuda", 0), dtype)
    kernels = checked_kernels(heads, shape, placement, True, operators)
    assert kernels
    for step in [*STEPS.values(), *LARGE_STEPS]:
        compare_attention(kernels, heads, shape, placement, step, both_ways=True)
        for spec in operators:
            if isinstance(spec, ExpertsSpec):
                compare_experts(spec, placement, sum(count for _, count in step))
            else:
                compare_states(kernels, spec, placement, step)


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "capability"), [("Qwen3.5-35B-A3B", 90), ("Gemma 4 26B-A4B", 80), ("Gemma 4 E2B", 89)]
)
def test_published_shapes_compile_within_the_shared_memory_and_registers_of_a_consumer_card(
    tmp_path, monkeypatch, name, capability
):
    heads, shape, operators = PUBLISHED[name]
    monkeypatch.setattr(check, "expect_close", lambda *results: None)  # nothing runs
    with compiled_for(capability, tmp_path) as binaries:
        assert checked_kernels(heads, shape, Placement(CPU.device, torch.bfloat16), True, operators)
    assert max(binary.metadata.shared for binary in binaries) <= 99 * 1024
    assert [binary.name for binary in binaries if spills(binary, tmp_path)] == []
    assert all("mma" in binary.asm["ptx"] for binary in binaries if binary.name in ("attend", "multiply"))


@pytest.mark.parametrize(
    ("heads", "shape"),
    [(9, KVShape.uniform((None,), 3, 64)), (8, KVShape.uniform((1024, None), 4, 256))],
    ids=["SmolVLM", "Gemma 3 at 4B"],
)
def test_three_binaries_for_an_h100_serve_every_step_and_use_its_tensor_cores(tmp_path, heads, shape):
    placement = Placement(CPU.device, torch.bfloat16)
    cache, spec = KVCache(shape, 32, placement), shape.attention[0]
    with compiled_for(90, tmp_path) as binaries:
        kernels = TritonKernels(heads, placement)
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
    assert "without Triton's kernels" in caplog.text
    assert "attention differs from torch" in caplog.text


def test_the_check_refuses_kernels_that_read_an_unwritten_slot(monkeypatch, caplog):
    attend = TritonKernels.attend

    def also_read_the_first_slot(kernels, query, cache, *rest):
        return attend(kernels, query, cache, *rest) + 0 * cache[0, 0, 0]

    monkeypatch.setattr(TritonKernels, "attend", also_read_the_first_slot)
    with interpreted():
        assert checked_kernels(1, SMALL, CPU) is None
    assert "differs from torch by nan" in caplog.text


@pytest.mark.parametrize(
    ("spec", "owner", "name", "wrong", "warning"),
    [
        (ConvolutionSpec(2, 8, True), TritonStates, "convolve", 3, "the convolution differs"),
        (DeltaSpec(1, 8, 1, 8), TritonStates, "delta_rule", 6, "the delta rule differs"),
        (experts_of(2, 1, 8, 8), experts, "mix", 2, "the sum of experts differs"),
    ],
    ids=["convolution", "delta rule", "experts"],
)
def test_the_check_refuses_other_operators_that_disagree(
    monkeypatch, caplog, spec, owner, name, wrong, warning
):
    right = getattr(owner, name)
    monkeypatch.setattr(
        owner, name, lambda *given: right(*given[:wrong], given[wrong] * 1.01, *given[wrong + 1 :])
    )
    monkeypatch.setattr(check, "compare_attention", lambda *given: None)
    with interpreted():
        assert checked_kernels(1, SMALL, CPU, operators=[spec]) is None
    assert warning in caplog.text


def test_without_triton_the_check_warns_and_gives_no_kernels(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, f"{programs.__name__}.attention", raising=False)
    monkeypatch.delattr(programs, "attention", raising=False)
    assert checked_kernels(1, SMALL, CPU) is None
    assert "import of triton" in caplog.text
