"""Choose a token from logits. Randomness is a function of seed, choice and position, and of nothing else."""

import torch
from torch import Tensor

from foveal_engine.batch import Draw, Sample
from foveal_shared.keys import digest
from foveal_shared.messages import Logprobs
from foveal_shared.sampling import SamplingParams

_GREEDY_BELOW = 1e-5  # dividing by a smaller temperature could overflow


def sample(logits: Tensor, draw: Draw) -> Sample:
    """`logits` is one finite float32 row. It is left as it is."""
    scores = adjust(logits, draw)
    if draw.sampling.temperature >= _GREEDY_BELOW:
        scores = truncate(scores / draw.sampling.temperature, draw.sampling) + _gumbel_noise(scores, draw)
    token = int(scores.argmax())
    if draw.sampling.logprobs is None:
        return Sample(token)
    logprobs = logits.log_softmax(0)
    values, tokens = logprobs.topk(min(draw.sampling.logprobs, len(logprobs)))
    top = list(zip(tokens.tolist(), values.tolist(), strict=True))
    return Sample(token, Logprobs(float(logprobs[token]), top))


def adjust(logits: Tensor, draw: Draw) -> Tensor:
    """Apply biases and penalties. Repetition counts the prompt too; presence and frequency do not."""
    params, scores = draw.sampling, logits.clone()
    generated = draw.tokens[draw.prompt_length :]
    if params.logit_bias:
        scores[list(params.logit_bias)] += scores.new_tensor(list(params.logit_bias.values()))
    if params.repetition_penalty != 1:
        seen = torch.tensor(list(set(draw.tokens)), device=scores.device)
        old = scores[seen]
        scores[seen] = torch.where(old > 0, old / params.repetition_penalty, old * params.repetition_penalty)
    if generated and (params.presence_penalty or params.frequency_penalty):
        tokens, counts = torch.tensor(generated, device=scores.device).unique(return_counts=True)
        scores[tokens] -= params.presence_penalty + params.frequency_penalty * counts
    if len(generated) < params.min_tokens:
        scores[list(params.stop_token_ids)] = -torch.inf
    return scores


def truncate(scores: Tensor, params: SamplingParams) -> Tensor:
    """Rule out tokens by `top_k`, then `top_p`, then `min_p`, in transformers' order."""
    if 0 < params.top_k < len(scores):
        scores = scores.masked_fill(scores < scores.topk(params.top_k).values[-1], -torch.inf)
    if params.top_p < 1:
        # Tokens below this floor hold less than 1 - top_p together, so they need no sorting.
        probabilities = scores.softmax(0)
        likely = (
            probabilities[probabilities >= (1 - params.top_p) / len(scores) / 2].sort(descending=True).values
        )
        kept = int((likely.cumsum(0) < params.top_p).sum())
        scores = scores.masked_fill(probabilities < likely[min(kept, len(likely) - 1)], -torch.inf)
    if params.min_p > 0:
        scores = scores.masked_fill((scores - scores.max()).exp() < params.min_p, -torch.inf)
    return scores


def _gumbel_noise(like: Tensor, draw: Draw) -> Tensor:
    """The largest of score plus this noise is a draw from the softmax.

    Unlike a walk along the cumulative sum, it picks the same token when batching moves the scores
    by a rounding error.
    """
    position = len(draw.tokens) - draw.prompt_length
    seed = digest(f"{draw.sampling.seed} {draw.choice} {position}".encode())
    generator = torch.Generator(like.device).manual_seed(int.from_bytes(seed[:8]))
    uniform = torch.rand(len(like), generator=generator, device=like.device)
    return uniform.clamp_(min=1e-20).log_().neg_().log_().neg_()
