"""The fields and inputs that embedding and scoring share, over HTTP and in Python."""

from typing import Annotated, Any, ClassVar

import msgspec
from msgspec import Meta

from foveal.errors import bad_request
from foveal.inputs.conversation import Conversation, Message, Part
from foveal.media.resolver import OptionResolver
from foveal.pipeline.pooling import Input, PoolingOptions
from foveal.server.reading.fields import Fields, Reader, Unsupported, read_as
from foveal.server.reading.parts import PART_TYPES, Content, PartReader, PromptFields

MAX_INPUTS = 2048


class PoolingFields(Fields, frozen=True, kw_only=True):
    unsupported: ClassVar[Unsupported] = {"padding": (), "truncation_side": ("right",)}
    ignored = frozenset({"priority", "request_id", "user"})

    model: str | None = None
    use_activation: bool | None = None
    truncate_prompt_tokens: int | None = None
    instruction: str | None = None
    prompt_name: str | None = None

    @property
    def options(self) -> PoolingOptions:
        return msgspec.convert(self, PoolingOptions, from_attributes=True)


class _Parts(Fields, frozen=True):
    content: Content | None = None
    text: str | None = None  # as Cohere and Jina write a document


OneInput = str | Annotated[dict[str, Any], read_as(_Parts)]
Inputs = OneInput | list[Annotated[Any, Meta(extra_json_schema=msgspec.json.schema(OneInput))]]


class InputReader:
    """Reads inputs that are a string, or an object with a message's `content`."""

    def __init__(self, reader: Reader, options: OptionResolver, fields: PromptFields) -> None:
        self._reader, self._fields = reader, fields
        self._parts = PartReader(reader, options, fields, PART_TYPES)

    def each(self, given: object, param: str) -> list[Input]:
        """Read one input, or a list of them."""
        return [self.one(value, path) for path, value in numbered(given, param).items()]

    def one(self, given: object, param: str) -> Input:
        parts: tuple[Part, ...]
        if isinstance(given, str):
            parts = (given,)
        elif not isinstance(given, dict):
            raise bad_request(param, "must be a string, or an object with a list of parts as its content")
        elif ((read := self._reader.read(_Parts, given, param)).content is None) == (read.text is None):
            raise bad_request(param, "needs content or text, and not both")
        else:
            parts = self._parts.parts(read.text or read.content, f"{param}.content")
        return Input(parts, self._fields.prompt(Conversation((Message("user", parts),)), param))


def numbered(given: object, param: str) -> dict[str, object]:
    if not isinstance(given, list | tuple):
        return {param: given}
    if not given:
        raise bad_request(param, "is empty; send at least one")
    return {f"{param}[{index}]": value for index, value in enumerate(given)}


def check_count(given: object, param: str) -> None:
    if isinstance(given, list) and len(given) > MAX_INPUTS:
        raise bad_request(param, f"has {len(given)} entries, above the limit of {MAX_INPUTS}")


def paired(queries: list[Input], documents: list[Input], param: str) -> list[tuple[Input, Input]]:
    """One query goes with every document. Several go with one document each."""
    if len(queries) not in (1, len(documents)):
        problem = f"has {len(queries)} entries for {len(documents)} documents; send one, or one for each"
        raise bad_request(param, problem)
    return list(zip(queries * (len(documents) // len(queries)), documents, strict=True))
