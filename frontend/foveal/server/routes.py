"""The table of routes, which the router and `/openapi.json` both read, and the routes that only report."""

import time
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from typing import NamedTuple

from msgspec import convert
from prometheus_client.exposition import choose_encoder

from foveal.errors import RequestError
from foveal.models.checkpoint import Checkpoint
from foveal.models.families.whisper import Whisper
from foveal.server import anthropic
from foveal.server.anthropic.reply import AnthropicMessage
from foveal.server.anthropic.request import MessagesFields, MessagesRequest
from foveal.server.exchange import Exchange, Handler
from foveal.server.openai.audio import AudioReply, AudioRequest, transcribe
from foveal.server.openai.chat import BatchFields, ChatCompletion, ChatRequest, chat_batch, chat_completions
from foveal.server.openai.completions import Completion, CompletionRequest, completions
from foveal.server.openai.embeddings import EmbeddingInputs, EmbeddingRequest, Embeddings, embeddings
from foveal.server.openai.messages import ChatFields
from foveal.server.openai.responses import Responses
from foveal.server.openai.responses.reply import Response
from foveal.server.openai.responses.request import InputFields, ResponsesRequest
from foveal.server.openai.scores import Ranking, RerankRequest, ScoreRequest, Scores, rerank, score
from foveal.server.openai.tokenize import ChatCount, Count, Text, TextCount, Tokens, detokenize, tokenize
from foveal.server.playground.describe import DescribeRequest, Description, describe
from foveal.server.reading.fields import Fields, has_field
from foveal.server.reading.parts import PromptFields
from foveal.server.writing import Json, Reply

VERSION = version("foveal")

Body = tuple[type[Fields], ...]  # the structs among which the fields of one JSON object are split


class ApiRoute(NamedTuple):
    path: str
    handler: Handler
    summary: str
    bodies: Sequence[Body]  # the forms that a request may take; a route with none skips the queue
    replies: Sequence[type[Reply]]  # none for plain text
    files: bool = False  # whether the body may also be a form or a sound file
    methods: Sequence[str] = ("POST",)


class ModelCard(Reply, tag_field="object", tag="model"):
    id: str
    created: int
    owned_by: str
    max_model_len: int
    parent: str | None = None  # of an adapter
    task: str | None = None  # of a model that does not chat: embed, rerank or transcribe


class Models(Reply, tag_field="object", tag="list"):
    data: list[ModelCard]


class Version(Reply):
    version: str


class Health(Reply):
    engines: list[Json]
    restarting: list[str] | None = None
    workers: list[Json] | None = None


