"""What Python callers get back, under vLLM's names."""

from dataclasses import dataclass, field, replace
from typing import Any

from foveal.inputs.prompt import PreparedPrompt
from foveal.inputs.tokenizer import Tokenizer
from foveal.outputs.generation import Generation, TokenOutput, Usage
from foveal_shared.messages import NO_TOKEN, Logprobs


@dataclass
class Logprob:
    logprob: float
    rank: int | None  # None for a chosen token that is not among the top ones
    decoded_token: str


@dataclass
class CompletionOutput:
    """One choice, with all its tokens so far."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    cumulative_logprob: float | None = None
    logprobs: list[dict[int, Logprob]] | None = None  # for each token: itself first, then the top ones
    finish_reason: str | None = None
    stop_reason: str | None = None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None  # with its placeholders; None if it was given as ids
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int
    usage: Usage
    kv_transfer_params: dict[str, Any] | None = None
    ec_transfer_params: dict[str, Any] | None = None


def aborted(output: RequestOutput) -> RequestOutput:
    outputs = [replace(choice, finish_reason=choice.finish_reason or "abort") for choice in output.outputs]
    return replace(output, outputs=outputs, finished=True)


class Collector:
    """Gathers one request's tokens into a `RequestOutput`."""

    def __init__(self, request_id: str, prompt: PreparedPrompt, choices: int, tokenizer: Tokenizer) -> None:
        self._request_id, self._tokenizer = request_id, tokenizer
        self._text = None if prompt.text is None else tokenizer.unescape(prompt.text)
        self._tokens = list(prompt.tokens)
        self._choices = [CompletionOutput(index) for index in range(choices)]

    def add(self, output: TokenOutput) -> None:
        choice = self._choices[output.index]
        choice.text += output.text
        choice.finish_reason, choice.stop_reason = output.finish_reason, output.stop_reason
        if output.token == NO_TOKEN:
            return
        choice.token_ids.append(output.token)
        if output.logprobs:
            choice.cumulative_logprob = (choice.cumulative_logprob or 0) + output.logprobs.chosen
            choice.logprobs = choice.logprobs or []
            choice.logprobs.append(self._scores(output.token, output.logprobs))

    def output(self, generation: Generation) -> RequestOutput:
        """Return the output so far, as a copy that later tokens do not change."""
        outputs = [
            replace(
                choice, token_ids=list(choice.token_ids), logprobs=choice.logprobs and list(choice.logprobs)
            )
            for choice in self._choices
        ]
        finished = all(output.finish_reason for output in outputs)
        usage, transfer = generation.usage, generation.transfer_params if finished else {}
        cached = usage.prompt_tokens_details.cached_tokens
        return RequestOutput(
            self._request_id, self._text, self._tokens, outputs, finished, cached, usage, **transfer
        )

    def _scores(self, token: int, scores: Logprobs) -> dict[int, Logprob]:
        ranks = {other: rank for rank, (other, _) in enumerate(scores.top, 1)}
        return {
            other: Logprob(logprob, ranks.get(other), self._tokenizer.decode([other], False))
            for other, logprob in [(token, scores.chosen), *scores.top]
        }
