"""A response, whole or as its stream of typed events."""

import time
from collections.abc import Callable, Iterator
from itertools import count

from foveal.outputs.content_blocks import Change, ContentBlock, ContentBlocks
from foveal.outputs.generation import Generation
from foveal.server.exchange import Exchange
from foveal.server.service import ENTRY_BYTES, Json, new_id
from foveal.server.writing import Failure, error_body

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_TEXT_TYPES = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class ResponseWriter:
    """`keep` is given the finished response before the client is, and says whether it was stored."""

    def __init__(
        self, generation: Generation, echo: Json, remarks: Json, keep: Callable[[Json], bool] | None
    ) -> None:
        self._generation, self._blocks = generation, ContentBlocks(generation)
        self._remarks, self._keep = remarks, keep
        self._id, self._numbers = new_id(""), count()
        self._begun = {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            **echo,
        }

    async def whole(self, exchange: Exchange) -> None:
        async for _ in self._blocks:
            exchange.reservation.hold(ENTRY_BYTES)
        await exchange.reply(self._finish() | self._remarks)

    async def stream(self, exchange: Exchange) -> None:
        await exchange.begin_events(named=True, failure=self._failure)
        await exchange.event(self._event("response.created", response=self._begun, **self._remarks))
        await exchange.event(self._event("response.in_progress", response=self._begun))
        async for change, block in self._blocks:
            for event in self._events(change, block):
                await exchange.event(event)
        response = self._finish()
        await exchange.event(self._event(f"response.{response['status']}", response=response))
        await exchange.end_events()

    def _finish(self) -> Json:
        usage, is_cut_off = self._generation.usage, self._blocks.last.finish_reason == "length"
        details = usage.prompt_tokens_details
        response = self._begun | {
            "status": "incomplete" if is_cut_off else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_off else None,
            "output": [self._item(block, done=True) for block in self._blocks.all],
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": details.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": self._generation.reasoning_tokens},
                "total_tokens": usage.total_tokens,
                "prompt_tokens_details": details,
            },
            **self._generation.transfer_params,
        }
        return response | {"store": self._keep is not None and self._keep(response)}

    def _item_id(self, block: ContentBlock, prefix: str | None = None) -> str:
        return f"{prefix or _ID_PREFIXES[block.kind]}_{self._id}{block.index}"

    def _item(self, block: ContentBlock, done: bool) -> Json:
        status = "in_progress" if not done else "incomplete" if block.is_cut_off else "completed"
        item, content = {"id": self._item_id(block), "status": status}, [_part(block)] * done
        if block.kind == "call":
            call = {"call_id": self._item_id(block, "call"), "name": block.name, "arguments": block.text}
            return {"type": "function_call", **item, **call}
        if block.kind == "reasoning":
            return {"type": "reasoning", **item, "summary": [], "content": content}
        return {"type": "message", **item, "role": "assistant", "content": content}

    def _events(self, change: Change, block: ContentBlock) -> Iterator[Json]:
        is_call, name = block.kind == "call", f"response.{_TEXT_TYPES[block.kind]}"
        place: Json = {"item_id": self._item_id(block), "output_index": block.index}
        place |= {} if is_call else {"content_index": 0}
        scores: Json = {"logprobs": []} if block.kind == "text" else {}
        if change == "grow":
            yield self._event(f"{name}.delta", **place, delta=block.deltas[-1], **scores)
        elif change == "open":
            yield self._event(
                "response.output_item.added", output_index=block.index, item=self._item(block, done=False)
            )
            if not is_call:
                yield self._event("response.content_part.added", **place, part=_part(block))
        else:
            if is_call:
                yield self._event(f"{name}.done", **place, name=block.name, arguments=block.text)
            else:
                yield self._event(f"{name}.done", **place, text=block.text, **scores)
                yield self._event("response.content_part.done", **place, part=_part(block))
            yield self._event(
                "response.output_item.done", output_index=block.index, item=self._item(block, done=True)
            )

    def _failure(self, error: Failure) -> Json:
        """The usual `error` stands beside this protocol's fields, since it makes OpenAI's clients raise."""
        return self._event(
            "error", code=error.type, message=str(error), param=error.param, **error_body(error)
        )

    def _event(self, kind: str, /, **fields: object) -> Json:
        return {"type": kind, "sequence_number": next(self._numbers), **fields}


def _part(block: ContentBlock) -> Json:
    extras: Json = {"annotations": [], "logprobs": []} if block.kind == "text" else {}
    return {"type": _TEXT_TYPES[block.kind], "text": block.text, **extras}
