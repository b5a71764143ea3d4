"""The GPU's options change no answer. They are switched on here on the CPU, behind the engine's loop."""

import re

import pytest
import torch
from msgspec.structs import replace

from foveal.models.download import find_model
from foveal_engine.kernels.cuda.attention import TritonKernels
from foveal_engine.kernels.cuda.copies import Download
from foveal_engine.worker import graphs
from foveal_engine.worker.options import RunnerOptions
from foveal_engine.worker.sampler import Drawing
from foveal_shared.constraints import Grammar, Speech
from foveal_shared.messages import Abort, Pixels, Span, Submit, Unit, Vocabulary
from foveal_shared.sampling import SamplingParams
from tests.support.checkpoints import GEMMA, ROWS, TILE, WHISPER, save_text_model, tiny_tokenizer
from tests.support.kernels import graphs_on_the_cpu, needs_cuda
from tests.support.loops import answers, engine_for, spy

PLAIN, AHEAD, UNITS = RunnerOptions(), RunnerOptions(schedule_ahead=True), RunnerOptions(batch_units=True)
GRAPHS = RunnerOptions(triton_attention=True, graph_rows=4, schedule_ahead=True)


def text(length, max_tokens=40, **sampling):
    params = SamplingParams(**{"temperature": 0, "seed": 0, "max_tokens": max_tokens} | sampling)
    return Submit(tokens=[50 + (length + 7 * n) % 200 for n in range(length)], sampling=params)


def tiles(*shades):
    """A prompt of tiles, each a ramp from its shade on."""
    units = tuple(Unit(bytes([shade]), ROWS) for shade in shades)
    ramps = [memoryview(bytes((shade + n) % 251 for n in range(3 * TILE * TILE))) for shade in shades]
    return replace(
        text(ROWS * len(shades), max_tokens=8),
        units=units,
        spans=tuple(Span(ROWS * n, ROWS, n) for n in range(len(shades))),
        pixels=tuple(
            Pixels(unit, (3, TILE, TILE), (128.0,) * 3, (64.0,) * 3, ramp)
            for unit, ramp in zip(units, ramps, strict=True)
        ),
    )


@pytest.fixture(scope="module")
async def streams(tiny_vision):
    """Requests of every kind, and what the plain engine answers."""
    submits = {
        "greedy": text(5),
        "short": text(15, max_tokens=2),
        "sampled": text(17, temperature=1.5, top_p=0.9, seed=3),
        "penalised": text(9, frequency_penalty=2, repetition_penalty=1.5),
        "photo": tiles(1, 2),
    }
    expected, _ = await answers(engine_for(tiny_vision, PLAIN), submits)
    stop = expected["greedy"][10]
    submits["stops"] = text(5, stop_token_ids=(stop,))
    expected["stops"] = expected["greedy"][: expected["greedy"].index(stop) + 1]
    return submits, expected


@pytest.mark.parametrize(
    ("settings", "preempts"),
    [({}, False), ({"max_num_seqs": 2}, False), ({"kv_cache_mb": 7 / 256}, True)],
    ids=["room for all", "two batch slots", "seven blocks"],
)
async def test_scheduling_ahead_changes_no_answer(tiny_vision, streams, monkeypatch, settings, preempts):
    submits, expected = streams
    engine = engine_for(tiny_vision, AHEAD, **settings)
    relays = spy(monkeypatch, engine.runner, "relay")
    got, stats = await answers(engine, submits)
    assert got == expected
    assert len(relays) > 10
    assert bool(stats.preemptions) == preempts


async def test_requests_may_come_and_go_between_steps_that_are_scheduled_ahead(tiny_vision, streams):
    submits, expected = streams
    first = {"greedy": submits["greedy"], "endless": replace(text(5), sampling=text(5, 2000).sampling)}
    commands = {
        ("greedy", 3): {"sampled": submits["sampled"]},
        ("greedy", 12): {"endless": Abort(), "photo": submits["photo"]},
    }
    got, _ = await answers(engine_for(tiny_vision, AHEAD), first, commands)
    aborted = got.pop("endless")
    assert got == {name: expected[name] for name in ("greedy", "sampled", "photo")}
    assert 12 <= len(aborted) < 2000
    assert aborted[:12] == expected["greedy"][:12]


@pytest.mark.parametrize(("fault", "message"), [("raises", "the decoder failed"), ("nan", "not finite")])
async def test_a_failure_in_a_step_that_was_scheduled_ahead_ends_one_request(
    tiny_vision, streams, monkeypatch, fault, message
):
    submits, expected = streams
    engine = engine_for(tiny_vision, AHEAD)
    run = engine.runner._pass.run

    def faulty(chunks, tokens=None, **rest):
        rows = [row for row, chunk in enumerate(chunks) if (chunk.request_id, chunk.start) == ("sampled", 30)]
        if rows and fault == "raises":
            raise RuntimeError("broken")
        outputs, spoilt = run(chunks, tokens, **rest), torch.tensor(rows, dtype=torch.int64)
        return outputs._replace(logits=outputs.logits.index_fill(0, spoilt, torch.nan))

    monkeypatch.setattr(engine.runner._pass, "run", faulty)
    got, _ = await answers(engine, submits)
    assert message in got["sampled"].pop()
    assert got == expected | {"sampled": expected["sampled"][: 31 - 17]}


