"""Run one request, and gather its tokens into the outputs that Python callers get, under vLLM's names."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from foveal.inputs.prompt import Prompt
from foveal.inputs.tokenizer import Tokenizer
from foveal.outputs.generation import TokenOutput, Usage
from foveal.outputs.logprobs import Logprob, PromptLogprobs, by_token
from foveal.pipeline.pipeline import Pipeline
from foveal_shared.messages import NO_TOKEN
from foveal_shared.sampling import SamplingParams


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
    prompt_logprobs: PromptLogprobs | None = None
    warnings: list[str] = field(default_factory=list)  # such as for an image that was lowered


def aborted(output: RequestOutput) -> RequestOutput:
    outputs = [replace(choice, finish_reason=choice.finish_reason or "abort") for choice in output.outputs]
    return replace(output, outputs=outputs, finished=True)


async def answer(
    pipeline: Pipeline,
    request_id: str,
    prompt: Prompt,
    params: SamplingParams,
    on_token: Callable[[RequestOutput], None] | None = None,
) -> RequestOutput:
    """Run a request to its end. As in vLLM, a `max_tokens` that does not fit is cut to the context."""
    tokenizer, choices = pipeline.checkpoint.tokenizer, list(map(CompletionOutput, range(params.n)))
    scores: PromptLogprobs | None = None

    def so_far() -> RequestOutput:
        """Copy the choices, so that later tokens do not change this output."""
        outputs = [
            replace(c, token_ids=list(c.token_ids), logprobs=c.logprobs and list(c.logprobs)) for c in choices
        ]
        finished = all(output.finish_reason for output in outputs)
        usage, transfer = generation.usage, generation.transfer_params if finished else {}
        cached = usage.prompt_tokens_details.cached_tokens
        rest = {**transfer, "prompt_logprobs": scores, "warnings": warnings}
        return RequestOutput(request_id, text, tokens, outputs, finished, cached, usage, **rest)

    with pipeline.admission.reserve() as reservation:
        async with pipeline.generate(reservation, [prompt], params) as generation:
            prepared = generation.choices[0].prompt
            text, tokens = prepared.text and tokenizer.unescape(prepared.text), list(prepared.tokens)
            warnings = list(prepared.warnings)
            async for output in generation:
                if scores is None and output.prompt_logprobs is not None:
                    entries = by_token(tokenizer, tokens[1:], output.prompt_logprobs)
                    scores = [None, *await pipeline.threads.run(list, entries, cost=len(tokens))]
                _add(choices[output.index], output, tokenizer)
                if on_token:
                    on_token(so_far())
    return so_far()


def _add(choice: CompletionOutput, output: TokenOutput, tokenizer: Tokenizer) -> None:
    choice.text += output.text
    choice.finish_reason, choice.stop_reason = output.finish_reason, output.stop_reason
    if output.token == NO_TOKEN:
        return
    choice.token_ids.append(output.token)
    if output.logprobs:
        choice.cumulative_logprob = (choice.cumulative_logprob or 0) + output.logprobs.chosen
        choice.logprobs = choice.logprobs or []
        choice.logprobs += by_token(tokenizer, [output.token], [output.logprobs])
