"""Read Anthropic's request into a `Prompt` and `SamplingParams`."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, field

from foveal.errors import bad_request
from foveal.inputs.conversation import Conversation, Message, ThinkingBudget, Tool, Tools
from foveal.inputs.prompt import Prompt
from foveal.pipeline.pipeline import Pipeline
from foveal.server.anthropic.blocks import PART_TYPES, BlockReader, MessageFields, ToolFields
from foveal.server.reading.fields import Fields, Reader, Unsupported, read_as
from foveal.server.reading.formats import ResponseFormat, read_format
from foveal.server.reading.parts import ANY_EFFORT, PartReader, PromptFields
from foveal.server.reading.sampling_fields import ONE_PLAIN_CHOICE, RouteFields
from foveal.server.reading.tools import choose
from foveal_shared.sampling import SamplingParams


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


class _ToolChoice(Fields, frozen=True):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class MessagesFields(PromptFields, frozen=True, kw_only=True):
    messages: list[Annotated[Any, read_as(MessageFields)]]
    system: str | list[Any] = ""
    tools: tuple[Annotated[Any, read_as(ToolFields)], ...] = ()
    tool_choice: Annotated[dict[str, Any], read_as(_ToolChoice)] | None = None
    thinking: Annotated[dict[str, Any], read_as(_Thinking)] | None = None


def read_request(
    reader: Reader, pipeline: Pipeline, value: object
) -> tuple[MessagesRequest, Prompt, SamplingParams]:
    body, chat = reader.read_both(MessagesRequest, MessagesFields, value)
    if not chat.messages:
        raise bad_request("messages", "is empty; send at least one")
    blocks = BlockReader(reader, PartReader(reader, pipeline.options, chat, PART_TYPES), chat.tools)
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
    last = messages[-1] if messages else Message("user", ())
    if last.role == "assistant" and not (any(last.parts) or last.extras):
        messages.pop()
    continues = last.role == "assistant" and any(last.parts)
    if not messages:
        raise bad_request("messages", "has nothing but an empty answer")
    conversation = Conversation(
        tuple(messages), not continues, continues, _tools(reader, chat, blocks.tools), thinking_budget=budget
    )
    grammar = read_format(reader, config.format, "output_config.format")
    grammar = grammar or read_format(reader, body.output_format, "output_format")
    prompt = chat.prompt(conversation, "messages", effort)
    return body, prompt, body.sampling(reader, pipeline.checkpoint.sampling, grammar)


def _tools(reader: Reader, chat: MessagesFields, tools: Sequence[Tool]) -> Tools | None:
    choice = reader.read(_ToolChoice, chat.tool_choice or {"type": "auto"}, "tool_choice")
    mode = choice.type if choice.type in ("auto", "none") else "required"
    named = (choice.name, "tool_choice.name") if choice.type == "tool" else None
    return choose(reader, tools, mode, not choice.disable_parallel_tool_use, named)
