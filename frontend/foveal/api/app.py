"""The table of routes, with the two that only report."""

import time
from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from foveal.api.chat import chat_completions
from foveal.api.completions import completions
from foveal.api.exchange import Endpoint, error_body, json_response
from foveal.api.openai import Service
from foveal.api.tokenize import detokenize, tokenize
from foveal.errors import quoted


def build_app(service: Service) -> Starlette:
    started = int(time.time())
    backend = service.pipeline.backend

    async def models(request: Request) -> Response:
        card = {"id": service.model_name, "object": "model", "created": started, "owned_by": "foveal"}
        return json_response({"object": "list", "data": [card | {"max_model_len": backend.max_model_len}]})

    async def health(request: Request) -> Response:
        pids = backend.pids
        return json_response({"engines": [{"pid": pid} for pid in pids]}, 200 if pids else 503)

    routes = [
        Route("/v1/chat/completions", Endpoint(partial(chat_completions, service)), methods=["POST"]),
        Route("/v1/completions", Endpoint(partial(completions, service)), methods=["POST"]),
        Route("/tokenize", Endpoint(partial(tokenize, service)), methods=["POST"]),
        Route("/detokenize", Endpoint(partial(detokenize, service)), methods=["POST"]),
        Route("/v1/models", models),
        Route("/health", health),
    ]
    return Starlette(routes=routes, exception_handlers={HTTPException: _no_such_route})


async def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"{request.method} {quoted(request.scope['path'])}: {error.detail}"
    response = json_response(error_body(message, error.status_code), error.status_code)
    response.headers.update(error.headers or {})
    return response
