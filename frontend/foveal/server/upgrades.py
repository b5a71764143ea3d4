"""Answer over HTTP/1.1 a request that offers another protocol, as Java's client and `curl --http2` do.

Only the live route takes an offer, which must be of a WebSocket.
"""

from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

REALTIME_PATH = "/v1/realtime"
KEY_PROTOCOL = "openai-insecure-api-key."  # a browser cannot give a WebSocket a header


class DeclinesUpgrades(HttpToolsProtocol):
    """The parser takes what follows such a request's head for the other protocol, and so drops its body.

    The head is therefore parsed again, without the offer.
    """

    parser: Any

    def __init__(self, root_path: str, **settings: Any) -> None:
        super().__init__(**settings)
        self._live_paths = REALTIME_PATH.encode(), (root_path + REALTIME_PATH).encode()
        self.parser = _RestartingParser(self)

    def on_headers_complete(self) -> None:
        parser = self.parser
        offers = [value.lower() for name, value in self.headers if name == b"upgrade"]
        is_live = offers == [b"websocket"] and self.url.partition(b"?")[0] in self._live_paths
        if not (parser.should_upgrade() and offers) or (is_live and self._should_upgrade()):
            super().on_headers_complete()
            return
        start = b"%b %b HTTP/%b" % (parser.get_method(), self.url, parser.get_http_version().encode())
        fields = (b"%b: %b" % field for field in self.headers if field[0] != b"upgrade")
        self.parser.head = b"\r\n".join([start, *fields, b"\r\n"])

    def on_message_complete(self) -> None:
        if not self.parser.head:
            super().on_message_complete()


class _RestartingParser:
    def __init__(self, protocol: HttpToolsProtocol) -> None:
        self.head = b""  # to be parsed in place of the one that has just ended
        self._protocol = protocol
        self._restart()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.current, name)

    def feed_data(self, data: bytes) -> None:
        while True:
            try:
                return self.current.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                if not self.head:
                    raise
                data, self.head = self.head + data[upgrade.args[0] :], b""
                self._restart()

    def _restart(self) -> None:
        self.current = httptools.HttpRequestParser(self._protocol)
        self.current.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn does
