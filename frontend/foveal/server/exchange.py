"""One HTTP request and its reply: read a bounded body, run the handler, send JSON, events or an error."""

import asyncio
import gc
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, TypeVar

import msgspec
from msgspec.structs import replace
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from foveal.errors import EngineError, Overloaded, RequestError, bad_request, quoted
from foveal.inputs.prompt import PreparedPrompt, Prompt
from foveal.outputs.generation import Generation
from foveal.pipeline.pipeline import Pipeline
from foveal.runtime.admission import MIB, Reservation
from foveal.runtime.tasks import first_of
from foveal.server.middleware import HUNG_UP, OWNER, RECORD, Record
from foveal.server.reading.fields import Reader
from foveal.server.reading.forms import upload_for
from foveal.server.reading.json_body import JsonBody
from foveal.server.writing import Failure, error_body, error_response
from foveal_shared.adapters import Adapter
from foveal_shared.memory import trim_heap
from foveal_shared.sampling import SamplingError, SamplingParams

logger = logging.getLogger(__name__)

T = TypeVar("T")

KEEP_ALIVE_SECONDS = 5
INLINE_BYTES = 2**15
_TRIM_BYTES, _TRIM_DELAY_SECONDS = 2**25, 0.5
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx may hold events back
]

_freed_bytes = 0  # of bodies, since the heap was last trimmed


class Exchange:
    """What a handler is given. On a route with a body, `reservation` and `body` are set by then."""

    reservation: Reservation
    body: Any
    body_bytes = 0
    _idle: Callable[[], object]

    def __init__(self, pipeline: Pipeline, names: Sequence[str], request: Request, send: Send) -> None:
        self.pipeline, self.names, self.request = pipeline, names, request
        self.adapter: Adapter | None = None
        self.reader = Reader()
        self.record: Record = request.scope[RECORD]
        self.owner: bytes = request.scope.get(OWNER, b"")
        self._send, self._path = send, request.scope["path"]
        self._streaming = self._silent = self._named = False
        self._failure: Callable[[Failure], object] = partial(error_body, path=self._path)

    @property
    def model_name(self) -> str:
        """The name that the reply carries."""
        return self.adapter.name if self.adapter else self.names[0]

    async def read_body(self, most_bytes: float, takes_files: bool) -> None:
        """Receive and parse the body. The limits apply to its declared length, and then to what arrives."""

        def check_size(size: int) -> None:
            if size > most_bytes:
                problem = f"is above the limit of {most_bytes / MIB:g} MiB (--max-body-mb)"
                raise RequestError(f"the body {problem}", status=413)

        headers = dict(self.request.scope["headers"])
        declared, kind = int(headers.get(b"content-length", 0)), headers.get(b"content-type", b"")
        # Any other content type is read as JSON, since curl sends a different one by default.
        body = (takes_files and upload_for(kind)) or JsonBody()
        check_size(declared)
        self.reservation.expect(declared)
        self.reservation.is_uploading = True
        async for chunk in self.request.stream():
            self.body_bytes += len(chunk)
            check_size(self.body_bytes)
            self.reservation.hold(len(chunk))
            body.feed(chunk)
        self.reservation.is_uploading = False
        self.body = await self.run(body.value)

    async def run(self, function: Callable[..., T], *arguments: object) -> T:
        """Call a function that reads the body. A large body is read on a thread, to keep streams going."""
        if self.body_bytes <= INLINE_BYTES:
            return function(*arguments)
        return await self.pipeline.threads.run(function, *arguments, cost=self.body_bytes)

    async def prepare(self, prompt: Prompt) -> PreparedPrompt:
        """Call `Pipeline.prepare`, and add the prompt's warnings to the reply's."""
        prepared = await self.pipeline.prepare(self.reservation, replace(prompt, adapter=self.adapter))
        self.reader.notes += prepared.warnings
        return prepared

    @asynccontextmanager
    async def generate(self, prompts: Sequence[Prompt], params: SamplingParams) -> AsyncIterator[Generation]:
        """Call `Pipeline.generate`, and add its warnings to the reply's."""
        prompts = [replace(prompt, adapter=self.adapter) for prompt in prompts]
        async with self.pipeline.generate(self.reservation, prompts, params) as generation:
            for choice in (choice for choice in generation.choices if choice.number == 0):
                self.reader.notes += choice.prompt.warnings
                if params.max_tokens not in (None, room := choice.sampling.max_tokens):
                    name, context = (
                        self.reader.aliases.get("max_tokens", "max_tokens"),
                        self.pipeline.backend.max_model_len,
                    )
                    cause = f"which is what {choice.prompt.param} leaves of the context of {context} tokens"
                    self.reader.notes.append(
                        f"{name} was lowered from {params.max_tokens} to {room}, {cause}"
                    )
            yield generation

    def choose_model(self, name: str | None) -> None:
        """If the name is an adapter's, the request runs with that."""
        self.adapter = adapter_named(self.pipeline, self.names, name)

    async def reply(self, content: object, status: int = 200) -> None:
        await self.reply_with(msgspec.json.encode(content), "application/json", status)

    async def reply_with(self, data: str | bytes, media_type: str, status: int = 200) -> None:
        await self._respond(Response(data, status, media_type=media_type))

    async def begin_events(
        self,
        idle: Callable[[], object],
        named: bool = False,
        failure: Callable[[Failure], object] | None = None,
    ) -> None:
        """Start a stream. `named` events are named by their `type`, and their stream ends without `[DONE]`.

        `idle` makes an event that says nothing. `failure` makes the event for an error, in a protocol where
        that is not the usual error body.
        """
        await self._send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        self._idle, self._failure = idle, failure or self._failure
        self._streaming, self._named = True, named

    async def event(self, content: Any) -> None:
        name = f"event: {content.type}\n".encode() if self._named else b""
        await self._write(b"%bdata: %b\n\n" % (name, msgspec.json.encode(content)))

    async def end_events(self) -> None:
        self._streaming = False
        await self._send({"type": "http.response.body", "body": b"" if self._named else b"data: [DONE]\n\n"})

    async def keep_alive(self) -> NoReturn:
        """Keep a waiting stream open. It takes events, since some clients' idle timers ignore comments."""
        while True:
            self._silent = True
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            if self._streaming and self._silent:
                await self.event(self._idle())

    async def fail(self, error: Failure) -> None:
        if self._streaming:
            self.record.status = error.status
            await self.event(self._failure(error))
            await self.end_events()
        else:
            await self._respond(error_response(error, self._path))

    async def disconnected(self) -> None:
        """Wait until the client has left, or the reply is complete."""
        while (await self.request.receive())["type"] != "http.disconnect":
            pass
        if self._streaming:
            self.record.status = HUNG_UP

    async def _respond(self, response: Response) -> None:
        await response(self.request.scope, self.request.receive, self._send)

    def _write(self, data: bytes) -> Awaitable[None]:
        self._silent = False
        return self._send({"type": "http.response.body", "body": data, "more_body": True})


