"""A draft model and an MTP head guess what transformers guesses, and change no token."""

import pytest
import torch
from msgspec.structs import replace

from foveal_engine.scheduler.drafts import Drafter
from foveal_engine.scheduler.request import Request
from foveal_engine.scheduler.speculation import Speculation
from foveal_engine.worker import drafting
from foveal_engine.worker.options import RunnerOptions
from foveal_shared.config import SpeculativeConfig
from tests.support import loops
from tests.support.checkpoints import save_text_model
from tests.support.drafts import OFF, SAMPLINGS, counts_of, edited, text, tokens_of
from tests.support.engines import GREEDY, assert_same, engine_for, run, submit_with
from tests.support.kernels import graphs_on_the_cpu, on_each_device
from tests.support.mtp import WithHead
from tests.support.oracle import Oracle
from tests.support.pictures import noise, user

MTP = SpeculativeConfig(method="mtp", num_speculative_tokens=3)


@pytest.fixture
def always(monkeypatch):
    """A model drafts in every step that lookups leave to it, however slow or wrong it is."""
    monkeypatch.setattr("foveal_engine.startup.choose_speculation", eager)
    monkeypatch.setattr(Drafter, "count_model_drafts", lambda *given: None)


def eager(model, drafter, placement, config):
    most = config.num_speculative_tokens
    return Speculation(most, 0.01, 0, drafter and 0.01) if most else None


def drafts_by(folder, count=3):
    return SpeculativeConfig(model=str(folder), num_speculative_tokens=count)


def recorded(engine, monkeypatch):
    """For each step in which the model drafts: the tokens so far, and its guesses."""
    found, fill = [], engine.runner._drafter.fill

    def recording(chunks):
        filled = fill(chunks)
        pairs = zip(chunks, filled, strict=True)
        found.extend((list(c.draw.tokens), drafted.tokens[1:]) for c, drafted in pairs if c.lacks_drafts)
        return filled

    monkeypatch.setattr(engine.runner._drafter, "fill", recording)
    return found


@torch.no_grad()
def greedy_after(model, tokens, count):
    tokens = list(tokens)
    for _ in range(count):
        tokens.append(int(model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0, -1].argmax()))
    return tokens[-count:]


@on_each_device
@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5", "lfm2_vl", "gemma4"])
def test_a_model_that_drafts_for_itself_is_never_wrong_in_any_stream(tiny, name, device, always, monkeypatch):
    monkeypatch.setattr(Drafter, "guesses", lambda self: (iter(()), False))
    submits = [text(9 + n, **sampling) for n, sampling in enumerate(SAMPLINGS.values())]
    settings = {"device": device, "kv_cache_mb": 16}
    expected = run(engine_for(tiny(name), speculative_config=OFF, **settings), *submits)
    answers = run(engine_for(tiny(name), speculative_config=drafts_by(tiny(name)), **settings), *submits)
    assert list(map(tokens_of, answers)) == list(map(tokens_of, expected))
    assert all(accepted > 25 and not rejected for accepted, rejected in map(counts_of, answers))


@pytest.mark.parametrize("draft", ["qwen3_5", "qwen3_vl"])
def test_a_draft_model_reads_the_text_after_the_picture_and_the_answer_is_transformers(
    tiny, draft, always, monkeypatch
):
    folder, picture = tiny("qwen2_5_vl"), noise(1, 70, 40)
    answer = Oracle(folder).chat([user(picture, "describe")], 30, ignore_eos=True)
    submit = replace(submit_with(picture, answer.prompt, folder), sampling=replace(GREEDY, max_tokens=30))
    engine = engine_for(folder, speculative_config=drafts_by(tiny(draft)))
    steps, model = recorded(engine, monkeypatch), Oracle(tiny(draft)).model
    (events,) = run(engine, replace(submit, prediction=tuple(answer.tokens[10:20])))
    assert_same(events, answer)
    assert len(steps) > 10
    for tokens, guesses in steps[::3]:
        assert guesses == greedy_after(model, tokens[submit.spans[-1].end :], len(guesses))


@on_each_device
@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe", "glm_ocr"])
def test_an_mtp_head_guesses_as_transformers_modules_do(tiny, name, device, tmp_path, always, monkeypatch):
    oracle, submit = WithHead(tiny(name), tmp_path / "model"), text(30, 30, temperature=0)
    settings = {"device": device, "kv_cache_mb": 16}
    (expected,) = run(engine_for(tiny(name), speculative_config=OFF, **settings), submit)
    engine = engine_for(oracle.folder, speculative_config=MTP, **settings)
    steps = recorded(engine, monkeypatch)
    (events,) = run(engine, replace(submit, prediction=tuple(tokens_of(expected)[5:18])))
    assert tokens_of(events) == tokens_of(expected)
    assert min(*counts_of(events), len(steps)) > 5
    for tokens, guesses in steps[::2]:
        assert guesses == oracle.guesses(tokens, len(guesses))


