"""Read a request for structured output: a protocol's own format, or vLLM's `structured_outputs`."""

from typing import Annotated, Any, ClassVar, Literal

import msgspec

from foveal.errors import bad_request
from foveal.inputs.grammars.relaxing import relaxed
from foveal.inputs.grammars.rules import of_choice, of_pattern, of_schema
from foveal.server.reading.fields import Fields, Reader, Unsupported, read_as
from foveal.server.reading.json_body import JsonLimits
from foveal_shared.constraints import Grammar


class _Schema(Fields, frozen=True, kw_only=True):
    ignored = frozenset({"description", "name"})

    schema: dict[str, Any] | None = None
    strict: bool = False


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
    inner: _Schema = given
    inner_param = param
    if given.json_schema is not None:
        inner_param = f"{param}.json_schema"
        inner = reader.read(_Schema, given.json_schema, inner_param)
    if inner.schema is None:
        if given.type == "json_object":
            return of_schema({"type": "object"}, param)
        raise bad_request(inner_param, "has no schema")
    param = f"{inner_param}.schema"
    return of_schema(inner.schema, param) if inner.strict else relaxed_grammar(reader, inner.schema, param)


def relaxed_grammar(reader: Reader, schema: dict[str, Any], param: str) -> Grammar:
    """Build the grammar of a schema that is not strict, and warn of what it cannot enforce."""
    grammar = of_schema(schema, param)  # first, since it refuses a schema that is too large to walk
    rest = _relax(reader, schema, param)
    return grammar if rest == schema else of_schema(rest, param)


def enforceable(reader: Reader, schema: dict[str, Any], param: str) -> dict[str, Any]:
    """Like `relaxed_grammar`, but return the schema, for a caller that builds a larger grammar around it."""
    of_schema(schema, param)
    return _relax(reader, schema, param)


def _relax(reader: Reader, schema: dict[str, Any], param: str) -> dict[str, Any]:
    loosened: dict[str, None] = {}
    rest: dict[str, Any] = relaxed(schema, loosened)
    if loosened:
        reader.notes.append(f"{param} is enforced, but not all that it says with {', '.join(loosened)}")
    return rest


def read_structured_outputs(reader: Reader, value: object) -> Grammar | None:
    param = "structured_outputs"
    if value is None:
        return None
    given = reader.read(_StructuredOutputs, value, param)
    if given.json_object + sum(value is not None for value in (given.json, given.regex, given.choice)) != 1:
        raise bad_request(param, "must have exactly one of json, regex, choice and json_object")
    if given.regex is not None:
        return of_pattern(given.regex, f"{param}.regex")
    if given.choice is not None:
        return of_choice(given.choice, f"{param}.choice")
    if given.json is None:
        return of_schema({"type": "object"}, param)
    param = f"{param}.json"
    return relaxed_grammar(reader, _as_object(given.json, param), param)


def _as_object(schema: str | dict[str, Any], param: str) -> dict[str, Any]:
    if isinstance(schema, dict):
        return schema
    try:
        JsonLimits().feed_text(schema)
        return msgspec.json.decode(schema, type=dict[str, Any])
    except ValueError as error:
        raise bad_request(param, f"is not a JSON object: {error}") from error
