"""Both paths against transformers, on tiny checkpoints, through the scheduler and the runner."""

import contextlib
import json
import os
import subprocess
import sys
from itertools import product

import pytest
import torch
from msgspec.structs import replace

from foveal.backends.local.process import ENGINE_ENVIRONMENT
from foveal_shared.messages import Failed, Submit
from tests.support.checkpoints import CONTEXT, GEMMA, TILE, save_text_model, save_vision_model
from tests.support.engines import GREEDY, assert_same, engine_for, run, submit_with, with_one_unit
from tests.support.kernels import on_each_device
from tests.support.oracle import Oracle
from tests.support.pictures import noise, user

on_each_path = pytest.mark.parametrize("impl", ["auto", "transformers"])

LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SCALED = {"rope_theta": 500.0, "original_max_position_embeddings": 512}
TEXT_MODELS = {
    "llama": {},
    "tied and sharded": {"tie_word_embeddings": True, "shard_size": "40KB"},
    "weights that need float32": {"exact_in_bf16": False},
    "biases and wide heads": {"attention_bias": True, "mlp_bias": True, "head_dim": 16},
    "llama3 rope": {"rope_parameters": LLAMA3_ROPE | SCALED},
    "yarn rope": {"rope_parameters": {"rope_type": "yarn", "factor": 8.0} | SCALED},
    "linear rope": {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}},
    "mistral": {"model_type": "mistral", "head_dim": 8, "sliding_window": 24},
    "qwen2 with a sliding layer": {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 20,
        "max_window_layers": 1,
    },
    "gemma 3": GEMMA,
    "llama with a GELU gate": {"hidden_act": "gelu_pytorch_tanh"},
    "qwen2": {"model_type": "qwen2"},
    "qwen3": {"model_type": "qwen3", "head_dim": 16},
    "qwen3 with experts": {
        "model_type": "qwen3_moe",
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
    },
    "glm 4": {"model_type": "glm4", "head_dim": 16},
    "an activation that only the reference path has": {"hidden_act": "relu"},
}
DELTA_NET = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 20,
}
ONLY_TUNED = {
    "qwen3.5": {
        "model_type": "qwen3_5_text",
        "head_dim": 16,
        "layer_types": ["linear_attention", "full_attention"],
    }
    | DELTA_NET,
    "lfm2 with a bias": {"model_type": "lfm2", "layer_types": ["conv", "full_attention"], "conv_bias": True},
    "gemma 4": {
        "model_type": "gemma4_text",
        "head_dim": 8,
        "global_head_dim": 16,
        "sliding_window": 20,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": 400,
    },
}


@on_each_device
@pytest.mark.parametrize(
    ("name", "impl"), [*product(TEXT_MODELS, ["auto", "transformers"]), *product(ONLY_TUNED, ["auto"])]
)
def test_a_text_model_matches_transformers_batched_and_chunked(tmp_path, name, impl, device):
    oracle = Oracle(save_text_model(tmp_path, **(TEXT_MODELS | ONLY_TUNED)[name]))
    torch.manual_seed(0)
    prompts = [torch.randint(50, 300, (1, length)) for length in (1, 17, 90)]
    answers = [oracle.generate({"input_ids": prompt}, 12, ignore_eos=True) for prompt in prompts]
    engine = engine_for(tmp_path, model_impl=impl, device=device)
    results = run(engine, *(Submit(tokens=answer.prompt, sampling=GREEDY) for answer in answers))
    for events, answer in zip(results, answers, strict=True):
        assert_same(events, answer)


@on_each_device
@on_each_path
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"family": "Idefics3"},
        {"image_mean": [0.1, 0.5, 0.7], "image_std": [0.2, 0.3, 0.9]},
        {"hidden_act": "relu"},
        {"patch_size": 5, "scale_factor": 3},  # as in the 2.2B models, the patches do not fill the tile
    ],
    ids=str,
)
def test_a_vision_model_matches_transformers(tmp_path, monkeypatch, options, impl, device):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    oracle, picture = Oracle(save_vision_model(tmp_path, **options)), noise(1, 70, 40)
    answer = oracle.chat([user("Look: ", picture, "describe this image")], 12, ignore_eos=True)
    engine = engine_for(tmp_path, model_impl=impl, device=device)
    assert_same(run(engine, submit_with(picture, answer.prompt, tmp_path))[0], answer)


