"""Write one response of a live conversation as events."""

from collections.abc import Callable
from typing import Any

from foveal.inputs.conversation import Message
from foveal.outputs.content_blocks import ContentBlock, ContentBlocks
from foveal.outputs.generation import Generation
from foveal.server.reading.parts import tool_call
from foveal.server.realtime.link import Link
from foveal.server.writing import Failure, Json, new_id


class AnswerWriter:
    """The protocol has no event for reasoning, so a thought is only counted, and kept for the template."""

    def __init__(self, link: Link, fields: Json) -> None:
        """`fields` go into the response object."""
        self.id = new_id("resp_")
        self._link, self._fields = link, fields
        self._generation: Generation | None = None
        self._blocks: ContentBlocks | None = None
        self._open: ContentBlock | None = None
        self._items: list[Json] = []
        self._thought = ""
        self.messages: list[tuple[Json, Message]] = []  # each item that is complete, and what it says

    def begin(self, warnings: list[str] | None) -> None:
        self._link.emit("response.created", response=self._response("in_progress"), warnings=warnings)

    async def write(self, generation: Generation, on_first: Callable[[], object]) -> None:
        self._generation, self._blocks = generation, ContentBlocks(generation)
        async for change, block in self._blocks:
            if change == "open" and not block.index:
                on_first()
            if block.kind == "reasoning":
                self._thought = block.text if change == "close" else ""
            elif change == "open":
                self._begin_item(block)
            elif change == "grow":
                name = "function_call_arguments" if block.kind == "call" else "output_text"
                self._link.emit(f"response.{name}.delta", **self._place(block), delta=block.deltas[-1])
            else:
                self.end_item(block.is_cut_off)
            await self._link.drain()

    def end_item(self, is_cut_off: bool) -> None:
        """Complete the item that is open, if one is."""
        if not (block := self._open):
            return
        emit, item, place, text = self._link.emit, self._items[-1], self._place(block), block.text
        extras: Json = {"reasoning_content": self._thought} if self._thought else {}
        self._open, self._thought, item["status"] = None, "", "incomplete" if is_cut_off else "completed"
        if block.kind == "call":
            item["arguments"] = text
            emit("response.function_call_arguments.done", **place, name=block.name, arguments=text)
            call = tool_call(
                item["call_id"], block.name, text if block.arguments is None else block.arguments
            )
            message = Message("assistant", (), extras | {"tool_calls": [call]})
        else:
            item["content"] = [{"type": "output_text", "text": text}]
            emit("response.output_text.done", **place, text=text)
            emit("response.content_part.done", **place, part={"type": "text", "text": text})
            message = Message("assistant", (text.lstrip(),), extras)  # a template adds its own space
        emit("response.output_item.done", response_id=self.id, output_index=place["output_index"], item=item)
        self.messages.append((item, message))

    def end(self, is_cancelled: bool, error: Failure | None, warnings: list[str] | None) -> None:
        details: Json | None = None
        if error:
            details = {"type": "failed", "error": {"type": error.type, "message": str(error)}}
        elif is_cancelled:
            details = {"type": "cancelled", "reason": "client_cancelled"}
        elif self._blocks and self._blocks.last.finish_reason != "stop":
            details = {"type": "incomplete", "reason": "max_output_tokens"}
        response = self._response(details["type"] if details else "completed")
        usage = _usage_of(self._generation) if self._generation else None
        self._link.emit(
            "response.done",
            response=response | {"status_details": details, "usage": usage},
            warnings=warnings,
        )

    def _begin_item(self, block: ContentBlock) -> None:
        item: Json = {"id": new_id("item_"), "object": "realtime.item", "status": "in_progress"}
        if block.kind == "call":
            item |= {"type": "function_call", "call_id": new_id("call_"), "name": block.name, "arguments": ""}
        else:
            item |= {"type": "message", "role": "assistant", "content": []}
        index, self._open = len(self._items), block
        self._items.append(item)
        self._link.emit("response.output_item.added", response_id=self.id, output_index=index, item=item)
        if block.kind == "text":
            self._link.emit(
                "response.content_part.added", **self._place(block), part={"type": "text", "text": ""}
            )

    def _place(self, block: ContentBlock) -> dict[str, Any]:
        item = self._items[-1]
        inner = {"call_id": item["call_id"]} if block.kind == "call" else {"content_index": 0}
        return {"response_id": self.id, "item_id": item["id"], "output_index": len(self._items) - 1, **inner}

    def _response(self, status: str) -> Json:
        common = {"id": self.id, "object": "realtime.response", "output_modalities": ["text"]}
        return common | self._fields | {"status": status, "output": self._items}


def _usage_of(generation: Generation) -> Json:
    usage = generation.usage
    details, images = (
        usage.prompt_tokens_details,
        usage.prompt_tokens_details.multimodal_tokens.get("image", 0),
    )
    read = {"text_tokens": usage.prompt_tokens - images, "image_tokens": images, "audio_tokens": 0}
    written = {"text_tokens": usage.completion_tokens, "audio_tokens": 0}
    return {
        "input_tokens": usage.prompt_tokens,
        "output_tokens": usage.completion_tokens,
        "total_tokens": usage.total_tokens,
        "input_token_details": read | {"cached_tokens": details.cached_tokens},
        "output_token_details": written | {"reasoning_tokens": generation.reasoning_tokens},
        "prompt_tokens_details": details,
    }
