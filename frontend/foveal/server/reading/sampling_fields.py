"""A caller's sampling fields, under OpenAI's and vLLM's names."""

from collections.abc import Mapping
from typing import Any, ClassVar

import msgspec
from msgspec.structs import replace

from foveal.errors import bad_request, quoted
from foveal.server.reading.fields import Fields, Reader
from foveal.server.reading.formats import read_structured_outputs
from foveal_shared.constraints import Grammar
from foveal_shared.sampling import TRANSFER_KEYS, SamplingParams


class SamplingFields(Fields, frozen=True, kw_only=True):
    """A field that is `None` takes the default."""

    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {
        "allowed_token_ids": (),
        "bad_words": ([],),
        "best_of": (1,),
        "length_penalty": (1,),
        "logits_processors": ([],),
        "logprob_token_ids": ([],),
        "prompt_logprobs": (),
        "repetition_detection": (),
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
    structured_outputs: dict[str, Any] | None = None

    def sampling(
        self,
        reader: Reader,
        defaults: SamplingParams,
        logprobs: int | None = None,
        form: Grammar | None = None,
    ) -> SamplingParams:
        """`form` is what the protocol's own field asks of the answer."""
        structured = read_structured_outputs(reader, self.structured_outputs)
        if structured and form:
            raise bad_request("structured_outputs", f"cannot be given together with {form.field}")
        given = {name: getattr(self, name, None) for name in SamplingParams.__struct_fields__}
        given |= {"logprobs": logprobs, "constraint": structured or form}
        given["stop"] = tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop))
        return replace(defaults, **{name: value for name, value in given.items() if value is not None})


def merge_extra_args(xargs: Mapping[str, Any] | None, typed: Mapping[str, Any]) -> dict[str, Any] | None:
    """A copy of `vllm_xargs`, with those of the typed transfer fields that were given laid over it."""
    for key in TRANSFER_KEYS:
        if key in (xargs or {}):
            raise bad_request(f"vllm_xargs.{key}", f"is reserved; send {key} as a field of the request")
    merged = _copy(xargs or {}, "vllm_xargs")
    for key in TRANSFER_KEYS:
        if typed[key] is not None:
            merged[key] = _copy(_as_dict(typed[key], key), key)
    return merged or None


def check_extra_args(given: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """A copy of a Python caller's `extra_args`, which is where its transfer parameters stand."""
    for key in TRANSFER_KEYS:
        if given and key in given:
            _as_dict(given[key], f"extra_args.{key}")
    return _copy(given, "extra_args") if given else None


def _as_dict(value: object, param: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise bad_request(param, f"must be an object (a dict), but is {quoted(value)}")
    return value


def _copy(value: Mapping[str, Any], param: str) -> dict[str, Any]:
    """Through the wire's own format, so that what passes here can be sent."""
    try:
        return msgspec.msgpack.decode(msgspec.msgpack.encode(value), type=dict[str, Any])
    except (OverflowError, RecursionError, TypeError, ValueError) as error:
        raise bad_request(param, f"cannot be sent to the engine: {error}") from error
