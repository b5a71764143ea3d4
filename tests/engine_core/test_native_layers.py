"""The native layers against the torch ones, in each format and in each build that this processor can run."""

import os
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st

from foveal_engine.kernels import build as compiler
from foveal_engine.kernels import choice, device, native
from foveal_engine.kernels.attention import KVShape, PagedAttention
from foveal_engine.kernels.blocks import Block, Dense, Norm
from foveal_engine.kernels.fused import FusedDecoderLayer, FusedEncoderLayer
from foveal_engine.kernels.layers import TorchDecoderLayer, TorchEncoderLayer
from foveal_engine.kernels.linear import TorchLinear
from foveal_engine.kernels.native import Format, NativeLinear
from foveal_engine.models.rotary import Rotary
from foveal_engine.scheduler.batch import Chunk
from foveal_engine.scheduler.cache.pool import blocks_for
from foveal_engine.startup import start_engine
from foveal_shared.config import EngineConfig
from foveal_shared.messages import Submit
from foveal_shared.sampling import SamplingParams

pytestmark = pytest.mark.skipif(native.load_kernel() is None, reason="no native kernel on this machine")

CPU = device.Placement(torch.device("cpu"), torch.float32)
WIDE = torch.backends.cpu.get_cpu_capability() == "AVX512"
# The error allowed, over the size of what the layer adds: a few roundings of 24, 8 and 7 bits.
ERRORS = {Format.WIDENED: 2e-6, Format.PAIRS: 0.02, Format.BYTES: 0.1}
SHAPES = st.sampled_from([(48, 72, 6, 2, 8), (50, 33, 2, 2, 22), (128, 200, 3, 1, 64), (96, 64, 4, 2, 72)])
PROMPTS = [list(range(first, first + 6)) for first in range(50, 140, 6)]
each_format = pytest.mark.parametrize("format", ERRORS, ids=lambda format: format.name)


@pytest.fixture(scope="module", params=["this processor's", "the other width"])
def kernel(request):
    if request.param == "this processor's":
        return native.load_kernel()
    return native.Kernel(8, native.AVX2) if WIDE else native.Kernel(16, [])


def top_step(kernel):
    """What a group's largest value is rounded to: 127, or 63 where products are first added in 16 bits."""
    return 63 if kernel.lanes == 8 or (WIDE and not device.processor_has_vnni()) else 127


def random_block(width, middle, heads, kv_heads, size, gated, head_norms=False):
    def dense(outputs, inputs):
        weight = torch.randn(outputs, inputs) * 1.2 / inputs**0.5
        return Dense(weight.bfloat16().float(), torch.randn(outputs) * 0.2)

    def norm():
        return Norm(torch.randn(width) * 0.2 + 1, None if gated else torch.randn(width) * 0.2, 1e-5)

    torch.manual_seed(0)
    return Block(
        heads=heads,
        kv_heads=kv_heads,
        head_size=size,
        attention_norm=norm(),
        qkv=dense((heads + 2 * kv_heads) * size, width),
        out=dense(width, heads * size),
        mlp_norm=norm(),
        up=dense(middle * (1 + gated), width),
        down=dense(width, middle),
        head_norms=tuple(Norm(torch.randn(size) * 0.2 + 1, None, 1e-5) for _ in range(2 * head_norms)),
    )


def attention_for(format):
    return Format.PAIRS if format is Format.PAIRS else Format.FLOATS


def assert_rows_close(ours, expected, before, format):
    assert ((ours - expected).norm(dim=-1) <= ERRORS[format] * (expected - before).norm(dim=-1)).all()


@each_format
@settings(max_examples=25)
@given(shape=SHAPES, rows=st.integers(1, 300))
def test_an_encoder_layer_equals_the_torch_one(kernel, format, shape, rows):
    width, middle, heads, _, size = shape
    block = random_block(width, middle, heads, heads, size, gated=False)
    before = torch.randn(2, rows, width) + 1
    ours, expected = before.clone(), before.clone()
    FusedEncoderLayer(block, kernel, format, attention_for(format))(ours)
    TorchEncoderLayer(block, TorchLinear)(expected)
    assert_rows_close(ours, expected, before, format)


