"""What OpenAI's chat and text completions share: common fields, and writing a reply or its stream."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Struct

from foveal.errors import bad_request
from foveal.inputs.prompt import Prompt
from foveal.outputs.generation import Generation, TokenOutput, Usage
from foveal.outputs.logprobs import PromptLogprobs, by_token
from foveal.server.exchange import Exchange
from foveal.server.reading.fields import Fields, Unsupported, read_as
from foveal.server.reading.formats import ResponseFormat
from foveal.server.reading.sampling_fields import RouteFields
from foveal.server.writing import ENTRY_BYTES, GenerationReply, pre_encoded
from foveal_shared.messages import NO_TOKEN
from foveal_shared.sampling import SamplingParams

_MAX_CHOICES = 1024
# OpenAI's and vLLM's fields for routing and accounting, which change nothing here.
HINTS = frozenset({"priority", "prompt_cache_key", "request_id", "safety_identifier", "service_tier", "user"})


class _StreamOptions(Fields, frozen=True):
    ignored = frozenset({"include_obfuscation"})

    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationFields(RouteFields, frozen=True, kw_only=True):
    unsupported: ClassVar[Unsupported] = RouteFields.unsupported | {
        "guided_choice": (),
        "guided_grammar": (),
        "guided_json": (),
        "guided_regex": (),
        "return_tokens_as_token_ids": (False,),
    }
    ignored = HINTS | {"metadata", "store"}

    stream_options: Annotated[dict[str, Any], read_as(_StreamOptions)] | None = None
    prompt_logprobs: int | None = None
    return_token_ids: bool = False
    response_format: ResponseFormat = None


class ReplyChoice(Struct, kw_only=True, omit_defaults=True):
    index: int
    finish_reason: Literal["stop", "length", "repetition", "tool_calls"] | None
    stop_reason: str | None
    token_ids: list[int] | None = None


class Envelope(GenerationReply, tag_field="object"):
    id: str
    created: int
    model: str
    choices: Sequence[ReplyChoice]
    usage: Usage | None = None
    prompt_token_ids: list[int] | None = None
    keep_alive: bool = False  # if so, the event has no token


def check_choices(prompts: int, n: int, param: str) -> None:
    if prompts > 1 and prompts * n > _MAX_CHOICES:
        raise bad_request(
            param, f"has {prompts} prompts of {n} choices each, above the limit of {_MAX_CHOICES} choices"
        )


class Writer(ABC):
    """Runs a request, and sends its reply whole or as a stream. A route's subclass writes the choices."""

    generation: Generation  # once the request runs

    def __init__(self, exchange: Exchange, body: GenerationFields, kind: type[Envelope], id: str) -> None:
        self.tokenizer = exchange.pipeline.checkpoint.tokenizer
        self.once: dict[str, Any] = {}  # fields that a stream has only on its first event
        self._exchange, self._body, self._kind, self._id = exchange, body, kind, id
        self._created = int(time.time())

    @abstractmethod
    def write(self, outputs: Sequence[TokenOutput], common: dict[str, Any]) -> ReplyChoice:
        """Write a choice's next tokens. `common` are the fields of `ReplyChoice`."""

    @abstractmethod
    def idle(self, common: dict[str, Any]) -> ReplyChoice:
        """Write an empty choice for a keep-alive event, since many programs read `choices[0]` of each."""

    def openings(self, index: int) -> Sequence[ReplyChoice]:
        """The events that a stream must send before one of this choice."""
        return ()

    async def respond(self, prompts: Sequence[Prompt], params: SamplingParams) -> None:
        exchange, body = self._exchange, self._body
        options = exchange.reader.read(_StreamOptions, body.stream_options or {}, "stream_options")
        exchange.choose_model(body.model)
        async with exchange.generate(prompts, params) as self.generation:
            if params.prompt_logprobs is not None:
                tokens = sum(len(choice.prompt.tokens) for choice in self.generation.choices)
                exchange.reservation.hold(ENTRY_BYTES * tokens * (1 + params.prompt_logprobs))
            self.once["warnings"] = exchange.reader.warnings
            if body.return_token_ids and len(prompts) == 1:
                self.once["prompt_token_ids"] = self.generation.choices[0].prompt.tokens
            await (self._stream(options) if body.stream else self._whole())

    def prompt_logprobs(self, output: TokenOutput) -> PromptLogprobs | None:
        """Write the `prompt_logprobs` field, if the caller asked for it and this output has them."""
        if self._body.prompt_logprobs is None or output.prompt_logprobs is None:
            return None
        tokens = self.generation.choices[output.index].prompt.tokens
        entries = by_token(self.tokenizer, tokens[1:], output.prompt_logprobs, self._body.prompt_logprobs)
        return [None, *map(pre_encoded, entries)]

    async def _whole(self) -> None:
        gathered: list[list[TokenOutput]] = [[] for _ in self.generation.choices]
        async for output in self.generation:
            entries = 2 + len(output.logprobs.top) if output.logprobs else 1
            self._exchange.reservation.hold(ENTRY_BYTES * entries)
            gathered[output.index].append(output)
        choices = []
        for outputs in gathered:
            choices.append(await self._choice(outputs))
            await asyncio.sleep(0)  # many long choices take seconds to write
        await self._exchange.reply(self._envelope(choices, with_usage=True))

    async def _stream(self, options: _StreamOptions) -> None:
        exchange, body, unfinished = self._exchange, self._body, set(range(len(self.generation.choices)))

        def idle() -> Envelope:
            common: dict[str, Any] = {
                "finish_reason": None,
                "stop_reason": None,
                "token_ids": [] if body.return_token_ids else None,
            }
            choices = [self.idle(common | {"index": min(unfinished)})] if unfinished else []
            usage = self.generation.usage if options.continuous_usage_stats else None
            return self._kind(self._id, self._created, exchange.model_name, choices, usage, keep_alive=True)

        await exchange.begin_events(idle)
        async for output in self.generation:
            choice = await self._choice([output])
            for opening in self.openings(output.index):
                await exchange.event(self._envelope([opening], options.continuous_usage_stats))
            if output.finish_reason:
                unfinished.remove(output.index)
            await exchange.event(self._envelope([choice], options.continuous_usage_stats))
        if options.include_usage:
            await exchange.event(self._envelope([], with_usage=True))
        await exchange.end_events()

    def _envelope(self, choices: list[ReplyChoice], with_usage: bool) -> Envelope:
        fields, self.once = self.once, {}
        if choices and choices[0].finish_reason:  # a whole reply, or a choice's last event
            fields |= self.generation.transfer_params
        usage = self.generation.usage if with_usage else None
        return self._kind(self._id, self._created, self._exchange.model_name, choices, usage, **fields)

    async def _choice(self, outputs: Sequence[TokenOutput]) -> ReplyChoice:
        last = outputs[-1]
        reason = "tool_calls" if last.calls and last.finish_reason == "stop" else last.finish_reason
        ids = [o.token for o in outputs if o.token != NO_TOKEN] if self._body.return_token_ids else None
        index, stop = last.index, last.stop_reason
        common = {"index": index, "finish_reason": reason, "stop_reason": stop, "token_ids": ids}
        if scores := outputs[0].prompt_logprobs:  # those of a long prompt take seconds to write
            return await self._exchange.pipeline.threads.run(self.write, outputs, common, cost=len(scores))
        return self.write(outputs, common)
