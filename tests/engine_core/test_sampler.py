from collections import Counter

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from foveal_engine.scheduler.batch import Draw
from foveal_engine.worker.penalties import adjust
from foveal_engine.worker.sampler import sample, truncate
from foveal_shared.sampling import SamplingParams


def draw(prompt=(0,), generated=(), choice=0, **params):
    return Draw(SamplingParams(**params), choice, [*prompt, *generated], len(prompt))


def sample_one(row, draw):
    return sample(row[None], [draw])[0]


def adjusted(row, draw):
    adjust(scores := row[None].clone(), [draw])
    return scores[0]


rules = st.tuples(
    st.sampled_from([0, 1, 5, 500]),
    st.sampled_from([1e-9, 0.3, 0.9, 0.999, 1]),
    st.sampled_from([0, 0.05, 1]),
)


def kept_by_transformers(scores, top_k, top_p, min_p):
    warpers = [transformers.TopKLogitsWarper(top_k)] if top_k else []
    warpers += [transformers.TopPLogitsWarper(top_p), transformers.MinPLogitsWarper(min_p)]
    return transformers.LogitsProcessorList(warpers)(torch.zeros(1, 1), scores[None])[0].isfinite()


@given(st.integers(0, 1000), st.lists(rules, min_size=1, max_size=4))
def test_top_k_top_p_and_min_p_keep_the_tokens_that_transformers_keeps(seed, rows):
    scores = torch.randn(len(rows), 200, generator=torch.Generator().manual_seed(seed)) * 3
    kept = torch.stack([kept_by_transformers(row, *rule) for row, rule in zip(scores, rows, strict=True)])
    probabilities = scores.softmax(1)
    truncate(probabilities, [SamplingParams(top_k=k, top_p=p, min_p=least) for k, p, least in rows])
    assert torch.equal(probabilities, scores.softmax(1) * kept)


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 0.9), (900, 1), (900, 0.9)])
def test_many_candidates_are_truncated_as_in_transformers(top_k, top_p):
    scores = torch.randn(5000, generator=torch.Generator().manual_seed(0))
    truncate(probabilities := scores.softmax(0)[None], [SamplingParams(top_k=top_k, top_p=top_p)])
    assert torch.equal(probabilities[0] > 0, kept_by_transformers(scores, top_k, top_p, 0))


def test_top_p_counts_the_tokens_that_tie_with_the_last_of_top_k():
    scores = torch.tensor([0.3, 0.2, 0.15, 0.15, 0.15, 0.05]).log()
    truncate(probabilities := scores.softmax(0)[None], [SamplingParams(top_k=3, top_p=0.4)])
    assert (probabilities[0] > 0).tolist() == kept_by_transformers(scores, 3, 0.4, 0).tolist()


def test_the_repetition_penalty_is_that_of_transformers():
    logits = torch.tensor([2.0, -2.0, 1.0, -1.0, 3.0])
    expected = transformers.RepetitionPenaltyLogitsProcessor(1.5)(torch.tensor([[0, 1, 3, 3]]), logits[None])[
        0
    ]
    assert torch.equal(adjusted(logits, draw([0, 1], [3, 3], repetition_penalty=1.5)), expected)


def test_presence_and_frequency_penalties_follow_openais_formula_over_generated_tokens():
    scores = adjusted(torch.zeros(4), draw([0], [1, 2, 2], presence_penalty=0.5, frequency_penalty=0.25))
    assert scores.tolist() == [0, -0.75, -1, 0]


def test_a_stop_token_is_ruled_out_until_min_tokens():
    logits, params = torch.tensor([0.0, 9.0]), {"temperature": 0, "min_tokens": 2, "stop_token_ids": (1,)}
    tokens = [sample_one(logits, draw(generated=[0] * count, **params)).token for count in range(3)]
    assert tokens == [0, 0, 1]


@pytest.mark.parametrize("varied", ["seed", "choice", "position"])
def test_draws_follow_the_softmax_over_seeds_choices_and_positions(varied):
    logits, trials = torch.full((700,), -1000.0), 2000
    logits[[3, 200, 259, 699]] = torch.tensor([2.0, 1.0, 0.0, -1.0])  # in three of the sampler's buckets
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
    assert chosen.logprobs.rank == 3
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
        draw(range(90), range(80, 300), seed=3, top_k=20, top_p=0.8, repetition_penalty=1.3),
        draw(generated=range(250), seed=4, min_p=0.1, presence_penalty=2, temperature=0.7),
        draw(seed=5, min_tokens=2, stop_token_ids=tuple(range(490))),
    ]
    logits = torch.randn(len(draws), 500)
    before = logits.clone()
    together = sample(logits, draws)
    assert together == list(map(sample_one, logits, draws))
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


def test_penalties_count_each_new_token_once_however_often_a_step_is_repeated():
    penalties = {"repetition_penalty": 1.5, "presence_penalty": 0.5, "frequency_penalty": 0.25}
    logits, running = torch.linspace(-2, 2, 8), draw([0, 1], **penalties)
    for token in (1, 5, 5, 7, 0, 5):
        running.tokens.append(token)
        expected = adjusted(logits, draw([0, 1], running.tokens[2:], **penalties))
        assert all(torch.equal(adjusted(logits, running), expected) for _ in range(2))


class Operators(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += 1
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize(
    "defaults",
    [
        {"temperature": 1e-6, "repetition_penalty": 1.05},
        {"temperature": 0.1, "top_k": 1, "top_p": 0.001, "repetition_penalty": 1.05},
        {"temperature": 0.7, "top_k": 20, "top_p": 0.8},
        {"top_k": 64, "top_p": 0.95},
        {"temperature": 0.6, "top_p": 0.9},
    ],
    ids=["Qwen2.5-VL", "Qwen2.5-VL as first published", "Qwen3-VL", "Gemma 3", "Llama 3"],
)
def test_a_step_takes_few_operators_however_many_streams_it_has(defaults):
    def operators(streams):
        logits, draws = torch.randn(streams, 1000), [draw(seed=n, **defaults) for n in range(streams)]
        with Operators() as counted:
            sample(logits, draws)
        return counted.count

    assert 0 < operators(2) == operators(64) < 60
