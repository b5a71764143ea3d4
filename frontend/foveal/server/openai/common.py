"""What OpenAI's completion routes share: their common fields, and the envelope of a reply."""

import asyncio
import time
from collections.abc import Sequence
from typing import Any, ClassVar, Protocol

from foveal.errors import bad_request
from foveal.inputs.prompt import Prompt
from foveal.outputs.generation import Generation, TokenOutput
from foveal.server.exchange import Exchange
from foveal.server.reading.fields import Fields, Reader
from foveal.server.reading.formats import read_format
from foveal.server.service import ENTRY_BYTES, Json, RouteFields, Service, new_id
from foveal_shared.messages import NO_TOKEN
from foveal_shared.sampling import SamplingParams

_MAX_CHOICES = 1024


class StreamOptions(Fields, frozen=True):
    ignored = frozenset({"include_obfuscation"})

    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationFields(RouteFields, frozen=True, kw_only=True):
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = RouteFields.unsupported | {
        "guided_choice": (),
        "guided_grammar": (),
        "guided_json": (),
        "guided_regex": (),
        "return_tokens_as_token_ids": (False,),
    }
    ignored = frozenset(
        {
            "metadata",
            "priority",
            "prompt_cache_key",
            "request_id",
            "safety_identifier",
            "service_tier",
            "store",
            "user",
        }
    )

    stream_options: dict[str, Any] | None = None
    return_token_ids: bool = False
    response_format: Any = None

    def params(self, reader: Reader, defaults: SamplingParams, logprobs: int | None) -> SamplingParams:
        return self.sampling(
            reader, defaults, logprobs, read_format(reader, self.response_format, "response_format")
        )


def check_choices(prompts: int, n: int, param: str) -> None:
    if prompts > 1 and prompts * n > _MAX_CHOICES:
        raise bad_request(
            param, f"has {prompts} prompts of {n} choices each, above the limit of {_MAX_CHOICES} choices"
        )


class Format(Protocol):
    """How one route writes its choices."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def write(self, steps: Sequence[TokenOutput], streamed: bool) -> Json:
        """The route's own fields of a choice, for its next steps."""


async def respond(
    service: Service,
    exchange: Exchange,
    reader: Reader,
    body: GenerationFields,
    prompts: Sequence[Prompt],
    params: SamplingParams,
    form: Format,
) -> None:
    options = reader.read(StreamOptions, body.stream_options or {}, "stream_options")
    async with service.generate(exchange, body, prompts, params) as generation:
        writer = _Writer(service.model_name, generation, form, body, reader)
        await (writer.stream(exchange, options) if body.stream else writer.whole(exchange))


class _Writer:
    def __init__(
        self, model: str, generation: Generation, form: Format, body: GenerationFields, reader: Reader
    ) -> None:
        self._generation = generation
        self._form = form
        self._body = body
        self._envelope = {
            "id": new_id(f"{form.id_prefix}-"),
            "object": form.chunk_object if body.stream else form.whole_object,
            "created": int(time.time()),
            "model": model,
        }
        self._once: Json = reader.remarks
        if body.return_token_ids and len(generation.choices) == generation.choices[0].sampling.n:
            self._once["prompt_token_ids"] = generation.choices[0].prompt.tokens

    async def whole(self, exchange: Exchange) -> None:
        gathered: list[list[TokenOutput]] = [[] for _ in self._generation.choices]
        async for step in self._generation:
            exchange.reservation.hold(ENTRY_BYTES * (2 + len(step.logprobs.top) if step.logprobs else 1))
            gathered[step.index].append(step)
        choices = []
        for steps in gathered:
            choices.append(self._choice(steps))
            await asyncio.sleep(0)  # many long choices take seconds to write
        await exchange.reply(self._message(choices, with_usage=True))

    async def stream(self, exchange: Exchange, options: StreamOptions) -> None:
        await exchange.begin_events()
        async for step in self._generation:
            await exchange.event(self._message([self._choice([step])], options.continuous_usage_stats))
        if options.include_usage:
            await exchange.event(self._message([], with_usage=True))
        await exchange.end_events()

    def _message(self, choices: list[Json], with_usage: bool) -> Json:
        once, self._once = self._once, {}
        usage = {"usage": self._generation.usage} if with_usage else {}
        ends = any(choice["finish_reason"] for choice in choices)
        transfer = self._generation.transfer_params if ends else {}
        return {**self._envelope, "choices": choices, **usage, **transfer, **once}

    def _choice(self, steps: Sequence[TokenOutput]) -> Json:
        last = steps[-1]
        choice = {
            "index": last.index,
            **self._form.write(steps, self._body.stream),
            "finish_reason": "tool_calls"
            if last.calls and last.finish_reason == "stop"
            else last.finish_reason,
            "stop_reason": last.stop_reason,
        }
        if self._body.return_token_ids:
            choice["token_ids"] = [step.token for step in steps if step.token != NO_TOKEN]
        return choice
