"""What OpenAI's two completion routes share: their common fields, and the envelope of a reply."""

import asyncio
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from msgspec.structs import replace

from foveal.api.exchange import Exchange
from foveal.api.extra_args import merge_extra_args
from foveal.api.reader import Fields, Reader
from foveal.api.sampling import SamplingFields
from foveal.errors import RequestError, quoted
from foveal.outputs.generation import Generation, Step
from foveal.pipeline import Pipeline
from foveal.prompt import Prompt
from foveal_shared.sampling import TRANSFER_KEYS, SamplingError, SamplingParams

Json = dict[str, Any]

_ENTRY_BYTES = 512  # what a token, or one of its alternatives, takes until a whole reply is sent


@dataclass(frozen=True)
class Service:
    pipeline: Pipeline
    model_name: str

    def check_model(self, name: str | None) -> None:
        if name not in (None, "", self.model_name):
            message = f"model {quoted(name)} does not exist here; this server has {self.model_name!r}"
            raise RequestError(message, "model", 404)


class StreamOptions(Fields, frozen=True):
    ignored = frozenset({"include_obfuscation"})

    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationFields(SamplingFields, frozen=True, kw_only=True):
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = SamplingFields.unsupported | {
        "guided_choice": (),
        "guided_grammar": (),
        "guided_json": (),
        "guided_regex": (),
        "response_format": ({"type": "text"},),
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

    model: str | None = None
    stream: bool = False
    stream_options: dict[str, Any] | None = None
    return_token_ids: bool = False
    max_completion_tokens: int | None = None
    vllm_xargs: dict[str, Any] | None = None
    kv_transfer_params: Any = None
    ec_transfer_params: Any = None

    def sampling(self, defaults: SamplingParams, logprobs: int | None) -> SamplingParams:
        extra_args = merge_extra_args(self.vllm_xargs, {key: getattr(self, key) for key in TRANSFER_KEYS})
        params = replace(super().sampling(defaults, logprobs), extra_args=extra_args)
        limit = self.max_completion_tokens
        return params if limit is None else replace(params, max_tokens=limit)


class Format(Protocol):
    """How one route writes its choices."""

    id_prefix: str
    whole_object: str
    chunk_object: str
    # Where this route's name for a sampling field is not that of `SamplingParams`.
    field_names: Mapping[str, str]

    def write(self, steps: Sequence[Step], streamed: bool) -> Json:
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
    service.check_model(body.model)
    options = reader.read(StreamOptions, body.stream_options or {}, "stream_options")
    try:
        async with service.pipeline.generate(exchange.ticket, prompts, params) as generation:
            writer = _Writer(service.model_name, generation, form, body, reader.warnings)
            await (writer.stream(exchange, options) if body.stream else writer.whole(exchange))
    except SamplingError as error:
        renamed = error.field == "max_tokens" and body.max_completion_tokens is not None
        param = "max_completion_tokens" if renamed else form.field_names.get(error.field, error.field)
        raise RequestError(f"{param} {error.problem}", param) from error


class _Writer:
    def __init__(
        self, model: str, generation: Generation, form: Format, body: GenerationFields, warnings: list[str]
    ) -> None:
        self._generation = generation
        self._form = form
        self._body = body
        self._envelope = {
            "id": f"{form.id_prefix}-{uuid.uuid4().hex}",
            "object": form.chunk_object if body.stream else form.whole_object,
            "created": int(time.time()),
            "model": model,
        }
        self._once: Json = {"warnings": warnings} if warnings else {}
        if body.return_token_ids and len(generation.choices) == generation.choices[0].sampling.n:
            self._once["prompt_token_ids"] = generation.choices[0].prompt.tokens

    async def whole(self, exchange: Exchange) -> None:
        gathered: list[list[Step]] = [[] for _ in self._generation.choices]
        async for step in self._generation:
            exchange.ticket.hold(_ENTRY_BYTES * (2 + len(step.logprobs.top) if step.logprobs else 1))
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
        return {**self._envelope, "choices": choices, **usage, **once}

    def _choice(self, steps: Sequence[Step]) -> Json:
        last = steps[-1]
        choice = {
            "index": last.index,
            **self._form.write(steps, self._body.stream),
            "finish_reason": last.finish_reason,
            "stop_reason": last.stop_reason,
        }
        if self._body.return_token_ids:
            choice["token_ids"] = [step.token for step in steps]
        return choice