@on_each_device
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_lower_precision_errs_no_more_than_twice_as_much_as_transformers_in_it(tiny_vision, dtype, device):
    exact, rounded, engine = (
        Oracle(tiny_vision),
        Oracle(tiny_vision),
        engine_for(tiny_vision, dtype=dtype, device=device),
    )
    rounded.model.to(getattr(torch, dtype))
    ours = theirs = 0
    for seed in range(8):
        messages = [user(noise(seed), "describe this image")]
        answer = exact.chat(messages, 1)
        first = run(engine, submit_with(noise(seed), answer.prompt, tiny_vision))[0][0]
        tokens, logprobs = map(list, zip(*first.logprobs.top, strict=True))
        expected = answer.logits[0].log_softmax(0)[tokens]
        ours += (torch.tensor(logprobs) - expected).abs().sum()
        theirs += (rounded.chat(messages, 1).logits[0].float().log_softmax(0)[tokens] - expected).abs().sum()
    assert ours <= 2 * theirs


def test_a_decoder_without_a_reference_path_names_the_flag(tmp_path):
    with pytest.raises(
        ValueError, match="lfm2 decoder runs only on the tuned path, so leave out --model-impl"
    ):
        engine_for(save_text_model(tmp_path, **ONLY_TUNED["lfm2 with a bias"]), model_impl="transformers")


def test_a_window_shortens_the_context_only_where_the_model_type_does_not_know_it(tmp_path):
    assert engine_for(save_text_model(tmp_path, **TEXT_MODELS["mistral"])).validator.max_model_len == CONTEXT
    assert engine_for(save_text_model(tmp_path, "llama", sliding_window=20)).validator.max_model_len == 20


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gemma2"}, "a gemma2 decoder cannot run"),
        ({"quantization_config": {"quant_method": "hqq"}}, r"quantised \(hqq\)"),
        (
            {
                "rope_parameters": {
                    "rope_type": "longrope",
                    "short_factor": [1] * 4,
                    "long_factor": [2] * 4,
                    "factor": 2.0,
                    "rope_theta": 1e4,
                }
            },
            "rope_type longrope",
        ),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "gemma3_text", "final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ({"tie_word_embeddings": False}, "no tensor lm_head"),
    ],
)
@on_each_path
def test_a_checkpoint_that_cannot_run_is_refused_by_name(tmp_path, change, message, impl):
    config = save_text_model(tmp_path, tie_word_embeddings=True) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        engine_for(tmp_path, model_impl=impl)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (Submit(tokens=[10**6], sampling=GREEDY), "the decoder failed"),
        (with_one_unit((3, 5, 5), std=1.0), "the encoder failed"),
        (with_one_unit((3, TILE, TILE), std=0.0), "logits are not finite"),
    ],
)
def test_a_request_that_breaks_a_step_fails_alone(tiny_vision, oracle, bad, message):
    answer = oracle.chat([user("the quick fox")], 12, ignore_eos=True)
    good = Submit(tokens=answer.prompt, sampling=GREEDY)
    engine = engine_for(tiny_vision, max_num_batched_tokens=1000, enable_prefix_caching=False)
    before, (failure,), after = run(engine, good, bad, good)
    assert isinstance(failure, Failed)
    assert message in failure.message
    assert_same(before, answer)
    assert_same(after, answer)


def with_little_memory(engine, monkeypatch, most_tokens):
    decoder = engine.runner.model.decoder
    forward = decoder.forward

    def forward_or_fail(hidden, *rest):
        if len(hidden) > most_tokens:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return forward(hidden, *rest)

    monkeypatch.setattr(decoder, "forward", forward_or_fail)
    return engine


