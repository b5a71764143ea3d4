"""What an operator sees of a request: its id and timing in headers, its line in the log, and its metrics."""

import logging
import re
import secrets
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass, field

from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from foveal.errors import quoted
from foveal.runtime.metrics import Metrics
from foveal.runtime.trace import Trace

logger = logging.getLogger(__name__)

RECORD = "foveal.record"  # in the ASGI scope
# OpenAI's clients read the first, and Anthropic's the second.
HEADERS = ("x-request-id", "request-id", "server-timing")
HUNG_UP = 499  # nginx's status for a client that left
_PROBES = ("/health", "/ping", "/metrics")
_GIVEN_ID = re.compile(rb"[\w.:/+=@-]{1,128}")  # nothing in it can break a header or a line of the log


@dataclass
class Record:
    id: str
    route: str | None  # as the table of routes has it
    trace: Trace = field(default_factory=Trace)
    status: int = HUNG_UP  # of the outcome: a stream that began with 200 may still fail


class Witness:
    def __init__(self, app: ASGIApp, routes: Sequence[Route], metrics: Metrics, logs: bool) -> None:
        self._app, self._routes, self._metrics, self._logs = app, routes, metrics, logs

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = next((own.path for own in self._routes if own.path_regex.fullmatch(scope["path"])), None)
        record = scope[RECORD] = Record(_id_for(scope), route)

        def send_with_headers(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                values = record.id, record.id, _server_timing(record.trace)
                ours = [(name.encode(), own.encode()) for name, own in zip(HEADERS, values, strict=True)]
                message = {**message, "headers": [*message["headers"], *ours]}
            return send(message)

        try:
            await self._app(scope, receive, send_with_headers)
        finally:
            if scope["path"] not in _PROBES or record.status not in (200, 503):
                self._count(record)
                if self._logs:
                    logger.info("%s", _line(scope, record))

    def _count(self, record: Record) -> None:
        metrics, trace = self._metrics, record.trace
        metrics.requests.labels(record.route or "other", record.status).inc()
        if trace.first_token_seconds is not None:
            for stage, seconds in trace.stages().items():
                metrics.stages.labels(stage).observe(seconds)
            if record.status == 200:
                metrics.end_to_end.observe(trace.seconds)


def _id_for(scope: Scope) -> str:
    given = next((value for name, value in scope["headers"] if name == b"x-request-id"), b"")
    return given.decode() if _GIVEN_ID.fullmatch(given) else f"req_{secrets.token_hex(16)}"


def _milliseconds(trace: Trace) -> dict[str, str]:
    times = [*trace.stages().items(), ("first_token", trace.first_token_seconds), ("total", trace.seconds)]
    return {name: f"{seconds * 1000:.1f}" for name, seconds in times if seconds is not None}


def _server_timing(trace: Trace) -> str:
    return ", ".join(f"{name};dur={time}" for name, time in _milliseconds(trace).items())


def _line(scope: Scope, record: Record) -> str:
    words = [scope["method"], record.route or quoted(scope["path"]), str(record.status), f"id={record.id}"]
    words += [f"{name}_tokens={count}" for name, count in record.trace.tokens.items()]
    words += [f"{name}_ms={time}" for name, time in _milliseconds(record.trace).items()]
    return " ".join(words)
