"""The arguments and the outputs of `embed` and `score`, under vLLM's names."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from foveal.errors import bad_request, quoted
from foveal.inputs.prompt import Prompt, Raw
from foveal.llm.prompts import read_prompt
from foveal.outputs.generation import Usage
from foveal.pipeline.pipeline import Pipeline
from foveal.pipeline.pooling import Input, Pooled, PoolingOptions
from foveal.runtime.admission import Reservation
from foveal.server.openai.embeddings import EmbeddingInputs, EmbeddingRequest, read_inputs
from foveal.server.reading.fields import Reader
from foveal.server.reading.pooling import numbered


@dataclass(frozen=True, kw_only=True)
class PoolingParams:
    dimensions: int | None = None
    use_activation: bool | None = None
    truncate_prompt_tokens: int | None = None


@dataclass
class EmbeddingOutput:
    embedding: list[float]


@dataclass
class ScoringOutput:
    score: float


@dataclass
class PoolingRequestOutput:
    request_id: str
    outputs: Any  # an `EmbeddingOutput` or a `ScoringOutput`
    prompt_token_ids: list[int]
    num_cached_tokens: int
    usage: Usage
    warnings: list[str]
    finished: bool = True


def read_fields(
    reader: Reader, params: object, fields: dict[str, Any]
) -> tuple[PoolingOptions, EmbeddingInputs]:
    """`fields` are those of a request over HTTP."""
    if not isinstance(params, PoolingParams | None):
        raise bad_request("pooling_params", f"must be a PoolingParams, but is {quoted(params)}")
    stated = {name: value for name, value in vars(params or PoolingParams()).items() if value is not None}
    request, inputs = reader.read_both(EmbeddingRequest, EmbeddingInputs, stated | fields)
    return request.options, inputs


def read_input(
    reader: Reader, pipeline: Pipeline, fields: EmbeddingInputs, value: object, param: str
) -> Input | Prompt:
    """Read what HTTP takes, or a prompt's dict. That is a whole prompt only with ids, or text and media."""
    if not isinstance(value, Mapping) or value.keys() & {"content", "text"}:
        (read,) = read_inputs(reader, pipeline, fields, {param: value})
        return read
    shared = {
        "prompt": "",
        "mm_processor_kwargs": fields.mm_processor_kwargs,
        "cache_salt": fields.cache_salt,
    }
    prompt = read_prompt(reader, pipeline.options, {**shared, **value}, param)
    assert isinstance(prompt.content, Raw)
    if not isinstance(text := prompt.content.content, str) or (text and prompt.media):
        return prompt
    return Input(
        tuple(prompt.media) or (text,), replace(prompt, add_special_tokens=fields.add_special_tokens)
    )


def read_side(
    reader: Reader, pipeline: Pipeline, fields: EmbeddingInputs, given: object, param: str
) -> list[Input]:
    """Read the queries or the documents of `score`."""
    inputs = []
    for path, value in numbered(given, param).items():
        if not isinstance(read := read_input(reader, pipeline, fields, value, path), Input):
            raise bad_request(path, "must be a string, media, or a dict with a list of parts as its content")
        inputs.append(read)
    return inputs


async def pooled(
    pipeline: Pipeline, request_id: str, run: Callable[[Reservation], Awaitable[Pooled]], is_score: bool
) -> PoolingRequestOutput:
    with pipeline.admission.reserve() as reservation:
        (vector,), (prompt,), usage, warnings = await run(reservation)
    output = ScoringOutput(vector.item()) if is_score else EmbeddingOutput(vector.tolist())
    cached = usage.prompt_tokens_details.cached_tokens
    return PoolingRequestOutput(request_id, output, list(prompt.tokens), cached, usage, warnings)
