"""Read OpenAI's chat messages into a `Prompt`."""

from typing import Annotated, Any, ClassVar

from foveal.errors import bad_request
from foveal.inputs.conversation import CUSTOM_ARGUMENT, Conversation, Message
from foveal.inputs.prompt import Prompt
from foveal.media.resolver import OptionResolver
from foveal.server.reading.fields import Fields, Reader, Unsupported, read_as
from foveal.server.reading.parts import PART_TYPES, Content, PartReader, PromptFields, read_role
from foveal.server.reading.tools import NestedTool, read_openai_tools


class _Function(Fields, frozen=True):
    ignored = frozenset({"parsed_arguments"})

    name: str
    arguments: str | dict[str, Any] = "{}"


class _Custom(Fields, frozen=True):
    name: str
    input: str = ""


class _ToolCall(Fields, frozen=True):
    ignored = frozenset({"index", "type"})

    function: Annotated[dict[str, Any], read_as(_Function)] | None = None
    custom: Annotated[dict[str, Any], read_as(_Custom)] | None = None
    id: str = ""


class _Message(Fields, frozen=True):
    unsupported: ClassVar[Unsupported] = {"audio": (), "function_call": ()}
    ignored = frozenset({"annotations", "parsed", "refusal"})

    role: str
    content: Content | None = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[Annotated[Any, read_as(_ToolCall)]] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


Messages = list[Annotated[Any, read_as(_Message)]]


class ChatFields(PromptFields, frozen=True, kw_only=True):
    """The fields that shape a chat's prompt, over HTTP and in Python."""

    unsupported: ClassVar[Unsupported] = {"chat_template": (), "documents": ([],), "functions": ([],)}

    messages: Messages
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    tools: tuple[NestedTool, ...] = ()
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None


def read_chat(reader: Reader, options: OptionResolver, chat: ChatFields, param: str = "messages") -> Prompt:
    if not chat.messages:
        raise bad_request(param, "is empty; send at least one")
    if chat.continue_final_message and chat.add_generation_prompt:
        raise bad_request("continue_final_message", "needs add_generation_prompt to be false")
    tools = read_openai_tools(reader, chat.tools, chat.tool_choice, chat.parallel_tool_calls, nested=True)
    parts = PartReader(reader, options, chat, PART_TYPES)
    messages = tuple(_message(reader, parts, value, f"{param}[{n}]") for n, value in enumerate(chat.messages))
    new_turn = chat.add_generation_prompt is not False and not chat.continue_final_message
    conversation = Conversation(messages, new_turn, chat.continue_final_message, tools)
    return chat.prompt(conversation, param, chat.reasoning_effort)


def _message(reader: Reader, parts: PartReader, value: object, path: str) -> Message:
    message = reader.read(_Message, value, path)
    role = read_role(message.role, f"{path}.role")
    if message.content is None and role != "assistant":
        raise bad_request(f"{path}.content", "is required")
    content, calls = parts.parts(message.content, f"{path}.content"), []
    for number, given in enumerate(message.tool_calls or ()):
        call = reader.read(_ToolCall, given, place := f"{path}.tool_calls[{number}]")
        if call.custom is not None:
            custom = reader.read(_Custom, call.custom, f"{place}.custom")
            function = _Function(custom.name, {CUSTOM_ARGUMENT: custom.input})
        elif call.function is not None:
            function = reader.read(_Function, call.function, f"{place}.function")
        else:
            raise bad_request(f"{place}.function", "is required")
        calls.append(parts.call(call.id, function.name, function.arguments))
    extras = {
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        "tool_calls": calls or None,
        "reasoning_content": message.reasoning or message.reasoning_content,
    }
    return Message(role, content, {name: extra for name, extra in extras.items() if extra is not None})
