"""Read the messages of Anthropic's request, block by block."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal

from msgspec import field

from foveal.errors import bad_request
from foveal.inputs.conversation import Message, Part, Tool
from foveal.media.item import Kind
from foveal.media.sources.data_urls import Base64
from foveal.server.reading.fields import Fields, Reader, Unsupported, read_as
from foveal.server.reading.media_parts import Given, MediaExtensions
from foveal.server.reading.parts import PartReader
from foveal.server.reading.tools import Name, is_hosted, make_tool

PART_TYPES = "text, image, document, a user's tool_result, or an assistant's tool_use or thinking"

_HINTS = frozenset({"cache_control"})  # every prefix is cached anyway


class ToolFields(Fields, frozen=True):
    unsupported: ClassVar[Unsupported] = {"type": ("custom",)}
    ignored = _HINTS | {"allowed_callers", "defer_loading", "eager_input_streaming"}  # every tool is offered

    name: Name
    input_schema: dict[str, Any]
    description: str | None = None
    strict: bool = False


class _Text(Fields, frozen=True):
    ignored = _HINTS | {"citations", "parsed_output"}

    type: Literal["text"]
    text: str


class _Source(Fields, frozen=True):
    ignored = frozenset({"media_type"})  # the format is read from the data

    type: Literal["base64", "url"]
    data: str | None = None
    url: str | None = None


class _Image(MediaExtensions, frozen=True, kw_only=True):
    ignored = _HINTS

    type: Literal["image"]
    source: Annotated[dict[str, Any], read_as(_Source)] | None = None


class _DocumentSource(Fields, frozen=True):
    ignored = _Source.ignored

    type: Literal["base64", "url", "text", "content"]
    data: str | None = None
    url: str | None = None
    content: str | list[Any] = ""


class _Document(MediaExtensions, frozen=True, kw_only=True):
    unsupported: ClassVar[Unsupported] = {"citations": ({}, {"enabled": False})}
    ignored = _HINTS

    type: Literal["document"]
    source: Annotated[dict[str, Any], read_as(_DocumentSource)] | None = None
    title: str = ""
    context: str = ""


class _ToolReference(Fields, frozen=True):
    ignored = _HINTS

    type: Literal["tool_reference"]
    tool_name: str


class _ToolChange(Fields, frozen=True):
    ignored = _HINTS

    type: Literal["tool_addition", "tool_removal"]
    tool: dict[str, Any]


class _ChangedTool(Fields, frozen=True):
    type: Literal["tool_reference", "tool_definition"]
    name: str = ""
    definition: Any = None


class _Thought(Fields, frozen=True):
    ignored = _HINTS | {"data", "signature"}

    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class _ToolUse(Fields, frozen=True):
    ignored = _HINTS | {"caller"}

    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any] = field(default_factory=dict)


class _ToolResult(Fields, frozen=True):
    ignored = _HINTS | {"status", "toolset_name"}

    type: Literal["tool_result"]
    tool_use_id: str
    content: str | list[Annotated[Any, read_as(_Text, _Image, _Document, _ToolReference)]] = ""
    is_error: bool = False


class MessageFields(Fields, frozen=True):
    role: Literal["user", "assistant", "system"]
    content: (
        str
        | list[
            Annotated[Any, read_as(_Text, _Image, _Document, _Thought, _ToolUse, _ToolResult, _ToolChange)]
        ]
    )


class BlockReader:
    def __init__(self, reader: Reader, parts: PartReader, tools: Sequence[object]) -> None:
        self._reader, self._parts = reader, parts
        self._tools = [
            tool for n, value in enumerate(tools) for tool in self._read_tool(value, f"tools[{n}]")
        ]
        self._redefined: dict[str, Tool] = {}
        self._removed: set[str] = set()

    @property
    def tools(self) -> list[Tool]:
        """The request's tools, with the changes that its messages have made."""
        kept = [tool for tool in self._tools if tool.name not in self._redefined]
        return [tool for tool in (*kept, *self._redefined.values()) if tool.name not in self._removed]

    def turns(self, value: object, path: str) -> Iterator[Message]:
        """Read one message. Each tool result in it becomes a separate message, before the rest."""
        message = self._reader.read(MessageFields, value, path)
        parts: list[Part] = []
        calls, thoughts, has_results = [], [], False
        for block, place in _listed(message.content, f"{path}.content"):
            match _type_of(block), message.role:
                case "tool_result", "user":
                    result, has_results = self._reader.read(_ToolResult, block, place), True
                    content = *["Error: "] * result.is_error, *self.parts(result.content, f"{place}.content")
                    yield Message("tool", content, {"tool_call_id": result.tool_use_id})
                case "tool_use", "assistant":
                    call = self._reader.read(_ToolUse, block, place)
                    calls.append(self._parts.call(call.id, call.name, call.input))
                case "thinking" | "redacted_thinking", "assistant":
                    thoughts.append(self._reader.read(_Thought, block, place).thinking)
                case _:
                    parts += self._parts_of(block, place)
        extras = {"tool_calls": calls, "reasoning_content": "".join(thoughts)}
        if parts or not (has_results or (message.role == "system" and message.content)):
            yield Message(
                message.role, tuple(parts), {name: extra for name, extra in extras.items() if extra}
            )

    def parts(self, content: str | list[Any], path: str) -> tuple[Part, ...]:
        return tuple(part for block, place in _listed(content, path) for part in self._parts_of(block, place))

    def _parts_of(self, block: object, path: str) -> list[Part]:
        read = self._reader.read
        match _type_of(block):
            case "text":
                return [read(_Text, block, path).text]
            case "image":
                image, param = read(_Image, block, path), f"{path}.source"
                source = None if image.source is None else read(_Source, image.source, param)
                return [self._parts.media(_given("image", source, param), image, path)]
            case "document":
                document = read(_Document, block, path)
                return [*filter(None, (document.title, document.context)), *self._document(document, path)]
            case "tool_reference":
                return [f"The tool {read(_ToolReference, block, path).tool_name} can be called."]
            case "tool_addition" | "tool_removal":
                self._change_tools(read(_ToolChange, block, path), f"{path}.tool")
                return []
            case other:
                raise self._parts.wrong_type(other, path)

    def _document(self, document: _Document, path: str) -> Sequence[Part]:
        param = f"{path}.source"
        source = (
            None if document.source is None else self._reader.read(_DocumentSource, document.source, param)
        )
        if source and source.type == "content":
            if document.uuid is not None:
                raise bad_request(f"{path}.uuid", "names a file, and not a list of blocks; leave it out")
            return self.parts(source.content, f"{param}.content")
        if source and source.type == "text" and source.data is not None and document.uuid is None:
            return [source.data]
        return [self._parts.media(_given("document", source, param), document, path)]

    def _change_tools(self, change: _ToolChange, path: str) -> None:
        if is_hosted(self._reader, change.tool, path):
            return
        changed = self._reader.read(_ChangedTool, change.tool, path)
        name = changed.name
        if changed.type == "tool_definition":
            for tool in self._read_tool(changed.definition, f"{path}.definition"):
                name, self._redefined[tool.name] = tool.name, tool
        (self._removed.add if change.type == "tool_removal" else self._removed.discard)(name)

    def _read_tool(self, value: object, path: str) -> list[Tool]:
        if is_hosted(self._reader, value, path):
            return []
        tool = self._reader.read(ToolFields, value, path)
        return [
            make_tool(tool.name, tool.description, tool.input_schema, f"{path}.input_schema", tool.strict)
        ]


def _given(kind: Kind, source: _Source | _DocumentSource | None, param: str) -> Given:
    if source is None:
        return Given(kind, None, param, param, [])
    if source.type == "url":
        return Given(kind, source.url or None, param, f"{param}.url", [])
    content: object = None
    if source.data:  # text is encoded as UTF-16, whose byte order mark rules out any other format
        content = Base64(source.data) if source.type == "base64" else source.data.encode("utf-16")
    return Given(kind, content, param, f"{param}.data", [])


def _listed(content: str | list[Any], path: str) -> Iterator[tuple[object, str]]:
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return ((block, f"{path}[{index}]") for index, block in enumerate(blocks))


def _type_of(block: object) -> object:
    return block.get("type") if isinstance(block, dict) else "text"  # reading it then raises the error
