"""Split a streamed answer into reasoning, text and tool calls. A malformed call stays text."""

import re
from collections.abc import Callable
from typing import Literal

import msgspec
from msgspec import Struct

from foveal.inputs.markup import CALL, END_CALL, END_THINK, THINK, Markup, as_json

Kind = Literal["reasoning", "text", "call", "arguments"]

_HEAD = re.compile(r'\s*{\s*"name"\s*:\s*("(?:[^"\\]|\\.)*")\s*,\s*"arguments"\s*:\s*(?={)')


class Delta(Struct, frozen=True):
    """New text of one kind. A `call` holds the tool's name, and the `arguments` after it hold its JSON."""

    kind: Kind
    text: str


class OutputParser:
    """A state machine. Each state consumes what it can of the held text, and returns True if it moved on.

    Whitespace beside a tag is dropped. The result does not depend on how the text is cut into tokens.
    """

    def __init__(self, markup: Markup) -> None:
        self.calls = 0
        self._tools = markup.tools
        states = {"no": self._text, "possible": self._start, "open": self._reasoning}
        self._state: Callable[[], bool] = states[markup.thinking]
        self._after_tag = markup.thinking == "open"
        self._held = self._opening = ""
        self._deltas: list[Delta] = []
        self._last = self._is_whole = self._in_string = self._escaped = False
        self._depth = 0

    @property
    def is_reasoning(self) -> bool:
        return self._state == self._reasoning

    def push(self, text: str, last: bool, cut_off: bool = False) -> list[Delta]:
        """Parse more text. If the answer is `cut_off`, an unfinished tag or start of a call is left out."""
        self._held += text
        self._last, self._is_whole, self._deltas = last, last and not cut_off, []
        while self._state():
            pass
        return self._deltas

    def _start(self) -> bool:
        begun = self._held.lstrip()
        if begun.startswith(THINK):
            return self._pass(THINK, self._reasoning)
        return (self._is_whole or not THINK.startswith(begun)) and self._go(self._text)

    def _reasoning(self) -> bool:
        return self._up_to(END_THINK, "reasoning") and self._pass(END_THINK, self._text)

    def _text(self) -> bool:
        if not self._up_to(CALL if self._tools else None, "text"):
            return False
        self._opening = self._take(self._held.index(CALL) + len(CALL))
        return self._go(self._head)

    def _head(self) -> bool:
        """Read the start of a call. One with the name first is streamed, and any other is read when whole."""
        if (head := _HEAD.match(self._held)) and self._begin_call(parsed(head[1])):
            self._take(head.end())
            self._depth, self._in_string, self._escaped = 0, False, False
            return self._go(self._arguments)
        body, closing, _ = self._held.partition(END_CALL)
        if not (closing or self._is_whole):
            return False
        self._take(len(body + closing))
        call = parsed(body)
        arguments = call.get("arguments", call.get("parameters", {})) if isinstance(call, dict) else None
        arguments = parsed(arguments) if isinstance(arguments, str) else arguments
        if isinstance(call, dict) and isinstance(arguments, dict) and self._begin_call(call.get("name")):
            self._emit("arguments", as_json(arguments))
            self._after_tag = True
        else:
            self._emit("text", self._opening + body + closing)
        return self._go(self._text)

    def _arguments(self) -> bool:
        for index, char in enumerate(self._held):
            if self._in_string:
                self._in_string = self._escaped or char != '"'
                self._escaped = char == "\\" and not self._escaped
                continue
            self._in_string = char == '"'
            self._depth += (char in "{[") - (char in "}]")
            if not self._depth or char == "<":  # at "<", the closing tag has come before the last bracket
                self._emit("arguments", self._take(index + (char != "<")))
                return self._go(self._tail)
        self._emit("arguments", self._take(len(self._held)))
        return False

    def _tail(self) -> bool:
        self._held = self._held.lstrip("} \t\r\n")
        if self._held.startswith(END_CALL):
            return self._pass(END_CALL, self._text)
        return not END_CALL.startswith(self._held) and self._go(self._text)

    def _up_to(self, tag: str | None, kind: Kind) -> bool:
        """Emit what is surely before the tag, and say whether the tag has come."""
        if self._after_tag:
            self._held = self._held.lstrip()
            self._after_tag = not self._held
        held = self._held
        end = found = held.find(tag) if tag else -1
        if tag and found < 0 and not self._is_whole:
            starts = range(max(len(held) - len(tag), 0), len(held) + 1)
            end = next(start for start in starts if tag.startswith(held[start:]))
            end = -1 if self._last and end == len(held) else end
        self._emit(kind, self._take(len(held if end < 0 else held[:end].rstrip())))
        return found >= 0

    def _begin_call(self, name: object) -> bool:
        if not (isinstance(name, str) and name in self._tools):
            return False
        self.calls += 1
        self._emit("call", name)
        return True

    def _pass(self, tag: str, state: Callable[[], bool]) -> bool:
        self._held, self._after_tag = self._held.partition(tag)[2], True
        return self._go(state)

    def _go(self, state: Callable[[], bool]) -> bool:
        self._state = state
        return True

    def _take(self, length: int) -> str:
        taken, self._held = self._held[:length], self._held[length:]
        return taken

    def _emit(self, kind: Kind, text: str) -> None:
        if text:
            self._deltas.append(Delta(kind, text))


def parsed(text: str) -> object:
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return None
