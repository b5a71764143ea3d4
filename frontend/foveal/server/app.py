"""Build the ASGI application: the routes, behind the access log, the origin check, CORS and the API key."""

from functools import cache, partial

from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route, Router, WebSocketRoute
from starlette.types import ASGIApp, Receive, Scope, Send

from foveal.errors import RequestError, StartError, quoted
from foveal.pipeline.pipeline import Pipeline
from foveal.server import playground
from foveal.server.config import ServerConfig
from foveal.server.exchange import Endpoint, Exchange
from foveal.server.middleware import HEADERS, AccessLog, CheckOrigin, RequireKey, StripRootPath
from foveal.server.openai.responses import Responses
from foveal.server.openapi import describe
from foveal.server.realtime import RealtimeEndpoint, needs_upgrade
from foveal.server.routes import make_routes
from foveal.server.upgrades import REALTIME_PATH
from foveal.server.writing import error_response

# Every other path needs the API key. The playground's files are static, and reveal nothing of the server.
_OPEN_PATHS = ("/health", "/ping", *playground.PATHS)


def build_app(pipeline: Pipeline, config: ServerConfig, is_loopback: bool = False) -> ASGIApp:
    if len(set(config.api_key)) > 1 and not pipeline.backend.takes_tenants:
        raise StartError(
            "--backend's workers cannot keep the caches of several API keys apart, so one key could learn "
            "what another has sent; give one key, or accept that with --share-worker-caches"
        )
    table = make_routes(Responses(config.response_cache_mb, pipeline.metrics))
    description = cache(partial(describe, table, _OPEN_PATHS if config.api_key else None, config.root_path))

    async def openapi(exchange: Exchange) -> None:
        await exchange.reply(description())

    names = config.served_model_name
    for name in pipeline.adapters.named.keys() & names:
        raise StartError(f"--lora-modules has an adapter with the model's own name, {name!r}")
    endpoint = partial(Endpoint, pipeline, names, config.max_body_mb)
    routes = [
        *(Route(r.path, endpoint(r.handler, bool(r.bodies), r.files), methods=r.methods) for r in table),
        Route("/openapi.json", endpoint(openapi), methods=["GET"]),
        Route(REALTIME_PATH, endpoint(needs_upgrade), methods=["GET"]),
        *playground.routes(),
    ]
    live = WebSocketRoute(REALTIME_PATH, RealtimeEndpoint(pipeline, names))
    app: ASGIApp = RequireKey(partial(_route, Router([*routes, live])), config.api_key, _OPEN_PATHS)
    # CORS stands before the key: a browser's preflight has none, and its script must be able to read a 401.
    if config.allowed_origins:
        exposed = ["retry-after", "x-should-retry", *HEADERS]
        app = CORSMiddleware(app, config.allowed_origins, ["*"], ["*"], expose_headers=exposed)
    if not config.api_key:
        app = CheckOrigin(app, config.allowed_origins, config.allowed_hosts, is_loopback)
    app = AccessLog(app, routes, pipeline.metrics, logs=not config.disable_access_log)
    return StripRootPath(app, config.root_path, routes) if config.root_path else app


async def _route(router: Router, scope: Scope, receive: Receive, send: Send) -> None:
    """Call the bare router. Starlette's full application would wrap every token's `send` twice."""
    scope["app"] = router  # makes the router raise a 404 or 405, so that we can give it our error shape
    try:
        await router(scope, receive, send)
    except HTTPException as error:
        message = f"{scope['method']} {quoted(scope['path'])}: {error.detail}"
        response = error_response(RequestError(message, status=error.status_code), scope["path"])
        response.headers.update(error.headers or {})
        await response(scope, receive, send)