Handler = Callable[[Exchange], Coroutine[Any, Any, None]]


@dataclass
class Endpoint:
    """The ASGI application around one handler. It turns the handler's errors into replies."""

    pipeline: Pipeline
    names: Sequence[str]
    max_body_mb: float
    handler: Handler
    has_body: bool = False
    takes_files: bool = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(self.pipeline, self.names, Request(scope, receive), send)
        try:
            await (self._admit_and_handle(exchange) if self.has_body else self.handler(exchange))
        except ClientDisconnect:
            pass
        except Exception as error:
            await exchange.fail(failure_of(error, exchange.reader.aliases, exchange.record.id))
        finally:
            # An error's traceback would keep these alive until the next garbage collection.
            exchange.body, exchange.reader.unknown = None, []
            _note_freed(exchange.body_bytes)

    async def _admit_and_handle(self, exchange: Exchange) -> None:
        """Take a place in the queue, and run the handler. A client that hangs up cancels it."""
        with self.pipeline.admission.reserve(exchange.owner, exchange.record.trace) as exchange.reservation:
            async with evictable(exchange.reservation):
                await exchange.read_body(self.max_body_mb * MIB, self.takes_files)
                await first_of(self.handler(exchange), exchange.disconnected(), exchange.keep_alive())


def adapter_named(pipeline: Pipeline, served: Sequence[str], name: str | None) -> Adapter | None:
    """`None` for the model itself. Any other name is a 404."""
    family, adapters = pipeline.checkpoint.family, pipeline.adapters.named
    if name not in (None, "", *served, *adapters, *(family.aliases if family else ())):
        names = ", ".join(map(repr, (*served, *adapters)))
        raise RequestError(f"model {quoted(name)} does not exist here; this server has {names}", "model", 404)
    return adapters.get(name or "")


def failure_of(error: Exception, aliases: Mapping[str, str], request: str) -> Failure:
    """What to tell the client of an error. `aliases` are its names for fields of `SamplingParams`."""
    if isinstance(error, SamplingError):
        return bad_request(aliases.get(error.field, error.field), error.problem)
    if isinstance(error, RequestError | EngineError):
        return error
    logger.error("request %s failed", request, exc_info=error)
    return EngineError("internal error; the server's log has the details")


@asynccontextmanager
async def evictable(reservation: Reservation) -> AsyncIterator[None]:
    """Let admission end the block with a 429, when it needs the room for another client's request."""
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


def _note_freed(size: int) -> None:
    """Return memory to the system after large bodies. Reference cycles and glibc's heap would keep it."""
    global _freed_bytes
    if _freed_bytes < _TRIM_BYTES <= _freed_bytes + size:
        asyncio.get_running_loop().call_later(_TRIM_DELAY_SECONDS, _trim)
    _freed_bytes += size


def _trim() -> None:
    global _freed_bytes
    _freed_bytes = 0
    gc.collect()  # the objects from start-up are frozen, so this is short
    asyncio.get_running_loop().run_in_executor(None, trim_heap)
