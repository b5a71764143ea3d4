"""Quantised checkpoints against transformers, on the values that their formats' libraries read."""

import dataclasses
import json
import os
import time

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from foveal.models.download import find_model
from foveal_engine.kernels import native
from foveal_engine.kernels.cuda.check_weights import checked_product
from foveal_engine.layers import builder
from foveal_engine.layers.stored import loaded
from foveal_engine.layers.weight import FloatWeight, nearest_groups
from foveal_engine.models.configuration import choose_path
from foveal_engine.models.files.plain import PlainFiles
from foveal_engine.worker.options import RunnerOptions
from foveal_shared.messages import Submit
from tests.support import loops
from tests.support.engines import GREEDY, assert_same, engine_for, run
from tests.support.gguf_blocks import K_QUANTS, LEVELS, RARE, ROUNDED
from tests.support.gguf_files import family_model, fuse, save_gguf, text_model
from tests.support.kernels import graphs_on_the_cpu
from tests.support.oracle import Oracle
from tests.support.quantised import FORMATS, save_quantised

needs_kernel = pytest.mark.skipif(native.load_kernel() is None, reason="no native kernel on this machine")
PROMPT = torch.randint(50, 300, (1, 45), generator=torch.manual_seed(0))
WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 32}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 1024}
# The largest error of a log probability, by the bits that the native product leaves to its rows.
ERRORS = {16: 2e-3, 8: 0.3}


def request_for(original, tokens=4):
    answer = Oracle(original).generate({"input_ids": PROMPT}, tokens, ignore_eos=True)
    return Submit(tokens=answer.prompt, sampling=replace(GREEDY, max_tokens=tokens)), answer


def first_error(events, answer):
    tokens, logprobs = zip(*events[0].logprobs.top, strict=True)
    return float((torch.tensor(logprobs) - answer.logits[0].log_softmax(0)[list(tokens)]).abs().max())


def check(folder, original, monkeypatch, row_bits=16, **settings):
    """With unrounded rows it must equal transformers. Natively it may err by what their rounding does."""
    submit, answer = request_for(original)
    if native.load_kernel():
        engine = engine_for(folder, **settings)
        assert "torch" not in engine.runner.model.path
        assert first_error(*run(engine, submit), answer) < ERRORS[row_bits]
    with monkeypatch.context() as patch:
        patch.setattr(builder, "load_kernel", lambda: None)
        assert_same(*run(engine_for(folder, **settings), submit), answer)


@pytest.mark.parametrize(
    ("kinds", "row_bits"),
    [(ROUNDED, 16), (LEVELS, 16), (RARE, 16), (K_QUANTS, 8), (["F16", "BF16"], 16)],
    ids=str,
)
def test_gguf_types_give_transformers_logits(tmp_path, monkeypatch, caplog, kinds, row_bits):
    caplog.set_level("INFO")
    file = save_gguf(tmp_path, *text_model(**WIDE), kinds)
    check(find_model(str(file)), tmp_path / "original", monkeypatch, row_bits)
    assert ("tensors in IQ2_XS are widened to 8 bits" in caplog.text) == (kinds == RARE)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 8192}, "head_dim": 64}),
        ("llama", {"attention_bias": True, "tie_word_embeddings": True}),
        ("qwen2", {"rope_parameters": YARN}),
        ("qwen3", {"head_dim": 16}),
        ("qwen3_moe", EXPERTS),
    ],
    ids=["Llama 3.1", "Llama with biases", "Qwen2 with YaRN", "Qwen3", "Qwen3 with experts"],
)
def test_a_text_model_in_gguf_gives_transformers_logits(tmp_path, monkeypatch, model_type, settings):
    file = save_gguf(tmp_path, *text_model(model_type, **settings))
    check(find_model(str(file)), tmp_path / "original", monkeypatch)


@pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma3", "gemma4", "gemma4_moe"])
def test_a_decoder_in_gguf_serves_text_without_its_tower(tmp_path, monkeypatch, caplog, name):
    file = save_gguf(tmp_path, *family_model(name))
    next(tmp_path.glob("mmproj*")).unlink()
    check(find_model(str(file)), tmp_path / "original", monkeypatch)
    assert f"serving text only, since no mmproj file lies beside {file}" in caplog.text


