"""The native layers against the torch ones, in each format and in each build that this processor can run."""

import itertools
import math
import os
import shutil
from dataclasses import fields, replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st

from foveal_engine.kernels import build, device, native
from foveal_engine.kernels.attention import PagedAttention
from foveal_engine.kernels.kv_cache import KVCache, KVShape
from foveal_engine.kernels.native import NativeLinear
from foveal_engine.kernels.packed_cache import PackedCache
from foveal_engine.kernels.packing import Arithmetic, pack_tiles
from foveal_engine.layers import (
    Activation,
    Attention,
    Clipped,
    HeadNorm,
    Heads,
    Linear,
    Norm,
    Rotary,
    Rotate,
    Scale,
    TowerAttention,
    builder,
)
from foveal_engine.layers.base import ForwardContext, Segments
from foveal_engine.layers.builder import LayerBuilder, TorchLayer
from foveal_engine.layers.clipped import Bounds
from foveal_engine.layers.linear import Packer
from foveal_engine.layers.native import NativeLayer
from foveal_engine.layers.rotary import PatchRotary
from foveal_engine.layers.tower import NativeTowerLayer, TorchTowerLayer, TowerState
from foveal_engine.layers.weight import FloatWeight, Int8Weight, rotated
from foveal_engine.models.base import Extras
from foveal_engine.scheduler.batch import Chunk, Feed
from foveal_engine.scheduler.cache.pool import blocks_for
from foveal_engine.startup import start_engine
from foveal_shared.config import EngineConfig
from foveal_shared.messages import Submit
from foveal_shared.sampling import SamplingParams

pytestmark = pytest.mark.skipif(native.load_kernel() is None, reason="no native kernel on this machine")

CPU = device.Placement(torch.device("cpu"), torch.float32)
WIDE = torch.backends.cpu.get_cpu_capability() == "AVX512"
# The error allowed, over the size of what the layer adds: a few roundings of 24, 8 and 7 bits.
ERRORS = {Arithmetic.WIDENED: 2e-6, Arithmetic.PAIRS: 0.02, Arithmetic.BYTES: 0.1}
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
    return 63 if kernel.lanes == 8 or (WIDE and not device.cpu_has_vnni()) else 127


def random_linear(outputs, inputs):
    weight = torch.randn(outputs, inputs) * 1.2 / inputs**0.5
    return Linear(FloatWeight(weight.bfloat16().float()), torch.randn(outputs) * 0.2)


def random_norm(size, bias=False):
    return Norm(torch.randn(size) * 0.2 + 1, torch.randn(size) * 0.2 if bias else None, 1e-5)


def tower_branches(width, middle, count, size, like):
    """Gemma 4 clips its maps, and has norms everywhere. InternVL scales its branches, and Qwen rotates."""
    torch.manual_seed(0)
    heads, inner = Heads(count, count, size), count * size

    def linear(inputs, *outputs):
        if like != "Gemma 4":
            return random_linear(sum(outputs), inputs)
        bounds = [Bounds(*(torch.rand(4).add(1) * torch.tensor([-1, 1, -1, 1])).tolist()) for _ in outputs]
        return Clipped([random_linear(part, inputs) for part in outputs], bounds)

    turns = like == "Qwen" and size % 4 == 0
    attention = [
        linear(width, inner, inner, inner),
        *[HeadNorm(heads, *(random_norm(size) for _ in range(3)))] * (like == "Gemma 4"),
        *([Rotate(heads, PatchRotary(None, size, CPU.device))] if turns else []),
        TowerAttention(heads, size**-0.5),
        linear(inner, width),
    ]
    name = {"InternVL": "gelu", "Qwen": "quick_gelu"}.get(like, "gelu_pytorch_tanh")
    gated = like == "Gemma 4"
    mlp = [linear(width, *[middle] * (1 + gated)), Activation(name, gated), linear(middle, width)]
    last = {"Gemma 4": [random_norm(width)], "InternVL": [Scale(torch.randn(width))]}.get(like, [])
    return [[random_norm(width, bias=not gated), *branch, *last] for branch in (attention, mlp)]


