"""Write a response, whole or as its stream of typed events."""

import time
from collections.abc import Callable, Iterator, Mapping
from itertools import count
from typing import Any, Literal

from msgspec import Struct

from foveal.inputs.conversation import Tool
from foveal.outputs.content_blocks import Change, ContentBlock, ContentBlocks
from foveal.outputs.generation import Generation, PromptTokensDetails
from foveal.server.exchange import Exchange
from foveal.server.openai.custom_calls import custom_input
from foveal.server.openai.responses.request import InputFields, ResponsesRequest
from foveal.server.writing import ENTRY_BYTES, ErrorDetail, Failure, GenerationReply, Json, Reply, new_id
from foveal_shared.sampling import SamplingParams

Status = Literal["in_progress", "incomplete", "completed"]

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_TEXT_TYPES = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class OutputPart(Struct, omit_defaults=True):
    type: str
    text: str
    annotations: list[Json] | None = None
    logprobs: list[Json] | None = None


class OutputItem(Struct):
    id: str
    status: Status


class MessageItem(OutputItem, tag="message"):
    content: list[OutputPart]
    role: Literal["assistant"] = "assistant"


class ReasoningItem(OutputItem, tag="reasoning"):
    content: list[OutputPart]
    summary: tuple[Json, ...] = ()


class FunctionCallItem(OutputItem, tag="function_call", omit_defaults=True):
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


class CustomCallItem(OutputItem, tag="custom_tool_call", omit_defaults=True):
    call_id: str
    name: str
    input: str
    namespace: str | None = None


AnyItem = MessageItem | ReasoningItem | FunctionCallItem | CustomCallItem


class ResponseUsage(Struct):
    input_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens: int
    output_tokens_details: dict[str, int]
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails


class Response(GenerationReply, tag_field="object", tag="response"):
    id: str
    created_at: int
    model: str
    status: Status
    error: None
    incomplete_details: dict[str, str] | None
    output: list[AnyItem]
    usage: ResponseUsage | None
    # The rest repeat the request.
    instructions: str | None
    max_output_tokens: int | None
    metadata: dict[str, str]
    parallel_tool_calls: bool
    previous_response_id: str | None
    reasoning: Json | None
    store: bool
    temperature: float
    text: Json
    tool_choice: str | Json
    tools: list[Json]
    top_p: float
    truncation: Literal["disabled"]


class DeletedResponse(Reply, tag_field="object", tag="response"):
    id: str
    deleted: bool


class Event(Reply):
    """An event of a streamed response. Its `type` decides which other fields it has."""

    type: str
    sequence_number: int
    response: Response | None = None
    item_id: str | None = None
    output_index: int | None = None
    content_index: int | None = None
    item: OutputItem | None = None
    part: OutputPart | None = None
    delta: str | None = None
    text: str | None = None
    name: str | None = None
    arguments: str | None = None
    input: str | None = None
    logprobs: list[Json] | None = None


class ErrorEvent(Struct):
    sequence_number: int
    code: str
    message: str
    param: str | None
    error: ErrorDetail  # not in the protocol, but it makes OpenAI's clients raise
    type: Literal["error"] = "error"


def new_response(model: str, body: ResponsesRequest, given: InputFields, params: SamplingParams) -> Response:
    return Response(
        id=new_id("resp_"),
        created_at=int(time.time()),
        model=model,
        status="in_progress",
        error=None,
        incomplete_details=None,
        output=[],
        usage=None,
        instructions=given.instructions,
        max_output_tokens=params.max_tokens,
        metadata=body.metadata,
        parallel_tool_calls=given.parallel_tool_calls,
        previous_response_id=given.previous_response_id,
        reasoning=given.reasoning,
        store=body.store,
        temperature=params.temperature,
        text={"format": body.text.get("format") or {"type": "text"}},
        tool_choice=given.tool_choice,
        tools=[tool | {"type": tool.get("type") or "function"} for tool in given.tools],
        top_p=params.top_p,
        truncation="disabled",
    )


