"""Read arguments that are written as literals, in Python's or JSON's manner, and stream them as JSON."""

import re

from foveal.inputs.calls.reader import CallReader, Malformed, Reading, Sink, as_json
from foveal.inputs.calls.schemas import Parameter

_BARE_KEY = re.compile(r"[^:=,()\[\]{}<]*")
_BARE_VALUE = re.compile(r"[^,)\]}<]*")
_ESCAPES = dict(zip("\\'\"/bfnrt", "\\'\"/\b\f\n\r\t", strict=True))
_DIGITS = {"x": 2, "u": 4, "U": 8}
_BRACKETS = {"[": "]", "(": ")", "{": "}"}
_MOST_DEPTH = 100


class LiteralReader:
    """`raw_quote` is a format's tag around strings that have no escapes, if it has one."""

    def __init__(self, reader: CallReader, raw_quote: str | None = None) -> None:
        self._reader, self._raw_quote = reader, raw_quote
        self._quotes = (*filter(None, [raw_quote]), '"', "'")

    def arguments(self, closing: str) -> Reading[None]:
        """Read a call's arguments, and the bracket that closes them."""
        reader, count = self._reader, 0
        while (yield from self._has_item(closing, count)):
            yield from self._value(reader.write_key((yield from self._key())), 0)
            count += 1
        reader.end()

    def _has_item(self, closing: str, count: int) -> Reading[bool]:
        has_comma = count == 0 or (yield from self._reader.accept(","))
        if (yield from self._reader.accept(closing)):
            return False
        if not has_comma:
            raise Malformed
        return True

    def _key(self) -> Reading[str]:
        reader = self._reader
        pieces: list[str] = []
        if quote := (yield from self._opening_quote()):
            yield from self._string(quote, pieces.append)
        else:
            pieces.append((yield from reader.run(_BARE_KEY)).strip())
        if not ((yield from reader.accept(":")) or (yield from reader.accept("="))):
            raise Malformed
        return "".join(pieces)

    def _value(self, parameter: Parameter, depth: int) -> Reading[None]:
        """Read one value. If it is quoted and should not be, or the reverse, it gets its parameter's type."""
        reader = self._reader
        if (quote := (yield from self._opening_quote())) and "string" in parameter.types:
            reader.write('"')
            yield from self._string(quote, reader.write_characters)
            reader.write('"')
        elif not quote and (yield from reader.peek()) in _BRACKETS:
            yield from self._container(reader.take(1), depth + 1)
        else:
            pieces: list[str] = []
            if quote:
                yield from self._string(quote, pieces.append)
            elif word := (yield from reader.run(_BARE_VALUE)).strip():
                pieces.append(word)
            else:
                raise Malformed
            text = "".join(pieces)
            other = Parameter().as_other(text)
            is_string = parameter.types == {"string"} and other != "null"
            reader.write(as_json(text) if is_string or not other else other)

    def _container(self, bracket: str, depth: int) -> Reading[None]:
        if depth > _MOST_DEPTH:
            raise Malformed
        reader, is_object, count = self._reader, bracket == "{", 0
        reader.write("{" if is_object else "[")
        while (yield from self._has_item(_BRACKETS[bracket], count)):
            key = f"{as_json((yield from self._key()))}: " if is_object else ""
            reader.write(f", {key}" if count else key)
            yield from self._value(Parameter(), depth)
            count += 1
        reader.write("}" if is_object else "]")

    def _opening_quote(self) -> Reading[str | None]:
        for quote in self._quotes:
            if (yield from self._reader.accept(quote)):
                return quote
        return None

    def _string(self, quote: str, sink: Sink) -> Reading[None]:
        """Read a string's rest. LFM2's template escapes no quote, so one ends it only before punctuation."""
        reader = self._reader
        if quote == self._raw_quote:
            yield from reader.stream_until(sink, quote)
            return
        while True:
            if (yield from reader.stream_until(sink, quote, "\\")) != quote:
                sink((yield from self._escaped()))
                continue
            spaces = yield from reader.run()
            if (yield from reader.peek()) in ",:)]}":
                return
            sink(quote + spaces)

    def _escaped(self) -> Reading[str]:
        """Read what follows a backslash. If that is no escape, the backslash stands for itself."""
        reader = self._reader
        if (yield from reader.peek()) in _ESCAPES:
            return _ESCAPES[reader.take(1)]
        if (code := (yield from self._code(""))) is None:
            return "\\"
        if 0xD800 <= code < 0xDC00 and (low := (yield from self._code("\\", r"[dD][c-fC-F].."))):
            code = 0x10000 + ((code - 0xD800) << 10) + low - 0xDC00
        return "\ufffd" if 0xD800 <= code < 0xE000 or code > 0x10FFFF else chr(code)

    def _code(self, before: str, digits: str = ".*") -> Reading[int | None]:
        """Read a character's number, such as `u00e9`, if `before` and then one with such `digits` is next."""
        reader, start = self._reader, len(before) + 1
        head = yield from reader.peek(start)
        if not (head.startswith(before) and (count := _DIGITS.get(head[len(before) :]))):
            return None
        number = (yield from reader.peek(start + count))[start:]
        if not (re.fullmatch(f"[0-9a-fA-F]{{{count}}}", number) and re.fullmatch(digits, number)):
            return None
        reader.take(start + count)
        return int(number, 16)
