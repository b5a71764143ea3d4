"""What OpenAI's two completion routes share: their sampling fields, and the envelope of a reply."""

import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from msgspec.structs import replace

from foveal.api.exchange import Exchange
from foveal.api.reader import Fields, Reader
from foveal.errors import RequestError, quoted
from foveal.outputs.generation import Generation, Step
from foveal.pipeline import Pipeline
from foveal.prompt import Prompt
from foveal_shared.sampling import SamplingError, SamplingParams

Json = dict[str, Any]


@dataclass(frozen=True)
class Service:
    pipeline: Pipeline
    model_name: str


class StreamOptions(Fields, frozen=True):
    ignored = frozenset({"include_obfuscation"})

    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationFields(Fields, frozen=True, kw_only=True):
    """A sampling field that is `None` takes the model's default."""

    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {
        "allowed_token_ids": (),
        "bad_words": ([],),
        "best_of": (1,),
        "ec_transfer_params": (),
        "guided_choice": (),
        "guided_grammar": (),
        "guided_json": (),
        "guided_regex": (),
        "kv_transfer_params": (),
        "length_penalty": (1,),
        "logits_processors": ([],),
        "prompt_logprobs": (),
        "response_format": ({"type": "text"},),
        "return_tokens_as_token_ids": (False,),
        "spaces_between_special_tokens": (True,),
        "structured_outputs": (),
        "truncate_prompt_tokens": (),
        "use_beam_search": (False,),
        "vllm_xargs": ({},),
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
    cache_salt: str | None = None
    return_token_ids: bool = False

    n: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    seed: int | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    min_tokens: int | None = None
    stop: str | tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None

    def sampling(self, defaults: SamplingParams, logprobs: int | None) -> SamplingParams:
        given = {name: getattr(self, name, None) for name in SamplingParams.__struct_fields__}
        given["logprobs"] = logprobs
        given["stop"] = tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop))
        if self.max_completion_tokens is not None:
            given["max_tokens"] = self.max_completion_tokens
        return replace(defaults, **{name: value for name, value in given.items() if value is not None})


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
    if body.model not in (None, "", service.model_name):
        message = f"model {quoted(body.model)} does not exist here; this server has {service.model_name!r}"
        raise RequestError(message, "model", 404)
    options = reader.read(StreamOptions, body.stream_options or {}, "stream_options")
    try:
        async with service.pipeline.generate(prompts, params) as generation:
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
        choices = [self._choice(steps) for steps in await self._generation.collect()]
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
