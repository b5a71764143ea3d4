"""One HTTP request and its reply: JSON or events, errors in OpenAI's shape, and hang-ups."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from foveal.errors import EngineError, RequestError
from foveal.tasks import abandon

logger = logging.getLogger(__name__)

_EVENT_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


def json_response(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


def error_body(
    message: str, status: int, param: str | None = None, kind: str | None = None
) -> dict[str, object]:
    kind = kind or (RequestError.type if status < 500 else "server_error")
    return {"error": {"message": message, "type": kind, "param": param, "code": status}}


class Exchange:
    def __init__(self, body: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        self.body = body
        self._asgi = scope, receive, send
        self._send = send
        self._streaming = False

    async def reply(self, content: object, status: int = 200) -> None:
        await json_response(content, status)(*self._asgi)

    async def begin_events(self) -> None:
        self._streaming = True
        await self._send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})

    async def event(self, content: object) -> None:
        data = b"data: " + msgspec.json.encode(content) + b"\n\n"
        await self._send({"type": "http.response.body", "body": data, "more_body": True})

    async def end_events(self) -> None:
        await self._send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    async def fail(
        self, message: str, status: int, param: str | None = None, kind: str | None = None
    ) -> None:
        body = error_body(message, status, param, kind)
        if self._streaming:
            await self.event(body)
            await self.end_events()
        else:
            await self.reply(body, status)


class Endpoint:
    """An ASGI application around a handler. A client that hangs up cancels it, wherever it waits."""

    def __init__(self, handler: Callable[[Exchange], Coroutine[Any, Any, None]]) -> None:
        self._handler = handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body = await Request(scope, receive).body()
        except ClientDisconnect:
            return
        tasks = [
            asyncio.create_task(self._answer(Exchange(body, scope, receive, send))),
            asyncio.create_task(_hang_up(receive)),
        ]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                abandon(task)

    async def _answer(self, exchange: Exchange) -> None:
        try:
            await self._handler(exchange)
        except RequestError as error:
            await exchange.fail(str(error), error.status, error.param, error.type)
        except EngineError as error:
            await exchange.fail(str(error), error.status)
        except Exception:
            logger.exception("a request failed")
            await exchange.fail("internal error; the server's log has the details", 500)


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