@pytest.mark.parametrize("name", ["llama", "qwen3_5", "gemma4_moe"])
def test_tensors_that_the_converter_fused_are_taken_apart(tmp_path, name):
    def answer(folder, **options):
        model = text_model(attention_bias=True) if name == "llama" else family_model(name)
        file = save_gguf(folder, *model, ["Q8_0"], **options)
        for tower in folder.glob("mmproj*"):
            tower.unlink()
        submit = Submit(tokens=PROMPT[0].tolist(), sampling=replace(GREEDY, max_tokens=4))
        (events,) = run(engine_for(find_model(str(file))), submit)
        return file.read_bytes(), [event.logprobs for event in events]

    (apart, expected), (fused, found) = answer(tmp_path / "apart"), answer(tmp_path / "fused", change=fuse)
    assert b"attn_q.weight" in apart
    assert fused.count(b"attn_q.weight") < apart.count(b"attn_q.weight")
    assert found == expected
    assert all(found)


@pytest.mark.parametrize("form", FORMATS)
def test_a_safetensors_format_gives_transformers_logits(tmp_path, monkeypatch, form):
    folder = save_quantised(tmp_path, *text_model("qwen2"), form)
    check(folder, folder / "original", monkeypatch)


@pytest.mark.parametrize("form", ["AWQ", "GPTQ by activations", "FP8 by blocks"])
def test_quantised_experts_give_transformers_logits(tmp_path, monkeypatch, form):
    folder = save_quantised(tmp_path, *text_model("qwen3_moe", **EXPERTS), form)
    assert any(".experts.3." in name and "scale" in name for name in PlainFiles(folder).names)
    check(folder, folder / "original", monkeypatch)


def test_the_reference_path_serves_quantised_files_too(tmp_path, caplog):
    folder = save_quantised(tmp_path, *text_model(), "AWQ")
    file = save_gguf(tmp_path / "gguf", *text_model())
    for model, original in ((folder, folder / "original"), (find_model(str(file)), file.parent / "original")):
        submit, answer = request_for(original)
        assert_same(*run(engine_for(model, model_impl="transformers"), submit), answer)
    assert "the reference path widens quantised weights" in caplog.text


def test_int4_gives_transformers_logits_on_the_rounded_weights(tmp_path, monkeypatch):
    model, tokenizer = text_model("qwen3_moe", **EXPERTS)
    for folder in (tmp_path / "given", tmp_path / "rounded"):
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        for name, values in model.state_dict().items():
            if values.ndim > 1 and "gate.weight" not in name:
                rounded = nearest_groups(FloatWeight(values.flatten(0, -2)), 4 if "layers" in name else 6)
                values.copy_(rounded.floats(torch.float32).view_as(values))
    check(tmp_path / "given", tmp_path / "rounded", monkeypatch, 8, quantization="int4")


@pytest.mark.long
def test_quantised_weights_pass_through_triton_and_graphs(tmp_path, monkeypatch, caplog):
    """As on a GPU, but interpreted."""

    def in_triton(linear, placement, packer):
        if isinstance(weight := loaded(linear.weight), FloatWeight):
            return "torch", dataclasses.replace(linear, weight=weight)
        return "Triton", checked_product(weight, linear.bias, placement)

    file = save_gguf(tmp_path, *text_model("qwen3_moe", **EXPERTS, num_hidden_layers=1))
    submit, answer = request_for(tmp_path / "original")
    monkeypatch.setattr(builder, "load_kernel", lambda: None)
    monkeypatch.setattr(builder, "fastest_product", in_triton)
    with graphs_on_the_cpu() as replays:
        engine = loops.engine_for(find_model(str(file)), RunnerOptions(triton_attention=True, graph_rows=1))
        assert_same(*run(engine, submit), answer)
    assert replays
    assert "will be slower" not in caplog.text


def test_a_quantised_checkpoint_is_not_rounded_again(tmp_path):
    with pytest.raises(ValueError, match="quantised already, so leave out --quantization"):
        engine_for(save_quantised(tmp_path, *text_model(), "AWQ"), quantization="int4")


@pytest.mark.parametrize(
    ("form", "tensor", "change", "said"),
    [
        ("AWQ", "qweight", lambda t: t[:, :-1], "qweight is I32 of shape"),
        ("AWQ", "qzeros", None, "no tensor .*qzeros"),
        ("GPTQ", "g_idx", lambda t: t * 0, "g_idx does not give each group 32 inputs"),
        ("W4A16", "weight_scale", lambda t: t.repeat(1, 3), "6 groups of 64 inputs are not as configured"),
        ("FP8", "weight_scale", None, "is F8_E4M3 of shape"),
        ("FP8 by blocks", "weight_scale_inv", lambda t: t[:2], "2 rows of .* do not fit 64 outputs"),
    ],
)
def test_a_tensor_that_contradicts_its_format_is_named(tmp_path, form, tensor, change, said):
    file, name = (
        save_quantised(tmp_path, *text_model(), form) / "model.safetensors",
        "layers.0.self_attn.o_proj",
    )
    tensors = {key: value.clone() for key, value in load_file(file).items()}
    old = tensors.pop(f"model.{name}.{tensor}")
    save_file(tensors | ({f"model.{name}.{tensor}": change(old).contiguous()} if change else {}), file)
    with pytest.raises(ValueError, match=said) as refusal:
        engine_for(tmp_path)
    assert name in str(refusal.value)


