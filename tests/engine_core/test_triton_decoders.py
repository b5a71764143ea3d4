"""Whole decoders with states, experts or shared keys against transformers, through Triton and graphs."""

import pytest
import torch
from msgspec.structs import replace
from torch.nn.functional import linear

from foveal_engine.kernels.cuda import experts, rows, states
from foveal_engine.layers import builder
from foveal_engine.worker.options import RunnerOptions
from foveal_shared.messages import Submit
from tests.support.engines import GREEDY, assert_same, run, submit_with
from tests.support.kernels import Capturable, graphs_on_the_cpu, needs_cuda
from tests.support.loops import answers, engine_for, spy
from tests.support.oracle import Oracle
from tests.support.pictures import noise, user

NAMES = ["qwen3_5", "qwen3_5_moe", "qwen3_vl_moe", "gemma4", "gemma4_moe", "lfm2_vl", "glm_ocr"]
QUICK = ["lfm2_vl"]
GRAPHS = RunnerOptions(triton_attention=True, graph_rows=4, graph_tokens=32, schedule_ahead=True)
SETTINGS = {"kv_cache_mb": 16, "max_num_batched_tokens": 40}


@pytest.fixture
def replays(monkeypatch):
    monkeypatch.setattr(builder, "load_kernel", lambda: None)
    monkeypatch.setattr(builder, "_fuses", lambda placement: True)
    # The interpreter's time goes by the count of programs, and one row's product has one for each result.
    monkeypatch.setattr(states, "_COLUMNS", 32)
    monkeypatch.setattr(states, "_FEW_COLUMNS", 32)
    monkeypatch.setattr(
        rows, "multiply_one", lambda x, weight, addend, out: out.copy_(linear(x, weight, addend))
    )
    with graphs_on_the_cpu() as sizes:
        yield sizes


def requests(folder, lengths, tokens):
    """Requests, and transformers' answers. Each prompt begins as the longest does."""
    oracle, longest = Oracle(folder), torch.randint(50, 300, (1, 200), generator=torch.manual_seed(0))
    expected = [oracle.generate({"input_ids": longest[:, :n]}, tokens, ignore_eos=True) for n in lengths]
    sampling = replace(GREEDY, max_tokens=tokens)
    return [Submit(tokens=answer.prompt, sampling=sampling) for answer in expected], expected


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.long) for name in NAMES]
)
async def test_a_decoder_gives_transformers_answers_in_chunks_in_padded_graphs_and_after_a_hit(
    tiny, replays, monkeypatch, caplog, name
):
    submits, expected = requests(tiny(name), (2, 5, 49), 4)
    engine = engine_for(tiny(name), GRAPHS, **SETTINGS)
    for events, answer in zip(run(engine, *submits), expected, strict=True):
        assert_same(events, answer)
    assert {4, 32} <= set(replays)
    assert "will be slower" not in caplog.text

    passes, relays = spy(monkeypatch, engine.runner._pass, "run"), spy(monkeypatch, engine.runner, "relay")
    got, _ = await answers(engine, {"again": submits[2]})
    assert got == {"again": expected[2].tokens}
    assert passes[0][0][0].start >= 32
    assert relays


def test_padding_rows_write_to_no_state_slot_that_the_scheduler_lends(tiny, replays, monkeypatch):
    monkeypatch.setattr("foveal_engine.kernels.cuda.check.compare_attention", lambda *given: None)
    engine = engine_for(tiny("lfm2_vl"), GRAPHS, **SETTINGS)
    slots = engine.runner.cache.states.fill_(torch.nan)
    replays.clear()  # those of the start's own request
    passes = spy(monkeypatch, engine.runner._pass, "run")
    run(engine, *(Submit(tokens=[50 + n], sampling=replace(GREEDY, max_tokens=1)) for n in range(3)))
    assert replays == [4]
    saved = sorted(slot for chunk in passes[0][0] for _, slot in chunk.saves)
    assert slots.isfinite().any(1).nonzero().flatten().tolist() == [*saved, engine.ready.state_slots]


