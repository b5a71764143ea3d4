"""Read a request's `tools` and `tool_choice`."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, cast, get_args

from msgspec import Meta
from msgspec.structs import replace

from foveal.errors import bad_request, quoted
from foveal.inputs.conversation import CUSTOM_ARGUMENT, Tool, Tools, qualified
from foveal.server.reading.fields import Fields, Reader, read_as
from foveal.server.reading.formats import enforceable

Name = Annotated[str, Meta(min_length=1, max_length=256)]
Mode = Literal["none", "auto", "required"]

_MAX_TOOLS = 1024
_HINTS = frozenset({"allowed_callers", "async", "cache_control", "defer_loading", "output_schema", "type"})
# The tools that a provider runs or defines. Anthropic's have a date.
_HOSTED = re.compile(
    r"(apply_patch|clock|code_interpreter|computer|file_search|image_generation|local_shell|mcp|shell"
    r"|programmatic_tool_calling|tool_search|web_search)(_\w+)?|\w+_\d{8}"
)
_CUSTOM_SCHEMA = {
    "type": "object",
    "properties": {CUSTOM_ARGUMENT: {"type": "string"}},
    "required": [CUSTOM_ARGUMENT],
    "additionalProperties": False,
}


class _Function(Fields, frozen=True):
    ignored = _HINTS

    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class _Custom(Fields, frozen=True):
    """A tool whose input is free text."""

    ignored = _HINTS

    name: Name
    description: str | None = None
    format: dict[str, Any] | None = None


class _Namespace(Fields, frozen=True):
    ignored = _HINTS

    name: Name
    tools: list[Any]
    description: str | None = None


class _Named(Fields, frozen=True):
    ignored = frozenset({"type"})

    name: Name
    namespace: Name | None = None


class _Nested(Fields, frozen=True):
    ignored = frozenset({"cache_control"})

    function: Annotated[dict[str, Any], read_as(_Function)] | None = None
    custom: Annotated[dict[str, Any], read_as(_Custom)] | None = None
    type: Literal["function", "custom"] = "function"


NestedTool = Annotated[Any, read_as(_Nested)]
FlatTool = Annotated[Any, read_as(_Function, _Custom, _Namespace)]


def read_openai_tools(
    reader: Reader, given: Sequence[object], choice: str | dict[str, Any], parallel: bool, nested: bool
) -> Tools | None:
    """Read OpenAI's tools. A chat has each one `nested` under its type, and a response has it flat."""
    tools = list(_read_tools(reader, given, "tools", nested))
    if isinstance(choice, dict):
        _, named, path = _unwrapped(reader, choice, "tool_choice", nested, ("function", "custom"))
        read = reader.read(_Named, named, path)
        return choose(
            reader, tools, "required", parallel, (qualified(read.namespace, read.name), f"{path}.name")
        )
    if choice not in get_args(Mode):
        raise bad_request(
            "tool_choice", f"is {quoted(choice)}, but must be none, auto, required or a function"
        )
    return choose(reader, tools, cast(Mode, choice), parallel)


def _read_tools(
    reader: Reader, given: Sequence[object], param: str, nested: bool, within: _Namespace | None = None
) -> Iterator[Tool]:
    kinds = ("function", "custom") if nested or within else ("function", "custom", "namespace")
    for index, value in enumerate(given):
        if is_hosted(reader, value, f"{param}[{index}]"):
            continue
        kind, fields, path = _unwrapped(reader, value, f"{param}[{index}]", nested, kinds)
        if kind == "namespace":
            namespace = reader.read(_Namespace, fields, path)
            yield from _read_tools(reader, namespace.tools, f"{path}.tools", nested, namespace)
            continue
        read = (
            _as_function(reader, fields, path) if kind == "custom" else reader.read(_Function, fields, path)
        )
        description, space = read.description, within.name if within else None
        if within and within.description and not index:  # once, since it can be long
            description = f"{within.description}\n{description or ''}".strip()
        tool = make_tool(
            qualified(space, read.name), description, read.parameters, f"{path}.parameters", read.strict
        )
        yield replace(tool, namespace=space, is_custom=kind == "custom")


def _unwrapped(
    reader: Reader, value: Any, path: str, nested: bool, kinds: Sequence[str]
) -> tuple[str, object, str]:
    """Return a tool's type, its fields and their path."""
    kind = value.get("type") if isinstance(value, dict) else None
    if (kind := "function" if kind is None else kind) not in kinds:
        raise bad_request(f"{path}.type", f"is {quoted(kind)}, but must be one of {', '.join(kinds)}")
    if nested and (value := getattr(reader.read(_Nested, value, path), kind)) is None:
        raise bad_request(f"{path}.{kind}", "is required")
    return kind, value, f"{path}.{kind}" if nested else path


def _as_function(reader: Reader, fields: object, path: str) -> _Function:
    """The model sees a custom tool as a function of one string. Its grammar goes into the description."""
    custom = reader.read(_Custom, fields, path)
    grammar, description = (custom.format or {}).get("grammar", custom.format), custom.description
    if isinstance(grammar, dict) and (definition := grammar.get("definition")):
        description = (
            f"{description or ''}\nIts {CUSTOM_ARGUMENT} follows this grammar:\n{definition}".lstrip()
        )
        reader.notes.append(f"{path}.format is shown to the model, but is not enforced")
    return _Function(custom.name, description, _CUSTOM_SCHEMA)


def is_hosted(reader: Reader, tool: object, path: str) -> bool:
    """Whether it is one of a provider's own tools. Such a tool is left out, with a warning."""
    kind = tool.get("type") if isinstance(tool, dict) else None
    if not (isinstance(kind, str) and _HOSTED.fullmatch(kind[:256])):
        return False
    reader.notes.append(f"{path} was left out, since this server has no {quoted(kind)} tool")
    return True


def make_tool(
    name: str, description: str | None, schema: dict[str, Any] | None, param: str, strict: bool
) -> Tool:
    """Build a tool in the one form that templates see, so that every protocol gives the same prompt."""
    if schema and schema.get("type") not in (None, "object"):
        raise bad_request(
            f"{param}.type", f"is {quoted(schema['type'])}, but a tool's arguments are an object"
        )
    function = {"name": name, "description": description, "parameters": schema}
    return Tool({key: value for key, value in function.items() if value is not None}, param, strict)


def choose(
    reader: Reader, tools: Sequence[Tool], mode: Mode, parallel: bool, named: tuple[str, str] | None = None
) -> Tools | None:
    """Check the tools against the choice. `named` is the tool that must be called, and that field's path."""
    if len(tools) > _MAX_TOOLS:
        raise bad_request("tools", f"has {len(tools)} entries, above the limit of {_MAX_TOOLS}")
    for name, count in Counter(tool.name for tool in tools).items():
        if count > 1:
            raise bad_request("tools", f"has {count} tools named {quoted(name)}")
    if named:
        if not (chosen := next((tool for tool in tools if tool.name == named[0]), None)):
            raise bad_request(named[1], f"is {quoted(named[0])}, which is not among the tools")
        return Tools(tuple(tools), _enforced(reader, chosen), parallel=False)
    if mode == "required":
        if not tools:
            raise bad_request("tool_choice", "requires a call, but there are no tools")
        tools = [_enforced(reader, tool) for tool in tools]
    return Tools(tuple(tools), mode, parallel) if tools else None


def _enforced(reader: Reader, tool: Tool) -> Tool:
    if tool.strict or (schema := tool.function.get("parameters")) is None:
        return tool
    return replace(tool, relaxed=enforceable(reader, schema, tool.param))
