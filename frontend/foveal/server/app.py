"""Put the routes behind what every request passes: the witness, the site check, CORS and the API key."""

from functools import cache, partial

from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from foveal.errors import RequestError, StartError, quoted
from foveal.pipeline.pipeline import Pipeline
from foveal.server import playground
from foveal.server.config import ServerConfig
from foveal.server.exchange import Endpoint
from foveal.server.middleware import HEADERS, AccessLog, RefuseOtherSites, RequireKey
from foveal.server.openai.responses import Responses
from foveal.server.openapi import describe
from foveal.server.routes import Plain, Post, make_routes
from foveal.server.service import Service
from foveal.server.writing import error_response, json_response

# Every other route needs the API key, a new one too. The playground's files hold nothing of the server's.
_OPEN_PATHS = ("/health", "/ping", *playground.PATHS)


def build_app(
    pipeline: Pipeline, model_name: str, config: ServerConfig, is_loopback: bool = False
) -> ASGIApp:
    service = Service(pipeline, model_name)
    if len(set(config.api_key)) > 1 and not pipeline.backend.takes_tenants:
        raise StartError(
            "--backend's workers cannot keep the caches of several API keys apart, so one key could learn "
            "what another has sent; give one key, or accept that with --share-worker-caches"
        )
    table = make_routes(Responses(config.response_cache_mb, pipeline.metrics))
    description = cache(partial(describe, table, _OPEN_PATHS if config.api_key else None))

    def route(own: Post | Plain) -> Route:
        if isinstance(own, Plain):
            return Route(own.path, partial(own.handler, service), methods=own.methods)
        endpoint = Endpoint(
            partial(own.handler, service),
            pipeline.admission,
            pipeline.threads,
            config.max_body_mb,
            own.takes_files,
        )
        return Route(own.path, endpoint, methods=["POST"])

    async def openapi(request: Request) -> Response:
        return json_response(description())

    routes = [*map(route, table), Route("/openapi.json", openapi), *playground.routes()]
    app: ASGIApp = RequireKey(partial(_route, Router(routes)), config.api_key, _OPEN_PATHS)
    if config.allowed_origins:  # a browser's preflight has no key, and its script must be able to read a 401
        exposed = ["retry-after", "x-should-retry", *HEADERS]
        app = CORSMiddleware(app, config.allowed_origins, ["*"], ["*"], expose_headers=exposed)
    if not config.api_key:
        app = RefuseOtherSites(app, config.allowed_origins, config.allowed_hosts, is_loopback)
    return AccessLog(app, routes, pipeline.metrics, logs=not config.disable_access_log)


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
