"""The table of routes. The router and `/openapi.json` both read it."""

from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import Any

from prometheus_client.exposition import choose_encoder
from starlette.requests import Request
from starlette.responses import Response

from foveal.errors import RequestError
from foveal.server import anthropic
from foveal.server.anthropic.request import MessagesFields, MessagesRequest
from foveal.server.exchange import Exchange
from foveal.server.openai.audio import AudioRequest, transcriptions, translations
from foveal.server.openai.chat import ChatRequest, chat_batch, chat_completions
from foveal.server.openai.completions import CompletionRequest, completions
from foveal.server.openai.messages import ChatFields
from foveal.server.openai.responses import Responses
from foveal.server.openai.responses.request import InputFields, ResponsesRequest
from foveal.server.openai.tokenize import ChatCount, TextCount, Tokens, detokenize, tokenize
from foveal.server.reading.fields import Fields, has_field
from foveal.server.service import Service
from foveal.server.writing import json_response

Handler = Callable[[Service, Exchange], Coroutine[Any, Any, None]]
Body = tuple[type[Fields], ...]  # the structs that read one JSON object between them


@dataclass(frozen=True)
class Post:
    """A route that reads a body, in any one of these forms, and takes a place in the queue."""

    path: str
    handler: Handler
    summary: str
    bodies: Sequence[Body]
    reply: str  # its name in `openapi/shapes.py`
    takes_files: bool = False


@dataclass(frozen=True)
class Plain:
    path: str
    handler: Callable[[Service, Request], Awaitable[Response]]
    summary: str
    reply: str
    methods: Sequence[str] = ("GET",)


def make_routes(responses: Responses) -> list[Post | Plain]:
    chat: Body = (ChatRequest, ChatFields)
    text: Body = (CompletionRequest,)
    response: Body = (ResponsesRequest, InputFields)
    message: Body = (MessagesRequest, MessagesFields)
    sound: Body = (AudioRequest,)
    by_field: dict[str, Handler] = {
        "file": transcriptions,
        "file_url": transcriptions,
        "messages": chat_completions,
        "input": responses.create,
        "prompt": completions,
    }

    async def invocations(service: Service, exchange: Exchange) -> None:
        if not (field := next((name for name in by_field if has_field(exchange.body, name)), None)):
            raise RequestError(f"the body must be an object with one of {', '.join(by_field)}")
        await by_field[field](service, exchange)

    # fmt: off
    return [
        Post("/v1/chat/completions", chat_completions, "Answer a chat", [chat], "ChatCompletion"),
        Post("/v1/chat/completions/batch", chat_batch, "Answer several chats", [chat], "ChatCompletion"),
        Post("/v1/completions", completions, "Continue a prompt", [text], "Completion"),
        Post("/v1/responses", responses.create, "Create a response", [response], "Response"),
        Plain("/v1/responses/{id}", responses.stored, "A stored response", "Response", ("GET", "DELETE")),
        Post("/v1/messages", anthropic.messages, "Answer in Anthropic's protocol", [message], "Message"),
        Post("/v1/messages/count_tokens", anthropic.count_tokens, "Count tokens", [message], "InputTokens"),
        Post("/v1/audio/transcriptions", transcriptions, "Transcribe", [sound], "Transcription", True),
        Post("/v1/audio/translations", translations, "Translate", [sound], "Transcription", True),
        Post("/invocations", invocations, "SageMaker's route", [chat, text, response, sound], "Answer", True),
        Post("/tokenize", tokenize, "Count a prompt's tokens", [(ChatCount,), (TextCount,)], "Count"),
        Post("/detokenize", detokenize, "Turn token ids into text", [(Tokens,)], "Text"),
        Plain("/v1/models", models, "Name the model", "Models"),
        Plain("/health", health, "200 while an engine can serve", "Health"),
        Plain("/ping", health, "SageMaker's name for /health", "Health", ("GET", "POST")),
        Plain("/metrics", metrics, "Metrics in Prometheus's format", "Metrics"),
    ]
    # fmt: on


async def models(service: Service, request: Request) -> Response:
    card = {"id": service.model_name, "object": "model", "created": service.started, "owned_by": "foveal"}
    context = {"max_model_len": service.pipeline.backend.max_model_len}
    return json_response({"object": "list", "data": [card | context]})


async def health(service: Service, request: Request) -> Response:
    can_serve, report = service.pipeline.backend.health()
    return json_response(report, 200 if can_serve else 503)


async def metrics(service: Service, request: Request) -> Response:
    await service.pipeline.backend.measure()
    encode, media_type = choose_encoder(request.headers.get("accept", ""))
    return Response(encode(service.pipeline.metrics.registry), media_type=media_type)
