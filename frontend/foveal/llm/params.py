"""The public `SamplingParams`, with vLLM's names and defaults."""

import sys
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from msgspec.structs import replace

from foveal.errors import bad_request, quoted
from foveal.llm.arguments import plain, reading
from foveal.server.reading.fields import Reader, Unsupported
from foveal.server.reading.sampling_fields import SamplingFields, check_extra_args
from foveal_shared import sampling


class _Fields(SamplingFields, frozen=True, kw_only=True):
    unsupported: ClassVar[Unsupported] = SamplingFields.unsupported | {
        "detokenize": (True,),
        "guided_decoding": (),
        "output_kind": (),
    }

    logprobs: int | None = None
    prompt_logprobs: int | None = None
    extra_args: dict[str, Any] | None = None


@dataclass(kw_only=True)
class StructuredOutputsParams:
    """The form of an answer. Give exactly one."""

    json: str | dict[str, Any] | None = None  # a JSON schema
    regex: str | None = None
    choice: list[str] | None = None
    json_object: bool | None = None


@dataclass
class RepetitionDetectionParams:
    """End an answer once a pattern repeats `min_count` times in a row. The sizes are in tokens."""

    max_pattern_size: int = 0
    min_pattern_size: int = 0
    min_count: int = 0


@dataclass(init=False)
class SamplingParams:
    """How tokens are chosen, and when an answer ends. `max_tokens=None` allows the rest of the context.

    A wrong value raises a `ValueError`: at construction, or on use if it was assigned later.
    """

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] | None = None
    seed: int | None = None
    max_tokens: int | None = 16
    min_tokens: int = 0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool = False
    extra_args: dict[str, Any] | None = None
    structured_outputs: StructuredOutputsParams | dict[str, Any] | None = None
    repetition_detection: RepetitionDetectionParams | dict[str, Any] | None = None

    def __init__(self, **given: Any) -> None:
        values = {field.name: given.get(field.name, field.default) for field in fields(self)}
        with reading() as reader:
            _read(reader, given | values)
        vars(self).update(values)


def read_params(reader: Reader, params: object, defaults: sampling.SamplingParams) -> sampling.SamplingParams:
    """Check and copy a caller's parameters. `None` means the model's defaults, and 16 tokens as in vLLM."""
    if params is None:
        return replace(defaults, max_tokens=SamplingParams.max_tokens)
    if not isinstance(params, SamplingParams):
        raise bad_request("sampling_params", f"must be a SamplingParams, but is {quoted(params)}")
    return _read(reader, vars(params))


def _read(reader: Reader, given: dict[str, Any]) -> sampling.SamplingParams:
    nested = StructuredOutputsParams | RepetitionDetectionParams
    given = {name: vars(value) if isinstance(value, nested) else value for name, value in given.items()}
    read = reader.read(_Fields, {name: plain(value) for name, value in given.items()})
    params = read.sampling(reader, sampling.SamplingParams())
    sampling.check_sampling(params, vocab_size=sys.maxsize)  # the pipeline checks ids against the model
    return replace(params, extra_args=check_extra_args(read.extra_args))
