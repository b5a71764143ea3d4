"""Read Anthropic's request into a `Prompt` and `SamplingParams`."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, field

from foveal.errors import bad_request, quoted
from foveal.inputs.conversation import Conversation, Message, Part, ThinkingBudget, Tools
from foveal.inputs.prompt import Prompt
from foveal.media.sources.data_urls import Base64
from foveal.pipeline.pipeline import Pipeline
from foveal.server.reading.fields import Fields, Reader, Unsupported, read_as
from foveal.server.reading.formats import ResponseFormat, read_format
from foveal.server.reading.parts import ANY_EFFORT, MediaExtensions, PartReader, PromptFields
from foveal.server.reading.sampling_fields import ONE_PLAIN_CHOICE, RouteFields
from foveal.server.reading.tools import Name, choose, make_tool
from foveal_shared.sampling import SamplingParams

_HINTS = frozenset({"cache_control"})  # every prefix is cached anyway


class MessagesRequest(RouteFields, frozen=True, kw_only=True):
    unsupported: ClassVar[Unsupported] = ONE_PLAIN_CHOICE | {"container": (), "mcp_servers": ([],)}
    ignored = frozenset({"cache_control", "inference_geo", "metadata", "service_tier", "speed"})
    aliases: ClassVar[Mapping[str, str]] = {**RouteFields.aliases, "stop": "stop_sequences"}

    stop_sequences: tuple[str, ...] | None = None
    output_format: ResponseFormat = None
    output_config: dict[str, Any] = field(default_factory=dict)


class _OutputConfig(Fields, frozen=True):
    format: Any = None
    effort: str | None = None


class _Thinking(Fields, frozen=True):
    ignored = frozenset({"display"})

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[int, Meta(ge=1, le=2**31)] | None = None


class _Tool(Fields, frozen=True):
    unsupported: ClassVar[Unsupported] = {"type": ("custom",)}
    ignored = frozenset({"cache_control", "defer_loading", "eager_input_streaming"})

    name: Name
    input_schema: dict[str, Any]
    description: str | None = None
    strict: bool = False


class _ToolChoice(Fields, frozen=True):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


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
    ignored = _HINTS

    type: Literal["tool_result"]
    tool_use_id: str
    content: str | list[Annotated[Any, read_as(_Text, _Image)]] = ""
    is_error: bool = False


class _Message(Fields, frozen=True):
    role: Literal["user", "assistant", "system"]
    content: str | list[Annotated[Any, read_as(_Text, _Image, _Thought, _ToolUse, _ToolResult)]]


class MessagesFields(PromptFields, frozen=True, kw_only=True):
    messages: list[Annotated[Any, read_as(_Message)]]
    system: str | list[Any] = ""
    tools: tuple[Annotated[Any, read_as(_Tool)], ...] = ()
    tool_choice: Annotated[dict[str, Any], read_as(_ToolChoice)] | None = None
    thinking: Annotated[dict[str, Any], read_as(_Thinking)] | None = None


def read_request(
    reader: Reader, pipeline: Pipeline, value: object
) -> tuple[MessagesRequest, Prompt, SamplingParams]:
    body, chat = reader.read_both(MessagesRequest, MessagesFields, value)
    if not chat.messages:
        raise bad_request("messages", "is empty; send at least one")
    blocks = _BlockReader(reader, PartReader(reader, pipeline.options, chat))
    messages = [Message("system", blocks.parts(chat.system, "system"))] if chat.system else []
    for index, message in enumerate(chat.messages):
        messages += blocks.turns(message, f"messages[{index}]")
    config = reader.read(_OutputConfig, body.output_config, "output_config")
    effort, budget = config.effort, None
    if chat.thinking is not None:
        thinking = reader.read(_Thinking, chat.thinking, "thinking")
        effort = "none" if thinking.type == "disabled" else effort or ANY_EFFORT
        if thinking.budget_tokens:
            budget = ThinkingBudget(thinking.budget_tokens, "thinking.budget_tokens")
    # If the last message is the assistant's, the answer continues it.
    last = messages[-1]
    if last.role == "assistant" and not (any(last.parts) or last.extras):
        messages.pop()
    continues = last.role == "assistant" and any(last.parts)
    if not messages:
        raise bad_request("messages", "has nothing but an empty answer")
    conversation = Conversation(
        tuple(messages), not continues, continues, _tools(reader, chat), thinking_budget=budget
    )
    form = read_format(reader, config.format, "output_config.format")
    form = form or read_format(reader, body.output_format, "output_format")
    prompt = chat.prompt(conversation, "messages", effort)
    return body, prompt, body.sampling(reader, pipeline.checkpoint.sampling, form)


def _tools(reader: Reader, chat: MessagesFields) -> Tools | None:
    tools = []
    for index, value in enumerate(chat.tools):
        tool, param = reader.read(_Tool, value, f"tools[{index}]"), f"tools[{index}].input_schema"
        tools.append(make_tool(tool.name, tool.description, tool.input_schema, param, tool.strict))
    choice = reader.read(_ToolChoice, chat.tool_choice or {"type": "auto"}, "tool_choice")
    mode = choice.type if choice.type in ("auto", "none") else "required"
    named = (choice.name, "tool_choice.name") if choice.type == "tool" else None
    return choose(tools, mode, not choice.disable_parallel_tool_use, named)


class _BlockReader:
    def __init__(self, reader: Reader, parts: PartReader) -> None:
        self._reader, self._parts = reader, parts

    def turns(self, value: object, path: str) -> Iterator[Message]:
        """Read one message. Each tool result in it becomes a separate message, before the rest."""
        message = self._reader.read(_Message, value, path)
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
                    parts.append(self._part(block, place))
        extras = {"tool_calls": calls, "reasoning_content": "".join(thoughts)}
        if parts or not has_results:
            yield Message(
                message.role, tuple(parts), {name: extra for name, extra in extras.items() if extra}
            )

    def parts(self, content: str | list[Any], path: str) -> tuple[Part, ...]:
        return tuple(self._part(block, place) for block, place in _listed(content, path))

    def _part(self, block: object, path: str) -> Part:
        if (kind := _type_of(block)) == "text":
            return self._reader.read(_Text, block, path).text
        if kind != "image":
            kinds = "text, image, a user's tool_result, or an assistant's tool_use or thinking"
            raise bad_request(f"{path}.type", f"is {quoted(kind)}, but must be {kinds}")
        image, url, param = self._reader.read(_Image, block, path), None, f"{path}.source"
        required = param
        if image.source is not None:
            source = self._reader.read(_Source, image.source, param)
            url = source.url if source.type == "url" else source.data and Base64(source.data)
            required = f"{param}.{'url' if source.type == 'url' else 'data'}"
        if not url and image.uuid is None:
            raise bad_request(required, "is required, unless the block has a uuid")
        return self._parts.media("image", url or None, param, image, path)


def _listed(content: str | list[Any], path: str) -> Iterator[tuple[object, str]]:
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return ((block, f"{path}[{index}]") for index, block in enumerate(blocks))


def _type_of(block: object) -> object:
    return block.get("type") if isinstance(block, dict) else "text"  # reading it then raises the error