def test_a_step_that_runs_out_of_memory_is_made_smaller_and_changes_no_answer(
    tiny_vision, oracle, monkeypatch
):
    answer = oracle.chat([user(noise(0), "the quick fox")], 12, ignore_eos=True)
    submit = submit_with(noise(0), answer.prompt, tiny_vision)
    engine = engine_for(tiny_vision, max_num_batched_tokens=1000, enable_prefix_caching=False)
    for events in run(with_little_memory(engine, monkeypatch, 5), *[submit] * 7):
        assert_same(events, answer)
    ((failure,),) = run(with_little_memory(engine, monkeypatch, 0), submit)
    assert "out of memory" in failure.message
    monkeypatch.undo()
    assert_same(run(engine, submit)[0], answer)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_that_is_full_fails_requests_and_serves_again_afterwards(tiny_vision, oracle):
    answer = oracle.chat([user("the quick fox")], 12, ignore_eos=True)
    engine, submit = engine_for(tiny_vision, device="cuda"), Submit(tokens=answer.prompt, sampling=GREEDY)
    torch.cuda.set_per_process_memory_fraction(0.0)
    filler = []
    try:
        with contextlib.suppress(torch.OutOfMemoryError):
            while True:  # what the allocator has reserved already
                filler.append(torch.empty(512, dtype=torch.uint8, device="cuda"))
        ((failure,),) = run(engine, submit)
    finally:
        filler.clear()
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "out of memory" in failure.message
    assert_same(run(engine, submit)[0], answer)


def test_an_error_that_leaves_the_device_unusable_ends_the_engine(tiny_vision, monkeypatch):
    def lost(device):
        raise RuntimeError("an illegal memory access was encountered")

    monkeypatch.setattr("foveal_engine.worker.runner.check_device", lost)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        run(engine_for(tiny_vision), Submit(tokens=[10**6], sampling=GREEDY))


@on_each_path
def test_progress_is_counted_layer_by_layer_in_the_encoder_and_the_decoder(tiny_vision, impl):
    engine, one = engine_for(tiny_vision, model_impl=impl), replace(GREEDY, max_tokens=1)
    run(engine, Submit(tokens=[2], sampling=one))
    assert engine.runner.layers == 2
    run(engine, replace(with_one_unit((3, TILE, TILE), std=1.0), sampling=one))
    assert engine.runner.layers >= 2 + 3 + 2


WARM_THEN_FORK = """
import os, sys, torch
from foveal_engine.core import serve
from foveal_engine.startup import warm_up
from foveal_shared.config import EngineConfig

warm_up(EngineConfig(model=sys.argv[1], model_impl="transformers"))
if os.fork() == 0:
    print(torch.cuda._is_in_bad_fork(), "transformers.models.llama.modeling_llama" in sys.modules, flush=True)
    os._exit(0)
print(len(os.listdir("/proc/self/task")), os.wait()[1])
"""


def test_the_spare_starts_neither_cuda_nor_threads_which_a_fork_would_lose(tiny_vision):
    command = [sys.executable, "-c", WARM_THEN_FORK, tiny_vision]
    printed = subprocess.check_output(command, env=os.environ | ENGINE_ENVIRONMENT, text=True)
    assert printed.split() == ["False", "True", "1", "0"]


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5_moe", "gemma4"])
def test_past_the_last_keys_and_values_only_a_prompts_last_row_is_computed(tiny, name):
    tokens = list(range(50, 100))
    answer = Oracle(tiny(name)).generate({"input_ids": torch.tensor([tokens])}, 2, ignore_eos=True)
    engine, seen = engine_for(tiny(name), kv_cache_mb=16), []
    decoder = engine.runner.model.decoder
    decoder._layers[:] = [
        lambda hidden, context, index=index, layer=layer: (
            seen.append((index, len(hidden))),
            layer(hidden, context),
        )
        for index, layer in enumerate(decoder._layers)
    ]
    assert_same(*run(engine, Submit(tokens=tokens, sampling=replace(GREEDY, max_tokens=2))), answer)
    rows = [sum(count for index, count in seen if index == layer) for layer in range(len(decoder._layers))]
    skipping = 1 + getattr(engine.runner.model.text, "num_kv_shared_layers", 0)
    assert rows == [51] * (len(rows) - skipping) + [2] * skipping
    assert (skipping > 1) == (name == "gemma4")
