"""Read a caller's sampling fields, which have OpenAI's and vLLM's names, into `SamplingParams`."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import msgspec
from msgspec.structs import astuple, replace

from foveal.errors import bad_request, quoted
from foveal.server.reading.fields import Fields, Reader, Unsupported, read_as
from foveal.server.reading.formats import StructuredOutputs, read_structured_outputs
from foveal_shared.constraints import Grammar
from foveal_shared.sampling import TRANSFER_KEYS, RepetitionDetection, SamplingParams

_Object = Annotated[Any, msgspec.Meta(extra_json_schema={"type": "object"})]  # `_as_dict` checks it


class _RepetitionDetection(Fields, frozen=True):
    max_pattern_size: int = 0
    min_pattern_size: int = 0
    min_count: int = 0


class SamplingFields(Fields, frozen=True, kw_only=True):
    """The fields that HTTP and Python share. One that is `None` takes its default."""

    unsupported: ClassVar[Unsupported] = {
        "allowed_token_ids": (),
        "bad_words": ([],),
        "best_of": (1,),
        "length_penalty": (1,),
        "logits_processors": ([],),
        "logprob_token_ids": ([],),
        "spaces_between_special_tokens": (True,),
        "thinking_token_budget": (-1,),
        "truncate_prompt_tokens": (),
        "use_beam_search": (False,),
        "watermarking": (False,),
    }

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
    min_tokens: int | None = None
    stop: str | tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    repetition_detection: Annotated[dict[str, Any], read_as(_RepetitionDetection)] | None = None
    structured_outputs: StructuredOutputs | None = None

    def sampling(
        self, reader: Reader, defaults: SamplingParams, grammar: Grammar | None = None, **overrides: object
    ) -> SamplingParams:
        """Lay these fields over `defaults`. `grammar` comes from the protocol's response format."""
        structured = read_structured_outputs(reader, self.structured_outputs)
        if structured and grammar:
            raise bad_request("structured_outputs", f"cannot be given together with {grammar.field}")
        given = {name: getattr(self, name, None) for name in SamplingParams.__struct_fields__}
        stop = tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop))
        given |= {"constraint": structured or grammar, "stop": stop, **overrides}
        if self.repetition_detection is not None:
            rule = reader.read(_RepetitionDetection, self.repetition_detection, "repetition_detection")
            given["repetition_detection"] = RepetitionDetection(*astuple(rule))
        return replace(defaults, **{name: value for name, value in given.items() if value is not None})


class RouteFields(SamplingFields, frozen=True, kw_only=True):
    """The fields of every route that generates."""

    # A protocol's names for fields of `SamplingParams`. One that is given wins over vLLM's name.
    aliases: ClassVar[Mapping[str, str]] = {"max_tokens": "max_completion_tokens"}

    model: str | None = None
    stream: bool = False
    max_completion_tokens: int | None = None
    vllm_xargs: dict[str, Any] | None = None
    kv_transfer_params: _Object = None
    ec_transfer_params: _Object = None

    def sampling(
        self, reader: Reader, defaults: SamplingParams, grammar: Grammar | None = None, **overrides: object
    ) -> SamplingParams:
        reader.aliases = {key: name for key, name in self.aliases.items() if getattr(self, name) is not None}
        overrides |= {key: getattr(self, name) for key, name in reader.aliases.items()}
        return super().sampling(reader, defaults, grammar, extra_args=self._extra_args(), **overrides)

    def _extra_args(self) -> dict[str, Any] | None:
        """Merge `vllm_xargs` and the transfer fields. No other code builds a request's `extra_args`."""
        for key in TRANSFER_KEYS:
            if key in (self.vllm_xargs or {}):
                raise bad_request(f"vllm_xargs.{key}", f"is reserved; send {key} as a field of the request")
        merged = _copy(self.vllm_xargs or {}, "vllm_xargs")
        for key in TRANSFER_KEYS:
            if (value := getattr(self, key)) is not None:
                merged[key] = _copy(_as_dict(value, key), key)
        return merged or None


# For the routes whose reply has one answer and no place for log probabilities.
ONE_PLAIN_CHOICE = RouteFields.unsupported | {
    "logprobs": (False,),
    "n": (1,),
    "prompt_logprobs": (),
    "top_logprobs": (0,),
}


def check_extra_args(given: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """Check and copy a Python caller's `extra_args`, which also hold its transfer parameters."""
    for key in TRANSFER_KEYS:
        if given and key in given:
            _as_dict(given[key], f"extra_args.{key}")
    return _copy(given, "extra_args") if given else None


def _as_dict(value: object, param: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise bad_request(param, f"must be an object (a dict), but is {quoted(value)}")
    return value


def _copy(value: Mapping[str, Any], param: str) -> dict[str, Any]:
    """Copy through msgpack, so that whatever passes here can be sent to the engine."""
    try:
        return msgspec.msgpack.decode(msgspec.msgpack.encode(value), type=dict[str, Any])
    except (OverflowError, RecursionError, TypeError, ValueError) as error:
        raise bad_request(param, f"cannot be sent to the engine: {error}") from error
