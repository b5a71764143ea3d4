"""The text of a call as it streams in, and its arguments as they stream out.

A format reads with a generator, which yields whenever it needs more text. Every step here waits until its
result is certain, so no format's result depends on how the text is cut into tokens.
"""

import json
import re
from collections.abc import Callable, Generator, Mapping
from typing import Any, Literal, TypeVar

import msgspec

from foveal.inputs.calls.schemas import Parameter

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], None]

_SPACES = re.compile(r"\s*")


class Malformed(Exception):
    """The text is not a call of a tool that was offered."""


class CallReader:
    """Reads what follows one opening tag. `tools` has each tool's schema, by name."""

    def __init__(
        self,
        closing: str,
        tools: Mapping[str, Mapping[str, Any]],
        emit: Callable[[Literal["call", "arguments"], str], None],
    ) -> None:
        self.closing, self.tools = closing, tools
        self.held = ""
        self.ended = False  # the answer has ended by itself, so nothing waits any more
        self.unused: list[str] = []  # text that was read, and has not become a call
        self._emit = emit
        self._tool: str | None = None
        self._keys = 0

    def begin(self, name: object) -> None:
        if not (isinstance(name, str) and name in self.tools):
            raise Malformed
        self._tool, self._keys, self.unused = name, 0, []
        self._emit("call", name)

    def write(self, text: str) -> None:
        self._emit("arguments", text)

    def write_characters(self, text: str) -> None:
        """Write a piece of a string whose quote is open."""
        self.write(as_json(text)[1:-1])

    def write_key(self, key: str) -> Parameter:
        """Begin the next argument, and return what the tool's schema says of its type."""
        self.write(f"{', ' if self._keys else '{'}{as_json(key)}: ")
        self._keys += 1
        return Parameter.of(self.tools[self._tool or ""], key)

    def end(self) -> None:
        """Close the object that `write_key` has filled."""
        self.write("}" if self._keys else "{}")
        self._tool = None

    def take(self, length: int) -> str:
        taken, self.held = self.held[:length], self.held[length:]
        if self._tool is None:
            self.unused.append(taken)
        return taken

    def peek(self, length: int = 1) -> Reading[str]:
        """The next characters, which are left unread. There are fewer at the answer's end."""
        while len(self.held) < length and not self.ended:
            yield
        return self.held[:length]

    def is_at(self, text: str) -> Reading[bool]:
        while len(self.held) < len(text) and text.startswith(self.held) and not self.ended:
            yield
        return self.held.startswith(text)

    def skip(self, text: str) -> Reading[bool]:
        """Read this text if it is next."""
        found = yield from self.is_at(text)
        self.take(len(text) * found)
        return found

    def run(self, characters: re.Pattern[str] = _SPACES) -> Reading[str]:
        """Read as many as follow of one class of characters, by default whitespace."""
        pieces = []
        while True:
            found = characters.match(self.held)
            pieces.append(self.take(found.end() if found else 0))
            if self.held or self.ended:
                return "".join(pieces)
            yield

    def accept(self, text: str) -> Reading[bool]:
        """Read whitespace, and then this text if it is next."""
        yield from self.run()
        return (yield from self.skip(text))

    def expect(self, text: str) -> Reading[None]:
        if not (yield from self.accept(text)):
            raise Malformed

    def is_over(self) -> Reading[bool]:
        """Read whitespace, and say whether the closing tag or the answer's end is next."""
        yield from self.run()
        return (yield from self.is_at(self.closing)) or not self.held

    def stream_until(self, sink: Sink, *ends: str) -> Reading[str]:
        """Give `sink` the text before the first of the `ends`. Read that too, and return it."""
        while True:
            held = self.held
            certain = len(held) if self.ended else min(unfinished_start(held, end) for end in ends)
            at, end = min(((held.find(end), end) for end in ends if end in held), default=(certain, ""))
            sink(self.take(min(at, certain)))
            if at < certain:
                return self.take(len(end))
            if self.ended:
                raise Malformed
            yield

    def until(self, end: str) -> Reading[str]:
        """Read a name and the text that ends it, which must come before the closing tag."""
        pieces: list[str] = []
        if (yield from self.stream_until(pieces.append, end, self.closing)) != end:
            raise Malformed
        return "".join(pieces)


def unfinished_start(text: str, tag: str) -> int:
    """Where a tag may have begun without being finished, or else the text's length."""
    starts = range(max(len(text) - len(tag) + 1, 0), len(text) + 1)
    return next(start for start in starts if tag.startswith(text[start:]))


def as_json(value: object) -> str:
    """Serialise a value with the spacing that chat templates use."""
    return json.dumps(value, ensure_ascii=False)


def parsed(text: str) -> object:
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return None
