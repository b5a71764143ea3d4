"""One HTTP request and its reply: a bounded body, JSON or events, errors, and hang-ups."""

import asyncio
import gc
import logging
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, NoReturn, TypeVar

import msgspec
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from foveal.errors import EngineError, Overloaded, RequestError
from foveal.runtime.admission import MIB, Admission, Reservation
from foveal.runtime.tasks import first_of
from foveal.server.middleware import HUNG_UP, OWNER, RECORD, Record
from foveal.server.reading.forms import body_for
from foveal.server.writing import Failure, error_body, error_response, json_response
from foveal_shared.fairness import FairThreads
from foveal_shared.memory import trim_heap

logger = logging.getLogger(__name__)

T = TypeVar("T")

KEEP_ALIVE_SECONDS = 5
_INLINE_BYTES = 2**15
_EVENT_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class Exchange:
    """`reservation` and `body` are there by the time that a handler sees it."""

    reservation: Reservation
    body: Any
    body_bytes = 0

    def __init__(self, scope: Scope, receive: Receive, send: Send, threads: FairThreads) -> None:
        self._asgi = scope, receive, send
        self._send, self._threads = send, threads
        self.record: Record = scope[RECORD]
        self._streaming = self._silent = self._named = False
        self._failure: Callable[[Failure], Mapping[str, object]] = partial(error_body, path=scope["path"])

    async def read_body(self, most_bytes: float, takes_files: bool) -> None:
        """Each limit is held to the declared length first, and then to every piece that arrives."""

        def check_size(size: int) -> None:
            if size > most_bytes:
                problem = f"is above the limit of {most_bytes / MIB:g} MiB (--max-body-mb)"
                raise RequestError(f"the body {problem}", status=413)

        scope, receive, _ = self._asgi
        headers = dict(scope["headers"])
        declared, kind = int(headers.get(b"content-length", 0)), headers.get(b"content-type", b"")
        body = body_for(kind, takes_files)
        check_size(declared)
        self.reservation.expect(declared)
        more = self.reservation.is_uploading = True
        while more:
            if (message := await receive())["type"] == "http.disconnect":
                raise ClientDisconnect
            piece, more = message.get("body", b""), message.get("more_body", False)
            self.body_bytes += len(piece)
            check_size(self.body_bytes)
            self.reservation.hold(len(piece))
            body.feed(piece)
        self.reservation.is_uploading = False
        self.body = await self.read(body.value)

    async def read(self, function: Callable[..., T], *arguments: object) -> T:
        """Call what parses the body or reads its fields. For a large one that would hold up every stream."""
        if self.body_bytes <= _INLINE_BYTES:
            return function(*arguments)
        return await self._threads.run(function, *arguments, cost=self.body_bytes)

    async def reply(self, content: object) -> None:
        await json_response(content)(*self._asgi)

    async def reply_text(self, text: str, media_type: str) -> None:
        await Response(text, media_type=media_type)(*self._asgi)

    async def begin_events(
        self, named: bool = False, failure: Callable[[Failure], Mapping[str, object]] | None = None
    ) -> None:
        """`named` events go by their `type`, and end without `[DONE]`. `failure` makes an error's event."""
        await self._send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        self._streaming, self._named, self._failure = True, named, failure or self._failure

    async def event(self, content: Mapping[str, object]) -> None:
        name = f"event: {content['type']}\n".encode() if self._named else b""
        await self._write(name + b"data: " + msgspec.json.encode(content) + b"\n\n")

    async def end_events(self) -> None:
        self._streaming = False
        await self._send({"type": "http.response.body", "body": b"" if self._named else b"data: [DONE]\n\n"})

    async def keep_alive(self) -> NoReturn:
        """Comments keep proxies from closing a stream that waits, in the queue or for a restart."""
        while True:
            self._silent = True
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            if self._streaming and self._silent:
                await self._write(b": keep-alive\n\n")

    async def fail(self, error: Failure) -> None:
        if self._streaming:
            self.record.status = error.status
            await self.event(self._failure(error))
            await self.end_events()
        else:
            await error_response(error, self._asgi[0]["path"])(*self._asgi)

    async def hang_up(self) -> None:
        """Returns once the client has left, or the reply is complete."""
        while (await self._asgi[1]())["type"] != "http.disconnect":
            pass
        if self._streaming:
            self.record.status = HUNG_UP

    async def _write(self, data: bytes) -> None:
        self._silent = False
        await self._send({"type": "http.response.body", "body": data, "more_body": True})


class Endpoint:
    """An ASGI application around a handler. A client that hangs up cancels it, wherever it waits."""

    def __init__(
        self,
        handler: Callable[[Exchange], Coroutine[Any, Any, None]],
        admission: Admission,
        threads: FairThreads,
        max_body_mb: float,
        takes_files: bool,
    ) -> None:
        self._takes_files, self._threads = takes_files, threads
        self._handler, self._admission, self._most_bytes = handler, admission, max_body_mb * MIB

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send, self._threads)
        try:
            with self._admission.reserve(
                scope.get(OWNER, b""), exchange.record.trace
            ) as exchange.reservation:
                async with _until_it_must_give_way(exchange.reservation):
                    await exchange.read_body(self._most_bytes, self._takes_files)
                    await first_of(self._handler(exchange), exchange.hang_up(), exchange.keep_alive())
        except ClientDisconnect:
            pass
        except (RequestError, EngineError) as error:
            await exchange.fail(error)
        except Exception:
            logger.exception("request %s failed", exchange.record.id)
            await exchange.fail(EngineError("internal error; the server's log has the details"))
        finally:
            exchange.body = None  # an error's traceback would keep it until the next collection
            note_freed(exchange.body_bytes)


@asynccontextmanager
async def _until_it_must_give_way(reservation: Reservation) -> AsyncIterator[None]:
    deadline = asyncio.timeout(None)

    def end() -> None:
        if reservation.evict and not deadline.expired():
            deadline.reschedule(0)

    try:
        async with deadline:
            reservation.evict = partial(asyncio.get_running_loop().call_soon_threadsafe, end)
            yield
    except TimeoutError:
        if not deadline.expired():
            raise
        raise Overloaded(
            "the queue is full, and this request gave way to another's share; try again"
        ) from None
    finally:
        reservation.evict = None


_LEAST_BYTES = 2**25
_DELAY_SECONDS = 0.5

_freed = 0


def note_freed(size: int) -> None:
    global _freed
    if _freed < _LEAST_BYTES <= _freed + size:
        asyncio.get_running_loop().call_later(_DELAY_SECONDS, _give_back)
    _freed += size


def _give_back() -> None:
    global _freed
    _freed = 0
    gc.collect()  # the start-up's objects are frozen, so this is short
    asyncio.get_running_loop().run_in_executor(None, trim_heap)
