"""The arguments and the outputs of `embed` and `score`, under vLLM's names."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from foveal.errors import bad_request, quoted
from foveal.inputs.prompt import Prompt, Raw
from foveal.llm.prompts import read_prompt
from foveal.outputs.generation import Usage
from foveal.pipeline.pipeline import Pipeline
from foveal.pipeline.pooling import Input, Pooled, Pooler, PoolingOptions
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
    """Read `params`, and the keyword arguments, which are the fields of `/v1/embeddings`."""
    if not isinstance(params, PoolingParams | None):
        raise bad_request("pooling_params", f"must be a PoolingParams, but is {quoted(params)}")
    stated = {name: value for name, value in vars(params or PoolingParams()).items() if value is not None}
    request, inputs = reader.read_both(EmbeddingRequest, EmbeddingInputs, stated | fields)
    return request.options, inputs


def read_input(
    reader: Reader, pipeline: Pipeline, fields: EmbeddingInputs, value: object, param: str
) -> Input | Prompt:
    """Read an input as HTTP takes it, or a prompt's dict.

    A dict with token ids, or with both text and media, is a whole prompt and gets no template.
    """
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


async def embed_one(
    pipeline: Pipeline, request_id: str, pooler: Pooler, given: Input | Prompt
) -> PoolingRequestOutput:
    with pipeline.admission.reserve() as reservation:
        pooled = await pooler.embed(reservation, [given])
    return _output(request_id, EmbeddingOutput(pooled.vectors[0].tolist()), pooled)


async def score_one(
    pipeline: Pipeline, request_id: str, pooler: Pooler, query: Input, document: Input
) -> PoolingRequestOutput:
    with pipeline.admission.reserve() as reservation:
        pooled = await pooler.score(reservation, [(query, document)])
    return _output(request_id, ScoringOutput(pooled.vectors[0].item()), pooled)


def _output(request_id: str, value: EmbeddingOutput | ScoringOutput, pooled: Pooled) -> PoolingRequestOutput:
    tokens, cached = list(pooled.prompts[0].tokens), pooled.usage.prompt_tokens_details.cached_tokens
    return PoolingRequestOutput(request_id, value, tokens, cached, pooled.usage, pooled.warnings)
