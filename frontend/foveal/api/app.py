"""The table of routes, with those that only report or choose another."""

import time
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from prometheus_client.exposition import choose_encoder
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from foveal.api import anthropic
from foveal.api.audio import transcriptions, translations
from foveal.api.chat import chat_batch, chat_completions
from foveal.api.completions import completions
from foveal.api.config import ServerConfig
from foveal.api.error_shapes import error_response, json_response
from foveal.api.exchange import Endpoint, Exchange
from foveal.api.keys import RequireKey
from foveal.api.reader import has_field
from foveal.api.responses import Responses
from foveal.api.service import Service
from foveal.api.tokenize import detokenize, tokenize
from foveal.errors import RequestError, quoted

Handler = Callable[[Service, Exchange], Coroutine[Any, Any, None]]


def build_app(service: Service, config: ServerConfig) -> ASGIApp:
    started = int(time.time())
    backend = service.pipeline.backend
    responses = Responses(config.response_cache_mb)

    async def models(request: Request) -> Response:
        card = {"id": service.model_name, "object": "model", "created": started, "owned_by": "foveal"}
        return json_response({"object": "list", "data": [card | {"max_model_len": backend.max_model_len}]})

    async def health(request: Request) -> Response:
        can_serve, report = backend.health()
        return json_response(report, 200 if can_serve else 503)

    async def metrics(request: Request) -> Response:
        encode, media_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(service.pipeline.metrics.registry), media_type=media_type)

    async def invocations(service: Service, exchange: Exchange) -> None:
        """SageMaker's one route. The body says which it stands for."""
        handlers: dict[str, Handler] = {
            "file": transcriptions,
            "file_url": transcriptions,
            "messages": chat_completions,
            "input": responses.create,
            "prompt": completions,
        }
        if not (field := next((name for name in handlers if has_field(exchange.body, name)), None)):
            raise RequestError(f"the body must be an object with one of {', '.join(handlers)}")
        await handlers[field](service, exchange)

    def post(path: str, handler: Handler, takes_files: bool = False) -> Route:
        endpoint = Endpoint(
            partial(handler, service), service.pipeline.backlog, config.max_body_mb, takes_files
        )
        return Route(path, endpoint, methods=["POST"])

    routes = [
        post("/v1/chat/completions", chat_completions),
        post("/v1/chat/completions/batch", chat_batch),
        post("/v1/completions", completions),
        post("/v1/responses", responses.create),
        Route("/v1/responses/{id}", responses.stored, methods=["GET", "DELETE"]),
        post("/v1/messages", anthropic.messages),
        post("/v1/messages/count_tokens", anthropic.count_tokens),
        post("/v1/audio/transcriptions", transcriptions, takes_files=True),
        post("/v1/audio/translations", translations, takes_files=True),
        post("/invocations", invocations, takes_files=True),
        post("/tokenize", tokenize),
        post("/detokenize", detokenize),
        Route("/v1/models", models),
        Route("/health", health),
        Route("/metrics", metrics),
        Route("/ping", health, methods=["GET", "POST"]),
    ]
    app: ASGIApp = RequireKey(partial(_route, Router(routes)), config.api_key)
    if config.allowed_origins:  # outermost: a browser's preflight has no key, and must be able to read a 401
        exposed = ["retry-after", "x-should-retry"]
        app = CORSMiddleware(app, config.allowed_origins, ["*"], ["*"], expose_headers=exposed)
    return app


async def _route(router: Router, scope: Scope, receive: Receive, send: Send) -> None:
    """Starlette's whole application would wrap every token's `send` twice."""
    scope["app"] = router  # with it the router raises its errors, and leaves their shape to us
    try:
        await router(scope, receive, send)
    except HTTPException as error:
        message = f"{scope['method']} {quoted(scope['path'])}: {error.detail}"
        response = error_response(RequestError(message, status=error.status_code), scope["path"])
        response.headers.update(error.headers or {})
        await response(scope, receive, send)
