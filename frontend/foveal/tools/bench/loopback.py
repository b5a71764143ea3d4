"""An httpx transport for a server on this machine, whose cores the client shares.

httpx's own parses HTTP in Python, and so takes a share of a small model's step for every token.
"""

import asyncio
from collections.abc import AsyncIterator

import httptools
import httpx

PATTERNS = ("http://127.0.0.1", "http://localhost", "http://[::1]")


class LoopbackTransport(httpx.AsyncBaseTransport):
    """Each request has a connection of its own."""

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        url, body = request.url, await request.aread()
        reply = _Reply(request.extensions["timeout"]["read"])
        try:
            link, _ = await asyncio.get_running_loop().create_connection(
                lambda: reply, url.host, url.port or 80
            )
        except OSError as error:
            raise httpx.ConnectError(str(error)) from error
        try:
            lines = [b"%s %s HTTP/1.1" % (request.method.encode(), url.raw_path)]
            lines += [b"%s: %s" % header for header in request.headers.raw]
            link.writelines([b"\r\n".join([*lines, b"", b""]), body])
            await reply.next_piece()
        except BaseException:
            link.abort()
            raise
        return httpx.Response(reply.parser.get_status_code(), headers=reply.headers, stream=reply)


class _Reply(asyncio.Protocol, httpx.AsyncByteStream):
    """Its pieces are an empty one for the head, those of the body, and `None` or an error at the end."""

    def __init__(self, timeout_s: float) -> None:
        self.parser = httptools.HttpResponseParser(self)
        self.headers: list[tuple[bytes, bytes]] = []
        self._pieces: asyncio.Queue[bytes | httpx.TransportError | None] = asyncio.Queue()
        self._timeout_s = timeout_s
        self._heard = self._ends_with_the_connection = False

    async def next_piece(self) -> bytes | None:
        if isinstance(piece := await self._pieces.get(), Exception):
            raise piece
        return piece

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while (piece := await self.next_piece()) is not None:
            yield piece

    async def aclose(self) -> None:
        self._link.abort()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._link = transport
        self._wait_for_data()

    def data_received(self, data: bytes) -> None:
        self._heard = True
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError as error:
            self._pieces.put_nowait(httpx.RemoteProtocolError(f"its answer is not HTTP: {error}"))

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        is_whole = self._ends_with_the_connection and exc is None
        self._pieces.put_nowait(
            None if is_whole else httpx.ReadError("it hung up before its answer was whole")
        )

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        self._ends_with_the_connection = (
            not {b"content-length", b"transfer-encoding"} & dict(self.headers).keys()
        )
        self._pieces.put_nowait(b"")

    def on_body(self, body: bytes) -> None:
        self._pieces.put_nowait(body)

    def on_message_complete(self) -> None:
        self._pieces.put_nowait(None)

    def _wait_for_data(self) -> None:
        """One timer for each stretch of timeout_s costs less than one for each token."""
        self._heard = False
        self._timer = asyncio.get_running_loop().call_later(self._timeout_s, self._check_on_the_server)

    def _check_on_the_server(self) -> None:
        if self._heard:
            self._wait_for_data()
        else:
            self._pieces.put_nowait(httpx.ReadTimeout(f"it was silent for {self._timeout_s:g} s"))
