"""Add the limits that uvicorn's WebSockets lack, so that a client that floods or never reads harms nobody."""

import asyncio
from collections.abc import Callable
from typing import Any

from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

SOCKET = "foveal.socket"  # its key in the ASGI scope
MAX_MESSAGE_BYTES = 2**26
_SLICE_BYTES = 2**14  # are parsed in one turn of the event loop, since they may be thousands of messages


class WebSocket(WebSocketsSansIOProtocol):
    """Reads only while no message waits, and tells its handler how much of the next has come."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.on_bytes: Callable[[], object] = lambda: None
        self.on_lost: Callable[[], object] = lambda: None
        self.partial_bytes = 0
        self.is_lost = asyncio.Event()
        self.is_leaving = asyncio.Event()  # the server is shutting down, and the handler is to close
        self.read_paused = True  # so that uvicorn leaves the pausing to this class
        self._unparsed = bytearray()
        self._parsing: asyncio.Handle | None = None

    def data_received(self, data: bytes) -> None:
        if not self.handshake_initiated:
            super().data_received(data)
            return
        self._unparsed += data
        self.transport.pause_reading()
        self._go_on()

    def handle_connect(self, event: Any) -> None:
        super().handle_connect(event)
        if self.response.status_code == 101:
            self.scope[SOCKET] = self  # type: ignore[literal-required]

    async def receive(self) -> Any:
        message = await self.queue.get()
        self._go_on()
        return message

    def send_receive_event_to_app(self) -> None:
        self.partial_bytes = 0
        super().send_receive_event_to_app()

    def handle_ping(self) -> None:
        """Answers to a client that does not read would pile up. The protocol allows leaving them out."""
        if self.writable.is_set():
            super().handle_ping()
        else:
            self.conn.data_to_send()

    def keepalive_timeout(self) -> None:
        self.transport.abort()  # closing would wait for the client to read

    def shutdown(self) -> None:
        self.is_leaving.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_lost.set()
        self.on_lost()
        super().connection_lost(exc)

    def _go_on(self) -> None:
        if self._parsing or self.transport.is_closing() or not (self.queue.empty() or self.close_sent):
            return
        if self._unparsed:
            self._parsing = self.loop.call_soon(self._parse)
        else:
            self.transport.resume_reading()

    def _parse(self) -> None:
        data, self._parsing = bytes(self._unparsed[:_SLICE_BYTES]), None
        del self._unparsed[:_SLICE_BYTES]
        if not self.transport.is_closing():
            super().data_received(data)
            # Pings and pongs between messages are not kept.
            is_partial = self.frames or self.conn.reader.buffer
            self.partial_bytes = self.partial_bytes + len(data) if is_partial else 0
            self.on_bytes()
            self._go_on()
