"""`POST /v1/chat/completions`, and the same for a list of conversations."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from foveal.errors import bad_request
from foveal.inputs.conversation import Tool
from foveal.inputs.prompt import Prompt
from foveal.outputs.generation import TokenOutput
from foveal.outputs.logprobs import PromptLogprobs
from foveal.server.exchange import Exchange
from foveal.server.openai.common import Envelope, GenerationFields, ReplyChoice, Writer, check_choices
from foveal.server.openai.custom_calls import custom_input, tools_of
from foveal.server.openai.messages import ChatFields, Messages, read_chat
from foveal.server.reading.fields import Fields, Reader, Unsupported, read_as
from foveal.server.reading.formats import read_format
from foveal.server.writing import new_id


class _PredictedText(Fields, frozen=True):
    text: str
    type: Literal["text"] = "text"


class _Prediction(Fields, frozen=True):
    content: str | list[Annotated[Any, read_as(_PredictedText)]]
    type: Literal["content"] = "content"


class ChatRequest(GenerationFields, frozen=True, kw_only=True):
    """The fields that shape the answer. `ChatFields` reads those that shape the prompt."""

    unsupported: ClassVar[Unsupported] = GenerationFields.unsupported | {
        "audio": (),
        "echo": (False,),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "web_search_options": (),
    }
    aliases: ClassVar[Mapping[str, str]] = {**GenerationFields.aliases, "logprobs": "top_logprobs"}

    logprobs: bool = False
    top_logprobs: int | None = None
    include_reasoning: bool = True
    prediction: Annotated[dict[str, Any], read_as(_Prediction)] | None = None


class BatchFields(ChatFields, frozen=True, kw_only=True):
    messages: list[Annotated[Any, Meta(extra_json_schema=msgspec.json.schema(Messages))]]


class Function(Struct, omit_defaults=True):
    arguments: str
    name: str | None = None


class Custom(Struct):
    name: str
    input: str


class ToolCall(Struct, omit_defaults=True):
    """A tool call. In a stream, the events after its first have only `index` and more arguments."""

    function: Function | None = None
    index: int | None = None
    id: str | None = None
    type: Literal["function", "custom"] | None = None
    custom: Custom | None = None  # a stream sends such a call when it is whole


class ChatMessage(Struct, omit_defaults=True):
    content: str | None
    role: Literal["assistant"] | None = None
    reasoning: str | None = None  # vLLM's name
    reasoning_content: str | None = None  # the same text, under the name that most other servers use
    tool_calls: list[ToolCall] | None = None


class TokenLogprob(Struct, omit_defaults=True):
    token: str
    logprob: float
    bytes: list[int]
    top_logprobs: "list[TokenLogprob] | None" = None


class ChatLogprobs(Struct):
    content: list[TokenLogprob]


class ChatChoice(ReplyChoice):
    logprobs: ChatLogprobs | None
    message: ChatMessage | None = None
    delta: ChatMessage | None = None  # a stream has this in place of `message`


class ChatCompletion(Envelope, tag="chat.completion"):
    choices: list[ChatChoice]
    prompt_logprobs: PromptLogprobs | None = None


class ChatChunk(ChatCompletion, tag="chat.completion.chunk"):
    pass


async def chat_completions(exchange: Exchange) -> None:
    body, chat = exchange.reader.read_both(ChatRequest, ChatFields, exchange.body)
    prompt = await exchange.run(read_chat, exchange.reader, exchange.pipeline.options, chat)
    await _answer(exchange, body, [prompt])


async def chat_batch(exchange: Exchange) -> None:
    body, chat = exchange.reader.read_both(ChatRequest, BatchFields, exchange.body)
    if not chat.messages:
        raise bad_request("messages", "is empty; send at least one conversation")
    check_choices(len(chat.messages), body.n or 1, "messages")
    if body.prompt_logprobs is not None and len(chat.messages) > 1:
        raise bad_request("prompt_logprobs", "has room for one prompt; send each conversation by itself")
    prompts = []
    for index, messages in enumerate(chat.messages):
        one, param = replace(chat, messages=messages), f"messages[{index}]"
        if not isinstance(messages, list):
            raise bad_request(param, "must be a conversation: a list of messages")
        prompts.append(await exchange.run(read_chat, exchange.reader, exchange.pipeline.options, one, param))
    await _answer(exchange, body, prompts)


async def _answer(exchange: Exchange, body: ChatRequest, prompts: Sequence[Prompt]) -> None:
    if not body.logprobs:
        if body.top_logprobs:
            raise bad_request("top_logprobs", "needs logprobs to be true")
        body = replace(body, top_logprobs=None)
    reader, defaults = exchange.reader, exchange.pipeline.checkpoint.sampling
    grammar = read_format(reader, body.response_format, "response_format")
    params = body.sampling(reader, defaults, grammar, logprobs=0 if body.logprobs else None)
    if body.prediction is not None:
        text = _read_prediction(reader, body.prediction)
        prompts = [replace(prompt, prediction=text) for prompt in prompts]
    await _ChatWriter(exchange, body, tools_of(prompts[0])).respond(prompts, params)


def _read_prediction(reader: Reader, given: dict[str, Any]) -> str:
    if isinstance(content := reader.read(_Prediction, given, "prediction").content, str):
        return content
    parts = (reader.read(_PredictedText, part, f"prediction.content[{n}]") for n, part in enumerate(content))
    return "".join(part.text for part in parts)


class _ChatWriter(Writer):
    def __init__(self, exchange: Exchange, body: ChatRequest, tools: Mapping[str, Tool]) -> None:
        super().__init__(exchange, body, ChatChunk if body.stream else ChatCompletion, new_id("chatcmpl-"))
        self._streams, self._with_reasoning = body.stream, body.include_reasoning
        self._calls: dict[int, int] = {}  # how many each choice has made so far
        self._opened, self._tools = 0, tools
        self._held: dict[int, ToolCall] = {}  # each choice's unfinished call of a custom tool

    def write(self, outputs: Sequence[TokenOutput], common: dict[str, Any]) -> ChatChoice:
        if not self._calls:  # nothing is written yet, and all choices have the same prompt
            self.once["prompt_logprobs"] = self.prompt_logprobs(outputs[0])
        entries = [
            self._entry(output.token, output.logprobs.chosen, [self._entry(*p) for p in output.logprobs.top])
            for output in outputs
            if output.logprobs
        ]
        common["delta" if self._streams else "message"] = self._message(outputs)
        return ChatChoice(ChatLogprobs(entries) if entries else None, **common)

    def idle(self, common: dict[str, Any]) -> ChatChoice:
        return ChatChoice(None, delta=ChatMessage(""), **common)

    def openings(self, index: int) -> list[ChatChoice]:
        """Open the earlier choices that have no token yet. OpenAI's client needs them to appear in order."""
        late = [earlier for earlier in range(self._opened, index) if earlier not in self._calls]
        self._opened = max(self._opened, index + 1)
        self._calls |= dict.fromkeys(late, 0)
        delta = ChatMessage("", "assistant")
        return [ChatChoice(None, delta=delta, index=n, finish_reason=None, stop_reason=None) for n in late]

    def _message(self, outputs: Sequence[TokenOutput]) -> ChatMessage:
        index = outputs[0].index
        is_first, count = index not in self._calls, self._calls.get(index, 0)
        texts = {"text": "", "reasoning": ""}
        calls = [self._held.pop(index)] if index in self._held else []
        for output in outputs:
            for delta in output.deltas:
                if delta.kind == "call":
                    number, count = count if self._streams else None, count + 1
                    calls.append(ToolCall(Function("", delta.text), number, new_id("call_"), "function"))
                elif delta.kind == "arguments":
                    calls = calls or [ToolCall(Function(""), count - 1)]
                    assert calls[-1].function is not None
                    calls[-1].function.arguments += delta.text
                else:
                    texts[delta.kind] += delta.text
        self._calls[index] = count
        if calls and not outputs[-1].finish_reason and self._is_custom(calls[-1]):
            self._held[index] = calls.pop()
        calls = [_as_custom(call) if self._is_custom(call) else call for call in calls]
        content = texts["text"] or (None if calls else "")
        reasoning = (self._with_reasoning and texts["reasoning"]) or None
        return ChatMessage(content, "assistant" if is_first else None, reasoning, reasoning, calls or None)

    def _is_custom(self, call: ToolCall) -> bool:
        return bool(call.function and call.function.name and self._tools[call.function.name].is_custom)

    def _entry(self, token: int, logprob: float, top: list[TokenLogprob] | None = None) -> TokenLogprob:
        data = self.tokenizer.token_bytes(token)
        return TokenLogprob(data.decode(errors="replace"), logprob, list(data), top)


def _as_custom(call: ToolCall) -> ToolCall:
    assert call.function is not None
    custom = Custom(call.function.name or "", custom_input(call.function.arguments))
    return replace(call, function=None, type="custom", custom=custom)
