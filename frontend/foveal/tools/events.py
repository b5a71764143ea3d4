"""Read a stream of server-sent events."""


class EventSplitter:
    """Splits a stream's bytes at newlines. httpx's `iter_lines` also splits at U+2028 and U+0085 in text."""

    def __init__(self) -> None:
        self._rest = b""

    def feed(self, chunk: bytes) -> list[bytes]:
        """Return the data of each event that this chunk completes."""
        *lines, self._rest = (self._rest + chunk).split(b"\n")
        return [line[5:].strip() for line in lines if line.startswith(b"data:")]
