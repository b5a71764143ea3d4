"""A prompt's log probabilities against transformers, through the scheduler and the runner."""

import pytest
import torch
from msgspec.structs import replace

from foveal_shared.messages import NO_TOKEN, Failed, Submit
from foveal_shared.sampling import SamplingParams
from tests.support.checkpoints import TILE
from tests.support.engines import assert_same, engine_for, run, submit_with, with_one_unit
from tests.support.pictures import noise, user

SCORES = SamplingParams(temperature=0, seed=0, max_tokens=0, prompt_logprobs=3)
PROMPT = [50 + 7 * n % 200 for n in range(100)]


@torch.no_grad()
def assert_scores(event, oracle, **inputs):
    tokens, scores = inputs["input_ids"][0, 1:], event.prompt_logprobs
    expected = oracle.model(**inputs).logits[0, :-1].log_softmax(1)
    chosen, top = expected.gather(1, tokens[:, None]), expected.topk(3)
    torch.testing.assert_close(torch.tensor([[s.chosen] for s in scores]), chosen, atol=1e-4, rtol=1e-5)
    values = torch.tensor([[value for _, value in s.top] for s in scores])
    torch.testing.assert_close(values, top.values, atol=1e-4, rtol=1e-5)
    assert [[token for token, _ in s.top] for s in scores] == top.indices.tolist()
    ranks = torch.tensor([s.rank for s in scores])
    assert ((expected > chosen + 1e-4).sum(1) < ranks).all()
    assert (ranks <= (expected >= chosen - 1e-4).sum(1)).all()


def scored(engine, oracle, *prompts):
    """The cached tokens of each prompt, whose scores must be transformers'."""
    results = run(engine, *(Submit(tokens=prompt, sampling=SCORES) for prompt in prompts))
    for (event,), prompt in zip(results, prompts, strict=True):
        assert (event.token, event.finish_reason) == (NO_TOKEN, "length")
        assert_scores(event, oracle, input_ids=torch.tensor([prompt]))
    return [event.cached_tokens for (event,) in results]


@pytest.mark.parametrize("impl", ["auto", "transformers"])
@pytest.mark.parametrize("budget", [1, 23, 1000])
def test_scores_equal_transformers_however_the_prompts_are_chunked(tiny_vision, oracle, impl, budget):
    engine = engine_for(tiny_vision, model_impl=impl, max_num_batched_tokens=budget)
    scored(engine, oracle, PROMPT, PROMPT[5:7], PROMPT[9:26])


def test_a_prompt_of_one_token_has_no_scores(tiny_vision):
    ((event,),) = run(engine_for(tiny_vision), Submit(tokens=[50], sampling=SCORES))
    assert event.prompt_logprobs == []


def test_a_prefix_hit_serves_as_far_as_its_scores_are_known(tiny_vision, oracle):
    engine = engine_for(tiny_vision)
    run(engine, Submit(tokens=PROMPT, sampling=replace(SCORES, prompt_logprobs=None)))
    run(engine, Submit(tokens=PROMPT, sampling=replace(SCORES, prompt_logprobs=1)))
    assert scored(engine, oracle, PROMPT) == [0]
    # The second parts from the first at a block's first token, which the block before it scores.
    assert scored(engine, oracle, PROMPT, [*PROMPT[:64], 9, 9], [*PROMPT[:65], 9]) == [96, 48, 64]


def test_the_choices_of_a_question_share_its_prefill(tiny_vision, oracle):
    choices = [[*PROMPT, token] for token in (60, 61, 62)]
    assert scored(engine_for(tiny_vision, max_num_batched_tokens=1000), oracle, *choices) == [0, 96, 96]


def test_a_preempted_request_scores_each_token_once(tiny_vision, oracle):
    engine = engine_for(tiny_vision, kv_cache_mb=8 / 256, max_num_batched_tokens=3)
    older = Submit(tokens=[51] * 10, sampling=replace(SCORES, prompt_logprobs=None, max_tokens=40))
    _, (event,) = run(engine, older, Submit(tokens=PROMPT, sampling=SCORES))
    assert_scores(event, oracle, input_ids=torch.tensor([PROMPT]))
    engine.scheduler.report("")
    assert engine.scheduler.take_events()[0].preemptions


def test_an_image_s_prompt_is_scored_and_answered_and_the_image_encoded_once(tiny_vision, oracle):
    messages = [user("Look: ", noise(1, 70, 40), "describe this image")]
    answer, engine = oracle.chat(messages, 12, ignore_eos=True), engine_for(tiny_vision)
    submit = submit_with(noise(1, 70, 40), answer.prompt, tiny_vision)
    run(engine, submit)
    (events,) = run(engine, replace(submit, sampling=replace(submit.sampling, prompt_logprobs=3)))
    assert_scores(events[0], oracle, **oracle.inputs(messages))
    assert_same(events, answer)
    assert events[0].encoded_tokens == 0
    assert not any(event.prompt_logprobs for event in events[1:])


def test_the_logits_that_exist_at_once_do_not_grow_with_the_prompt(tiny_vision, monkeypatch):
    engine, rows = engine_for(tiny_vision, max_num_batched_tokens=4000), []
    logits = engine.runner.model.decoder.logits
    monkeypatch.setattr(engine.runner.model.decoder, "logits", lambda x: rows.append(len(x)) or logits(x))
    run(engine, Submit(tokens=PROMPT * 20, sampling=SCORES))
    assert (sum(rows), max(rows)) == (1999, 64)


def test_scores_that_are_not_finite_fail_their_request(tiny_vision):
    ((failure,),) = run(
        engine_for(tiny_vision), replace(with_one_unit((3, TILE, TILE), 0.0), sampling=SCORES)
    )
    assert isinstance(failure, Failed)
    assert "not finite" in failure.message