@pytest.mark.long
def test_a_pictures_rows_see_one_another_only_in_gemma_4s_sliding_layers(tiny, replays, monkeypatch, caplog):
    monkeypatch.setattr(builder, "_fuses", lambda placement: False)  # the tower would take minutes
    folder, picture = tiny("gemma4_moe"), noise(1, 70, 40)
    answer = Oracle(folder).chat([user(picture, "describe")], 2, ignore_eos=True)
    submit = replace(submit_with(picture, answer.prompt, folder), sampling=replace(GREEDY, max_tokens=2))
    assert_same(run(engine_for(folder, RunnerOptions(triton_attention=True), **SETTINGS), submit)[0], answer)
    assert "will be slower" not in caplog.text


@pytest.mark.long
def test_a_graph_takes_a_pictures_three_axes_and_its_deep_rows(tiny, replays, caplog):
    folder, picture = tiny("qwen3_vl"), noise(1, 70, 40)
    answer = Oracle(folder).chat([user(picture, "describe")], 2, ignore_eos=True)
    submit = replace(submit_with(picture, answer.prompt, folder), sampling=replace(GREEDY, max_tokens=2))
    engine = engine_for(folder, GRAPHS, kv_cache_mb=16, max_num_batched_tokens=16)
    assert_same(run(engine, submit)[0], answer)
    assert replays.count(16) > len(answer.prompt) // 16
    assert "will be slower" not in caplog.text


def test_with_a_wrong_kernel_for_experts_torch_serves_and_no_graph_is_captured(
    tiny, replays, monkeypatch, caplog
):
    monkeypatch.setattr("foveal_engine.kernels.cuda.check.compare_attention", lambda *given: None)
    monkeypatch.setattr(experts, "mix", lambda x, *rest: x)
    (submit,), (answer,) = requests(tiny("qwen3_vl_moe"), (5,), 3)
    assert_same(run(engine_for(tiny("qwen3_vl_moe"), GRAPHS, **SETTINGS), submit)[0], answer)
    assert "the sum of experts differs" in caplog.text
    assert not replays


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x[0].item(),
        lambda x: bool(x[0]),
        torch.unique,
        lambda x: x[x > 0],
        lambda x: torch.tensor([1]),
    ],
)
def test_the_stand_in_for_a_capture_refuses_what_a_graph_cannot_record(read):
    with torch.inference_mode(), Capturable(), pytest.raises(RuntimeError, match="cannot record"):
        read(torch.ones(2))


@needs_cuda
@pytest.mark.parametrize("name", NAMES)
async def test_on_a_gpu_a_decoder_replays_graphs_and_gives_transformers_answers(
    tiny, monkeypatch, caplog, name
):
    submits, expected = requests(tiny(name), (1, 17, 150), 24)
    engine = engine_for(tiny(name), None, device="cuda", **SETTINGS)
    replayed = spy(monkeypatch, torch.cuda.CUDAGraph, "replay")
    for events, answer in zip(run(engine, *submits), expected, strict=True):
        assert_same(events, answer)
    got, _ = await answers(engine, {str(n): submit for n, submit in enumerate(submits)})
    assert got == {str(n): answer.tokens for n, answer in enumerate(expected)}
    assert len(replayed) > 20
    assert "will be slower" not in caplog.text


@needs_cuda
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", NAMES)
def test_on_a_gpu_launching_a_step_at_16_bits_never_waits(tiny, caplog, name, dtype):
    engine = engine_for(tiny(name), None, device="cuda", dtype=dtype, **SETTINGS)
    for number, submit in enumerate(requests(tiny(name), (1, 17, 150), 4)[0]):
        engine.scheduler.add(str(number), submit)
    while batch := engine.scheduler.schedule():
        torch.cuda.set_sync_debug_mode("error")
        try:
            step = engine.runner.launch(batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert step.outputs
        engine.scheduler.complete(batch, result := engine.runner.finish(step))
        assert not result.failed_requests
    assert "will be slower" not in caplog.text
