"""`POST /v1/completions`."""

from collections.abc import Sequence
from typing import Any, ClassVar

from msgspec import Struct
from msgspec.structs import replace

from foveal.errors import RequestError
from foveal.inputs.prompt import Prompt, Raw
from foveal.outputs.generation import TokenOutput
from foveal.server.exchange import Exchange
from foveal.server.openai.common import Envelope, GenerationFields, ReplyChoice, Writer, check_choices
from foveal.server.reading.fields import Unsupported
from foveal.server.reading.formats import read_format
from foveal.server.writing import new_id

_DEFAULT_MAX_TOKENS = 16  # OpenAI's default on this route


class CompletionRequest(GenerationFields, frozen=True, kw_only=True):
    unsupported: ClassVar[Unsupported] = GenerationFields.unsupported | {
        "prompt_embeds": (),
        "suffix": ("",),
    }

    prompt: str | list[Any]
    logprobs: int | None = None
    echo: bool = False
    add_special_tokens: bool = True
    cache_salt: str | None = None


class CompletionLogprobs(Struct):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(ReplyChoice):
    text: str
    logprobs: CompletionLogprobs | None


class Completion(Envelope, tag="text_completion"):
    choices: list[CompletionChoice]


async def completions(exchange: Exchange) -> None:
    reader = exchange.reader
    body = reader.read(CompletionRequest, exchange.body)
    if body.echo and body.logprobs is not None:
        raise RequestError("echo with logprobs is not supported: the prompt's are not computed", "echo")
    defaults = replace(exchange.pipeline.checkpoint.sampling, max_tokens=_DEFAULT_MAX_TOKENS)
    params = body.sampling(reader, defaults, read_format(reader, body.response_format, "response_format"))
    contents = _read_prompts(body.prompt)
    check_choices(len(contents), params.n, "prompt")
    prompts = [
        Prompt(Raw(content), param, body.add_special_tokens, body.cache_salt)
        for param, content in contents.items()
    ]
    await _CompletionWriter(exchange, body, list(contents.values())).respond(prompts, params)


def _read_prompts(value: str | list[Any]) -> dict[str, str | list[int]]:
    """Return each prompt, a string or a list of token ids, by its path in the request."""
    if _is_prompt(value):
        return {"prompt": value}
    prompts = {f"prompt[{index}]": entry for index, entry in enumerate(value)}
    for param, entry in prompts.items():
        if not _is_prompt(entry):
            raise RequestError(f"{param} must be a string or a list of token ids", param)
    return prompts


def _is_prompt(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(type(token) is int for token in value))


class _CompletionWriter(Writer):
    def __init__(self, exchange: Exchange, body: CompletionRequest, prompts: list[str | list[int]]) -> None:
        super().__init__(exchange, body, Completion, new_id("cmpl-"))
        self._request, self._prompts = body, prompts
        self._written: dict[int, int] = {}  # how many characters each choice has so far

    def write(self, outputs: Sequence[TokenOutput], **common: Any) -> CompletionChoice:
        index, text = outputs[0].index, "".join(output.text for output in outputs)
        if self._request.echo and index not in self._written:
            prompt = self._prompts[index // (self._request.n or 1)]
            text = (prompt if isinstance(prompt, str) else self.tokenizer.decode(prompt, False)) + text
        logprobs, offset = CompletionLogprobs([], [], [], []), self._written.get(index, 0)
        for output in outputs:
            if scores := output.logprobs:
                pairs = [*scores.top, (output.token, scores.chosen)]
                logprobs.tokens.append(self._name(output.token))
                logprobs.token_logprobs.append(scores.chosen)
                logprobs.top_logprobs.append({self._name(other): logprob for other, logprob in pairs})
                logprobs.text_offset.append(offset)
            offset += len(output.text)
        self._written[index] = offset
        return CompletionChoice(text, logprobs if logprobs.tokens else None, **common)

    def _name(self, token: int) -> str:
        """Spell a token. A part of a character is given in bytes, as OpenAI does, to keep names distinct."""
        data = self.tokenizer.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
