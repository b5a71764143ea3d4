"""The table of routes, with the two that only report."""

import time
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from foveal.api.chat import chat_completions
from foveal.api.completions import completions
from foveal.api.config import ServerConfig
from foveal.api.exchange import Endpoint, Exchange, error_response, json_response
from foveal.api.keys import RequireKey
from foveal.api.openai import Service
from foveal.api.tokenize import detokenize, tokenize
from foveal.errors import RequestError, quoted


def build_app(service: Service, config: ServerConfig) -> ASGIApp:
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
    return RequireKey(partial(_route, Router(routes)), config.api_key)


async def _route(router: Router, scope: Scope, receive: Receive, send: Send) -> None:
    """Starlette's whole application would wrap every token's `send` twice."""
    scope["app"] = router  # with it the router raises its errors, and leaves their shape to us
    try:
        await router(scope, receive, send)
    except HTTPException as error:
        message = f"{scope['method']} {quoted(scope['path'])}: {error.detail}"
        response = error_response(RequestError(message, status=error.status_code))
        response.headers.update(error.headers or {})
        await response(scope, receive, send)
