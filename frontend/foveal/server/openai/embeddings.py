"""`POST /v1/embeddings`."""

import time
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

import msgspec
import pybase64
from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

from foveal.errors import bad_request
from foveal.inputs.prompt import Prompt, Raw
from foveal.outputs.generation import PromptTokensDetails
from foveal.pipeline.pipeline import Pipeline
from foveal.pipeline.pooling import Input, Pooled, Pooler, Vector
from foveal.server.exchange import Exchange
from foveal.server.openai.messages import ChatFields, Messages, read_chat
from foveal.server.reading.fields import Reader, Unsupported
from foveal.server.reading.parts import PromptFields
from foveal.server.reading.pooling import InputReader, PoolingFields, check_count, numbered
from foveal.server.writing import Reply, new_id, pre_encoded

_CHATS = {"anyOf": [msgspec.json.schema(Messages), msgspec.json.schema(list[Messages])]}


class EmbeddingRequest(PoolingFields, frozen=True, kw_only=True):
    unsupported: ClassVar[Unsupported] = PoolingFields.unsupported | {
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
    }

    dimensions: Annotated[int, Meta(ge=1)] | None = None
    encoding_format: Literal["float", "base64"] = "float"


class EmbeddingInputs(PromptFields, frozen=True, kw_only=True):
    unsupported: ClassVar[Unsupported] = {"chat_template": ()}

    input: str | dict[str, Any] | list[Any] | None = None
    messages: Annotated[list[Any], Meta(extra_json_schema=_CHATS)] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False


class PoolingUsage(Struct):
    prompt_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails

    @classmethod
    def of(cls, pooled: Pooled) -> "PoolingUsage":
        return cls(pooled.usage.prompt_tokens, pooled.usage.total_tokens, pooled.usage.prompt_tokens_details)


class Embedding(Struct, tag_field="object", tag="embedding"):
    index: int
    embedding: list[float] | str


class Embeddings(Reply, tag_field="object", tag="list"):
    id: str
    created: int
    model: str
    data: list[Embedding]
    usage: PoolingUsage


async def embeddings(exchange: Exchange) -> None:
    reader, pipeline = exchange.reader, exchange.pipeline
    body, given = reader.read_both(EmbeddingRequest, EmbeddingInputs, exchange.body)
    exchange.choose_model(body.model)
    pooler = Pooler(pipeline, body.options, exchange.adapter)
    if (given.input is None) == (given.messages is None):
        raise bad_request("input", "or messages is required, and not both")
    param, value = ("input", given.input) if given.messages is None else ("messages", given.messages)
    if is_one_input(value):
        by_path: Mapping[str, object] = {param: value}
    else:
        check_count(value, param)
        by_path = numbered(value, param)
    inputs = await exchange.run(read_inputs, reader, pipeline, given, by_path)
    pooled = await pooler.embed(exchange.reservation, inputs)
    reader.notes += pooled.warnings
    values = sum(map(len, pooled.vectors))
    data = await pipeline.threads.run(_written, pooled.vectors, body.encoding_format, cost=values)
    envelope = new_id("embd-"), int(time.time()), exchange.model_name
    await exchange.reply(Embeddings(*envelope, data, PoolingUsage.of(pooled), warnings=reader.warnings))


def is_one_input(value: object) -> bool:
    """Tell one input from a list of them. Token ids and a chat are lists too."""
    return not isinstance(value, list | tuple) or _is_ids(value) or _is_chat(value)


def read_inputs(
    reader: Reader, pipeline: Pipeline, fields: EmbeddingInputs, by_path: Mapping[str, object]
) -> list[Input | Prompt]:
    inputs, task = InputReader(reader, pipeline.options, fields), pipeline.checkpoint.task

    def read(value: object, path: str) -> Input | Prompt:
        if _is_ids(value):
            return Prompt(Raw(_ids(pipeline, value, path)), path, cache_salt=fields.cache_salt)
        if not (isinstance(value, list | tuple) or fields.messages):
            return inputs.one(value, path)
        if not isinstance(value, list | tuple):
            raise bad_request(path, "must be a conversation: a list of messages")
        shared = {name: field for name, field in asdict(fields).items() if name not in ("input", "messages")}
        chat = ChatFields(**shared, messages=list(value))
        if chat.add_generation_prompt is None and not chat.continue_final_message:
            chat = replace(chat, add_generation_prompt=bool(task and task.add_generation_prompt))
        return read_chat(reader, pipeline.options, chat, path)

    return [read(value, path) for path, value in by_path.items()]


def _is_ids(value: object) -> bool:
    return isinstance(value, list | tuple) and bool(value) and type(value[0]) is int


def _is_chat(value: object) -> bool:
    return isinstance(value, list | tuple) and any(isinstance(m, dict) and "role" in m for m in value[:1])


def _ids(pipeline: Pipeline, given: Any, param: str) -> list[int]:
    if any(type(token) is not int for token in given):
        raise bad_request(param, "begins with a token id, but has other values too")
    if (largest := max(given)) >= pipeline.backend.vocab_size:
        advice = "if LangChain sent them, give it check_embedding_ctx_length=False"
        raise bad_request(param, f"has token {largest}, so its ids are another tokenizer's; {advice}")
    return list(given)


def _written(vectors: Sequence[Vector], encoding: str) -> list[Embedding]:
    written = (
        pybase64.b64encode_as_string(v.tobytes()) if encoding == "base64" else v.tolist() for v in vectors
    )
    return [pre_encoded(Embedding(index, values)) for index, values in enumerate(written)]