async def test_the_next_step_is_launched_before_the_host_waits_for_the_tokens(tiny_vision, monkeypatch):
    engine, order = engine_for(tiny_vision, AHEAD), []
    spy(monkeypatch, engine.runner._pass, "run", lambda chunks, tokens: order.append(chunks[0].start))
    spy(monkeypatch, Download, "wait", lambda download: order.append("wait"))
    await answers(engine, {"a": text(5, 4, temperature=1.0)})
    assert order == [0, "wait", 5, 6, "wait", 7, "wait", "wait"]


async def test_a_sampler_that_fails_between_two_steps_costs_no_token(tiny_vision, streams, monkeypatch):
    submits, expected = streams
    engine = engine_for(tiny_vision, AHEAD)
    calls = spy(monkeypatch, Drawing, "__init__", lambda *given: 1 / (len(calls) % 8 not in (3, 4)))
    got, _ = await answers(engine, {"sampled": submits["sampled"]})
    assert got == {"sampled": expected["sampled"]}
    assert len(calls) > 45


@pytest.mark.parametrize("impl", ["auto", "transformers"])
async def test_like_units_share_a_tuned_pass_and_each_keeps_only_its_own_rows(tiny_vision, monkeypatch, impl):
    submits = {"a": tiles(1, 2, 3), "b": tiles(4, 2)}
    engine = engine_for(tiny_vision, UNITS, model_impl=impl)
    passes = spy(monkeypatch, engine.runner.model.encoder, "run")
    batches = spy(monkeypatch, engine.runner, "launch")
    got, _ = await answers(engine, submits)
    assert got == (await answers(engine_for(tiny_vision, PLAIN), submits))[0]
    assert [len(units) for units, *_ in passes] == ([4] if impl == "auto" else [1] * 4)
    rows = [encode.entry.value for batch, *_ in batches for encode in batch.encodes]
    assert [value.untyped_storage().nbytes() for value in rows] == [value.nbytes for value in rows]


async def test_units_that_pause_between_steps_run_beside_those_that_share_a_pass(tiny_vision):
    submits = {"a": tiles(1, 2, 3), "b": tiles(4, 3, 5), "c": tiles(6)}
    expected, _ = await answers(engine_for(tiny_vision, PLAIN), submits)
    for budget in (7, 40, 90):
        got, _ = await answers(engine_for(tiny_vision, UNITS, max_num_batched_tokens=budget), submits)
        assert got == expected


async def test_a_unit_that_breaks_its_group_fails_alone(tiny_vision, monkeypatch):
    def refuse_shade_9(units, *others):
        if any(pixels.data[0] == 9 for pixels in units):
            raise RuntimeError("broken")

    good = {"before": tiles(1, 2), "after": tiles(3)}
    engine = engine_for(tiny_vision, UNITS)
    passes = spy(monkeypatch, engine.runner.model.encoder, "run", refuse_shade_9)
    got, _ = await answers(engine, {"before": good["before"], "bad": tiles(4, 9), "after": good["after"]})
    assert len(passes[0][0]) == 5
    assert got.pop("bad") == ["the encoder failed: broken"]
    assert got == (await answers(engine_for(tiny_vision, PLAIN), good))[0]


@pytest.fixture(scope="module")
def narrow_model(tmp_path_factory):
    """Few heads keep the interpreter short."""
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    return save_text_model(tmp_path_factory.mktemp("narrow"), **heads)


@pytest.fixture
def replays():
    with graphs_on_the_cpu() as sizes:
        yield sizes


SHORT = {"a": text(29, 6), "b": text(3, 4, temperature=1.0), "c": text(70, 3)}


async def test_padded_graphs_give_the_plain_answers_and_touch_no_requests_block(narrow_model, replays):
    # Every block is in use, so a padding row that wrote to one would change an answer.
    engine = engine_for(narrow_model, GRAPHS, kv_cache_mb=8 * 6 / 1024)
    got, stats = await answers(engine, SHORT)
    assert got == (await answers(engine_for(narrow_model, PLAIN), SHORT))[0]
    assert (replays, stats.preemptions) == ([1, 4, 4, 2, 1, 1], 0)  # the first is the start's trial
    assert engine.runner.layers == 2 * 6


async def test_short_prefills_replay_padded_graphs_and_long_ones_run_without(narrow_model, replays):
    options = RunnerOptions(triton_attention=True, graph_rows=2, graph_tokens=32)
    engine, plain = engine_for(narrow_model, options, max_num_seqs=2), engine_for(narrow_model, PLAIN)
    for submits, sizes in [
        ({"a": text(16, 1)}, [16]),
        ({"a": text(9, 1), "b": text(4, 2), "c": text(20, 1)}, [16, 32]),  # the third joins one that decodes
        ({"a": text(70, 1)}, []),
        ({"a": text(70, 1)}, [16]),  # a hit leaves six tokens, whose context is split
    ]:
        replays.clear()
        assert (await answers(engine, submits))[0] == (await answers(plain, submits))[0]
        assert replays == sizes


