"""Read a request for a response into a `Prompt` and `SamplingParams`."""

from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import Annotated, Any, ClassVar, Literal

from msgspec import field
from msgspec.structs import replace

from foveal.errors import bad_request, quoted
from foveal.inputs.conversation import CUSTOM_ARGUMENT, Conversation, Message, Part, qualified
from foveal.inputs.prompt import Prompt
from foveal.server.openai.common import HINTS
from foveal.server.reading.fields import Fields, Reader, Unsupported, read_as
from foveal.server.reading.formats import read_format
from foveal.server.reading.parts import Content, PartReader, PromptFields, read_role
from foveal.server.reading.sampling_fields import ONE_PLAIN_CHOICE, RouteFields
from foveal.server.reading.tools import FlatTool, read_openai_tools
from foveal_shared.sampling import SamplingParams

PART_TYPES = "input_text, input_image, input_file, input_audio or output_text"

_ITEM_FIELDS = frozenset({"async", "caller", "id", "status"})
_ITEM_TYPES = "message, function_call, function_call_output, custom_tool_call, custom_tool_call_output"
_HOSTED_CALLS = ("code_interpreter_call", "file_search_call", "image_generation_call", "web_search_call")


class ResponsesRequest(RouteFields, frozen=True, kw_only=True):
    """The fields that shape the answer."""

    unsupported: ClassVar[Unsupported] = ONE_PLAIN_CHOICE | {
        "background": (False,),
        "context_management": ([],),
        "conversation": (),
        "previous_input_messages": ([],),
        "prompt": (),
        "truncation": ("disabled",),
    }
    # `max_tool_calls` counts only built-in tools.
    ignored = HINTS | {"max_tool_calls", "prompt_cache_retention", "stream_options"}
    aliases: ClassVar[Mapping[str, str]] = {"max_tokens": "max_output_tokens"}

    max_output_tokens: int | None = None
    text: dict[str, Any] = field(default_factory=dict)
    include: tuple[str, ...] = ()
    metadata: dict[str, str] = field(default_factory=dict)
    store: bool = True

    def params(self, reader: Reader, defaults: SamplingParams) -> SamplingParams:
        if "message.output_text.logprobs" in self.include:
            raise bad_request("include", "asks for logprobs, which only /v1/chat/completions gives")
        grammar = read_format(reader, reader.read(_Text, self.text, "text").format, "text.format")
        return self.sampling(reader, defaults, grammar)


class _Text(Fields, frozen=True):
    unsupported: ClassVar[Unsupported] = {"verbosity": ("medium",)}

    format: Any = None


class _Reasoning(Fields, frozen=True):
    ignored = frozenset({"generate_summary", "summary"})  # the reasoning itself is returned

    effort: str | None = None


class _Message(Fields, frozen=True):
    ignored = _ITEM_FIELDS | {"phase"}

    role: str
    content: Content
    type: Literal["message"] = "message"


class _Call(Fields, frozen=True):
    ignored = _ITEM_FIELDS | {"parsed_arguments"}

    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = "{}"
    input: str = ""  # a custom tool's


class _CallOutput(Fields, frozen=True):
    ignored = _ITEM_FIELDS | {"name", "namespace"}

    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Content


class _Reference(Fields, frozen=True):
    id: str
    type: Literal["item_reference"] = "item_reference"


class _Thought(Fields, frozen=True):
    ignored = _ITEM_FIELDS | {"encrypted_content", "summary"}

    type: Literal["reasoning"]
    content: tuple[Any, ...] = ()


class _ThoughtText(Fields, frozen=True):
    ignored = frozenset({"type"})

    text: str


class InputFields(PromptFields, frozen=True, kw_only=True):
    """The fields that shape the prompt."""

    input: str | tuple[Annotated[Any, read_as(_Message, _Call, _CallOutput, _Thought, _Reference)], ...] = ()
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: tuple[FlatTool, ...] = ()
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning: dict[str, Any] | None = None


