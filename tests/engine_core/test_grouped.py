"""Quantised weights: their values against the `gguf` package's, and every product against those values."""

from dataclasses import replace

import gguf
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from foveal_engine.kernels import native
from foveal_engine.kernels.cuda import check_weights
from foveal_engine.kernels.cuda.grouped import FEW_ROWS, MANY_ROWS, TritonLinear
from foveal_engine.kernels.device import Placement
from foveal_engine.kernels.grouped import Coding, GroupedWeight, Layout
from foveal_engine.kernels.packing import pack_groups, row_bits
from foveal_engine.kernels.specs import ExpertsSpec
from foveal_engine.layers.stored import FLOATS, StoredWeight
from foveal_engine.layers.weight import FloatWeight, concatenated, nearest_groups, with_order
from foveal_engine.models.files.gguf_types import weight_of
from tests.support.gguf_blocks import K_QUANTS, LEVELS, RARE, ROUNDED, Type, random_blocks
from tests.support.kernels import compiled_for, interpreted, needs_cuda, spills

CPU = Placement(torch.device("cpu"), torch.float32)
COMMON = [*ROUNDED, *K_QUANTS, *LEVELS]
LAYOUTS = [*COMMON, "IQ2_XS", "E4M3", "int4", "int6", "reordered", "widened"]


