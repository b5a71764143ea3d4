"""The decoders with recurrent states, experts or shared keys against transformers, in each of their forms."""

import functools
import shutil
from itertools import count

import pytest
import torch
from safetensors.torch import save_file

from foveal_engine.kernels import native
from foveal_engine.kernels.attention import PagedAttention
from foveal_engine.kernels.device import Placement
from foveal_engine.kernels.kv_cache import KVCache
from foveal_engine.layers import builder
from foveal_engine.layers.native import NativeLayer
from foveal_engine.models.base import Extras
from foveal_engine.models.configuration import choose_path
from foveal_engine.models.weights import Weights
from foveal_engine.scheduler.batch import NO_STATE, Chunk
from foveal_engine.scheduler.cache.pool import blocks_for
from tests.support.oracle import Oracle

NAMES = [
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_vl_moe",
    "gemma4",
    "gemma4_moe",
    "lfm2_vl",
    "glm4v",
    "glm_ocr",
    "paddleocr_vl",
]
LENGTH = 150
PROMPTS = torch.randint(50, 300, (2, LENGTH), generator=torch.Generator().manual_seed(0))
needs_kernel = pytest.mark.skipif(native.load_kernel() is None, reason="no native kernel on this machine")


@pytest.fixture(scope="module", params=NAMES)
def model(request, tiny):
    return Oracle(folder := tiny(request.param)).model, folder


@pytest.fixture(
    params=["torch", *(pytest.param(form, marks=needs_kernel) for form in ("native", "the other width"))]
)
def form(request, monkeypatch):
    kernel = None if request.param == "torch" else native.load_kernel()
    if request.param == "the other width":
        kernel = other_kernel(kernel.lanes)
    monkeypatch.setattr(builder, "load_kernel", lambda: kernel)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)  # the native layers' own
    return request.param


@functools.cache
def other_kernel(lanes):
    return native.Kernel(8, native.AVX2) if lanes == 16 else native.Kernel(16, [])


class Driver:
    """Runs passes over two requests, in a cache whose unwritten slots hold NaN."""

    def __init__(self, folder, dtype=torch.float32, quantization=None):
        path, placement = (
            choose_path(folder, "auto", False),
            Placement(torch.device("cpu"), dtype, quantization),
        )
        weights = Weights.open(folder, placement)
        self.decoder, self.path = path.decoder.load(weights, path.config), str(weights.builder)
        shape, each = self.decoder.kv_shape, blocks_for(LENGTH)
        self.cache = KVCache(shape, 2 * len(shape.groups) * each, placement, state_slots=40)
        self.cache.memory.fill_(torch.nan)
        self.cache.states.fill_(torch.nan)
        self.tables = torch.arange(self.cache.blocks).view(2, -1, each).tolist()
        self.slots, self.saved = count(), {(0, 0): NO_STATE, (1, 0): NO_STATE}

    @torch.inference_mode()
    def run(self, *pieces):
        """A piece is a request, its start, and the positions at which it saves its state."""
        chunks = []
        for request, start, *stops in pieces:
            saves = [(stop - start, next(self.slots)) for stop in stops]
            tokens, state = PROMPTS[request, start : stops[-1]].tolist(), self.saved[request, start]
            chunks.append(Chunk("", start, tokens, self.tables[request], state=state, saves=saves))
            self.saved |= {(request, start + done): slot for done, slot in saves}
        tokens = torch.tensor([token for chunk in chunks for token in chunk.tokens])
        attention = PagedAttention(self.cache, chunks)
        hidden = self.decoder.forward(self.decoder.embed(tokens), attention, Extras(tokens=tokens))
        return self.decoder.logits(hidden).float().log_softmax(1)


@torch.inference_mode()
def logprobs_of(model):
    return model(input_ids=PROMPTS, use_cache=False).logits.float().log_softmax(2)


def test_a_decoder_gives_transformers_logits_however_its_prompts_are_cut(model, form):
    expected, driver = logprobs_of(model[0]), Driver(model[1])
    assert ("torch operators" in driver.path) == (form == "torch")
    steps = [
        [(0, 0, 16, 17, 100), (1, 0, 1)],
        [(1, 1, 2), (0, 100, 101)],
        [(0, 101, 102), (1, 2, 3, LENGTH)],
        [(0, 17, 40)],  # from a state that was saved inside a chunk
        [(0, 17, 60)],  # a pass leaves the state that it reads
    ]
    for pieces in steps:
        wanted = torch.cat([expected[request, start : stops[-1]] for request, start, *stops in pieces])
        torch.testing.assert_close(driver.run(*pieces), wanted, atol=1e-4, rtol=1e-5)


def test_bfloat16_errs_no_more_than_twice_as_much_as_transformers_in_it(model, form):
    expected = logprobs_of(model[0])[0]
    theirs = logprobs_of(type(model[0]).from_pretrained(model[1], dtype=torch.bfloat16))[0]
    ours = Driver(model[1], torch.bfloat16).run((0, 0, LENGTH))
    assert (ours - expected).abs().mean() <= 2 * (theirs - expected).abs().mean()


@needs_kernel
def test_int8_layers_agree_with_their_torch_forms(model, monkeypatch):
    """Both forms start each layer from the same rows, since any rounding may choose other experts."""
    errors = []

    def checked(branches, width, kernel, in_bfloat16, scale):
        ours = NativeLayer(branches, width, kernel, in_bfloat16, scale)

        def run(hidden, context):
            before, expected = hidden.clone(), hidden.clone()
            builder.TorchLayer(branches, scale)(expected, context)
            ours(hidden, context)
            errors.append(((hidden - expected).norm(dim=1) / (expected - before).norm(dim=1)).median())

        return run

    monkeypatch.setattr(builder, "NativeLayer", checked)
    Driver(model[1], quantization="int8").run((0, 0, LENGTH))
    assert len(errors) == model[0].config.get_text_config().num_hidden_layers
    assert 1e-4 < min(errors) <= max(errors) < 0.1  # a few roundings of 7 bits


def _one_by_one(name, stack):
    parts = ["gate_proj", "up_proj"] if name.endswith("gate_up_proj") else ["down_proj"]
    return {
        f"{name.rpartition('.')[0]}.{index}.{part}.weight": values.clone()
        for index, expert in enumerate(stack)
        for part, values in zip(parts, expert.chunk(len(parts)), strict=True)
    }


@pytest.mark.parametrize(
    "layout",
    [lambda name, stack: {name: stack}, lambda name, stack: {name: stack.mT.contiguous()}, _one_by_one],
    ids=["stacked", "stacked and transposed", "one by one"],
)
def test_experts_load_from_each_published_layout(tiny, tmp_path, layout):
    oracle, folder = Oracle(tiny("qwen3_vl_moe")), shutil.copytree(tiny("qwen3_vl_moe"), tmp_path / "model")
    tensors = {}
    for name, tensor in oracle.model.state_dict().items():
        tensors |= layout(name, tensor) if ".experts." in name else {name: tensor.clone()}
    save_file(tensors, folder / "model.safetensors")
    torch.testing.assert_close(
        Driver(folder).run((0, 0, 40)), logprobs_of(oracle.model)[0, :40], atol=1e-4, rtol=1e-5
    )
