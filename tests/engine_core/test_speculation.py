"""Drafts: which are guessed, how many a step takes, and that they change no token."""

from itertools import islice

import pytest
import torch
from msgspec.structs import replace

from foveal_engine.scheduler.drafts import Drafter
from foveal_engine.scheduler.request import Request
from foveal_engine.scheduler.speculation import Speculation
from foveal_engine.worker import verifying
from foveal_engine.worker.options import RunnerOptions
from foveal_shared.messages import Failed
from tests.support import loops
from tests.support.drafts import OFF, SAMPLINGS, counts_of, edited, text, tokens_of
from tests.support.engines import GREEDY, assert_same, engine_for, run, submit_with
from tests.support.kernels import graphs_on_the_cpu, on_each_device
from tests.support.oracle import Oracle
from tests.support.pictures import noise, user


def guessed(prompt, answer, prediction=(), count=4):
    guesses, _ = Drafter([*prompt, *answer], len(prompt), prediction).guesses()
    return [guess.token for guess in islice(guesses, count)]


def test_a_guess_continues_the_longest_match_in_the_prompt_or_the_answer():
    assert guessed([1, 2, 3, 4, 5, 6, 9, 3, 4, 7], [1, 2, 3, 4]) == [5, 6, 9, 3]
    assert guessed([9], [1, 2, 3, 1, 2], count=5) == [3, 1, 2, 3, 1]
    assert guessed([1, 2, 3], [4, 2]) == guessed([1], [2, 3]) == []
    assert guessed([0xD800, 0xDC00, 262_143], [0xD800, 0xDC00], count=1) == [262_143]


def test_a_prediction_is_followed_from_its_start_and_found_again_further_on():
    original = [*range(10, 22), 5, 30, 31, 32, 5, 40]
    assert guessed([1], [10], original) == [11, 12, 13, 14]
    assert guessed([1], [10, 99, 13], original) == [14, 15, 16, 17]
    assert guessed([1], [*range(10, 22), 99, 5], [5, 6, *original]) == [30, 31, 32, 5]
    assert guessed([1], original, original) == []


def drafts_of(answer, prediction, streams=1, speculation=None, budget=256, **sampling):
    submit = replace(text(1, **{"max_tokens": 500} | sampling), generated=answer, prediction=prediction)
    requests = [Request("", submit, n) for n in range(streams)]
    return [len(d.tokens) for d in (speculation or Speculation(15, 0.2)).plan(requests, budget).values()]


def test_drafts_grow_with_what_is_accepted_and_shrink_with_the_load():
    right = tuple(range(300, 400))
    (at_first,), (later,) = drafts_of(right[:1], right), drafts_of(right[:60], right)
    assert 0 < at_first < 4 < 8 < later
    misled = tuple(token for first in right[:60:2] for token in (first, 7))
    assert drafts_of((*misled, right[60]), right) == []
    assert 0 < max(drafts_of(right[:12], right, streams=6)) < drafts_of(right[:12], right)[0]
    assert drafts_of(right[:5], right, streams=16) == drafts_of(right[:60], right, streams=17) == []
    assert drafts_of(right[:1], right, speculation=Speculation(15, 0.02, extra_time=1.5)) == []


def test_drafts_end_before_a_stop_token_the_last_token_and_the_budget():
    right = tuple(range(300, 400))
    assert drafts_of(right[:60], right, stop_token_ids=(362,)) == [2]
    assert drafts_of(right[:60], right, max_tokens=64) == [3]
    assert drafts_of(right[:60], right, budget=5) == [4]


@on_each_device
@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5", "lfm2_vl", "gemma4"])
def test_with_an_edited_prediction_an_answer_about_a_picture_is_transformers(tiny, name, device):
    folder, picture = tiny(name), noise(1, 70, 40)
    answer = Oracle(folder).chat([user(picture, "describe")], 50, ignore_eos=True)
    submit = replace(submit_with(picture, answer.prompt, folder), sampling=replace(GREEDY, max_tokens=50))
    engine = engine_for(folder, device=device, kv_cache_mb=16, max_num_batched_tokens=64)
    (events,) = run(engine, replace(submit, prediction=edited(answer.tokens)))
    assert_same(events, answer)
    accepted, rejected = counts_of(events)
    assert accepted > 15
    assert rejected > 0

    # What the drafts left in the caches serves a prompt that goes on from the answer.
    going_on = replace(
        submit, tokens=answer.prompt + answer.tokens[:49], sampling=replace(GREEDY, max_tokens=1)
    )
    (events,) = run(engine, going_on)
    assert_same(events, type(answer)([], answer.tokens[49:], "", answer.logits[49:]))
    assert events[0].cached_tokens > len(answer.prompt) + 16


