"""One live connection: read the client's events, send the server's, and account for what it holds."""

import asyncio
import contextlib
import math
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from time import perf_counter
from typing import Any, NoReturn, Protocol

import msgspec
from starlette.datastructures import QueryParams
from starlette.types import Receive, Scope, Send

from foveal.errors import EngineError, RequestError, bad_request, quoted
from foveal.pipeline.pipeline import Pipeline
from foveal.runtime.admission import Reservation
from foveal.runtime.tasks import first_of
from foveal.server.exchange import INLINE_BYTES, failure_of
from foveal.server.middleware import LOG, OWNER, RECORD, Record
from foveal.server.reading.fields import Reader
from foveal.server.reading.json_body import JsonBody
from foveal.server.websocket import SOCKET, WebSocket
from foveal.server.writing import Failure, Json, new_id
from foveal_shared.adapters import Adapter

_MOST_UNSENT_BYTES = 2**16
_CHUNK_BYTES = 2**18
# When the queue is full, a connection gives way after so long a silence: before its first event, and later.
_FIRST_SILENCE_SECONDS, _SILENCE_SECONDS = 0.5, 30
_CLOSE_SECONDS = 1
_MAX_ID = 512
# The codes with which a WebSocket closes.
_POLICY, _FAULT, _RESTART, _TRY_LATER = 1008, 1011, 1012, 1013


class ClientEvent(msgspec.Struct):
    fields: Json  # without `type` and `event_id`
    id: str | None
    size: int
    reader: Reader


class Session(Protocol):
    """What a connection is for. A handler never waits for the engine, so the next event is always read."""

    @property
    def handlers(self) -> Mapping[str, Callable[[ClientEvent], Awaitable[None]]]: ...

    def describe(self) -> Json: ...

    async def run(self) -> NoReturn:
        """Do the work that the events ask for."""


