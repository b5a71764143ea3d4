"""The fused operators against their torch forms in float32: interpreted, compiled for GPUs, and on a GPU."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from foveal_engine.kernels.cuda import rows as kernels
from foveal_engine.kernels.device import Placement
from foveal_engine.kernels.linear import TorchLinear
from foveal_engine.layers import (
    Activation,
    HeadNorm,
    Heads,
    Norm,
    Rotary,
    Rotate,
    Times,
    TowerAttention,
    fusion,
)
from foveal_engine.layers.base import ForwardContext, Segments, run_branch
from foveal_engine.layers.builder import TorchLayer
from foveal_engine.layers.fusion import Fuser
from foveal_engine.layers.linear import FastLinear
from foveal_engine.layers.lora import LoadedAdapter, RowAdapters, Site, Sites, Update
from tests.support.kernels import compiled_for, interpreted, needs_cuda, on_each_device, spills

CPU = Placement(torch.device("cpu"), torch.float32)
ROPE = SimpleNamespace(rope_parameters={"rope_type": "default", "rope_theta": 100.0})
SEGMENTS = [Segments(1, 1), Segments(5, 2), Segments(33, 1)]
LONG_SEGMENTS = [Segments(729, 2), Segments(64, 5), Segments(1, 3), Segments(129, 1)]
TOLERANCES = {torch.float32: 1e-4, torch.float16: 2**-8, torch.bfloat16: 2**-5}


def norm(device, width, has_bias=False):
    weight, bias = 1 + torch.randn(2, width, device=device) / 4
    return Norm(weight, bias if has_bias else None, 1e-2)


def turning(device, heads, turned, norms=0, in_pairs=False):
    head_norms = [HeadNorm(heads, *(norm(device, heads.size) for _ in range(norms)))] if norms else []
    rotate = Rotate(heads, Rotary(ROPE, turned, device, in_pairs=in_pairs))
    return (heads.query + 2 * heads.kv) * heads.size, [*head_norms, rotate]


def attending(heads, size):
    return 3 * heads * size, [TowerAttention(Heads(heads, heads, size), 2 * size**-0.5)]


# Each gives a row's width, and operators that become one.
SMALL = {
    "RMS norm": lambda d: (40, [norm(d, 40)]),
    "layer norm": lambda d: (24, [norm(d, 24, True)]),
    "rotary": lambda d: turning(d, Heads(3, 1, 12), 12),
    "rotary in pairs on a part": lambda d: turning(d, Heads(2, 2, 16), 8, in_pairs=True),
    "norms and rotary on a part": lambda d: turning(d, Heads(2, 1, 24), 6, norms=2),
    "norms on values too": lambda d: turning(d, Heads(2, 1, 8), 8, norms=3),
    "only queries": lambda d: turning(d, Heads(2, 0, 8), 8, norms=1),
    "SiLU gate": lambda d: (44, [Activation("silu", gated=True)]),
    "GELU gate": lambda d: (44, [Activation("gelu_pytorch_tanh", gated=True)]),
    "attention in short heads": lambda d: attending(2, 12),
    "attention in heads of two parts": lambda d: attending(2, 24),
}
PUBLISHED = {
    "RMS norm of 5376": lambda d: (5376, [norm(d, 5376)]),
    "layer norm of 1152": lambda d: (1152, [norm(d, 1152, True)]),
    "Llama's rotary": lambda d: turning(d, Heads(32, 8, 128), 128),
    "Qwen3.5's rotary": lambda d: turning(d, Heads(16, 2, 256), 64, norms=2),
    "Gemma 4's rotary": lambda d: turning(d, Heads(16, 2, 512), 512, norms=3),
    "a tower's rotary": lambda d: turning(d, Heads(16, 16, 72), 72),
    "gate of 14336": lambda d: (2 * 14336, [Activation("silu", gated=True)]),
    **{
        f"attention in heads of {size}": lambda d, size=size: attending(4, size) for size in (64, 72, 80, 128)
    },
}


def compare(case, placement, segments):
    torch.manual_seed(0)
    width, plain = case(placement.device)
    ((fused,),) = Fuser(placement).layer([plain], width)
    assert type(fused).__name__.startswith("Fused")
    rows = sum(length * number for length, number in segments)
    x = torch.randn(rows, width).add_(0.5).to(placement.device, placement.dtype)

    def context(hidden):
        return ForwardContext(None, torch.arange(rows, device=x.device), segments, hidden=hidden)

    expected, tolerance = run_branch(plain, context(x.to(torch.float32, copy=True))), TOLERANCES[x.dtype]
    torch.testing.assert_close(fused(x.clone(), context(x)).float(), expected, atol=tolerance, rtol=tolerance)
    if isinstance(fused, TowerAttention):
        part = fused(x, context(x), slice(3, rows - 2))
        torch.testing.assert_close(part.float(), expected[3:-2], atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("name", SMALL)
def test_a_fused_operator_equals_its_torch_forms(name, dtype):
    with interpreted():
        compare(SMALL[name], Placement(CPU.device, dtype), SEGMENTS)


@needs_cuda
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("name", SMALL | PUBLISHED)
def test_on_a_gpu_a_fused_operator_equals_its_torch_forms(name, dtype):
    compare((SMALL | PUBLISHED)[name], Placement(torch.device("cuda"), dtype), LONG_SEGMENTS)


@on_each_device
@pytest.mark.parametrize(("rows", "is_adapted"), [(1, False), (5, False), (5, True)])
def test_products_take_in_the_gelu_and_the_sum_that_follow_them(device, rows, is_adapted, monkeypatch):
    monkeypatch.setattr(kernels, "_CELLS", 16)
    sites, updates = Sites(), {}

    def linear(outputs, inputs, has_bias):
        weight, bias = torch.randn(outputs, inputs) * inputs**-0.5, torch.randn(outputs)
        tensors = weight.half().to(device), bias.half().to(device) if has_bias else None
        sites.in_torch.append(site := Site(((name := str(len(updates)), outputs),), inputs))
        updates[name] = Update(torch.randn(2, inputs) * inputs**-0.5, torch.randn(outputs, 2) / 2)
        return FastLinear(TorchLinear(*tensors), outputs, site, tensors[1])

    torch.manual_seed(0)
    side = Times([norm(device, 16), linear(24, 16, True)])
    plain = [[linear(24, 16, True), Activation("gelu_pytorch_tanh"), side, linear(16, 24, False)]]
    expected = torch.randn(rows, 16).half().to(device)
    got = expected.clone()
    adapters = RowAdapters(LoadedAdapter(updates, sites, got.device)) if is_adapted else None
    with interpreted() if device == "cpu" else nullcontext():
        fused = Fuser(Placement(torch.device(device), torch.float16)).layer(plain, 16)
        TorchLayer(fused)(got, ForwardContext(adapters=adapters))
    TorchLayer(plain)(expected, ForwardContext(adapters=adapters))
    assert [type(operator).__name__ for operator in fused[0]] == ["GeluProduct", "Times", "AddingProduct"]
    torch.testing.assert_close(got, expected, atol=2**-7, rtol=2**-8)


def test_a_norm_reads_heads_that_are_a_part_of_each_row():
    heads, weight = torch.randn(3, 50)[:, 2:26].unflatten(1, (2, 12)), torch.randn(12)
    with interpreted():
        torch.testing.assert_close(
            kernels.normalize(heads, weight, None, 0.1), Norm(weight, None, 0.1)(heads)
        )


def test_a_kernel_that_disagrees_ends_fusing_with_one_warning(monkeypatch, caplog):
    monkeypatch.setattr(kernels, "gate", lambda x, activation: x.chunk(2, 1)[0])
    fuser = Fuser(CPU)
    with interpreted():
        assert fuser.layer([[norm("cpu", 8)]], 8)
        assert fuser.layer([[Activation("silu", gated=True)]], 8) is None
        assert fuser.layer([[norm("cpu", 8)]], 8) is None
    assert caplog.text.count("without fused operators") == 1
    assert "FusedGate differs from torch" in caplog.text


@pytest.mark.long
@pytest.mark.parametrize("capability", [80, 90])
def test_published_shapes_compile_within_the_shared_memory_and_registers_of_a_consumer_card(
    tmp_path, monkeypatch, capability
):
    monkeypatch.setattr(fusion, "expect_close", lambda *results: None)  # nothing runs
    with compiled_for(capability, tmp_path) as binaries:
        for case in PUBLISHED.values():
            width, plain = case(CPU.device)
            assert Fuser(Placement(CPU.device, torch.bfloat16)).layer([plain], width)
    assert len(binaries) == len(PUBLISHED)
    assert max(binary.metadata.shared for binary in binaries) <= 99 * 1024
    assert [binary.name for binary in binaries if spills(binary, tmp_path)] == []