@pytest.fixture
def kept(tmp_path, monkeypatch):
    """The folder of packed weights. Files count as settled at once."""
    monkeypatch.setenv("FOVEAL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("foveal_shared.keys._SETTLED_SECONDS", -1)
    return tmp_path / "cache/weights"


def logprobs_of(folder, **settings):
    engine = engine_for(folder, **settings)
    (events,) = run(engine, Submit(tokens=PROMPT[0].tolist(), sampling=GREEDY))
    return [event.logprobs for event in events], "mapped" in engine.runner.model.path


@needs_kernel
@pytest.mark.parametrize("form", ["GPTQ by activations", "FP8"])
def test_a_later_start_maps_the_packed_weights_and_reads_no_matrix(tmp_path, kept, monkeypatch, form):
    folder = save_quantised(tmp_path / "model", *text_model("qwen3_moe", **EXPERTS), form)
    with monkeypatch.context() as patch:
        patch.setenv("FOVEAL_WEIGHT_CACHE_GB", "0")
        expected, is_mapped = logprobs_of(folder)
    assert not is_mapped
    assert not kept.exists()
    assert logprobs_of(folder) == (expected, True)
    monkeypatch.delattr("foveal_engine.layers.stored.StoredWeight.load")
    assert logprobs_of(folder) == (expected, True)


@needs_kernel
def test_packed_weights_that_are_damaged_or_outdated_change_no_answer(tmp_path, kept):
    folder = save_quantised(tmp_path / "model", *text_model(), "AWQ")
    expected = logprobs_of(folder)
    (file,) = kept.iterdir()
    whole = file.read_bytes()
    for damaged in (
        b"",
        whole[:-64],
        whole[:9000] + bytes(64) + whole[9064:],
        whole[:-200] + b"x" + whole[-199:],
    ):
        file.unlink()
        file.write_bytes(damaged)
        assert logprobs_of(folder) == expected
        assert file.read_bytes() == whole

    time.sleep(0.02)  # file times are coarse
    save_quantised(folder, *text_model(), "W4A16")
    submit, answer = request_for(folder / "original")
    assert first_error(*run(engine_for(folder), submit), answer) < ERRORS[16]
    plain = folder / "original"
    assert logprobs_of(plain, quantization="int4") != logprobs_of(plain)


@needs_kernel
def test_the_packed_weights_keep_to_their_bound_and_the_longest_unused_go_first(tmp_path, kept, monkeypatch):
    folders = [save_quantised(tmp_path / name, *text_model(), "AWQ") for name in "abc"]
    logprobs_of(folders[0])
    (first,) = kept.iterdir()
    monkeypatch.setenv("FOVEAL_WEIGHT_CACHE_GB", str(2.5 * first.stat().st_size / 2**30))
    logprobs_of(folders[1])
    (second,) = set(kept.iterdir()) - {first}
    for file, age in ((first, 1), (second, 2)):
        os.utime(file, (age, age))
    for folder in folders[::2]:
        logprobs_of(folder)
    assert (first.exists(), second.exists(), len([*kept.iterdir()])) == (True, False, 2)

    monkeypatch.setenv("FOVEAL_WEIGHT_CACHE_GB", "1e-9")
    assert logprobs_of(folders[1]) == (logprobs_of(folders[0])[0], False)
    monkeypatch.setenv("FOVEAL_WEIGHT_CACHE_GB", "much")
    with pytest.raises(ValueError, match="FOVEAL_WEIGHT_CACHE_GB is 'much'"):
        engine_for(folders[0])


@pytest.mark.parametrize(
    ("stated", "named"),
    [
        ({"quant_method": "gptq", "bits": 3}, "gptq, at 3 bits"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "gptq, in the format marlin"),
        ({"quant_method": "awq", "version": "GEMV"}, "awq, in the format gemv"),
        (FORMATS["W4A16"][1] | {"transform_config": {"config_groups": {}}}, "with transforms"),
        (FORMATS["W4A16"][1] | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ({"quant_method": "compressed-tensors"}, "quantization_config of config.json cannot be read"),
    ],
)
def test_a_variant_that_cannot_be_read_is_refused_by_its_configuration(tmp_path, stated, named):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "quantization_config": stated}))
    with pytest.raises(ValueError, match=named):
        choose_path(tmp_path, "auto", False)