class Link:
    def __init__(
        self, pipeline: Pipeline, names: Sequence[str], scope: Scope, receive: Receive, send: Send
    ) -> None:
        self.pipeline, self.names = pipeline, names
        self.adapter: Adapter | None = None  # the one that the URL names
        self.owner: bytes = scope.get(OWNER, b"")
        self.query = QueryParams(scope["query_string"])
        self.is_open = False
        self._scope, self._receive, self._send = scope, receive, send
        self._socket: WebSocket = scope[SOCKET]
        self._record: Record = scope[RECORD]
        self._outbox: deque[bytes] = deque()
        self._unsent_bytes = self._session_bytes = self._event_bytes = 0
        self._has_events, self._has_room, self._is_idle = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._is_idle.set()
        self._overflow: asyncio.Future[RequestError] = asyncio.get_running_loop().create_future()

    async def serve(self, session: Session, reservation: Reservation) -> None:
        """Accept the connection, and serve it until either side ends it. Raises `RequestError` at a limit."""
        await self._receive()
        offered = "realtime" in self._scope["subprotocols"]
        await self._send(
            {"type": "websocket.accept", "subprotocol": "realtime" if offered else None, "headers": []}
        )
        self.is_open, self._reservation, self._socket.on_bytes = True, reservation, self._claim_partial
        reservation.stalls_at = perf_counter() + _FIRST_SILENCE_SECONDS
        self.emit("session.created", session=session.describe())
        with self.pipeline.metrics.live_connections.track_inprogress():
            try:
                ending = await first_of(
                    self._read(session), self._write(), session.run(), self._ends(), self._overflows()
                )
            except OSError:  # the client left while an event was being sent
                return
            except Exception as error:
                ending = failure_of(error, {}, self._record.id)
            finally:
                self._socket.on_bytes = lambda: None
        if ending:
            await self.close(ending)

    async def close(self, error: Failure) -> None:
        """Say why the connection ends, if the client still reads, and close it."""
        self._record.status = error.status
        self.report(error)
        code = {429: _TRY_LATER, 500: _FAULT, 503: _RESTART}.get(error.status, _POLICY)
        try:
            async with asyncio.timeout(_CLOSE_SECONDS):
                await self._flush()
                await self._send({"type": "websocket.close", "code": code})
                await self._socket.is_lost.wait()
        except OSError:  # a timeout is one
            self._socket.transport.abort()

    def emit(self, kind: str, /, **fields: object) -> None:
        """Queue an event. A field that is `None` is left out."""
        stated = {name: value for name, value in fields.items() if value is not None}
        self._outbox.append(msgspec.json.encode({"type": kind, "event_id": new_id("event_"), **stated}))
        self._unsent_bytes += len(self._outbox[-1])
        self._has_events.set()

    def report(self, error: Failure, event_id: str | None = None, code: str | None = None) -> None:
        detail = {"type": error.type, "code": code, "message": str(error), "param": error.param}
        self.emit("error", error=detail | {"event_id": event_id})

    async def drain(self) -> None:
        """Wait while the client is behind with its reading."""
        while self._unsent_bytes > _MOST_UNSENT_BYTES:
            self._has_room.clear()
            await self._has_room.wait()

    def hold(self, size: int) -> None:
        """Say how many bytes the session holds now, in place of the event in hand. Raises `RequestError`."""
        self._reservation.hold_only(size + self._socket.partial_bytes)
        self._session_bytes, self._event_bytes = size, 0

    @contextlib.contextmanager
    def request(self, name: str) -> Iterator[Reservation]:
        """Admit an answer or a transcription. It is counted and logged as a request over HTTP is."""
        record = Record(name, self._record.route)
        self._is_idle.clear()
        self._reservation.stalls_at = math.inf
        try:
            with self.pipeline.admission.reserve(self.owner, record.trace) as reservation:
                yield reservation
            record.status = 200
        except Exception as error:
            failure = failure_of(error, {"max_tokens": "max_output_tokens"}, name)
            record.status = failure.status
            raise failure from None
        finally:
            self._is_idle.set()
            self._reservation.stalls_at = perf_counter() + _SILENCE_SECONDS
            self._scope[LOG](self._scope, record)

    def _claim_partial(self) -> None:
        try:
            self._reservation.hold_only(self._session_bytes + self._event_bytes + self._socket.partial_bytes)
        except RequestError as error:
            if not self._overflow.done():
                self._overflow.set_result(error)

    async def _overflows(self) -> Failure | None:
        return await self._overflow

    async def _ends(self) -> Failure | None:
        """Wait until the client has gone, or the server leaves and the answer in progress is complete."""

        async def leaves() -> Failure | None:
            await self._socket.is_leaving.wait()
            await self._is_idle.wait()
            return EngineError("the server is shutting down", 503)

        async def is_lost() -> Failure | None:
            await self._socket.is_lost.wait()
            return None

        return await first_of(is_lost(), leaves())

    async def _read(self, session: Session) -> Failure | None:
        while (message := await self._receive())["type"] == "websocket.receive":
            text = message.pop("text", None)
            data = message.pop("bytes") if text is None else text.encode()
            self._event_bytes, text = len(data), None
            self._reservation.stalls_at = max(self._reservation.stalls_at, perf_counter() + _SILENCE_SECONDS)
            await self._handle(session, data)
            self._event_bytes, data = 0, b""
            self._claim_partial()
            await self.drain()
            await asyncio.sleep(0)  # many events may be waiting
        return None

    async def _handle(self, session: Session, data: bytes) -> None:
        event_id, reader = None, Reader()
        try:
            fields = await self._parsed(data)
            event_id, kind = check_id(fields.pop("event_id", None), "event_id"), fields.pop("type", None)
            if not (isinstance(kind, str) and kind in session.handlers):
                raise bad_request(
                    "type", f"is {quoted(kind)}, but this model takes {', '.join(session.handlers)}"
                )
            await session.handlers[kind](ClientEvent(fields, event_id, len(data), reader))
        except Exception as error:
            failure = failure_of(error, reader.aliases, self._record.id)
            self.report(failure, event_id, failure.code if isinstance(failure, CodedError) else None)

    async def _parsed(self, data: bytes) -> Json:
        body = JsonBody()
        for start in range(0, len(data), _CHUNK_BYTES):
            body.feed(data[start : start + _CHUNK_BYTES])
            await asyncio.sleep(0)
        value: Any = await self.run(len(data), body.value)
        if not isinstance(value, dict):
            raise RequestError("an event must be a JSON object")
        return value

    async def run(self, size: int, function: Callable[..., Any], *arguments: object) -> Any:
        """Call a function that reads so many bytes. Many are read on a thread, to keep streams going."""
        if size <= INLINE_BYTES:
            return function(*arguments)
        return await self.pipeline.threads.run(function, *arguments, cost=size)

    async def _write(self) -> NoReturn:
        while True:
            await self._has_events.wait()
            self._has_events.clear()
            await self._flush()

    async def _flush(self) -> None:
        while self._outbox:
            await self._send({"type": "websocket.send", "text": self._outbox[0].decode()})
            self._unsent_bytes -= len(self._outbox.popleft())
            self._has_room.set()


class CodedError(RequestError):
    """An error that clients know by OpenAI's `code` for it."""

    def __init__(self, message: str, code: str) -> None:
        super().__init__(message)
        self.code = code


def check_id(given: object, param: str) -> str | None:
    if given is None or (isinstance(given, str) and len(given) <= _MAX_ID):
        return given
    raise bad_request(param, f"must be a string of at most {_MAX_ID} characters, but is {quoted(given)}")