def decoder_branches(width, middle, query, kv, size, like="Llama"):
    """Qwen3 adds a norm for each head. Gemma 3 also has norms at the ends, and another gate and scale."""
    torch.manual_seed(0)
    heads, gemma = Heads(query, kv, size), like == "Gemma 3"
    rope = SimpleNamespace(rope_parameters={"rope_type": "default", "rope_theta": 500.0})
    attention = [
        random_norm(width),
        random_linear((query + 2 * kv) * size, width),
        *[HeadNorm(heads, random_norm(size), random_norm(size))] * (like != "Llama"),
        Rotate(heads, Rotary(rope, size, CPU.device)),
        Attention(heads, 0, (1.7 * size if gemma else size) ** -0.5),
        random_linear(width, query * size),
    ]
    gate = Activation("gelu_pytorch_tanh" if gemma else "silu", gated=True)
    mlp = [random_norm(width), random_linear(2 * middle, width), gate, random_linear(width, middle)]
    return [branch + [random_norm(width)] * gemma for branch in (attention, mlp)]


def on_steps(values, top):
    step = values.abs().amax(-1, keepdim=True) / top
    return (values / step).round() * step


def rounded_inputs(kernel, x, terms=1):
    runs, steps = rotated(x).unflatten(-1, (-1, 64)), 0
    for _ in range(terms):
        steps = steps + on_steps(runs - steps, top_step(kernel)).nan_to_num()
    return rotated(steps.flatten(-2))


def steps_of(weight):
    return weight.values * weight.scales.repeat_interleave(64, 1)


def in_bytes(kernel, x, weight, bias, is_text=False):
    """The product of the rounded operands. What rounding leaves in their filling counts too."""
    return torch.nn.functional.linear(rounded_inputs(kernel, x, 1 + is_text), rotated(steps_of(weight)), bias)


def both_layers(branches, width, kernel, format, classes=(NativeLayer, TorchLayer)):
    """The native layer, and the torch one. In int8 that has the same weights, and rounds their inputs too."""
    ours, in_torch = classes
    if format is not Arithmetic.BYTES:
        return ours(branches, width, Packer(kernel, format is Arithmetic.PAIRS, PackedCache())), in_torch(
            branches
        )

    def rounding(operator):
        if not isinstance(operator, Linear) or operator.exact:
            return operator
        return lambda x, context: in_bytes(kernel, x, operator.weight, operator.bias, ours is NativeLayer)

    def in_int8(operator):
        return builder._on_linears(
            lambda m: m if m.exact else replace(m, weight=Int8Weight.nearest(m.weight)), operator
        )

    branches = [builder._mapped(in_int8, branch) for branch in branches]
    return ours(branches, width, Packer(kernel, False, PackedCache(), True)), in_torch(
        [builder._mapped(rounding, b) for b in branches]
    )


def native_linear(kernel, weight, bias, format):
    if format is not Arithmetic.BYTES:
        return NativeLinear(kernel, pack_tiles(weight.bfloat16(), kernel.lanes, format), bias)
    rounded = Int8Weight.nearest(FloatWeight(weight))
    packed = pack_tiles(rounded.values, kernel.lanes, format, scales=rounded.scales, inputs=rounded.inputs)
    return NativeLinear(kernel, packed, bias)


def through_tower(layer, before, context, cuts):
    """Each half takes the rows in pieces, which end at the cuts."""
    state = TowerState(before.clone(), context)
    for half in (layer.first_half, layer.second_half):
        for ends in itertools.pairwise(sorted({0, len(before), *cuts})):
            half(state, slice(*ends))
    return state.hidden


def assert_rows_close(ours, expected, before, format):
    assert ((ours - expected).norm(dim=-1) <= ERRORS[format] * (expected - before).norm(dim=-1)).all()


@each_format
@settings(max_examples=25)
@given(
    SHAPES,
    st.sampled_from(["SigLIP", "Qwen", "InternVL", "Gemma 4"]),
    st.lists(st.builds(Segments, st.integers(1, 300), st.integers(1, 2)), min_size=1, max_size=3),
    st.lists(st.floats(0, 1), max_size=4),
)
@example((96, 64, 4, 2, 80), "Qwen", [Segments(200, 1), Segments(64, 3)], [0.1, 0.3, 0.7])
@example((50, 33, 2, 2, 22), "Gemma 4", [Segments(130, 1)], [0.5])
@example((50, 33, 2, 2, 22), "InternVL", [Segments(130, 1)], [0.5])
def test_a_tower_s_layer_equals_the_torch_one_wherever_it_is_cut(kernel, format, shape, like, segments, cuts):
    width, middle, heads, _, size = shape
    branches, rows = tower_branches(width, middle, heads, size, like), sum(map(math.prod, segments))
    before, positions = torch.randn(rows, width) + 1, torch.randint(40, (2, rows))

    def run(layer, cuts=()):
        context = ForwardContext(positions=positions, segments=segments)
        return through_tower(layer, before, context, [int(cut * rows) for cut in cuts])

    ours, in_torch = both_layers(branches, width, kernel, format, (NativeTowerLayer, TorchTowerLayer))
    assert torch.equal(run(ours, cuts), run(ours))
    assert_rows_close(run(ours), run(in_torch, cuts), before, format)


