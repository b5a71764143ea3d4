"""Log probabilities in vLLM's shape, which the routes and the Python API share."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from foveal.inputs.tokenizer import Tokenizer
from foveal_shared.messages import Logprobs


@dataclass
class Logprob:
    logprob: float
    rank: int | None  # 1 is the likeliest; a remote worker does not rank a token outside the top ones
    decoded_token: str


PromptLogprobs = list[dict[int, Logprob] | None]  # the first is None, since nothing predicts that token


def by_token(
    tokenizer: Tokenizer, tokens: Sequence[int], scores: Sequence[Logprobs], count: int | None = None
) -> Iterator[dict[int, Logprob]]:
    """Yield a dict for each position: its token first, and then the `count` likeliest ones."""
    text_of: Callable[[int], str] = cache(lambda token: tokenizer.decode([token], False))
    for token, score in zip(tokens, scores, strict=True):
        top = {t: Logprob(value, rank, text_of(t)) for rank, (t, value) in enumerate(score.top[:count], 1)}
        yield {token: Logprob(score.chosen, score.rank, text_of(token))} | top
