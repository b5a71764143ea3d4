"""Add the limits that uvicorn's connections lack: on header size, on idle time, and on their number."""

import asyncio
from collections import OrderedDict
from functools import partial
from itertools import chain
from typing import Any

import msgspec
import psutil

from foveal.errors import RequestError
from foveal.server.upgrades import DeclinesUpgrades
from foveal.server.websocket import WebSocket
from foveal.server.writing import error_body

MAX_HEAD_BYTES = 2**16
IDLE_TIMEOUT_SECONDS = 300
_CHECKS = 10
_SPARE_FILES = 1024


class Connections:
    """Closes the longest idle connection at the limit, so that media and restarts still have descriptors."""

    def __init__(self, most_files: int) -> None:
        self._most = max(most_files - psutil.Process().num_fds() - min(most_files // 4, _SPARE_FILES), 8)
        self.most_requests = self._most * 7 // 8  # the rest can be told that the server is full
        self._open: OrderedDict[Connection, None] = OrderedDict()  # the most recently active is last

    def add(self, connection: "Connection") -> None:
        if len(self._open) >= self._most:
            idle = (other for other in self._open if not other.has_a_request)
            victim = next(chain(idle, self._open))  # if none is idle, probably one that does not read
            self.remove(victim)
            victim.transport.abort()
        self._open[connection] = None

    def mark_active(self, connection: "Connection") -> None:
        if connection in self._open:
            self._open.move_to_end(connection)

    def remove(self, connection: "Connection") -> None:
        self._open.pop(connection, None)


class Connection(DeclinesUpgrades):
    _head_bytes = 0  # received since the last complete headers or chunk of a body
    _idle_checks = _unsent = 0
    _is_upgraded = False

    def __init__(self, connections: Connections, **settings: Any) -> None:
        super().__init__(**settings)
        self._siblings = connections

    @property
    def has_a_request(self) -> bool:
        return self._is_upgraded or (self.cycle is not None and not self.cycle.response_complete)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._siblings.add(self)
        self._timer = self.loop.call_later(IDLE_TIMEOUT_SECONDS / _CHECKS, self._check_on_the_client)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self._siblings.remove(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        self._idle_checks = 0
        self._siblings.mark_active(self)
        super().data_received(data)
        if self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
            error = RequestError(f"the headers are above the limit of {MAX_HEAD_BYTES} bytes", status=431)
            body = msgspec.json.encode(error_body(error))
            head = b"HTTP/1.1 431 \r\ncontent-type: application/json\r\nconnection: close\r\n"
            self.transport.write(head + b"content-length: %d\r\n\r\n" % len(body) + body)
            self.transport.close()

    def handle_websocket_upgrade(self) -> None:
        """The socket keeps its place among the connections, and pings take over from the idle timer."""
        self._timer.cancel()
        self._is_upgraded = True
        super().handle_websocket_upgrade()
        socket = self.transport.get_protocol()
        assert isinstance(socket, WebSocket)
        socket.on_lost = partial(self._siblings.remove, self)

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
        """Drop a client that neither finishes its request nor reads the reply. That aborts the request."""
        unsent, cycle = self.transport.get_write_buffer_size(), self.cycle
        is_our_turn = cycle is not None and not (cycle.more_body or cycle.response_complete or unsent)
        self._idle_checks = 0 if is_our_turn or unsent < self._unsent else self._idle_checks + 1
        self._unsent = unsent
        if self._idle_checks > _CHECKS:
            self.transport.abort()
        else:
            self._timer = self.loop.call_later(IDLE_TIMEOUT_SECONDS / _CHECKS, self._check_on_the_client)
