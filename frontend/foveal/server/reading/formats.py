"""Read a request for structured output: a protocol's own format, or vLLM's `structured_outputs`."""

from typing import Annotated, Any, ClassVar, Literal

import msgspec

from foveal.errors import bad_request
from foveal.inputs.grammars.rules import of_choice, of_pattern, of_schema
from foveal.server.reading.fields import Fields, Reader, Unsupported, read_as
from foveal.server.reading.json_body import JsonLimits
from foveal_shared.constraints import Grammar


class _Schema(Fields, frozen=True, kw_only=True):
    ignored = frozenset({"description", "name", "strict"})  # the answer always keeps to the schema

    schema: dict[str, Any] | None = None


class _ResponseFormat(_Schema, frozen=True, kw_only=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Annotated[dict[str, Any], read_as(_Schema)] | None = None


class _StructuredOutputs(Fields, frozen=True):
    unsupported: ClassVar[Unsupported] = {
        "disable_additional_properties": (False,),
        "disable_any_whitespace": (False,),
        "grammar": (),
        "structural_tag": (),
        "whitespace_pattern": (),
    }
    ignored = frozenset({"disable_fallback"})

    json: str | dict[str, Any] | None = None
    regex: str | None = None
    choice: list[str] | None = None
    json_object: bool = False


ResponseFormat = Annotated[Any, read_as(_ResponseFormat)]
StructuredOutputs = Annotated[dict[str, Any], read_as(_StructuredOutputs)]


def read_format(reader: Reader, value: object, param: str) -> Grammar | None:
    """Read a response format. A chat has the schema under `json_schema`, other protocols beside `type`."""
    if value is None or (given := reader.read(_ResponseFormat, value, param)).type == "text":
        return None
    if given.type == "json_object":
        return of_schema({"type": "object"}, param)
    schema = given.schema
    if given.json_schema is not None:
        param = f"{param}.json_schema"
        schema = reader.read(_Schema, given.json_schema, param).schema
    if schema is None:
        raise bad_request(param, "has no schema")
    return of_schema(schema, f"{param}.schema")


def read_structured_outputs(reader: Reader, value: object) -> Grammar | None:
    param = "structured_outputs"
    if value is None:
        return None
    given = reader.read(_StructuredOutputs, value, param)
    if given.json_object + sum(form is not None for form in (given.json, given.regex, given.choice)) != 1:
        raise bad_request(param, "must have exactly one of json, regex, choice and json_object")
    if given.regex is not None:
        return of_pattern(given.regex, f"{param}.regex")
    if given.choice is not None:
        return of_choice(given.choice, f"{param}.choice")
    if given.json is None:
        return of_schema({"type": "object"}, param)
    return of_schema(_as_object(given.json, f"{param}.json"), f"{param}.json")


def _as_object(schema: str | dict[str, Any], param: str) -> dict[str, Any]:
    if isinstance(schema, dict):
        return schema
    try:
        JsonLimits().feed_text(schema)
        return msgspec.json.decode(schema, type=dict[str, Any])
    except ValueError as error:
        raise bad_request(param, f"is not a JSON object: {error}") from error
