"""The ASGI middleware in front of the routes: the root path, the access log, the origin check and the key."""

import ipaddress
import logging
import os
import re
import secrets
from collections.abc import Awaitable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from urllib.parse import unquote_to_bytes

from starlette.datastructures import Headers
from starlette.responses import RedirectResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from foveal.errors import RequestError, Unauthorized, quoted
from foveal.runtime.metrics import Metrics
from foveal.runtime.trace import Trace
from foveal.server.upgrades import KEY_PROTOCOL
from foveal.server.writing import error_response
from foveal_shared.keys import digest

logger = logging.getLogger(__name__)

RECORD, OWNER, LOG = "foveal.record", "foveal.owner", "foveal.log"  # keys in the ASGI scope
# OpenAI's clients read the first, and Anthropic's the second.
HEADERS = ("x-request-id", "request-id", "server-timing")
HUNG_UP = 499  # nginx's status for a client that left
_STARTS = ("http.response.start", "websocket.http.response.start", "websocket.accept")
_PROBES = ("/health", "/ping", "/metrics")
_GIVEN_ID = re.compile(rb"[\w.:/+=@-]{1,128}")  # nothing in it can break a header or a line of the log


@dataclass
class Record:
    id: str
    route: str | None  # the path's pattern in the table of routes
    trace: Trace = field(default_factory=Trace)
    status: int = HUNG_UP  # of the outcome: a stream that began with 200 may still fail


class StripRootPath:
    """Serves each route with and without `--root-path` before it, since a proxy may or may not remove it."""

    def __init__(self, app: ASGIApp, root: str, routes: Sequence[Route]) -> None:
        self._app, self._root, self._routes = app, root, routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app, path = self._app, scope["path"]
        if not _route_of(path, self._routes):
            if path == self._root:  # the playground's links are relative
                app = RedirectResponse(f"{path}/")
            # The router would redirect a trailing slash, to an address that lacks the prefix.
            inner = path.removeprefix(self._root) if path.startswith(f"{self._root}/") else path
            scope["path"] = inner.rstrip("/") or "/"
        await app(scope, receive, send)


def _route_of(path: str, routes: Sequence[Route]) -> str | None:
    return next((route.path_format for route in routes if route.path_regex.fullmatch(path)), None)


class AccessLog:
    """Gives a request its id and timing headers, and when it ends, counts it and writes its log line."""

    def __init__(self, app: ASGIApp, routes: Sequence[Route], metrics: Metrics, logs: bool) -> None:
        self._app, self._routes, self._metrics, self._logs = app, routes, metrics, logs

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = scope[RECORD] = Record(_id_for(scope), _route_of(scope["path"], self._routes))
        scope[LOG] = self._log

        def send_with_headers(message: Message) -> Awaitable[None]:
            if message["type"] in _STARTS:
                record.status = message.get("status", 101)
                values = record.id, record.id, _server_timing(record.trace)
                ours = [(name.encode(), value.encode()) for name, value in zip(HEADERS, values, strict=True)]
                message = {**message, "headers": [*message["headers"], *ours]}
            return send(message)

        try:
            await self._app(scope, receive, send_with_headers)
        finally:
            if scope["path"] not in _PROBES or record.status not in (200, 503):
                self._log(scope, record)

    def _log(self, scope: Scope, record: Record) -> None:
        metrics, trace = self._metrics, record.trace
        metrics.requests.labels(record.route or "other", record.status).inc()
        if trace.first_token_seconds is not None:
            for stage, seconds in trace.stages().items():
                metrics.stages.labels(stage).observe(seconds)
            if record.status == 200:
                metrics.end_to_end.observe(trace.seconds)
        if self._logs:
            logger.info("%s", _line(scope, record))


def _id_for(scope: Scope) -> str:
    given = next((value for name, value in scope["headers"] if name == b"x-request-id"), b"")
    return given.decode() if _GIVEN_ID.fullmatch(given) else f"req_{secrets.token_hex(16)}"


def _milliseconds(trace: Trace) -> dict[str, str]:
    times = [*trace.stages().items(), ("first_token", trace.first_token_seconds), ("total", trace.seconds)]
    return {name: f"{seconds * 1000:.1f}" for name, seconds in times if seconds is not None}


def _server_timing(trace: Trace) -> str:
    return ", ".join(f"{name};dur={time}" for name, time in _milliseconds(trace).items())


def _line(scope: Scope, record: Record) -> str:
    words = [
        scope.get("method", "GET"),
        record.route or quoted(scope["path"]),
        str(record.status),
        f"id={record.id}",
    ]
    words += [f"{name}_tokens={count}" for name, count in record.trace.tokens.items()]
    words += [f"{name}_ms={time}" for name, time in _milliseconds(record.trace).items()]
    return " ".join(words)


class RequireKey:
    """Refuses a request that has none of the keys of `--api-key`, unless its path is open."""

    def __init__(self, app: ASGIApp, keys: Sequence[str], open_paths: Sequence[str]) -> None:
        self._app, self._open_paths = app, open_paths
        # Hashes are compared, so the time that a comparison takes says nothing about a key.
        self._owners = {digest(os.fsencode(key)) for key in keys}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if self._owners and scope["path"] not in self._open_paths:
            given = [digest(key) for key in _keys_in(scope)]
            scope[OWNER] = next((owner for owner in given if owner in self._owners), None)
            if scope[OWNER] is None:
                problem = "the API key is not one of this server's" if given else "an API key is required"
                app = error_response(
                    Unauthorized(f"{problem}; send `Authorization: Bearer KEY`"), scope["path"]
                )
        await app(scope, receive, send)


def _keys_in(scope: Scope) -> Iterator[bytes]:
    for name, value in scope["headers"]:
        if name == b"x-api-key":
            yield value.strip()
        elif name == b"authorization" and value[:7].lower() == b"bearer ":
            yield value[7:].strip()
    for protocol in scope.get("subprotocols", ()):
        if (key := protocol.removeprefix(KEY_PROTOCOL)) != protocol:
            yield from {key.encode(), unquote_to_bytes(key)}


class CheckOrigin:
    """Keeps other sites' pages from using a server that has no key.

    A browser sends a page's `text/plain` POST anywhere without asking, and names the page in `Origin`.
    A page can also point its own name at 127.0.0.1, and then that name is in `Host`.
    """

    def __init__(
        self, app: ASGIApp, origins: Collection[str], hosts: Collection[str], is_loopback: bool
    ) -> None:
        self._app, self._origins, self._hosts = app, origins, {_host_name(host) for host in hosts}
        # A server that other machines can reach does not know its names, unless it is told them.
        self._checks_host = (is_loopback or bool(hosts)) and "*" not in hosts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        problem = self._problem(Headers(scope=scope))
        app = error_response(RequestError(problem, status=403), scope["path"]) if problem else self._app
        await app(scope, receive, send)

    def _problem(self, headers: Headers) -> str | None:
        host, origin = headers.get("host", "").lower(), headers.get("origin", "").lower()
        if host and self._checks_host and not (is_local(_host_name(host)) or _host_name(host) in self._hosts):
            return f"the Host header is {quoted(host)}; to answer under that name, give it to --allowed-hosts"
        site = origin.partition("://")[2]
        is_same_site = bool(site) and (site == host or _host_name(site) in self._hosts - {"*"})
        if origin and not (is_same_site or origin in self._origins or "*" in self._origins):
            return f"the Origin header is {quoted(origin)}; to serve its pages, give it to --allowed-origins"
        return None


def _host_name(host: str) -> str:
    """Return a host's name without its port."""
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return name.lower().rstrip(".")


def is_local(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")