def weight_in(kind, outputs, inputs, seed=0):
    """`inputs` is rounded up to what the type allows."""
    values = torch.randn(outputs, inputs, generator=torch.manual_seed(seed))
    if kind in ("int4", "int6"):
        return nearest_groups(FloatWeight(values), int(kind[-1]))
    if kind == "E4M3":
        codes = (values * 2.0 ** torch.randint(-9, 6, values.shape)).to(torch.float8_e4m3fn)
        return GroupedWeight.of(
            Layout(8, 64, coding=Coding.E4M3), codes, torch.rand(outputs, -(-inputs // 64))
        )
    if kind == "float16":
        return GroupedWeight.of(Layout(16, 2048, coding=Coding.FLOAT16), values.half(), torch.ones(outputs))
    if kind == "reordered":
        weight = weight_in("Q4_1", outputs, inputs, seed)
        return with_order(weight, torch.randperm(weight.inputs))
    if kind == "widened":
        return concatenated(
            [weight_in(part, outputs, -(-inputs // 256) * 256, seed) for part in ("Q4_K", "IQ4_XS")]
        )
    inputs += -inputs % gguf.GGML_QUANT_SIZES[Type[kind]][0]
    return weight_of(kind, torch.from_numpy(random_blocks(kind, outputs, inputs, seed=seed)))


@pytest.fixture(scope="module", params=["this processor's", "AVX2", "plain C"])
def kernel(request):
    if native.load_kernel() is None:
        pytest.skip("no native kernel on this machine")
    if request.param == "this processor's":
        return native.load_kernel()
    return native.Kernel(8, native.AVX2) if request.param == "AVX2" else native.Kernel(16, [])


@pytest.mark.parametrize("kind", [*COMMON, *RARE])
def test_a_type_keeps_the_values_that_its_library_reads_and_stays_small(kind):
    blocks = random_blocks(kind, 9, 512, deviation=0.02)
    weight = weight_of(kind, torch.from_numpy(blocks))
    assert torch.equal(weight.floats(torch.float32), torch.from_numpy(gguf.dequantize(blocks, Type[kind])))
    size = sum(tensor.nbytes for tensor in pack_groups(concatenated([weight] * 32), 16).tensors.values()) / 32
    most = (
        10 / 8 * weight.shape.numel()
        if kind in RARE
        else 5.2 / 8 * weight.shape.numel()
        if kind in K_QUANTS[:2]
        else 1.05 * blocks.size
    )
    assert size <= most


def test_unlike_types_are_joined_with_their_values_unchanged():
    parts = [weight_in(kind, 3, 256) for kind in COMMON]
    joined = concatenated(parts)
    assert isinstance(joined, GroupedWeight)
    assert torch.equal(
        joined.floats(torch.float32), torch.cat([part.floats(torch.float32) for part in parts])
    )


def as_rounded(x, weight):
    """The rows as the native product takes them: with a scale for each 32 values, in the weight's order."""
    if (bits := row_bits(weight.layout)) == 32:
        return x, 0
    order = torch.arange(x.shape[1]) if weight.order is None else weight.order.long()
    chunks = torch.nn.functional.pad(x[:, order], (0, -x.shape[1] % 32)).unflatten(1, (-1, 32))
    step = (chunks.abs().amax(2, keepdim=True) / (2 ** (bits - 1) - 1)).expand_as(chunks)
    scaled = (chunks / step).nan_to_num(0)
    is_tie = ((scaled - scaled.round()).abs() - 0.5).abs() < 2**-22 * scaled.abs()
    return (
        part.flatten(1)[:, : x.shape[1]][:, order.argsort()]
        for part in (scaled.round() * step, is_tie * step)
    )


@pytest.mark.parametrize("kind", [*LAYOUTS, "float16"])
@settings(max_examples=6)
@given(
    rows=st.sampled_from([1, 2, 7, 50, 110]), inputs=st.sampled_from([5, 96, 700]), outputs=st.integers(1, 70)
)
def test_the_native_product_is_that_of_the_rounded_rows_whatever_the_batch(
    kernel, kind, rows, inputs, outputs
):
    weight = weight_in(kind, outputs, inputs)
    values, bias = weight.floats(torch.float32), torch.randn(weight.shape[0])
    x = torch.randn(rows, weight.inputs) * 2.0 ** torch.randint(-3, 4, (weight.inputs,))
    layer, (taken, ties) = (
        native.NativeLinear(kernel, pack_groups(weight, kernel.lanes), bias),
        as_rounded(x, weight),
    )
    exact = taken.double() @ values.double().T + bias
    rounding = 2**-20 * (x.abs().sum(1, keepdim=True) * values.abs().amax(1) + bias.abs())
    assert ((layer(x) - exact).abs() <= rounding + (ties + 0 * x) @ values.abs().T).all()
    assert torch.equal(layer(x)[-1:], layer(x[-1:]))


@pytest.mark.parametrize("kind", ["Q4_K", "Q5_K", "Q6_K", "Q8_0"])
def test_the_largest_codes_and_rows_overflow_no_sum(kernel, kind):
    weight = weight_in(kind, 4, 256)
    weight = replace(weight, codes=torch.full_like(weight.codes, 255))
    x = torch.tensor([[1.0], [-1.0]]).expand(2, 256)
    got = native.NativeLinear(kernel, pack_groups(weight, kernel.lanes))(x)
    torch.testing.assert_close(got, x @ weight.floats(torch.float32).T, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("kind", ["Q4_K", "Q6_K", "Q8_0", "E4M3"])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_spoils_its_own_row_and_no_other(kernel, kind, poison):
    layer = native.NativeLinear(kernel, pack_groups(weight_in(kind, 40, 256), kernel.lanes))
    x = torch.randn(3, 256)
    x[1, 77], x[2] = poison, 0
    assert layer(x).isfinite().sum(1).tolist() == [40, 0, 40]


def test_int4_rounds_no_worse_than_the_librarys_type_with_more_bits():
    values = torch.randn(64, 512, generator=torch.manual_seed(0)) * 0.02
    values[0], values[1, :32] = 0, 0.5
    theirs = torch.from_numpy(gguf.dequantize(gguf.quantize(values.numpy(), Type.Q4_1), Type.Q4_1))
    ours = nearest_groups(FloatWeight(values), 4).floats(torch.float32)
    assert (ours - values)[2:].norm() < (theirs - values)[2:].norm()
    assert (ours - values)[:2].abs().max() < 0.02


@given(sizes=st.lists(st.integers(1, 6), min_size=1, max_size=4), data=st.data())
def test_a_stored_weight_gives_the_outputs_that_a_tensor_would(sizes, data):
    values = torch.arange(sum(sizes) * 2.0).view(-1, 2)
    weight = StoredWeight.joined(
        StoredWeight.of(*p.shape, FLOATS, FloatWeight(p).outputs) for p in values.split(sizes)
    )
    for _ in range(3):
        start = data.draw(st.integers(0, len(values) - 1))
        places = st.lists(st.integers(0, len(values) - 1), min_size=1, max_size=9).map(torch.tensor)
        index = data.draw(places | st.builds(slice, st.just(start), st.integers(start + 1, 30)))
        values, weight = values[index], weight.outputs(index)
        assert torch.equal(weight.floats(torch.float32), values)


@pytest.mark.parametrize("kind", LAYOUTS)
@pytest.mark.parametrize("rows", [FEW_ROWS, FEW_ROWS + 1, MANY_ROWS + 1])
def test_tritons_product_reads_each_layout(kind, rows, monkeypatch):
    monkeypatch.setattr("foveal_engine.kernels.cuda.grouped._MOST_WIDENED", 1)
    weight, bias = weight_in(kind, 20, 90), torch.randn(40)
    x, bias = torch.randn(rows, weight.inputs), bias[: weight.shape[0]]
    with interpreted():
        got = TritonLinear(weight, bias)(x)
    torch.testing.assert_close(got, x @ weight.floats(torch.float32).T + bias, rtol=1e-4, atol=1e-4)


def experts_in(up, down):
    spec = ExpertsSpec(3, 2, 64, 32, "silu", torch.nn.functional.silu)
    return spec, weight_in(up, 3 * 64, 64), weight_in(down, 3 * 64, 32)


def test_the_checks_at_the_start_pass_right_kernels_and_refuse_a_wrong_one(monkeypatch, caplog):
    weight, experts = weight_in("Q5_0", 70, 64), experts_in("int4", "Q8_0")
    with interpreted():
        assert check_weights.checked_product(weight, None, CPU)
        assert check_weights.reads_experts(*experts, CPU)
        assert not caplog.text
        right = GroupedWeight.floats
        monkeypatch.setattr(GroupedWeight, "floats", lambda self, dtype: right(self, dtype).roll(1, 1))
        assert check_weights.checked_product(weight, None, CPU) is None
        assert not check_weights.reads_experts(*experts, CPU)
    assert "a quantised product differs from torch" in caplog.text
    assert "the sum of quantised experts differs from torch" in caplog.text


@pytest.mark.long
@pytest.mark.parametrize("capability", [75, 90])
def test_tritons_products_compile_for_a_gpu_without_spills(tmp_path, monkeypatch, capability):
    monkeypatch.setattr(
        "foveal_engine.kernels.cuda.grouped.has_tensor_cores", lambda device: capability >= 80
    )
    with compiled_for(capability, tmp_path) as binaries:
        for kind in ("Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "E4M3"):
            for rows in (1, 16, 64, 200):
                TritonLinear(weight_in(kind, 64, 1024))(torch.zeros(rows, 1024, dtype=torch.float16))
        _, *stacks = experts_in("int4", "Q8_0")
        chosen = torch.zeros(1, 2, dtype=torch.int64)
        check_weights.experts.mix(torch.zeros(1, 64).half(), chosen, chosen.float(), *stacks, "silu")
    assert len(binaries) == (23 if capability >= 80 else 18)
    assert not any(spills(binary, tmp_path) for binary in binaries)


@needs_cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("kind", LAYOUTS)
def test_tritons_products_are_right_on_a_gpu(kind, dtype):
    placement = Placement(torch.device("cuda"), dtype)
    assert check_weights.checked_product(weight_in(kind, 70, 700).to(placement.device), None, placement)


@needs_cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_tritons_quantised_experts_are_right_on_a_gpu(dtype):
    placement = Placement(torch.device("cuda"), dtype)
    spec, *stacks = experts_in("int4", "Q8_0")
    assert check_weights.reads_experts(spec, *(stack.to(placement.device) for stack in stacks), placement)
