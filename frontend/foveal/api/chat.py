"""`POST /v1/chat/completions`."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from foveal.api.exchange import Exchange
from foveal.api.messages import ChatFields, read_chat
from foveal.api.openai import GenerationFields, Json, Service, respond
from foveal.api.reader import Reader
from foveal.errors import RequestError
from foveal.outputs.generation import Step
from foveal.tokenizer import Tokenizer


class ChatRequest(GenerationFields, frozen=True, kw_only=True):
    """The fields that shape the answer. `ChatFields` reads those that shape the prompt."""

    unsupported: ClassVar[dict[str, tuple[object, ...]]] = GenerationFields.unsupported | {
        "audio": (),
        "echo": (False,),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "reasoning_effort": ("none",),
        "tool_choice": ("none", "auto"),
        "web_search_options": (),
    }
    ignored = GenerationFields.ignored | {"parallel_tool_calls", "prediction"}

    logprobs: bool = False
    top_logprobs: int = 0


async def chat_completions(service: Service, exchange: Exchange) -> None:
    reader = Reader()
    body, chat = reader.read_both(ChatRequest, ChatFields, exchange.body)
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    prompt = read_chat(reader, service.pipeline.options, chat)
    checkpoint = service.pipeline.checkpoint
    params = body.sampling(checkpoint.sampling, body.top_logprobs if body.logprobs else None)
    await respond(service, exchange, reader, body, [prompt], params, _ChatFormat(checkpoint.tokenizer))


class _ChatFormat:
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.field_names: Mapping[str, str] = {"logprobs": "top_logprobs"}
        self._tokenizer = tokenizer
        self._begun: set[int] = set()

    def write(self, steps: Sequence[Step], streamed: bool) -> Json:
        role = {} if steps[0].index in self._begun else {"role": "assistant"}
        self._begun.add(steps[0].index)
        entries = [
            self._entry(step.token, step.logprobs.chosen)
            | {"top_logprobs": [self._entry(*pair) for pair in step.logprobs.top]}
            for step in steps
            if step.logprobs
        ]
        return {
            "delta" if streamed else "message": {**role, "content": "".join(step.text for step in steps)},
            "logprobs": {"content": entries} if entries else None,
        }

    def _entry(self, token: int, logprob: float) -> Json:
        data = self._tokenizer.token_bytes(token)
        return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}
