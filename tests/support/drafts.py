"""Requests for the tests of speculation, and what their answers say of drafts."""

from foveal_shared.config import SpeculativeConfig
from foveal_shared.messages import Submit
from foveal_shared.sampling import SamplingParams

OFF = SpeculativeConfig(num_speculative_tokens=0)
SAMPLINGS = {
    "greedy": {"temperature": 0},
    "sampled": {"temperature": 1.2, "top_p": 0.9, "top_k": 30},
    "penalised": {"temperature": 0.7, "frequency_penalty": 1.5, "repetition_penalty": 1.3, "min_tokens": 20},
}


def edited(tokens):
    """With one token changed, one left out and one added."""
    return (*tokens[:9], tokens[9] + 1, *tokens[10:21], *tokens[22:30], 7, *tokens[30:])


def text(length=13, max_tokens=40, **sampling):
    params = SamplingParams(**{"seed": 5, "max_tokens": max_tokens, "logprobs": 3} | sampling)
    return Submit(tokens=[50 + (length + 7 * n) % 200 for n in range(length)], sampling=params)


def tokens_of(events):
    return [event.token for event in events]


def counts_of(events):
    counts = [event.drafts for event in events if event.drafts]
    return sum(each.accepted for each in counts), sum(each.rejected for each in counts)
