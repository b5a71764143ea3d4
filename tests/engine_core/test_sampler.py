from collections import Counter

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from foveal_engine.scheduler.batch import Draw
from foveal_engine.worker.sampler import adjust, sample, truncate
from foveal_shared.sampling import SamplingParams


def draw(prompt=(0,), generated=(), choice=0, **params):
    return Draw(SamplingParams(**params), choice, [*prompt, *generated], len(prompt))


def sample_one(row, draw):
    return sample(row[None], [draw])[0]


@given(
    st.integers(0, 1000),
    st.sampled_from([0, 1, 5, 500]),
    st.sampled_from([1e-9, 0.3, 0.9, 0.999, 1]),
    st.sampled_from([0, 0.05, 1]),
)
def test_top_k_top_p_and_min_p_keep_the_tokens_that_transformers_keeps(seed, top_k, top_p, min_p):
    scores = torch.randn(200, generator=torch.Generator().manual_seed(seed)) * 3
    warpers = [transformers.TopKLogitsWarper(top_k)] if top_k else []
    warpers += [transformers.TopPLogitsWarper(top_p), transformers.MinPLogitsWarper(min_p)]
    expected = transformers.LogitsProcessorList(warpers)(torch.zeros(1, 1), scores[None])[0]
    assert torch.equal(truncate(scores, SamplingParams(top_k=top_k, top_p=top_p, min_p=min_p)), expected)


def test_the_repetition_penalty_is_that_of_transformers():
    logits = torch.tensor([2.0, -2.0, 1.0, -1.0, 3.0])
    expected = transformers.RepetitionPenaltyLogitsProcessor(1.5)(torch.tensor([[0, 1, 3, 3]]), logits[None])[
        0
    ]
    assert torch.equal(adjust(logits, draw([0, 1], [3, 3], repetition_penalty=1.5)), expected)


def test_presence_and_frequency_penalties_follow_openais_formula_over_generated_tokens():
    scores = adjust(torch.zeros(4), draw([0], [1, 2, 2], presence_penalty=0.5, frequency_penalty=0.25))
    assert scores.tolist() == [0, -0.75, -1, 0]


def test_a_stop_token_is_ruled_out_until_min_tokens():
    logits, params = torch.tensor([0.0, 9.0]), {"temperature": 0, "min_tokens": 2, "stop_token_ids": (1,)}
    tokens = [sample_one(logits, draw(generated=[0] * count, **params)).token for count in range(3)]
    assert tokens == [0, 0, 1]


@pytest.mark.parametrize("varied", ["seed", "choice", "position"])
def test_draws_follow_the_softmax_over_seeds_choices_and_positions(varied):
    logits, trials = torch.tensor([2.0, 1.0, 0.0, -1.0]), 2000
    where = {"seed": lambda n: {"seed": n}, "choice": lambda n: {"choice": n}}
    where["position"] = lambda n: {"generated": [0] * n}
    counts = Counter(
        sample_one(logits, draw(temperature=2.0, **where[varied](n))).token for n in range(trials)
    )
    for token, probability in enumerate((logits / 2).softmax(0).tolist()):
        deviation = (probability * (1 - probability) / trials) ** 0.5
        assert counts[token] / trials == pytest.approx(probability, abs=4 * deviation)


def test_a_rounding_error_in_the_logits_does_not_change_a_seeded_draw():
    torch.manual_seed(0)
    logits = torch.randn(50_000)
    moved = logits + torch.randn(50_000) * 1e-5
    assert all(sample_one(logits, draw(seed=n)) == sample_one(moved, draw(seed=n)) for n in range(100))


def test_logprobs_are_the_models_own_whatever_is_sampled():
    logits = torch.tensor([0.0, 1.0, 2.0])
    chosen = sample_one(logits, draw(temperature=0.1, logit_bias={0: 100}, logprobs=2))
    expected = logits.log_softmax(0).tolist()
    assert (chosen.token, chosen.logprobs.chosen) == (0, expected[0])
    assert chosen.logprobs.top == [(2, expected[2]), (1, expected[1])]


def test_a_row_is_sampled_in_a_batch_as_it_is_alone():
    torch.manual_seed(0)
    draws = [
        draw(temperature=0),
        draw(temperature=0, logprobs=0),
        draw(seed=1, top_p=0.9, logprobs=3),
        draw(temperature=0, logit_bias={7: 100}),
        draw(seed=2),
        draw(temperature=0, logprobs=2),
    ]
    logits = torch.randn(len(draws), 500)
    before = logits.clone()
    together = sample(logits, draws)
    assert together == [sample_one(row, own) for row, own in zip(logits, draws, strict=True)]
    assert [together[row].token for row in (0, 3, 5)] == [logits[0].argmax(), 7, logits[5].argmax()]
    assert torch.equal(logits, before)


@pytest.mark.parametrize(
    "params",
    [{"repetition_penalty": 2}, {"presence_penalty": 1}, {"frequency_penalty": 1}, {"logit_bias": {1: -1}}],
    ids=str,
)
def test_greedy_sampling_heeds_penalties_and_biases(params):
    logits = torch.tensor([0.0, 2.0, 1.5])
    assert sample_one(logits, draw(generated=[1], temperature=0, **params)).token == 2


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("params", [{"temperature": 0}, {"top_k": 2, "top_p": 0.5, "logprobs": 1}], ids=str)
def test_a_row_that_is_not_finite_gets_no_sample_and_spoils_no_other(bad, params):
    logits = torch.tensor([[0.0, bad, 1.0], [0.0, 1.0, 2.0]])
    spoilt, sound = sample(logits, [draw(**params)] * 2)
    assert spoilt is None
    assert sound == sample_one(logits[1], draw(**params))
    assert sound.token == 2