def with_stored_items(
    reader: Reader, items: str | Sequence[object], find: Callable[[str, str], object]
) -> str | Sequence[object]:
    """Replace each reference with its stored item. `find` takes the item's id, and its path for errors."""

    def resolved(item: object, path: str) -> object:
        if isinstance(item, dict) and (item.get("type") == "item_reference" or item.keys() == {"id"}):
            return find(reader.read(_Reference, item, path).id, f"{path}.id")
        return item

    return (
        items if isinstance(items, str) else [resolved(item, f"input[{n}]") for n, item in enumerate(items)]
    )


def read_prompt(reader: Reader, given: InputFields, messages: Sequence[Message]) -> Prompt:
    if not messages:
        raise bad_request("input", "is empty; send text or at least one item")
    system = [Message("system", (given.instructions,))] if given.instructions else []
    tools = read_openai_tools(reader, given.tools, given.tool_choice, given.parallel_tool_calls, nested=False)
    effort = reader.read(_Reasoning, given.reasoning or {}, "reasoning").effort
    return given.prompt(Conversation((*system, *messages), tools=tools), "input", effort)


class ItemReader:
    """Reads items into messages. Reasoning, text and calls in a row become one assistant message."""

    def __init__(self, reader: Reader, parts: PartReader) -> None:
        self.messages: list[Message] = []
        self._reader, self._parts = reader, parts

    def resume(self, earlier: Sequence[Message], new_options: bool) -> None:
        """Start from a stored conversation. Without new options its media keeps its size and stays cached."""
        numbers = count()

        def resumed(part: Part) -> Part:
            if isinstance(part, str):
                return part
            part = replace(part, param=f"previous_response_id.media[{next(numbers)}]")
            return self._parts.with_options(part) if new_options else part

        self.messages += [replace(message, parts=tuple(map(resumed, message.parts))) for message in earlier]

    def read(self, items: str | Sequence[object], path: str) -> None:
        listed = [{"role": "user", "content": items}] if isinstance(items, str) else items
        for index, item in enumerate(listed):
            self.read_one(item, f"{path}[{index}]")

    def read_one(self, item: object, path: str) -> None:
        read = self._reader.read
        match item.get("type") if isinstance(item, dict) else None:
            case "message" | None:
                message = read(_Message, item, path)
                role = read_role(message.role, f"{path}.role")
                parts = self._parts.parts(message.content, f"{path}.content")
                continues = role == "assistant" and self._last_answer_lacks_text()
                self.messages.append(Message(role, parts, self._reopen().extras if continues else {}))
            case "function_call" | "custom_tool_call":
                call, turn = read(_Call, item, path), self._reopen()
                arguments = call.arguments if call.type == "function_call" else {CUSTOM_ARGUMENT: call.input}
                new_call = self._parts.call(call.call_id, qualified(call.namespace, call.name), arguments)
                calls = [*turn.extras.get("tool_calls", ()), new_call]
                self.messages.append(replace(turn, extras=turn.extras | {"tool_calls": calls}))
            case "function_call_output" | "custom_tool_call_output":
                result = read(_CallOutput, item, path)
                parts = self._parts.parts(result.output, f"{path}.output")
                self.messages.append(Message("tool", parts, {"tool_call_id": result.call_id}))
            case "reasoning":
                content = enumerate(read(_Thought, item, path).content)
                text = "".join(read(_ThoughtText, part, f"{path}.content[{n}]").text for n, part in content)
                self.messages.append(Message("assistant", (), {"reasoning_content": text}))
            case hosted if hosted in _HOSTED_CALLS:
                self._reader.notes.append(
                    f"{path} was left out, since this server has no tool for a {hosted}"
                )
            case other:
                kinds = f"{_ITEM_TYPES}, reasoning or item_reference"
                raise bad_request(f"{path}.type", f"is {quoted(other)}, but must be {kinds}")

    def _last_answer_lacks_text(self) -> bool:
        """Whether the last message is the assistant's, and has only reasoning or calls so far."""
        return any(last.role == "assistant" and not last.parts for last in self.messages[-1:])

    def _reopen(self) -> Message:
        """Remove and return the last message if it is the assistant's. Otherwise return an empty one."""
        if self.messages and self.messages[-1].role == "assistant":
            return self.messages.pop()
        return Message("assistant", ())
