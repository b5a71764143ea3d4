"""Write Anthropic's message, whole or as its stream of events."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from foveal.outputs.content_blocks import ContentBlock, ContentBlocks
from foveal.outputs.generation import Generation, PromptTokensDetails
from foveal.server.exchange import Exchange
from foveal.server.writing import ENTRY_BYTES, GenerationReply, Json, new_id


class TextBlock(Struct, tag="text"):
    text: str


class ThinkingBlock(Struct, tag="thinking"):
    thinking: str
    signature: str = ""


class ToolUseBlock(Struct, tag="tool_use"):
    id: str
    name: str
    input: Json


class MessageUsage(Struct):
    """As with Anthropic, `input_tokens` counts only those that were not cached."""

    input_tokens: int
    cache_read_input_tokens: int
    output_tokens: int
    prompt_tokens_details: PromptTokensDetails
    cache_creation_input_tokens: int = 0


class AnthropicMessage(GenerationReply, tag="message"):
    id: str
    role: Literal["assistant"]
    model: str
    content: list[TextBlock | ThinkingBlock | ToolUseBlock]
    usage: MessageUsage
    stop_reason: str | None
    stop_sequence: str | None
    finish_reason: Literal["repetition"] | None = None


class Event(GenerationReply):
    """An event of a streamed message. Its `type` decides which other fields it has."""

    type: str
    index: int | None = None
    delta: Json | None = None
    content_block: TextBlock | ThinkingBlock | ToolUseBlock | None = None
    message: AnthropicMessage | None = None
    usage: MessageUsage | None = None


class MessageWriter:
    def __init__(self, exchange: Exchange, generation: Generation, max_tokens: int | None) -> None:
        self._exchange, self._generation, self._max_tokens = exchange, generation, max_tokens
        self._blocks = ContentBlocks(generation)

    async def whole(self) -> None:
        async for _ in self._blocks:
            self._exchange.reservation.hold(ENTRY_BYTES)
        content, warnings = list(map(_content, self._blocks.all)), self._exchange.reader.warnings
        ending = self._stop() | self._generation.transfer_params
        await self._exchange.reply(replace(self._empty(), content=content, warnings=warnings, **ending))

    async def stream(self) -> None:
        exchange = self._exchange
        await exchange.begin_events(lambda: Event("ping"), named=True)
        async for change, block in self._blocks:
            if change == "open" and not block.index:  # only now are the cached tokens known
                start = Event("message_start", message=self._empty(), warnings=exchange.reader.warnings)
                await exchange.event(start)
            for event in _events(change, block):
                await exchange.event(event)
        transfer = self._generation.transfer_params
        await exchange.event(Event("message_delta", delta=self._stop(), usage=self._usage(), **transfer))
        await exchange.event(Event("message_stop"))
        await exchange.end_events()

    def _empty(self) -> AnthropicMessage:
        model = self._exchange.model_name
        return AnthropicMessage(new_id("msg_"), "assistant", model, [], self._usage(), None, None)

    def _stop(self) -> Json:
        last = self._blocks.last
        if last.finish_reason == "length":
            reached_max_tokens = self._generation.usage.completion_tokens == self._max_tokens
            reason = "max_tokens" if reached_max_tokens else "model_context_window_exceeded"
        elif last.finish_reason == "repetition":  # the protocol's one reason for an answer that was cut off
            return {"stop_reason": "max_tokens", "stop_sequence": None, "finish_reason": "repetition"}
        elif any(block.kind == "call" and block.arguments is not None for block in self._blocks.all):
            reason = "tool_use"
        else:
            reason = "stop_sequence" if last.stop_reason else "end_turn"
        return {"stop_reason": reason, "stop_sequence": last.stop_reason}

    def _usage(self) -> MessageUsage:
        usage = self._generation.usage
        details = usage.prompt_tokens_details
        uncached = usage.prompt_tokens - details.cached_tokens
        return MessageUsage(uncached, details.cached_tokens, usage.completion_tokens, details)


def _content(block: ContentBlock) -> TextBlock | ThinkingBlock | ToolUseBlock:
    """Write a block. A call's input must be an object, so a cut-off one is empty and a broken one is text."""
    if block.kind != "call":
        return TextBlock(block.text) if block.kind == "text" else ThinkingBlock(block.text)
    if (arguments := block.arguments) is None and not block.is_cut_off:
        return TextBlock(block.broken_call)
    return ToolUseBlock(new_id("toolu_"), block.name, arguments or {})


def _events(change: str, block: ContentBlock) -> Iterator[Event]:
    if block.kind != "call":
        if change == "open":
            yield Event("content_block_start", block.index, content_block=_content(block))
        elif change == "grow":
            name = "text" if block.kind == "text" else "thinking"
            yield Event("content_block_delta", block.index, {"type": f"{name}_delta", name: block.deltas[-1]})
    elif change == "close":  # a call is sent when it is whole, since until then it may turn out to be text
        if isinstance(content := _content(block), TextBlock):
            content, delta = TextBlock(""), {"type": "text_delta", "text": content.text}
        else:
            delta = {"type": "input_json_delta", "partial_json": block.text}
            content = replace(content, input={})
        yield Event("content_block_start", block.index, content_block=content)
        yield Event("content_block_delta", block.index, delta)
    if change == "close":
        yield Event("content_block_stop", block.index)
