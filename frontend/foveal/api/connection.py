"""uvicorn's HTTP connection, with the two limits that it lacks: a head's size, and a client's silence."""

import asyncio

import msgspec
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from foveal.api.error_shapes import error_body
from foveal.errors import RequestError

MAX_HEAD_BYTES = 2**16
PATIENCE_SECONDS = 300
_CHECKS = 10


class Connection(HttpToolsProtocol):
    _head_bytes = 0  # received since the last complete head or piece of a body
    _idle_checks = _unsent = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._timer = self.loop.call_later(PATIENCE_SECONDS / _CHECKS, self._check_on_the_client)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        self._idle_checks = 0
        super().data_received(data)
        if self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
            error = RequestError(f"the headers are above the limit of {MAX_HEAD_BYTES} bytes", status=431)
            body = msgspec.json.encode(error_body(error))
            head = b"HTTP/1.1 431 \r\ncontent-type: application/json\r\nconnection: close\r\n"
            self.transport.write(head + b"content-length: %d\r\n\r\n" % len(body) + body)
            self.transport.close()

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def resume_writing(self) -> None:
        self._idle_checks = 0
        super().resume_writing()

    def _check_on_the_client(self) -> None:
        """Drop one that neither finishes its request nor reads the reply. That aborts the request."""
        unsent, cycle = self.transport.get_write_buffer_size(), self.cycle
        is_our_turn = cycle is not None and not (cycle.more_body or cycle.response_complete or unsent)
        self._idle_checks = 0 if is_our_turn or unsent < self._unsent else self._idle_checks + 1
        self._unsent = unsent
        if self._idle_checks > _CHECKS:
            self.transport.abort()
        else:
            self._timer = self.loop.call_later(PATIENCE_SECONDS / _CHECKS, self._check_on_the_client)
