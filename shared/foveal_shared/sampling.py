"""How tokens are chosen and when a choice ends, with the one check that both processes apply."""

import math
from typing import Any, Literal

from msgspec import Struct

from foveal_shared.constraints import Constraint, ids_in

MAX_CHOICES = 128
MAX_LOGPROBS = 20
MAX_PATTERN_TOKENS = 4096
MAX_STOPS = 64
MAX_STOP_CHARS = 1024
TRANSFER_KEYS = ("kv_transfer_params", "ec_transfer_params")  # reserved in `extra_args`


class RepetitionDetection(Struct, frozen=True):
    """vLLM's rule: an answer ends at `min_count` copies in a row of a pattern of tokens. Size 0 is off."""

    max_pattern_size: int = 0
    min_pattern_size: int = 0
    min_count: int = 0


class Alignment(Struct, frozen=True):
    """Asks a model with cross-attention at which row of its unit each of the prompt's last tokens begins."""

    first: int  # the position of the first such token
    rows: int  # how many of the unit's rows hold sound
    heads: tuple[tuple[int, int], ...]  # the layer and the head of each whose attention follows the speech


class Pooling(Struct, frozen=True):
    """Asks for a vector in place of an answer: the last position's row, or the mean of all the rows."""

    mode: Literal["last", "mean"] = "last"
    tokens: tuple[int, ...] = ()  # if any, the vector is their logits after the last position


class SamplingParams(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """vLLM's names and meanings. The frontend fills in `seed` and `max_tokens`, and adds the end tokens."""

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] | None = None
    seed: int | None = None
    max_tokens: int | None = None
    min_tokens: int = 0
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    skip_special_tokens: bool | None = None  # None leaves out only the markers of turns, padding and media
    include_stop_str_in_output: bool = False
    repetition_detection: RepetitionDetection | None = None  # the frontend applies it, like `stop`
    extra_args: dict[str, Any] | None = None
    constraint: Constraint | None = None
    alignment: Alignment | None = None
    pooling: Pooling | None = None


class SamplingError(ValueError):
    """One field of `SamplingParams` is out of range."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field} {problem}")
        self.field = field
        self.problem = problem


_INT64 = 2**63 - 1
_RANGES: dict[str, tuple[float, float, str]] = {
    "n": (1, MAX_CHOICES, f"from 1 to {MAX_CHOICES}"),
    "temperature": (0, 100, "from 0 to 100"),
    "top_p": (0, 1, "from 0 to 1"),
    "top_k": (-1, _INT64, "a count of tokens, or 0 or -1 for all of them"),
    "min_p": (0, 1, "from 0 to 1"),
    "presence_penalty": (-2, 2, "from -2 to 2"),
    "frequency_penalty": (-2, 2, "from -2 to 2"),
    "repetition_penalty": (0.01, 100, "from 0.01 to 100"),
    "seed": (-_INT64 - 1, 2**64 - 1, "a 64-bit integer"),
    "max_tokens": (0, math.inf, "at least 0"),
    "min_tokens": (0, math.inf, "at least 0"),
    "logprobs": (0, MAX_LOGPROBS, f"from 0 to {MAX_LOGPROBS}"),
    "prompt_logprobs": (0, MAX_LOGPROBS, f"from 0 to {MAX_LOGPROBS}"),
}


def check_sampling(params: SamplingParams, vocab_size: int) -> None:
    """Raise `SamplingError` for the first field that the sampler could not honour."""
    for field, (low, high, wanted) in _RANGES.items():
        value = getattr(params, field)
        if value is not None and not low <= value <= high:
            raise SamplingError(field, f"must be {wanted}, but is {value}")
    if params.max_tokens is not None and params.min_tokens > params.max_tokens:
        raise SamplingError(
            "min_tokens", f"is {params.min_tokens}, but at most {params.max_tokens} tokens can be generated"
        )
    if len(params.stop) > MAX_STOPS or not all(0 < len(stop) <= MAX_STOP_CHARS for stop in params.stop):
        raise SamplingError("stop", f"takes at most {MAX_STOPS} strings of 1 to {MAX_STOP_CHARS} characters")
    if rule := params.repetition_detection:
        if not 0 <= rule.min_pattern_size <= rule.max_pattern_size <= MAX_PATTERN_TOKENS:
            problem = f"needs 0 <= min_pattern_size <= max_pattern_size <= {MAX_PATTERN_TOKENS}"
            raise SamplingError("repetition_detection", problem)
        if not (2 if rule.max_pattern_size else 0) <= rule.min_count < 2**31:
            problem = f"needs a min_count from 2 to {2**31 - 1}, but has {rule.min_count}"
            raise SamplingError("repetition_detection", problem)
    biases = params.logit_bias or {}
    named = {
        "stop_token_ids": params.stop_token_ids,
        "logit_bias": biases,
        "constraint": ids_in(params.constraint),
        "pooling": params.pooling.tokens if params.pooling else (),
    }
    for field, tokens in named.items():
        for token in tokens:
            if not 0 <= token < vocab_size:
                raise SamplingError(field, f"names token {token}, but ids run from 0 to {vocab_size - 1}")
    for token, bias in biases.items():
        if not -100 <= bias <= 100:
            raise SamplingError("logit_bias", f"must be from -100 to 100, but is {bias} for token {token}")
