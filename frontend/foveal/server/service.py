"""What every generating route shares: the model, the common fields, and the way into the pipeline."""

import time
import uuid
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar

from msgspec.structs import replace

from foveal.errors import RequestError, bad_request, quoted
from foveal.inputs.prompt import Prompt
from foveal.outputs.generation import Generation
from foveal.pipeline.pipeline import Pipeline
from foveal.server.exchange import Exchange
from foveal.server.reading.fields import Reader
from foveal.server.reading.sampling_fields import SamplingFields, merge_extra_args
from foveal_shared.constraints import Grammar
from foveal_shared.sampling import TRANSFER_KEYS, SamplingError, SamplingParams

Json = dict[str, Any]

ENTRY_BYTES = 512  # what a token, or one of its alternatives, takes until a whole reply is sent


@dataclass(frozen=True)
class Service:
    pipeline: Pipeline
    model_name: str
    started: int = field(default_factory=lambda: int(time.time()))

    def check_model(self, name: str | None) -> None:
        if name not in (None, "", self.model_name):
            message = f"model {quoted(name)} does not exist here; this server has {self.model_name!r}"
            raise RequestError(message, "model", 404)

    @asynccontextmanager
    async def generate(
        self,
        exchange: Exchange,
        body: "RouteFields",
        prompts: Sequence[Prompt],
        params: SamplingParams,
        clip_max_tokens: bool = False,
    ) -> AsyncIterator[Generation]:
        self.check_model(body.model)
        with body.naming_errors():
            async with self.pipeline.generate(
                exchange.reservation, prompts, params, clip_max_tokens
            ) as generation:
                yield generation


class RouteFields(SamplingFields, frozen=True, kw_only=True):
    # A protocol's own names for fields of `SamplingParams`. One that is given wins over vLLM's name.
    aliases: ClassVar[Mapping[str, str]] = {"max_tokens": "max_completion_tokens"}

    model: str | None = None
    stream: bool = False
    max_completion_tokens: int | None = None
    vllm_xargs: dict[str, Any] | None = None
    kv_transfer_params: Any = None
    ec_transfer_params: Any = None

    def sampling(
        self,
        reader: Reader,
        defaults: SamplingParams,
        logprobs: int | None = None,
        form: Grammar | None = None,
    ) -> SamplingParams:
        extra_args = merge_extra_args(self.vllm_xargs, {key: getattr(self, key) for key in TRANSFER_KEYS})
        own = {field: getattr(self, name) for field, name in self._aliases_given().items()}
        return replace(super().sampling(reader, defaults, logprobs, form), **own, extra_args=extra_args)

    @contextmanager
    def naming_errors(self) -> Iterator[None]:
        """A `SamplingError` becomes the caller's mistake, under the name that the caller used."""
        try:
            yield
        except SamplingError as error:
            raise bad_request(self._aliases_given().get(error.field, error.field), error.problem) from error

    def _aliases_given(self) -> dict[str, str]:
        return {field: name for field, name in self.aliases.items() if getattr(self, name) is not None}


# For the routes whose reply has one answer and no place for probabilities.
ONE_PLAIN_CHOICE: dict[str, tuple[object, ...]] = RouteFields.unsupported | {
    "logprobs": (False,),
    "n": (1,),
    "top_logprobs": (0,),
}


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex
