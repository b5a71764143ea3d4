"""`POST /v1/chat/completions`, and the same for a list of conversations."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from msgspec.structs import replace

from foveal.errors import RequestError, bad_request
from foveal.inputs.prompt import Prompt
from foveal.inputs.tokenizer import Tokenizer
from foveal.outputs.generation import TokenOutput
from foveal.server.exchange import Exchange
from foveal.server.openai.common import GenerationFields, check_choices, respond
from foveal.server.openai.messages import ChatFields, read_chat
from foveal.server.reading.fields import Reader
from foveal.server.service import Json, Service, new_id


class ChatRequest(GenerationFields, frozen=True, kw_only=True):
    """The fields that shape the answer. `ChatFields` reads those that shape the prompt."""

    unsupported: ClassVar[dict[str, tuple[object, ...]]] = GenerationFields.unsupported | {
        "audio": (),
        "echo": (False,),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "web_search_options": (),
    }
    ignored = GenerationFields.ignored | {"prediction"}
    aliases: ClassVar[Mapping[str, str]] = {**GenerationFields.aliases, "logprobs": "top_logprobs"}

    logprobs: bool = False
    top_logprobs: int | None = None
    include_reasoning: bool = True


async def chat_completions(service: Service, exchange: Exchange) -> None:
    reader = Reader()
    body, chat = reader.read_both(ChatRequest, ChatFields, exchange.body)
    prompt = await exchange.read(read_chat, reader, service.pipeline.options, chat)
    await _answer(service, exchange, reader, body, [prompt])


async def chat_batch(service: Service, exchange: Exchange) -> None:
    reader = Reader()
    body, chat = reader.read_both(ChatRequest, ChatFields, exchange.body)
    if not chat.messages:
        raise bad_request("messages", "is empty; send at least one conversation")
    check_choices(len(chat.messages), body.n or 1, "messages")
    prompts = []
    for index, messages in enumerate(chat.messages):
        if not isinstance(messages, list):
            raise bad_request(f"messages[{index}]", "must be a conversation: a list of messages")
        one, param = replace(chat, messages=messages), f"messages[{index}]"
        prompts.append(await exchange.read(read_chat, reader, service.pipeline.options, one, param))
    await _answer(service, exchange, reader, body, prompts)


async def _answer(
    service: Service, exchange: Exchange, reader: Reader, body: ChatRequest, prompts: Sequence[Prompt]
) -> None:
    if not body.logprobs:
        if body.top_logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        body = replace(body, top_logprobs=None)
    checkpoint = service.pipeline.checkpoint
    params = body.params(reader, checkpoint.sampling, 0 if body.logprobs else None)
    form = _ChatFormat(checkpoint.tokenizer, body.include_reasoning)
    await respond(service, exchange, reader, body, prompts, params, form)


class _ChatFormat:
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, tokenizer: Tokenizer, with_reasoning: bool) -> None:
        self._tokenizer, self._with_reasoning = tokenizer, with_reasoning
        self._calls: dict[int, int] = {}  # so far, by choice

    def write(self, steps: Sequence[TokenOutput], streamed: bool) -> Json:
        entries = [
            self._entry(step.token, step.logprobs.chosen)
            | {"top_logprobs": [self._entry(*pair) for pair in step.logprobs.top]}
            for step in steps
            if step.logprobs
        ]
        return {
            "delta" if streamed else "message": self._message(steps, streamed),
            "logprobs": {"content": entries} if entries else None,
        }

    def _message(self, steps: Sequence[TokenOutput], streamed: bool) -> Json:
        index = steps[0].index
        message: Json = {} if index in self._calls else {"role": "assistant"}
        texts, count = {"text": "", "reasoning": ""}, self._calls.get(index, 0)
        calls: dict[int, Json] = {}
        for piece in (piece for step in steps for piece in step.pieces):
            if piece.kind == "call":
                function = {"name": piece.text, "arguments": ""}
                calls[count] = {"id": new_id("call_"), "type": "function", "function": function}
                count += 1
            elif piece.kind == "arguments":
                calls.setdefault(count - 1, {"function": {"arguments": ""}})["function"]["arguments"] += (
                    piece.text
                )
            else:
                texts[piece.kind] += piece.text
        self._calls[index] = count
        message["content"] = texts["text"] or (None if calls else "")
        if texts["reasoning"] and self._with_reasoning:  # vLLM's name, and that of most other servers
            message["reasoning"] = message["reasoning_content"] = texts["reasoning"]
        if calls:
            message["tool_calls"] = [{"index": n, **call} if streamed else call for n, call in calls.items()]
        return message

    def _entry(self, token: int, logprob: float) -> Json:
        data = self._tokenizer.token_bytes(token)
        return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}