@pytest.mark.parametrize("settings", [{}, {"dtype": "bfloat16"}, {"quantization": "int4"}], ids=str)
@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5"])
def test_in_native_layers_drafts_change_no_bit_of_a_log_probability(tiny, name, settings, monkeypatch):
    for module in ("builder", "linear"):
        monkeypatch.setattr(f"foveal_engine.layers.{module}.cpu_has_amx", lambda: False)
    settings |= {"kv_cache_mb": 16, "enable_prefix_caching": False}
    plain, drafting = (
        engine_for(tiny(name), speculative_config=OFF, **settings),
        engine_for(tiny(name), **settings),
    )
    for sampling in SAMPLINGS.values():
        (expected,) = run(plain, submit := text(**sampling))
        (events,) = run(drafting, replace(submit, prediction=edited(tokens_of(expected))))
        assert [(e.token, e.logprobs) for e in events] == [(e.token, e.logprobs) for e in expected]
        assert counts_of(expected) == (0, 0) < counts_of(events)


@on_each_device
async def test_streams_with_and_without_drafts_share_steps_and_those_that_are_scheduled_ahead(
    tiny_vision, monkeypatch, device
):
    submits = {name: text(9 + n, **sampling) for n, (name, sampling) in enumerate(SAMPLINGS.items())}
    submits["unpredicted"] = text(20, 90, temperature=2)
    plain = loops.engine_for(tiny_vision, RunnerOptions(), speculative_config=OFF, device=device)
    expected, _ = await loops.answers(plain, submits)
    submits |= {name: replace(submits[name], prediction=edited(expected[name])) for name in SAMPLINGS}
    options = RunnerOptions(schedule_ahead=True) if device == "cpu" else None
    engine = loops.engine_for(tiny_vision, options, device=device)
    passes, relays = (
        loops.spy(monkeypatch, engine.runner._pass, "run"),
        loops.spy(monkeypatch, engine.runner, "relay"),
    )
    assert (await loops.answers(engine, submits))[0] == expected
    assert {chunk.request_id for chunks, *_ in passes for chunk in chunks if chunk.drafts} >= set(SAMPLINGS)
    assert len(relays) > 20


def test_drafts_pass_through_a_graph(tiny_vision):
    (expected,) = run(engine_for(tiny_vision, speculative_config=OFF), submit := text(3, 8, temperature=0))
    with graphs_on_the_cpu() as replays, pytest.MonkeyPatch.context() as patch:
        patch.setattr("foveal_engine.layers.builder.load_kernel", lambda: None)
        engine = loops.engine_for(
            tiny_vision, RunnerOptions(triton_attention=True, graph_rows=1, graph_tokens=16)
        )
        replays.clear()
        (events,) = run(engine, replace(submit, prediction=tuple(tokens_of(expected))))
    assert tokens_of(events) == tokens_of(expected)
    assert 1 < replays.count(16) <= len(replays) < 6


@pytest.mark.parametrize("every", [2, 3, 5])
def test_a_sampler_that_fails_between_two_drafts_leaves_the_penalties_right(tiny_vision, monkeypatch, every):
    engine, submit = engine_for(tiny_vision), text(**SAMPLINGS["penalised"])
    (expected,) = run(engine, submit)
    calls = loops.spy(monkeypatch, verifying, "sample", lambda *given: 1 / (len(calls) % every))
    (events,) = run(engine, replace(submit, prediction=tuple(tokens_of(expected))))
    assert tokens_of(events) == tokens_of(expected)
    assert len(calls) > len(events)


def test_logits_that_are_not_finite_after_a_draft_end_the_answer_where_they_would_have(
    tiny_vision, monkeypatch
):
    engine, submit = engine_for(tiny_vision), text(temperature=0)
    expected, whole_pass = tokens_of(run(engine, submit)[0]), engine.runner._pass.run

    def spoilt_at_30(chunks, tokens=None, **rest):
        outputs, (chunk,) = whole_pass(chunks, tokens, **rest), chunks
        places = torch.arange(chunk.end - 1 - chunk.drafts, chunk.end)[:, None]
        return outputs._replace(logits=outputs.logits.masked_fill(places == 30, torch.nan))

    monkeypatch.setattr(engine.runner._pass, "run", spoilt_at_30)
    ((*events, failure),) = run(engine, replace(submit, prediction=tuple(expected)))
    assert tokens_of(events) == expected[: 31 - len(submit.tokens)]
    assert isinstance(failure, Failed)
    assert "not finite" in failure.message


def test_a_form_goes_on_past_a_value_that_differs():
    assert guessed([1], [5, 6, 7, 100, 8, 9, 20, 5, 6, 7, 101], count=2) == [8, 9]


def test_a_reading_is_found_again_just_after_where_it_left_the_text():
    page = [30, 31, *range(10, 20), 30, 40, 41]
    assert guessed([1], [*range(10, 20), 98, 99, 40], page, count=1) == [41]
    assert guessed([1], [*range(10, 20), 98, 99, 31], [*page, 31, 50], count=1) == [50]


def test_a_guess_is_trusted_by_the_record_of_its_tokens():
    answer = [token for value in range(100, 120) for token in (5, 6, 7, value, 8)]
    guesses, _ = Drafter([1, *answer, 5], 1, ()).guesses()
    _, tag, value = islice(guesses, 3)
    assert tag.chance > 0.9 > 0.2 > value.chance
