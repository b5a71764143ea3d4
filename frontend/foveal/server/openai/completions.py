"""`POST /v1/completions`."""

from collections.abc import Sequence
from functools import cache, partial
from itertools import accumulate
from typing import Any, ClassVar

from msgspec import Struct
from msgspec.structs import replace

from foveal.errors import bad_request
from foveal.inputs.prompt import Prompt, Raw
from foveal.inputs.tokenizer import Tokenizer
from foveal.outputs.generation import TokenOutput
from foveal.outputs.logprobs import PromptLogprobs
from foveal.outputs.text import Detokenizer
from foveal.server.exchange import Exchange
from foveal.server.openai.common import Envelope, GenerationFields, ReplyChoice, Writer, check_choices
from foveal.server.reading.fields import Unsupported
from foveal.server.reading.formats import read_format
from foveal.server.writing import new_id, pre_encoded
from foveal_shared.messages import Logprobs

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
    prompt_logprobs: PromptLogprobs | None = None


class Completion(Envelope, tag="text_completion"):
    choices: list[CompletionChoice]


async def completions(exchange: Exchange) -> None:
    reader = exchange.reader
    body = reader.read(CompletionRequest, exchange.body)
    defaults = replace(exchange.pipeline.checkpoint.sampling, max_tokens=_DEFAULT_MAX_TOKENS)
    params = body.sampling(reader, defaults, read_format(reader, body.response_format, "response_format"))
    if body.echo and body.logprobs is not None and 0 <= (body.prompt_logprobs or 0) <= body.logprobs:
        params = replace(params, prompt_logprobs=body.logprobs)  # the larger count serves both fields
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
            raise bad_request(param, "must be a string or a list of token ids")
    return prompts


def _is_prompt(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(type(token) is int for token in value))


class _CompletionWriter(Writer):
    def __init__(self, exchange: Exchange, body: CompletionRequest, prompts: list[str | list[int]]) -> None:
        super().__init__(exchange, body, Completion, new_id("cmpl-"))
        self._request, self._prompts = body, prompts
        self._written: dict[int, int] = {}  # how many characters each choice has so far
        self._name = cache(partial(_token_name, self.tokenizer))

    def write(self, outputs: Sequence[TokenOutput], common: dict[str, Any]) -> CompletionChoice:
        first, logprobs = outputs[0], CompletionLogprobs([], [], [], [])
        echo = self._echo(first, logprobs) if self._request.echo and first.index not in self._written else ""
        offset = self._written.get(first.index, len(echo))
        for output in outputs:
            if output.logprobs:
                self._add(logprobs, output.token, output.logprobs, offset)
            offset += len(output.text)
        self._written[first.index] = offset
        text = echo + "".join(output.text for output in outputs)
        return CompletionChoice(
            text, logprobs if logprobs.tokens else None, self.prompt_logprobs(first), **common
        )

    def idle(self, common: dict[str, Any]) -> CompletionChoice:
        return CompletionChoice("", None, **common)

    def _echo(self, first: TokenOutput, logprobs: CompletionLogprobs) -> str:
        """Return the prompt's text. If the request has `logprobs`, also add the prompt's tokens to them."""
        prompt = self._prompts[first.index // (self._request.n or 1)]
        text = prompt if isinstance(prompt, str) else self.tokenizer.decode(prompt, False)
        if self._request.logprobs is not None and first.prompt_logprobs is not None:
            tokens = self.generation.choices[first.index].prompt.tokens
            texts = list(map(Detokenizer(self.tokenizer, (), ()).push, tokens))
            # The tokens may begin with one that the tokenizer added, and that the text lacks.
            starts = accumulate(map(len, texts[:-1]), initial=-max("".join(texts).find(text), 0))
            for token, scores, start in zip(tokens, [None, *first.prompt_logprobs], starts, strict=True):
                self._add(logprobs, token, scores, min(max(start, 0), len(text)))
        return text

    def _add(self, logprobs: CompletionLogprobs, token: int, scores: Logprobs | None, offset: int) -> None:
        pairs = [*scores.top[: self._request.logprobs], (token, scores.chosen)] if scores else []
        logprobs.tokens.append(self._name(token))
        logprobs.token_logprobs.append(scores.chosen if scores else None)
        logprobs.top_logprobs.append(pre_encoded({self._name(t): value for t, value in pairs} or None))
        logprobs.text_offset.append(offset)


def _token_name(tokenizer: Tokenizer, token: int) -> str:
    """Spell a token. A part of a character is given in bytes, as OpenAI does, to keep names distinct."""
    data = tokenizer.token_bytes(token)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
