"""The table of routes, with the two that only report."""

import time
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from foveal.api.chat import chat_completions
from foveal.api.completions import completions
from foveal.api.config import ServerConfig
from foveal.api.exchange import Endpoint, Exchange, error_response, json_response
from foveal.api.keys import RequireKey
from foveal.api.openai import Service
from foveal.api.tokenize import detokenize, tokenize
from foveal.errors import RequestError, quoted


def build_app(service: Service, config: ServerConfig) -> Starlette:
    started = int(time.time())
    backend = service.pipeline.backend

    async def models(request: Request) -> Response:
        card = {"id": service.model_name, "object": "model", "created": started, "owned_by": "foveal"}
        return json_response({"object": "list", "data": [card | {"max_model_len": backend.max_model_len}]})

    async def health(request: Request) -> Response:
        pids = backend.pids
        return json_response({"engines": [{"pid": pid} for pid in pids]}, 200 if pids else 503)

    def post(path: str, handler: Callable[[Service, Exchange], Coroutine[Any, Any, None]]) -> Route:
        endpoint = Endpoint(partial(handler, service), service.pipeline.backlog, config.max_body_mb)
        return Route(path, endpoint, methods=["POST"])

    routes = [
        post("/v1/chat/completions", chat_completions),
        post("/v1/completions", completions),
        post("/tokenize", tokenize),
        post("/detokenize", detokenize),
        Route("/v1/models", models),
        Route("/health", health),
    ]
    return Starlette(
        routes=routes,
        middleware=[Middleware(RequireKey, config.api_key)],
        exception_handlers={HTTPException: _no_such_route},
    )


async def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"{request.method} {quoted(request.scope['path'])}: {error.detail}"
    response = error_response(RequestError(message, status=error.status_code))
    response.headers.update(error.headers or {})
    return response