async def test_graphs_replay_sliding_layers_as_their_windows_move(tmp_path, replays):
    layers = {
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 16,
    }
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    gemma = save_text_model(tmp_path, **GEMMA | layers | heads)
    submits = {"a": text(61, 7), "b": text(14, 5, temperature=1.0)}
    got, _ = await answers(engine_for(gemma, GRAPHS, max_num_batched_tokens=80), submits)
    assert got == (await answers(engine_for(gemma, PLAIN), submits))[0]
    assert replays == [1, 2, 2, 2, 2, 1, 1]


async def test_a_step_with_more_rows_than_any_graph_runs_without_one(narrow_model, replays):
    engine = engine_for(narrow_model, RunnerOptions(triton_attention=True, graph_rows=1))
    submits = {"a": text(3, 3), "b": text(4, 2)}
    assert (await answers(engine, submits))[0] == (await answers(engine_for(narrow_model, PLAIN), submits))[0]
    assert replays == [1, 1]


@pytest.mark.parametrize(
    ("broken", "warning"), [("capture", "without CUDA graphs"), ("kernels", "without Triton's kernels")]
)
async def test_what_does_not_work_at_start_up_is_left_out_with_a_warning(
    narrow_model, replays, monkeypatch, caplog, broken, warning
):
    if broken == "capture":
        monkeypatch.setattr(graphs.Recorder, "capture", lambda recorder, run: 1 / 0)
    else:
        monkeypatch.setattr(TritonKernels, "attend", lambda kernels, query, *rest: query.flatten(1))
    submits = {"a": text(3, 3)}
    got, _ = await answers(engine_for(narrow_model, GRAPHS), submits)
    assert got == (await answers(engine_for(narrow_model, PLAIN), submits))[0]
    assert warning in caplog.text
    assert not replays


@needs_cuda
async def test_a_gpu_uses_every_technique_and_gives_the_plain_answers(
    tiny_vision, streams, monkeypatch, caplog
):
    submits, _ = streams
    engine = engine_for(tiny_vision, None, device="cuda")
    replayed = spy(monkeypatch, torch.cuda.CUDAGraph, "replay")
    got, _ = await answers(engine, submits)
    assert got == (await answers(engine_for(tiny_vision, PLAIN, device="cuda"), submits))[0]
    assert len(replayed) > 20
    assert "will be slower" not in caplog.text


@needs_cuda
async def test_gemma_3_replays_graphs_on_a_gpu_and_gives_the_plain_answers(tmp_path, monkeypatch, caplog):
    gemma, submits = save_text_model(tmp_path, **GEMMA), {"a": text(133), "b": text(14)}
    replayed = spy(monkeypatch, torch.cuda.CUDAGraph, "replay")
    got, _ = await answers(engine_for(gemma, None, device="cuda"), submits)
    assert got == (await answers(engine_for(gemma, PLAIN, device="cuda"), submits))[0]
    assert len(replayed) > 20
    assert "will be slower" not in caplog.text


@needs_cuda
def test_launching_a_step_never_waits_for_the_gpu(tiny_vision, streams):
    engine = engine_for(tiny_vision, None, device="cuda")
    for name, submit in streams[0].items():
        engine.scheduler.add(name, submit)
    while batch := engine.scheduler.schedule():
        torch.cuda.set_sync_debug_mode("error")
        try:
            step = engine.runner.launch(batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert step.outputs
        assert not step.result.failed_entries
        engine.scheduler.complete(batch, engine.runner.finish(step))


async def test_a_grammar_sees_each_token_in_time_when_steps_are_scheduled_ahead(tiny_vision):
    tokenizer = tiny_tokenizer()
    held = text(9, constraint=Grammar("/(a[0-9]){8}/", "pattern"), stop_token_ids=(1,))
    commands = {
        ("free", 1): {"held": Vocabulary(tokenizer.backend_tokenizer.to_str(), (1,))},
        ("free", 2): {"held": held},
    }
    plain, ahead = [
        (await answers(engine_for(tiny_vision, options), {"free": text(5)}, commands))[0]
        for options in (PLAIN, AHEAD)
    ]
    assert ahead == plain
    assert re.fullmatch("(a[0-9]){8}<end_of_utterance>", tokenizer.decode(ahead["held"]))


async def test_whisper_keeps_its_window_when_steps_are_scheduled_ahead():
    async def heard(options):
        engine = engine_for(find_model(WHISPER), options)
        pixels, rules = (
            engine.runner.model.tower.blank(0),
            Speech(never=(50257,), never_first=(), end=50257, first_timestamp=50364),
        )
        submit = replace(text(3, 20, constraint=rules), tokens=[50258, 50259, 50359], units=(pixels.unit,))
        return (await answers(engine, {"first": replace(submit, pixels=(pixels,)), "second": submit}))[0]

    plain = await heard(PLAIN)
    assert (await heard(AHEAD), len(plain["first"]), plain["second"]) == (plain, 20, plain["first"])
