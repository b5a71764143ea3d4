import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from foveal_engine.kernels import device, native
from foveal_engine.kernels.attention import PagedAttention
from foveal_engine.kernels.kv_cache import KVCache, KVShape
from foveal_engine.kernels.packing import Arithmetic, pack_tiles
from foveal_engine.layers import linear
from foveal_engine.layers.builder import LayerBuilder
from foveal_engine.layers.weight import FloatWeight
from foveal_engine.scheduler.batch import Chunk, Feed
from foveal_engine.scheduler.cache.pool import BLOCK_TOKENS, blocks_for

CPU = device.Placement(torch.device("cpu"), torch.float32)
needs_compiler = pytest.mark.skipif(not shutil.which("cc"), reason="no C compiler")
needs_kernel = pytest.mark.skipif(native.load_kernel() is None, reason="no native kernel on this machine")


def product(weight):
    return LayerBuilder(CPU).product(linear.Linear(FloatWeight(weight)))


@pytest.fixture(scope="module", params=["this processor's", "AVX2's layout", "AVX-512's layout"])
def kernel(request):
    """Without their flags the compiler lowers both layouts to whatever this processor has."""
    if request.param == "this processor's":
        return native.load_kernel() or pytest.skip("no native kernel on this machine")
    return native.Kernel(8 if "AVX2" in request.param else 16, [])


@needs_compiler
@pytest.mark.parametrize("format", [Arithmetic.WIDENED, Arithmetic.FLOATS], ids=str)
@given(rows=st.integers(1, 110), inputs=st.sampled_from([1, 7, 64, 3000]), outputs=st.integers(1, 70))
def test_the_native_kernel_gives_the_exact_product_whatever_the_batch(kernel, format, rows, inputs, outputs):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(rows, inputs), torch.randn(outputs, inputs), torch.randn(outputs)
    weight = weight.bfloat16() if format is Arithmetic.WIDENED else weight
    layer = native.NativeLinear(kernel, pack_tiles(weight, kernel.lanes, format), bias)
    exact = x.double() @ weight.double().T + bias
    rounding = 2**-23 * inputs**0.5 * (x.abs() @ weight.float().abs().T + bias.abs())
    assert ((layer(x) - exact).abs() <= rounding).all()
    assert torch.equal(layer(x)[-1:], layer(x[-1:]))


@needs_kernel
def test_weights_are_narrowed_only_when_no_value_is_rounded():
    weight = torch.randn(32, 16)
    for dtype, format in (torch.bfloat16, "WIDENED"), (torch.half, "GROUPED"), (torch.float, "FLOATS"):
        packed = product(values := weight.to(dtype).float())
        assert packed.matrix.format == Arithmetic[format]
        assert torch.equal(packed(torch.eye(16)), values.T)


@needs_kernel
def test_without_a_compiler_another_path_serves_and_a_warning_says_why(monkeypatch, caplog):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr("foveal_engine.layers.builder.load_kernel", native.load_kernel.__wrapped__)
    x, weight = torch.randn(3, 16), torch.randn(32, 16).bfloat16().float()
    torch.testing.assert_close(product(weight)(x), x @ weight.T)
    assert "needs a C compiler" in caplog.text


@pytest.mark.parametrize(("has_bf16", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_the_processor_decides_the_default_dtype(monkeypatch, has_bf16, dtype):
    monkeypatch.setattr(device, "cpu_has_bf16", lambda: has_bf16)
    assert device.choose_placement("cpu", "auto").dtype is dtype


@pytest.mark.parametrize("name", ["tpu", "cuda:x", "cuda:99"])
def test_a_device_that_is_not_there_is_refused_by_name(name):
    with pytest.raises(ValueError, match=f"--device is '{name}'"):
        device.choose_placement(name, "auto")


def test_a_containers_limit_bounds_the_free_memory(tmp_path):
    (tmp_path / "memory.max").write_text("1000\n")
    (tmp_path / "memory.current").write_text("700\n")
    (tmp_path / "memory.stat").write_text("anon 500\ninactive_file 150\nactive_file 50\n")
    assert device.free_bytes(CPU.device, tmp_path) == 500


@given(
    st.lists(st.tuples(st.integers(0, 300), st.sampled_from([1, 1, 2, 40])), min_size=1, max_size=6),
    st.sampled_from([None, None, 1, 16, 37]),
    st.booleans(),
)
def test_paged_attention_equals_plain_attention_and_reads_no_slot_that_it_cannot_see(
    requests, window, both_ways
):
    torch.manual_seed(0)
    cache = KVCache(KVShape.uniform((window,), heads=2, head_size=8), 200, CPU)
    cache[0].fill_(torch.nan)
    free = torch.randperm(200).tolist()
    chunks, queries, new, expected = [], [], [], []
    for start, count in requests:
        blocks = [free.pop() for _ in range(blocks_for(start + count))]
        query, both = torch.randn(start + count, 6, 8), torch.randn(start + count, 4, 8)
        ahead = torch.arange(start + count) - torch.arange(start + count)[:, None]
        visible, feeds = ahead <= 0, [Feed(None, 0, 5, 30)] if count == 40 else []
        if feeds and both_ways:
            visible[start + 5 : start + 35, start + 5 : start + 35] = True
        visible &= -ahead < (window or 1000)
        for position in visible[start, :start].nonzero()[:, 0].tolist():
            block, place = divmod(position, BLOCK_TOKENS)
            cache[0][blocks[block] * BLOCK_TOKENS + place] = both[position]
        keys, values = both.repeat_interleave(3, dim=1).chunk(2, dim=1)
        scores = (torch.einsum("qhd,khd->hqk", query, keys) * 0.3).masked_fill(~visible, -torch.inf)
        expected.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), values)[start:].flatten(1))
        chunks.append(Chunk("", start, [0] * count, [blocks], feeds))
        queries.append(query[start:])
        new.append(both[start:])
    out = PagedAttention(cache, chunks, both_ways=both_ways)(0, torch.cat(queries), torch.cat(new), 0.3)
    torch.testing.assert_close(out, torch.cat(expected))
