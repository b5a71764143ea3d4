"""Measure JSON text as it arrives. Parsed, two bytes of it can take eighty, so the limits come first."""

from itertools import accumulate

from foveal.errors import RequestError

MAX_DEPTH = 64
MAX_NODES = 2**17  # strings, keys, objects and arrays
MAX_VALUES = 2**21

_PIECE = 2**16
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


class JsonGauge:
    """It does not validate. It is exact for valid JSON, and the parser stops where text is not valid."""

    def __init__(self) -> None:
        self._depth = self._nodes = self._commas = 0
        self._in_string = self._escaped = False

    def feed(self, piece: bytes) -> None:
        """Raises a `RequestError` past a limit."""
        if self._escaped and piece:
            piece, self._escaped = piece[1:], False
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
            self._escaped = piece.endswith(b"\\")
        if self._in_string and b'"' not in piece:  # nearly all of a body with media
            return
        parts = piece.split(b'"')
        outside = b"".join(parts[self._in_string :: 2])
        self._nodes += (len(parts) - self._in_string) // 2 + outside.count(b"[") + outside.count(b"{")
        self._in_string ^= len(parts) % 2 == 0
        self._commas += outside.count(b",")
        steps = (1 if bracket in b"[{" else -1 for bracket in outside.translate(None, _NOT_BRACKETS))
        depths = list(accumulate(steps, initial=self._depth))
        self._depth = depths[-1]
        if max(depths) > MAX_DEPTH:
            raise RequestError(f"the body's JSON is nested deeper than the limit of {MAX_DEPTH} levels")
        if self._nodes > MAX_NODES:
            limit = f"{MAX_NODES} strings, objects and arrays"
            raise RequestError(f"the body's JSON is above the limit of {limit}", status=413)
        if self._commas >= MAX_VALUES:
            raise RequestError(f"the body's JSON is above the limit of {MAX_VALUES} values", status=413)

    def feed_text(self, text: str) -> None:
        """For JSON that stands inside strings of the body. The counts of several such texts add up."""
        self._depth, self._in_string, self._escaped = 0, False, False
        for start in range(0, len(text), _PIECE):
            self.feed(text[start : start + _PIECE].encode(errors="replace"))
