"""Read a request's `tools` and `tool_choice`."""

from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any, Literal, cast, get_args

from msgspec import Meta

from foveal.errors import bad_request, quoted
from foveal.inputs.conversation import Tool, Tools
from foveal.server.reading.fields import Fields, Reader, read_as

Name = Annotated[str, Meta(min_length=1, max_length=256)]
Mode = Literal["none", "auto", "required"]

_MAX_TOOLS = 1024


class _Function(Fields, frozen=True):
    ignored = frozenset({"type"})

    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class _Named(Fields, frozen=True):
    ignored = frozenset({"type"})

    name: Name


class _Nested(Fields, frozen=True):
    function: Annotated[dict[str, Any], read_as(_Function)]
    type: Literal["function"] = "function"


NestedTool = Annotated[Any, read_as(_Nested)]
FlatTool = Annotated[Any, read_as(_Function)]


def read_openai_tools(
    reader: Reader, given: Sequence[object], choice: str | dict[str, Any], parallel: bool, nested: bool
) -> Tools | None:
    """Read OpenAI's tools. A chat has each one `nested` under `function`, and a response has it flat."""

    def function_in(value: Any, path: str) -> tuple[Any, str]:
        if isinstance(value, dict) and value.get("type") not in (None, "function"):
            raise bad_request(f"{path}.type", f"is {quoted(value['type'])}, but only function is supported")
        return (reader.read(_Nested, value, path).function, f"{path}.function") if nested else (value, path)

    tools = []
    for index, value in enumerate(given):
        function, path = function_in(value, f"tools[{index}]")
        read = reader.read(_Function, function, path)
        tools.append(
            make_tool(read.name, read.description, read.parameters, f"{path}.parameters", read.strict)
        )
    if isinstance(choice, dict):
        named, path = function_in(choice, "tool_choice")
        return choose(tools, "required", parallel, (reader.read(_Named, named, path).name, f"{path}.name"))
    if choice not in get_args(Mode):
        raise bad_request(
            "tool_choice", f"is {quoted(choice)}, but must be none, auto, required or a function"
        )
    return choose(tools, cast(Mode, choice), parallel)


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
    tools: Sequence[Tool], mode: Mode, parallel: bool, named: tuple[str, str] | None = None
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
        return Tools(tuple(tools), chosen, parallel=False)
    if mode == "required" and not tools:
        raise bad_request("tool_choice", "requires a call, but there are no tools")
    return Tools(tuple(tools), mode, parallel) if tools else None
