"""`POST /v1/completions`."""

from collections.abc import Sequence
from typing import Any, ClassVar

from msgspec.structs import replace

from foveal.errors import RequestError
from foveal.inputs.prompt import Prompt, Raw
from foveal.inputs.tokenizer import Tokenizer
from foveal.outputs.generation import TokenOutput
from foveal.server.exchange import Exchange
from foveal.server.openai.common import GenerationFields, check_choices, respond
from foveal.server.reading.fields import Reader
from foveal.server.service import Json, Service

_DEFAULT_MAX_TOKENS = 16  # OpenAI's, on this route


class CompletionRequest(GenerationFields, frozen=True, kw_only=True):
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = GenerationFields.unsupported | {
        "prompt_embeds": (),
        "suffix": ("",),
    }

    prompt: str | list[Any]
    logprobs: int | None = None
    echo: bool = False
    add_special_tokens: bool = True
    cache_salt: str | None = None


async def completions(service: Service, exchange: Exchange) -> None:
    reader = Reader()
    body = reader.read(CompletionRequest, exchange.body)
    if body.echo and body.logprobs is not None:
        raise RequestError("echo with logprobs is not supported: the prompt's are not computed", "echo")
    checkpoint = service.pipeline.checkpoint
    params = body.params(reader, replace(checkpoint.sampling, max_tokens=_DEFAULT_MAX_TOKENS), body.logprobs)
    contents = _read_prompts(body.prompt)
    check_choices(len(contents), params.n, "prompt")
    prompts = [
        Prompt(Raw(content), param, body.add_special_tokens, body.cache_salt)
        for param, content in contents.items()
    ]
    form = _CompletionFormat(checkpoint.tokenizer, list(contents.values()) if body.echo else [], params.n)
    await respond(service, exchange, reader, body, prompts, params, form)


def _read_prompts(value: str | list[Any]) -> dict[str, str | list[int]]:
    """One prompt or a list of them, each a string or a list of token ids, by its place in the request."""
    if _is_prompt(value):
        return {"prompt": value}
    prompts = {f"prompt[{index}]": entry for index, entry in enumerate(value)}
    for param, entry in prompts.items():
        if not _is_prompt(entry):
            raise RequestError(f"{param} must be a string or a list of token ids", param)
    return prompts


def _is_prompt(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(type(token) is int for token in value))


class _CompletionFormat:
    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, tokenizer: Tokenizer, echo: Sequence[str | list[int]], n: int) -> None:
        self._tokenizer = tokenizer
        self._echo = echo
        self._n = n
        self._written: dict[int, int] = {}  # characters so far, by choice

    def write(self, steps: Sequence[TokenOutput], streamed: bool) -> Json:
        index, text = steps[0].index, "".join(step.text for step in steps)
        if self._echo and index not in self._written:
            prompt = self._echo[index // self._n]
            text = (prompt if isinstance(prompt, str) else self._tokenizer.decode(prompt, False)) + text
        offsets = []
        for step in steps:
            offsets.append(self._written.get(index, 0))
            self._written[index] = offsets[-1] + len(step.text)
        scored = [(step.token, step.logprobs) for step in steps if step.logprobs]
        logprobs = {
            "tokens": [self._name(token) for token, _ in scored],
            "token_logprobs": [scores.chosen for _, scores in scored],
            "top_logprobs": [
                {self._name(other): logprob for other, logprob in [*scores.top, (token, scores.chosen)]}
                for token, scores in scored
            ],
            "text_offset": offsets,
        }
        return {"text": text, "logprobs": logprobs if scored else None}

    def _name(self, token: int) -> str:
        """A part of a character is written as OpenAI does, so that two such tokens get two names."""
        data = self._tokenizer.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