def run_steps(layer, block, steps, dtype):
    """Every slot that no step writes holds a NaN."""
    cache = KVShape(1, block.kv_heads, block.head_size).allocate(120, replace(CPU, dtype=dtype))
    cache[0].fill_(torch.nan)
    rope = {"rope_type": "default", "rope_theta": 500.0}
    rotary = Rotary(SimpleNamespace(head_dim=block.head_size, rope_parameters=rope), CPU.device)
    for chunks, hidden in steps:
        attention, hidden = PagedAttention(cache, chunks), hidden.clone()
        layer(0, hidden, *rotary.at(attention.positions, torch.float32), attention)
        yield hidden


@each_format
@settings(max_examples=25)
@given(
    SHAPES, st.lists(st.tuples(st.integers(1, 250), st.sampled_from([1, 1, 2, 45])), min_size=1, max_size=5)
)
@example((128, 200, 3, 1, 64), [(200, 1), (1, 1), (97, 45)])
def test_a_decoder_layer_equals_the_torch_one_and_reads_no_unwritten_slot(kernel, format, shape, requests):
    block, free = random_block(*shape, gated=True), torch.randperm(120).tolist()
    first, second = [], []
    for start, count in requests:
        blocks = [free.pop() for _ in range(blocks_for(start + count))]
        first.append(Chunk("", 0, [0] * start, blocks, [], None))
        second.append(Chunk("", start, [0] * count, blocks, [], None))
    steps = [(step, torch.randn(sum(len(c.tokens) for c in step), shape[0])) for step in (first, second)]
    layer = FusedDecoderLayer(block, kernel, format, attention_for(format))
    ours = run_steps(layer, block, steps, torch.bfloat16 if format is Format.PAIRS else torch.float32)
    expected = run_steps(TorchDecoderLayer(block, TorchLinear), block, steps, torch.float32)
    for our_rows, expected_rows, (_, before) in zip(ours, expected, steps, strict=True):
        assert_rows_close(our_rows, expected_rows, before, format)


@each_format
@pytest.mark.parametrize("shape", [(48, 72, 6, 2, 8), (128, 200, 3, 1, 64), (96, 64, 4, 2, 72)], ids=str)
def test_a_decoder_layer_that_norms_each_head_equals_the_torch_one(kernel, format, shape):
    block = random_block(*shape, gated=True, head_norms=True)
    steps = [
        ([Chunk("", start, [0] * n, [3, 1], [], None)], torch.randn(n, shape[0]))
        for start, n in [(0, 20), (20, 1)]
    ]
    layer = FusedDecoderLayer(block, kernel, format, attention_for(format))
    ours = run_steps(layer, block, steps, torch.bfloat16 if format is Format.PAIRS else torch.float32)
    expected = run_steps(TorchDecoderLayer(block, TorchLinear), block, steps, torch.float32)
    for our_rows, expected_rows, (_, before) in zip(ours, expected, steps, strict=True):
        assert_rows_close(our_rows, expected_rows, before, format)


@settings(max_examples=40)
@given(rows=st.integers(1, 110), inputs=st.sampled_from([1, 7, 64, 200]), outputs=st.integers(1, 70))
def test_the_narrow_formats_give_the_exact_product_of_their_rounded_operands(kernel, rows, inputs, outputs):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(rows, inputs), torch.randn(outputs, inputs), torch.randn(outputs)
    top = top_step(kernel)
    whole = torch.randint(-top, top + 1, x.shape).index_fill(1, torch.arange(0, inputs, 64), top)
    on_steps = whole * torch.rand(rows, 4).add(0.1).repeat_interleave(64, 1)[:, :inputs] / top
    numbers, scales = native.round_to_bytes(weight)
    assert ((numbers * scales - weight).abs() <= weight.abs().amax(1, keepdim=True) / 253).all()
    for format, given_x, rounded_x, rounded_weight in [
        (Format.PAIRS, x, x.bfloat16(), weight.bfloat16()),
        (Format.BYTES, on_steps, on_steps, numbers * scales),
    ]:
        layer = NativeLinear(kernel, weight, bias, format)
        exact = rounded_x.double() @ rounded_weight.double().T + bias
        torch.testing.assert_close(layer(given_x), exact.float(), atol=2e-5, rtol=1e-5)
        assert torch.equal(layer(given_x)[-1:], layer(given_x[-1:]))