class ResponseWriter:
    """Fills in a new response. `store` gets it before the client does, and returns whether it was stored."""

    def __init__(
        self,
        exchange: Exchange,
        generation: Generation,
        response: Response,
        tools: Mapping[str, Tool],
        store: Callable[[Response], bool],
    ) -> None:
        self._exchange, self._generation, self._response, self._store = exchange, generation, response, store
        self._tools = tools
        self._blocks, self._numbers, self._id = ContentBlocks(generation), count(), response.id.split("_")[1]

    async def whole(self) -> None:
        async for _ in self._blocks:
            self._exchange.reservation.hold(ENTRY_BYTES)
        self._finish()
        self._response.warnings = self._exchange.reader.warnings
        await self._exchange.reply(self._response)

    async def stream(self) -> None:
        exchange, response = self._exchange, self._response
        await exchange.begin_events(
            lambda: self._event("in_progress", response=response), named=True, failure=self._failure
        )
        await exchange.event(self._event("created", response=response, warnings=exchange.reader.warnings))
        await exchange.event(self._event("in_progress", response=response))
        async for change, block in self._blocks:
            for event in self._events(change, block):
                await exchange.event(event)
        self._finish()
        await exchange.event(self._event(response.status, response=response))
        await exchange.end_events()

    def _finish(self) -> None:
        response, usage = self._response, self._generation.usage
        response.status = "completed"
        if (reason := self._blocks.last.finish_reason) != "stop":
            response.status, response.incomplete_details = "incomplete", {"reason": "max_output_tokens"}
            if reason == "repetition":
                response.incomplete_details["cause"] = reason
        response.output = [self._item(block, done=True) for block in self._blocks.all]
        response.usage = ResponseUsage(
            usage.prompt_tokens,
            {"cached_tokens": usage.prompt_tokens_details.cached_tokens, "cache_write_tokens": 0},
            usage.completion_tokens,
            {"reasoning_tokens": self._generation.reasoning_tokens},
            usage.total_tokens,
            usage.prompt_tokens_details,
        )
        for name, value in self._generation.transfer_params.items():
            setattr(response, name, value)
        response.store = response.store and self._store(response)

    def _item_id(self, block: ContentBlock, prefix: str | None = None) -> str:
        return f"{prefix or _ID_PREFIXES[block.kind]}_{self._id}{block.index}"

    def _item(self, block: ContentBlock, done: bool) -> AnyItem:
        status: Status = "in_progress" if not done else "incomplete" if block.is_cut_off else "completed"
        item_id = self._item_id(block)
        if block.kind != "call":
            content = [_part(block)] if done else []
            return (MessageItem if block.kind == "text" else ReasoningItem)(item_id, status, content)
        tool = self._tools[block.name]
        call = item_id, status, self._item_id(block, "call"), tool.bare_name
        if tool.is_custom:
            return CustomCallItem(*call, custom_input(block.text), tool.namespace)
        return FunctionCallItem(*call, block.text, tool.namespace)

    def _events(self, change: Change, block: ContentBlock) -> Iterator[Event]:
        is_call, name = block.kind == "call", _TEXT_TYPES[block.kind]
        content_index = None if is_call else 0
        place = {"item_id": self._item_id(block), "output_index": block.index, "content_index": content_index}
        logprobs: list[Json] | None = [] if block.kind == "text" else None
        is_custom = is_call and self._tools[block.name].is_custom  # its text is sent when it is whole
        if change == "grow":
            if not is_custom:
                yield self._event(f"{name}.delta", **place, delta=block.deltas[-1], logprobs=logprobs)
        elif change == "open":
            yield self._event("output_item.added", output_index=block.index, item=self._item(block, False))
            if not is_call:
                yield self._event("content_part.added", **place, part=_part(block))
        else:
            if is_custom:
                text = custom_input(block.text)
                yield self._event("custom_tool_call_input.delta", **place, delta=text)
                yield self._event("custom_tool_call_input.done", **place, input=text)
            elif is_call:
                tool = self._tools[block.name]
                yield self._event(f"{name}.done", **place, name=tool.bare_name, arguments=block.text)
            else:
                yield self._event(f"{name}.done", **place, text=block.text, logprobs=logprobs)
                yield self._event("content_part.done", **place, part=_part(block))
            yield self._event("output_item.done", output_index=block.index, item=self._item(block, True))

    def _failure(self, error: Failure) -> ErrorEvent:
        return ErrorEvent(next(self._numbers), error.type, str(error), error.param, ErrorDetail.of(error))

    def _event(self, kind: str, /, **fields: Any) -> Event:
        return Event(f"response.{kind}", next(self._numbers), **fields)


def response_id_of(item_id: str) -> str:
    """An item's id is its kind, the hexadecimal digits of its response's id, and its index."""
    return "resp_" + item_id.partition("_")[2][: len(new_id(""))]


def _part(block: ContentBlock) -> OutputPart:
    empty: list[Json] | None = [] if block.kind == "text" else None
    return OutputPart(_TEXT_TYPES[block.kind], block.text, annotations=empty, logprobs=empty)
