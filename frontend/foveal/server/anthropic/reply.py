"""Anthropic's message, whole or as its stream of events."""

from foveal.inputs.markup import CALL, around_arguments
from foveal.outputs.content_blocks import ContentBlock, ContentBlocks
from foveal.outputs.generation import Generation
from foveal.outputs.parser import parsed
from foveal.server.exchange import Exchange
from foveal.server.service import ENTRY_BYTES, Json, new_id


class MessageWriter:
    def __init__(self, model: str, generation: Generation, max_tokens: int | None, remarks: Json) -> None:
        self._generation, self._blocks = generation, ContentBlocks(generation)
        self._max_tokens, self._remarks = max_tokens, remarks
        self._envelope = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}

    async def whole(self, exchange: Exchange) -> None:
        async for _ in self._blocks:
            exchange.reservation.hold(ENTRY_BYTES)
        content = [_content(block) for block in self._blocks.all]
        await exchange.reply(
            {**self._envelope, "content": content, **self._end(), **self._tail(), **self._remarks}
        )

    async def stream(self, exchange: Exchange) -> None:
        """The message starts with its first block, when the cached tokens are known."""
        await exchange.begin_events(named=True)
        async for change, block in self._blocks:
            if change == "open" and not block.index:
                message: Json = {**self._envelope, "content": [], "stop_reason": None, "stop_sequence": None}
                await exchange.event(
                    {"type": "message_start", "message": message | {"usage": self._usage()}, **self._remarks}
                )
            for name, fields in _events(change, block):
                await exchange.event({"type": f"content_block_{name}", "index": block.index, **fields})
        await exchange.event({"type": "message_delta", "delta": self._end(), **self._tail()})
        await exchange.event({"type": "message_stop"})
        await exchange.end_events()

    def _end(self) -> Json:
        last = self._blocks.last
        if last.finish_reason == "length":
            is_own = self._generation.usage.completion_tokens == self._max_tokens
            reason = "max_tokens" if is_own else "model_context_window_exceeded"
        elif any(block.kind == "call" and _input(block) is not None for block in self._blocks.all):
            reason = "tool_use"
        else:
            reason = "stop_sequence" if last.stop_reason else "end_turn"
        return {"stop_reason": reason, "stop_sequence": last.stop_reason}

    def _tail(self) -> Json:
        return {"usage": self._usage(), **self._generation.transfer_params}

    def _usage(self) -> Json:
        """Here the input tokens are those that were not cached."""
        usage = self._generation.usage
        cached = usage.prompt_tokens_details.cached_tokens
        return {
            "input_tokens": usage.prompt_tokens - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
            "prompt_tokens_details": usage.prompt_tokens_details,
        }


def _input(call: ContentBlock) -> Json | None:
    arguments = parsed(call.text)
    return arguments if isinstance(arguments, dict) else None


def _content(block: ContentBlock) -> Json:
    """A call's input must be an object here. It is empty if it is cut off, and a malformed call is text."""
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if (arguments := _input(block)) is None and not block.is_cut_off:
        return {"type": "text", "text": CALL + around_arguments(block.name)[0] + block.text}
    return {"type": "tool_use", "id": new_id("toolu_"), "name": block.name, "input": arguments or {}}


def _events(change: str, block: ContentBlock) -> list[tuple[str, Json]]:
    """A call is sent when it is whole, since only then is its type of block known."""
    if block.kind != "call":
        if change == "grow":
            field = "text" if block.kind == "text" else "thinking"
            return [("delta", {"delta": {"type": f"{field}_delta", field: block.deltas[-1]}})]
        return [("start", {"content_block": _content(block)}) if change == "open" else ("stop", {})]
    if change != "close":
        return []
    content = _content(block)
    if content["type"] == "text":
        start, delta = content | {"text": ""}, content | {"type": "text_delta"}
    else:
        start, delta = content | {"input": {}}, {"type": "input_json_delta", "partial_json": block.text}
    return [("start", {"content_block": start}), ("delta", {"delta": delta}), ("stop", {})]