@each_format
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_row_that_is_not_finite_stays_so_and_spoils_no_other(kernel, format, bad):
    x = torch.randn(3, 100).index_put((torch.tensor(1), torch.tensor(70)), torch.tensor(bad))
    x[2] = 0
    finite = NativeLinear(kernel, torch.randn(5, 100), None, format)(x).isfinite()
    assert finite.tolist() == [[True] * 5, [False] * 5, [True] * 5]


@pytest.mark.parametrize("threads", [1, 3, 19])
def test_any_number_of_threads_gives_the_same_layer(monkeypatch, threads):
    block = random_block(48, 72, 6, 2, 8, gated=True)
    chunks = [Chunk("", 0, [0] * 700, range(50), [], None)], [Chunk("", 700, [0], range(50), [], None)]
    steps = [(step, torch.randn(len(step[0].tokens), 48)) for step in chunks]
    expected = run_steps(TorchDecoderLayer(block, TorchLinear), block, steps, torch.float32)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    layer = FusedDecoderLayer(block, native.load_kernel(), Format.WIDENED, Format.FLOATS)
    ours = run_steps(layer, block, steps, torch.float32)
    for our_rows, expected_rows, (_, before) in zip(ours, expected, steps, strict=True):
        assert_rows_close(our_rows, expected_rows, before, Format.WIDENED)


@pytest.mark.parametrize(
    ("blocks", "width", "message"),
    [([120, 0], 48, "outside"), ([-1, 0], 48, "outside"), ([0], 48, "cannot hold"), ([0, 1], 47, "shape")],
)
def test_what_native_code_would_read_past_is_refused(blocks, width, message):
    block = random_block(48, 72, 6, 2, 8, gated=True)
    layer = choice.LayerMaker(CPU).decoder_layer("layer", block)
    steps = [([Chunk("", 0, [0] * 20, blocks, [], None)], torch.randn(20, width))]
    with pytest.raises((IndexError, ValueError), match=message):
        next(run_steps(layer, block, steps, torch.float32))


def test_tensors_that_contradict_the_configuration_are_refused_by_name():
    block = replace(random_block(48, 72, 6, 2, 8, gated=True), kv_heads=3)
    with pytest.raises(ValueError, match=r"layers.4 has a qkv tensor of shape \(80, 48\).*\(96, 48\)"):
        choice.LayerMaker(CPU).decoder_layer("layers.4", block)


def test_a_layer_is_native_only_if_that_rounds_no_weight_or_int8_was_asked_for():
    exact = random_block(48, 72, 6, 2, 8, gated=True)
    fine = replace(exact, out=Dense(torch.randn(48, 48), None))
    assert isinstance(choice.LayerMaker(CPU).decoder_layer("", exact), FusedDecoderLayer)
    assert isinstance(choice.LayerMaker(CPU).decoder_layer("", fine), TorchDecoderLayer)
    int8 = choice.LayerMaker(replace(CPU, quantization="int8"))
    assert isinstance(int8.decoder_layer("", fine), FusedDecoderLayer)


@pytest.mark.parametrize(
    ("change", "has_kernel", "message"),
    [
        ({"device": torch.device("cuda")}, True, "only on the CPU"),
        ({"dtype": torch.float16}, True, "not float16"),
        ({}, False, "a C compiler"),
    ],
)
def test_int8_is_refused_where_it_cannot_run(monkeypatch, change, has_kernel, message):
    if not has_kernel:
        monkeypatch.setattr(choice, "load_kernel", lambda: None)
    with pytest.raises(ValueError, match=f"--quantization int8 .*{message}"):
        choice.LayerMaker(replace(CPU, quantization="int8", **change))