@pytest.mark.parametrize("source", ["model", "head"])
async def test_more_streams_than_regions_full_regions_and_steps_ahead_change_no_token(
    tiny, source, tmp_path, always, monkeypatch
):
    monkeypatch.setattr(drafting, "_REGION_TOKENS", 32)
    monkeypatch.setattr(drafting, "_FIRST_TOKENS", 12)
    folder = WithHead(tiny("qwen3_5"), tmp_path / "model").folder
    submits = {str(n): text(5 + 3 * n, 6 + 6 * n, temperature=n % 2) for n in range(11)}
    plain = loops.engine_for(folder, RunnerOptions(), speculative_config=OFF, kv_cache_mb=32)
    config = MTP if source == "head" else drafts_by(folder)
    engine = loops.engine_for(
        folder, RunnerOptions(schedule_ahead=True), speculative_config=config, kv_cache_mb=32
    )
    steps = recorded(engine, monkeypatch)
    assert (await loops.answers(engine, submits))[0] == (await loops.answers(plain, submits))[0]
    assert sum(bool(guesses) for _, guesses in steps) > 50


@pytest.mark.long
@pytest.mark.parametrize("source", ["model", "head"])
def test_a_model_s_drafts_pass_through_graphs(tiny, source, tmp_path, always, monkeypatch):
    oracle, submit = WithHead(tiny("glm_ocr"), tmp_path / "model"), text(3, 5, temperature=0)
    (expected,) = run(engine_for(oracle.folder, speculative_config=OFF), submit)
    monkeypatch.setattr("foveal_engine.layers.builder.load_kernel", lambda: None)
    with graphs_on_the_cpu() as replays:
        options = RunnerOptions(triton_attention=True, graph_rows=1, graph_tokens=16)
        config = MTP if source == "head" else drafts_by(oracle.folder)
        engine = loops.engine_for(oracle.folder, options, speculative_config=config)
        replays.clear()
        steps, (events,) = recorded(engine, monkeypatch), run(engine, submit)
    assert tokens_of(events) == tokens_of(expected)
    assert len(replays) > sum(len(guesses) for _, guesses in steps) > 2
    for tokens, guesses in steps:
        oracle_s = oracle.guesses if source == "head" else lambda *given: greedy_after(oracle.model, *given)
        assert guesses == oracle_s(tokens, len(guesses))


def test_drafts_end_before_a_stop_token(tiny_vision, always):
    engine = engine_for(tiny_vision, speculative_config=drafts_by(tiny_vision, 15))
    answer = tokens_of(run(engine, text(temperature=1))[0])
    end = next(place for place in range(6, 15) if answer[place] not in answer[:place])
    (events,) = run(engine, text(temperature=1, stop_token_ids=(answer[end],)))
    assert (tokens_of(events), events[-1].finish_reason) == (answer[: end + 1], "stop")
    assert counts_of(events) == (end - 1, 0)


def test_a_draft_model_that_fails_fails_no_request(tiny_vision, always, monkeypatch):
    engine, submit = engine_for(tiny_vision, speculative_config=drafts_by(tiny_vision)), text(temperature=1)
    (expected,) = run(engine, submit)
    calls = loops.spy(monkeypatch, drafting, "sample", lambda *given: 1 / (len(calls) % 5))
    assert tokens_of(run(engine, submit)[0]) == tokens_of(expected)
    assert len(calls) > 10


@pytest.mark.parametrize("sizes", [(300, 700), (700, 300)])
def test_the_two_vocabularies_may_differ_in_size(tmp_path, sizes, always):
    folders = [save_text_model(tmp_path / str(size), padded_to=size) for size in sizes]
    submit = text(temperature=1, logit_bias={sizes[0] - 1: 8})
    (expected,) = run(engine_for(folders[0], speculative_config=OFF), submit)
    (events,) = run(engine_for(folders[0], speculative_config=drafts_by(folders[1])), submit)
    assert tokens_of(events) == tokens_of(expected)
    assert sizes[0] - 1 in tokens_of(events)
    assert sum(counts_of(events)) > 20


def test_a_model_drafts_while_it_pays_and_is_tried_again_in_a_long_answer():
    def drafts(streams=1, draft_time=0.3):
        planned = Speculation(15, 0.2, 0, draft_time).plan([request] * streams, 256)
        return len(planned[request].tokens) if planned else 0

    request = Request("", text(1, 500), 0)
    request.tokens.append(300)
    at_first = drafts()
    assert (
        drafts(draft_time=0.8) == drafts(streams=9, draft_time=0.01) == 0 < at_first < drafts(draft_time=0.02)
    )
    request.drafter.count_model_drafts(30, 30)
    assert drafts() > at_first
    for _ in range(40):
        request.drafter.count_model_drafts(0, 2)
    assert drafts() == 0
    request.tokens += range(301, 428)
    assert drafts() == at_first


@pytest.mark.parametrize(
    ("name", "settings", "said"),
    [
        ("qwen3_5", {}, "its weights are not in the checkpoint's files"),
        ("qwen3_vl", {}, "a qwen3_vl_text decoder has none here; these do: glm_ocr_text, qwen3_5_text"),
        ("glm_ocr", {"model_impl": "transformers"}, "it runs only on the tuned path"),
    ],
)
def test_a_head_that_cannot_run_stops_the_start_and_says_why(tiny, name, settings, said):
    with pytest.raises(ValueError, match=f"--speculative-config: cannot use the MTP head: {said}"):
        engine_for(tiny(name), speculative_config=MTP, **settings)


def test_lookups_come_before_a_model_where_they_are_likelier(tiny_vision):
    plain, submit = engine_for(tiny_vision, speculative_config=OFF), text(temperature=1)
    answer = tokens_of(run(plain, submit)[0])
    request = Request("", replace(submit, generated=tuple(answer[:8]), prediction=edited(answer)), 0)
    assert Speculation(15, 0.2, 0, 0.3).plan([request], 256)[request].are_predicted