def make_routes(responses: Responses) -> list[ApiRoute]:
    chat: Body = (ChatRequest, ChatFields)
    text: Body = (CompletionRequest,)
    response: Body = (ResponsesRequest, InputFields)
    message: Body = (MessagesRequest, MessagesFields)
    sound: Body = (AudioRequest,)
    embedding: Body = (EmbeddingRequest, EmbeddingInputs)
    ranking: Body = (RerankRequest, PromptFields)
    scoring: Body = (ScoreRequest, PromptFields)
    translate, models = partial(transcribe, task="translate"), partial(_models, int(time.time()))
    generating: dict[str, Handler] = {
        "file": transcribe,
        "file_url": transcribe,
        "messages": chat_completions,
        "input": responses.create,
        "prompt": completions,
    }
    pooling: dict[str, Handler] = {"messages": embeddings, "input": embeddings, "query": rerank}
    pooling |= dict.fromkeys(("queries", "text_1", "data_1"), score)

    async def invocations(exchange: Exchange) -> None:
        by_field = pooling if exchange.pipeline.checkpoint.task else generating
        if not (field := next((name for name in by_field if has_field(exchange.body, name)), None)):
            raise RequestError(f"the body must be an object with one of {', '.join(by_field)}")
        await by_field[field](exchange)

    # fmt: off
    return [
        ApiRoute("/v1/chat/completions", chat_completions, "Answer a chat", [chat], [ChatCompletion]),
        ApiRoute("/v1/chat/completions/batch", chat_batch, "Answer several chats",
                 [(ChatRequest, BatchFields)], [ChatCompletion]),
        ApiRoute("/v1/completions", completions, "Continue a prompt", [text], [Completion]),
        ApiRoute("/v1/responses", responses.create, "Create a response", [response], [Response]),
        ApiRoute("/v1/responses/{id}", responses.stored, "A stored response", [], [Response],
                 methods=["GET", "DELETE"]),
        ApiRoute("/v1/messages", anthropic.messages, "Answer in Anthropic's protocol",
                 [message], [AnthropicMessage]),
        ApiRoute("/v1/messages/count_tokens", anthropic.count_tokens, "Count tokens",
                 [message], [anthropic.InputTokens]),
        ApiRoute("/v1/audio/transcriptions", transcribe, "Transcribe", [sound], [AudioReply], files=True),
        ApiRoute("/v1/audio/translations", translate, "Translate", [sound], [AudioReply], files=True),
        ApiRoute("/v1/embeddings", embeddings, "Embed text and media", [embedding], [Embeddings]),
        *(ApiRoute(path, rerank, "Rank documents", [ranking], [Ranking])
          for path in ("/v1/rerank", "/v2/rerank", "/rerank")),
        *(ApiRoute(path, score, "Score pairs", [scoring], [Scores]) for path in ("/score", "/v1/score")),
        ApiRoute("/invocations", invocations, "SageMaker's route",
                 [chat, text, response, sound, embedding, ranking, scoring],
                 [ChatCompletion, Completion, Response, AudioReply, Embeddings, Ranking, Scores], files=True),
        ApiRoute("/tokenize", tokenize, "Count a prompt's tokens", [(ChatCount,), (TextCount,)], [Count]),
        ApiRoute("/detokenize", detokenize, "Turn token ids into text", [(Tokens,)], [Text]),
        ApiRoute("/playground/describe", describe, "Say what a file is", [(DescribeRequest,)], [Description],
                 files=True),
        ApiRoute("/v1/models", models, "Name the model", [], [Models], methods=["GET"]),
        ApiRoute("/v1/models/{id:path}", models, "One model", [], [ModelCard], methods=["GET"]),
        ApiRoute("/version", _version, "Foveal's version", [], [Version], methods=["GET"]),
        ApiRoute("/health", _health, "200 while an engine can serve", [], [Health], methods=["GET"]),
        ApiRoute("/ping", _health, "SageMaker's name for /health", [], [Health], methods=["GET", "POST"]),
        ApiRoute("/metrics", _metrics, "Metrics in Prometheus's format", [], [], methods=["GET"]),
    ]
    # fmt: on


async def _models(started: int, exchange: Exchange) -> None:
    names, pipeline = exchange.names, exchange.pipeline
    task = _task_of(pipeline.checkpoint)

    def card(name: str) -> ModelCard:
        parent = names[0] if name in pipeline.adapters.named else None
        return ModelCard(name, started, "foveal", pipeline.backend.max_model_len, parent, task)

    exchange.choose_model(name := exchange.request.path_params.get("id"))
    if name:
        await exchange.reply(card(name if name in names else exchange.model_name))
    else:
        await exchange.reply(Models(list(map(card, (*names, *pipeline.adapters.named)))))


def _task_of(checkpoint: Checkpoint) -> str | None:
    if checkpoint.task:
        return "rerank" if checkpoint.task.reranks else "embed"
    return "transcribe" if isinstance(checkpoint.family, Whisper) else None


async def _version(exchange: Exchange) -> None:
    await exchange.reply(Version(VERSION))


async def _health(exchange: Exchange) -> None:
    can_serve, report = exchange.pipeline.backend.health()
    await exchange.reply(convert(report, Health), 200 if can_serve else 503)


async def _metrics(exchange: Exchange) -> None:
    await exchange.pipeline.backend.measure()
    encode, media_type = choose_encoder(exchange.request.headers.get("accept", ""))
    await exchange.reply_with(encode(exchange.pipeline.metrics.registry), media_type)