def first_logprobs(folder, prompts=(list(range(50, 90)),), **options):
    engine = start_engine(EngineConfig(model=str(folder), device="cpu", kv_cache_mb=4, **options))
    sampling = SamplingParams(temperature=0, max_tokens=1, seed=0, logprobs=20)
    rows = []
    for prompt in prompts:
        engine.scheduler.add(str(prompt), Submit(tokens=prompt, sampling=sampling))
        while batch := engine.scheduler.schedule():
            engine.scheduler.complete(batch, engine.runner.run(batch))
        rows.append([logprob for _, logprob in engine.scheduler.take_events()[0].logprobs.top])
    return torch.tensor(rows)


@torch.no_grad()
def transformers_logprobs_with_int8_rounding(folder):
    def on_steps(values, top):
        step = values.abs().amax(-1, keepdim=True) / top
        return (values / step).round() * step

    def round_inputs(module, inputs):
        top = top_step(native.load_kernel())
        return torch.cat([on_steps(group, top) for group in inputs[0].split(64, -1)], -1)

    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    for module in model.get_decoder().layers.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.copy_(on_steps(module.weight, 127))
            module.register_forward_pre_hook(round_inputs)
    return model(torch.tensor(PROMPTS)).logits[:, -1].log_softmax(1).topk(20).values


def test_an_int8_engine_loses_what_its_rounding_loses_and_no_more(tiny_vision):
    exact = first_logprobs(tiny_vision, PROMPTS, dtype="float32")
    expected = transformers_logprobs_with_int8_rounding(tiny_vision)
    wide, narrow = (
        first_logprobs(tiny_vision, PROMPTS, dtype=dtype, quantization="int8")
        for dtype in ("float32", "bfloat16")
    )
    # A value between two steps may go either way: seldom in float32, and often after a 16-bit KV cache.
    assert (wide - expected).abs().amax(1).median() < 1e-4
    for rounded in (wide, narrow):
        assert 0.5 < (rounded - exact).norm() / (expected - exact).norm() < 1.5


def test_an_engine_without_a_compiler_gives_the_same_answer(tiny_vision, monkeypatch):
    expected = first_logprobs(tiny_vision, dtype="float32")
    for module in ("choice", "linear"):
        monkeypatch.setattr(f"foveal_engine.kernels.{module}.load_kernel", lambda: None)
    torch.testing.assert_close(first_logprobs(tiny_vision, dtype="float32"), expected, atol=1e-4, rtol=0)


class TestTheKeptLibrary:
    @pytest.fixture(autouse=True)
    def small_sources(self, tmp_path, monkeypatch):
        """A compiler that counts its runs, over a library of one function."""
        self.source, self.runs, self.kept = (
            tmp_path / "layers.c",
            tmp_path / "runs",
            tmp_path / "kernels",
        )
        self.source.write_text("int answer(void) { return 1; }")
        (tmp_path / "counting").write_text(f'echo >> "{self.runs}"\nexec cc "$@"\n')
        monkeypatch.setenv("CC", f"sh '{tmp_path}/counting'")
        monkeypatch.setenv("FOVEAL_CACHE_DIR", str(tmp_path))
        monkeypatch.setattr(compiler, "_SOURCES", tmp_path)

    def answer_and_builds(self, *flags):
        return compiler.load_library(flags).answer(), len(self.runs.read_text())

    def test_is_built_again_only_for_other_flags_or_sources(self):
        assert [self.answer_and_builds(), self.answer_and_builds()] == [(1, 1), (1, 1)]
        assert self.answer_and_builds("-DOTHER") == (1, 2)
        self.source.write_text("int answer(void) { return 2; }")
        assert self.answer_and_builds() == (2, 3)

    def test_is_not_loaded_once_damaged(self):
        self.answer_and_builds()
        (library,) = self.kept.iterdir()
        half = library.read_bytes()[:3000]
        library.unlink()  # this process has it mapped
        library.write_bytes(half)
        assert [self.answer_and_builds(), self.answer_and_builds()] == [(1, 2), (1, 2)]

    def test_is_not_taken_from_a_folder_that_others_can_write_or_that_cannot_be_made(self):
        self.answer_and_builds()
        os.chmod(self.kept, 0o777)
        assert self.answer_and_builds() == (1, 2)
        shutil.rmtree(self.kept)
        self.kept.write_text("a file")
        assert self.answer_and_builds() == (1, 3)