@pytest.mark.parametrize(("length", "size"), [(1, 64), (63, 64), (333, 64), (130, 128)])
def test_attention_in_bytes_is_close_with_biased_keys_and_a_sink(kernel, length, size):
    torch.manual_seed(0)
    heads, width = Heads(2, 2, size), 6 * size
    qkv = torch.randn(length, 3, 2, size)
    qkv[:, 0, :, 0], qkv[-1, 1, :, 0] = 3, 15  # the last key gets about as much weight as all others together
    qkv[:, 1] += 30 * torch.randn(2, size)
    before = qkv.flatten(1).bfloat16().float()
    keep, place = (Linear(FloatWeight(torch.eye(width, inputs))) for inputs in (width, 2 * size))
    branches = [[keep, TowerAttention(heads, size**-0.5), place]]

    def run(layer, cuts=()):
        return through_tower(layer, before, ForwardContext(segments=[Segments(length, 1)]), cuts) - before

    ours = NativeTowerLayer(branches, width, Packer(kernel, False, PackedCache(), attends_in_bytes=True))
    added, expected = run(ours), run(TorchTowerLayer(branches))
    assert torch.equal(run(ours, [length // 5, length // 2]), added)
    assert (length > 1) * 1e-3 <= (added - expected).norm() / expected.norm() < 0.03


@pytest.mark.parametrize("rows", [2, 7, 71, 150])
def test_in_int8_only_the_rows_of_media_are_rounded_once_whatever_their_neighbours(kernel, rows):
    torch.manual_seed(0)
    maps = (
        replace(m, weight=Int8Weight.nearest(m.weight))
        for m in (random_linear(90, 70), random_linear(70, 90))
    )
    branches = [[random_norm(70), *maps]]
    layer = NativeLayer(branches, 70, Packer(kernel, False, PackedCache()))
    before, media = torch.randn(rows, 70), torch.tensor([0 < row <= 0.7 * rows for row in range(rows)])

    def run(rows):
        layer(hidden := before[rows].clone(), ForwardContext(media=media[rows]))
        return hidden

    ours = run(slice(None))
    assert torch.equal(ours, torch.cat([run(slice(row, row + 1)) for row in range(rows)]))
    TorchLayer(branches)(unrounded := before.clone(), ForwardContext())
    errors = (ours - unrounded).abs().amax(1)
    assert 10 * errors[~media].max() < errors[media].min() <= errors.max() < 0.2


def test_a_tower_s_segments_must_hold_its_rows():
    layer = LayerBuilder(CPU).tower_layer("layer", 48, tower_branches(48, 72, 6, 8, "SigLIP"))
    state = TowerState(torch.randn(20, 48), ForwardContext(segments=[Segments(7, 3)]))
    with pytest.raises(ValueError, match="the segments hold 21 rows, but there are 20"):
        layer.first_half(state, slice(0, 20))


def run_steps(layer, shape, steps, dtype, window=None, both_ways=False):
    """Every slot that no step writes holds a NaN."""
    cache = KVCache(KVShape.uniform((window,), *shape[3:]), 120, replace(CPU, dtype=dtype))
    cache[0].fill_(torch.nan)
    for chunks, hidden in steps:
        attention = PagedAttention(cache, chunks, both_ways=both_ways)
        hidden = hidden.to(torch.promote_types(dtype, hidden.dtype), copy=True)
        layer(hidden, ForwardContext(attention, attention.positions))
        yield hidden


def in_float64(value):
    """Copy an operator, with its tensors widened."""
    if isinstance(value, Linear | FloatWeight | Norm | HeadNorm):
        return replace(
            value, **{field.name: in_float64(getattr(value, field.name)) for field in fields(value)}
        )
    return value.double() if isinstance(value, torch.Tensor) else value


def assert_steps_close(branches, shape, steps, kernel, format, **masking):
    steps = [(chunks, torch.randn(sum(len(c.tokens) for c in chunks), shape[0])) for chunks in steps]
    dtype = torch.bfloat16 if format is Arithmetic.PAIRS else torch.float32
    native_layer, torch_layer = both_layers(branches, shape[0], kernel, format)
    ours = run_steps(native_layer, shape, steps, dtype, **masking)
    exact = torch.float32
    if format is Arithmetic.WIDENED:  # in float32, torch's own rounding would be as large as the kernel's
        torch_layer, exact = TorchLayer([list(map(in_float64, branch)) for branch in branches]), torch.float64
    expected = run_steps(torch_layer, shape, steps, exact, **masking)
    for our_rows, expected_rows, (_, before) in zip(ours, expected, steps, strict=True):
        assert_rows_close(our_rows, expected_rows, before, format)


requests = st.lists(st.tuples(st.integers(1, 250), st.sampled_from([1, 1, 2, 45])), min_size=1, max_size=5)


def two_steps(requests, window=None):
    """A prefill, and then a chunk of each request. That one's table lacks the blocks before its window."""
    first, second, free = [], [], torch.randperm(120).tolist()
    for start, count in requests:
        blocks = [free.pop() for _ in range(blocks_for(start + count))]
        gone = max(start + 1 - window, 0) // 16 if window else 0
        first.append(Chunk("", 0, [0] * start, [blocks], [Feed(None, 0, 3, start - 9)] * (start > 20)))
        second.append(
            Chunk(
                "", start, [0] * count, [[-1] * gone + blocks[gone:]], [Feed(None, 0, 0, 30)] * (count > 30)
            )
        )
    return first, second


@each_format
@settings(max_examples=25)
@given(SHAPES, requests)
@example((128, 200, 3, 1, 64), [(200, 1), (1, 1), (97, 45)])
def test_a_decoder_layer_equals_the_torch_one_and_reads_no_unwritten_slot(kernel, format, shape, requests):
    assert_steps_close(decoder_branches(*shape), shape, two_steps(requests), kernel, format)


@each_format
@pytest.mark.parametrize("like", ["Qwen3", "Gemma 3"])
@pytest.mark.parametrize("shape", [(48, 72, 6, 2, 8), (128, 200, 3, 1, 64), (96, 64, 4, 2, 72)], ids=str)
def test_a_decoder_layer_with_more_norms_equals_the_torch_one(kernel, format, shape, like):
    assert_steps_close(decoder_branches(*shape, like), shape, two_steps([(20, 1), (130, 45)]), kernel, format)


@each_format
@settings(max_examples=25)
@given(SHAPES, requests, st.sampled_from([None, 1, 16, 37, 100]), st.booleans())
@example((128, 200, 3, 1, 64), [(250, 1), (240, 45)], 20, True)
def test_windows_and_spans_that_attend_both_ways_equal_the_torch_ones(
    kernel, format, shape, requests, window, both_ways
):
    branches, steps = decoder_branches(*shape), two_steps(requests, window)
    assert_steps_close(branches, shape, steps, kernel, format, window=window, both_ways=both_ways)


@settings(max_examples=40)
@given(rows=st.integers(1, 110), inputs=st.sampled_from([1, 7, 64, 200]), outputs=st.integers(1, 70))
def test_the_narrow_formats_give_the_exact_product_of_their_rounded_operands(kernel, rows, inputs, outputs):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(rows, inputs), torch.randn(outputs, inputs), torch.randn(outputs)
    top = top_step(kernel)
    # Whole runs lie on the steps once they are rotated. So does a last one that holds a single value.
    whole = torch.randint(-top, top + 1, (rows, 256)).index_fill(1, torch.arange(0, 256, 64), top)
    exact_x = rotated(whole * torch.rand(rows, 4).add(0.1).repeat_interleave(64, 1) / top)[:, :inputs]
    exact_x[:, inputs // 64 * 64 : -1] = 0
    rounded, turned = Int8Weight.nearest(FloatWeight(weight)), rotated(weight)
    error, size = (part.abs().view(outputs, -1, 64).amax(2) for part in (steps_of(rounded) - turned, turned))
    assert (error <= size / 253).all()
    for format, given_x, rounded_x, rounded_weight in [
        (Arithmetic.PAIRS, x, x.bfloat16(), weight.bfloat16()),
        (Arithmetic.BYTES, exact_x, exact_x, rounded.floats(torch.float32)),
    ]:
        layer = native_linear(kernel, weight, bias, format)
        exact = rounded_x.double() @ rounded_weight.double().T + bias
        torch.testing.assert_close(layer(given_x), exact.float(), atol=2e-5, rtol=1e-5)
        assert torch.equal(layer(given_x)[-1:], layer(given_x[-1:]))


def test_in_int8_an_outlier_does_not_round_its_neighbours_away(kernel):
    torch.manual_seed(0)
    x, weight = torch.randn(9, 128), torch.randn(30, 128)
    x[:, 5], weight[:, 5] = 2 * top_step(kernel), 0
    exact, plain = x @ weight.T, torch.cat([on_steps(run, top_step(kernel)) for run in x.split(64, 1)], 1)
    error = native_linear(kernel, weight, None, Arithmetic.BYTES)(x) - exact
    assert error.norm() < (plain @ weight.T - exact).norm() / 2


@each_format
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_row_that_is_not_finite_stays_so_and_spoils_no_other(kernel, format, bad):
    x = torch.randn(3, 100).index_put((torch.tensor(1), torch.tensor(70)), torch.tensor(bad))
    x[2] = 0
    finite = native_linear(kernel, torch.randn(5, 100), None, format)(x).isfinite()
    assert finite.tolist() == [[True] * 5, [False] * 5, [True] * 5]


SMALL = (48, 72, 6, 2, 8)


@pytest.mark.parametrize("threads", [1, 3, 19])
@pytest.mark.parametrize(("like", "window"), [("Llama", None), ("Gemma 3", 90)])
def test_any_number_of_threads_gives_the_same_layer(monkeypatch, threads, like, window):
    steps = [Chunk("", 0, [0] * 700, [range(50)])], [Chunk("", 700, [0], [range(50)])]
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    branches, kernel = decoder_branches(*SMALL, like), native.load_kernel()
    assert_steps_close(branches, SMALL, steps, kernel, Arithmetic.WIDENED, window=window)


@pytest.mark.parametrize(
    ("blocks", "shape", "message"),
    [
        ([120, 0], (20, 48), "outside"),
        ([-1, 0], (20, 48), "outside"),
        ([0], (20, 48), "cannot hold"),
        ([0, 1], (20, 47), "shape"),
        ([0, 1], (21, 48), "shape"),
    ],
)
def test_what_native_code_would_read_past_is_refused(blocks, shape, message):
    layer = LayerBuilder(CPU).layer("layer", 48, decoder_branches(*SMALL))
    with pytest.raises((IndexError, ValueError), match=message):
        next(
            run_steps(layer, SMALL, [([Chunk("", 0, [0] * 20, [blocks])], torch.randn(shape))], torch.float32)
        )


@pytest.mark.parametrize(
    ("index", "operator", "message"),
    [
        (
            3,
            Attention(Heads(6, 3, 8), 0, 1.0),
            "6 query heads and 3 key heads of 8 takes 96 values, but gets 80",
        ),
        (3, Attention(Heads(4, 3, 8), 0, 1.0), "4 query heads cannot share 3 key heads"),
        (0, replace(random_norm(40), name="input_layernorm"), "input_layernorm takes 40 values, but gets 48"),
        (4, replace(random_linear(48, 50), name="o_proj"), "o_proj takes 50 values, but gets 48"),
        (4, replace(random_linear(48, 48), bias=torch.zeros(3)), "the bias of a linear map takes 3 values"),
        (4, random_linear(50, 48), "50 values cannot be added to a hidden state of 48"),
    ],
)
def test_tensors_that_contradict_the_configuration_are_refused_by_name(index, operator, message):
    branches = decoder_branches(*SMALL)
    branches[0][index] = operator
    with pytest.raises(ValueError, match=f"layers.4 .*{message}"):
        LayerBuilder(CPU).layer("layers.4", 48, branches)


def test_a_layer_is_native_whatever_its_weights_need_and_in_int8():
    exact, fine = decoder_branches(*SMALL), decoder_branches(*SMALL)
    fine[0][-1] = Linear(FloatWeight(torch.randn(48, 48)))
    assert isinstance(LayerBuilder(CPU).layer("", 48, exact), NativeLayer)
    assert isinstance(LayerBuilder(CPU).layer("", 48, fine), NativeLayer)
    assert isinstance(LayerBuilder(replace(CPU, quantization="int8")).layer("", 48, fine), NativeLayer)


def test_a_native_layer_rounds_no_weight_of_float32():
    torch.manual_seed(0)
    branches = [[random_norm(48), *(Linear(FloatWeight(torch.randn(48, 48))) for _ in range(2))]]
    before = torch.randn(9, 48)
    ours, expected, layer = before.clone(), before.clone(), LayerBuilder(CPU).layer("", 48, branches)
    assert isinstance(layer, NativeLayer)
    layer(ours, ForwardContext())
    TorchLayer(branches)(expected, ForwardContext())
    assert_rows_close(ours, expected, before, Arithmetic.WIDENED)


@settings(max_examples=60)
@given(
    st.lists(st.sampled_from(["norm", "linear", "silu", "gate"]), max_size=5), st.sampled_from([1, 9, 200])
)
def test_any_order_of_operators_gives_the_torch_result(names, rows):
    torch.manual_seed(0)
    branch, width = [random_linear(64, 24)], 64
    for name in names:
        if name == "linear":
            branch.append(random_linear(96, width))
        else:
            branch.append(random_norm(width) if name == "norm" else Activation("silu", gated=name == "gate"))
        width = branch[-1].width_after(width)
    branch.append(random_linear(24, width))
    before = torch.randn(rows, 24)
    ours, expected = before.clone(), before.clone()
    LayerBuilder(CPU).layer("", 24, [branch])(ours, ForwardContext())
    TorchLayer([branch])(expected, ForwardContext())
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)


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
        monkeypatch.setattr(builder, "load_kernel", lambda: None)
    with pytest.raises(ValueError, match=f"--quantization int8 .*{message}"):
        LayerBuilder(replace(CPU, quantization="int8", **change))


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
def transformers_logprobs_with_int8_rounding(folder, is_text):
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    for module in model.get_decoder().layers.modules():
        if isinstance(module, torch.nn.Linear):
            weight = Int8Weight.nearest(FloatWeight(module.weight))
            module.forward = partial(
                in_bytes, native.load_kernel(), weight=weight, bias=module.bias, is_text=is_text
            )
    return model(torch.tensor(PROMPTS)).logits[:, -1].log_softmax(1).topk(20).values


@pytest.mark.parametrize("is_text", [False, True], ids=["as media", "as text"])
def test_an_int8_engine_loses_what_its_rounding_loses_and_no_more(tiny_vision, monkeypatch, is_text):
    def as_media(axes, deep, contexts, tokens, media):
        return Extras(axes, deep, contexts, tokens, torch.ones(len(tokens), dtype=torch.bool))

    if not is_text:
        monkeypatch.setattr("foveal_engine.worker.decoding.Extras", as_media)
    exact = first_logprobs(tiny_vision, PROMPTS, dtype="float32")
    expected = transformers_logprobs_with_int8_rounding(tiny_vision, is_text)
    wide, narrow = (
        first_logprobs(tiny_vision, PROMPTS, dtype=dtype, quantization="int8")
        for dtype in ("float32", "bfloat16")
    )
    # A value between two steps may go either way: seldom in float32, and often after a 16-bit KV cache.
    # A text row's second term has steps so fine that some value nearly always does.
    assert is_text or (wide - expected).abs().amax(1).median() < 1e-4
    assert (wide - expected).abs().amax(1).median() < 0.02 * (expected - exact).abs().amax(1).median()
    for rounded in (wide, narrow):
        assert 0.5 < (rounded - exact).norm() / (expected - exact).norm() < 1.5


def test_an_engine_without_a_compiler_gives_the_same_answer(tiny_vision, monkeypatch):
    expected = first_logprobs(tiny_vision, dtype="float32")
    monkeypatch.setattr("foveal_engine.layers.builder.load_kernel", lambda: None)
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
        monkeypatch.setattr(build, "_SOURCES", tmp_path)

    def answer_and_builds(self, *flags):
        return build.load_library(flags).answer(), len(self.runs.read_text())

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
