"""Check and parse a JSON body as it arrives, so that no single call has to work through a large one.

The parser holds the GIL, and so stops every stream, for a second at 300 MB. Nearly all of such a body is
strings. So a string that spans chunks is decoded chunk by chunk, and a random number stands in for it.
"""

import re
import secrets
from codecs import BOM_UTF8
from itertools import accumulate
from typing import Any

import msgspec

from foveal.errors import RequestError

MAX_DEPTH = 64
MAX_NODES = 2**17  # strings, keys, objects and arrays
MAX_VALUES = 2**21

_CHUNK_CHARACTERS = 2**16
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


class JsonLimits:
    """Limits the depth and size of JSON text before it is parsed, when two bytes can grow to eighty.

    It does not validate. Its counts are exact for valid JSON, and the parser stops at what is not valid.
    """

    def __init__(self) -> None:
        self._depth = self._nodes = self._commas = 0
        self._in_string = self._escaped = False

    def feed(self, chunk: bytes) -> None:
        if self._escaped and chunk:
            chunk, self._escaped = chunk[1:], False
        if b"\\" in chunk:
            chunk = chunk.replace(b"\\\\", b"").replace(b'\\"', b"")
            self._escaped = chunk.endswith(b"\\")
        if self._in_string and b'"' not in chunk:  # nearly all of a body with media
            return
        parts = chunk.split(b'"')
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
        """Check JSON that was sent inside a string. The counts of several such texts add up."""
        self._depth, self._in_string, self._escaped = 0, False, False
        for start in range(0, len(text), _CHUNK_CHARACTERS):
            self.feed(text[start : start + _CHUNK_CHARACTERS].encode(errors="replace"))


_WHOLE_BYTES = 2**20  # a body up to this size is parsed in one call
_LONGEST_CHARACTER = 12  # as a pair of escapes
_HIGH, _LOW = rb"\\u[dD][89abAB][0-9a-fA-F]{2}", rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"  # the halves of a pair
_LONE = re.compile(rb"%b(?!%b)|%b(?<!%b%b)" % (_HIGH, _LOW, _LOW, _HIGH, _LOW))
_SURELY_LONE = re.compile(rb"(?:%b)(?=.{6})" % _LONE.pattern, re.DOTALL)  # in a string that goes on
_NEXT_SIGN = re.compile(rb"\s*+(.)", re.DOTALL)


class JsonBody:
    def __init__(self) -> None:
        self._limits, self._data = JsonLimits(), bytearray()
        self._is_large = False
        self._strings: dict[str, str] = {}  # by the number that stands for each
        self._open: str | None = None  # a string that is being decoded
        self._undecoded = b""  # its last bytes, if they end inside a character
        self._closed: str | None = None  # a decoded string, until we know whether it is an object's key

    def feed(self, chunk: bytes) -> None:
        self._limits.feed(chunk)
        if self._is_large:
            self._add(chunk if self._open is None else self._continue_string(self._undecoded + chunk))
            return
        self._data += chunk
        if len(self._data) > _WHOLE_BYTES:
            begun, self._data, self._is_large = bytes(self._data), bytearray(), True
            self._add(begun)

    def value(self) -> Any:
        if self._open is not None:
            raise _not_json("it ends inside a string")
        if self._closed is not None:
            self._add(b" ", is_last=True)
        text = memoryview(self._data)[len(BOM_UTF8) * self._data.startswith(BOM_UTF8) :]
        try:
            return decode_json(text, float_hook=self._number if self._strings else None)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise _not_json(error) from error
        finally:
            self._strings.clear()

    def _number(self, text: str) -> object:
        return self._strings[text] if text in self._strings else msgspec.json.decode(text)

    def _add(self, chunk: bytes, is_last: bool = False) -> None:
        """Append a chunk that begins outside a string."""
        if self._closed is not None and ((following := _NEXT_SIGN.match(chunk)) or is_last):
            if following and following[1] == b":":
                self._data += msgspec.json.encode(self._closed)
            else:
                self._strings[number := f"{secrets.randbits(96)}.0"] = self._closed
                self._data += f" {number} ".encode()
            self._closed = None
        quotes = _without_escapes(chunk)
        last = quotes.rfind(b'"')
        if last < 0 or quotes.count(b'"', 0, last) % 2:
            self._data += chunk
        else:
            self._data += chunk[:last]
            self._open = ""
            self._continue_string(chunk[last + 1 :])

    def _continue_string(self, chunk: bytes) -> bytes:
        """Decode more of the open string. Returns what follows its end."""
        quote = _without_escapes(chunk).find(b'"') if b'"' in chunk else -1
        is_closed = quote >= 0
        text_bytes, following = (chunk[:quote], chunk[quote + 1 :]) if is_closed else (chunk, b"")
        chunk = _mended(text_bytes, _LONE if is_closed else _SURELY_LONE)
        end = len(chunk)
        for cut in range(end, end - 1 if is_closed else max(end - _LONGEST_CHARACTER, -1), -1):
            try:
                more = msgspec.json.decode(b'"%b"' % chunk[:cut])
                break
            except (msgspec.DecodeError, UnicodeError) as error:
                problem = str(error)
        else:
            raise _not_json(problem.partition(" (byte")[0])
        text, self._open = self._open, None
        text += more  # in place, as long as nothing else refers to it
        if is_closed:
            self._closed, self._undecoded = text, b""
            return following
        self._open, self._undecoded = text, chunk[cut:]
        return b""


def decode_json(text: bytes | memoryview, **options: Any) -> Any:
    """Parse JSON. Half a character, as cutting a string in JavaScript may leave, becomes U+FFFD."""
    decoder = msgspec.json.Decoder(**options)
    try:
        return decoder.decode(text)
    except msgspec.DecodeError:
        return decoder.decode(_mended(bytes(text), _LONE))


def _mended(text: bytes, lone: re.Pattern[bytes]) -> bytes:
    if b"\\" not in text or not (rb"\ud" in text or rb"\uD" in text):
        return text
    return lone.sub(rb"\\ufffd", text.replace(b"\\\\", rb"\u005c"))  # so that each backslash begins an escape


def _without_escapes(chunk: bytes) -> bytes:
    """Blank out escaped quotes, so that `find` sees only a string's ends. A regex takes 6 ms for each MB."""
    return chunk.replace(b"\\\\", b"  ").replace(b'\\"', b"  ") if b"\\" in chunk else chunk


def _not_json(cause: object) -> RequestError:
    return RequestError(f"the body is not valid JSON: {cause}")
