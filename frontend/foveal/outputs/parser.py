"""Split a streamed answer into reasoning, text and tool calls. A malformed call stays text."""

from collections.abc import Callable
from functools import partial
from typing import Literal

from msgspec import Struct

from foveal.inputs.calls import JSON_CALLS
from foveal.inputs.calls.reader import CallReader, Malformed, Reading, unfinished_start
from foveal.inputs.markup import Markup

DeltaKind = Literal["reasoning", "text", "call", "arguments"]


class Delta(Struct, frozen=True):
    """New text of one kind. A `call` holds the tool's name, and the `arguments` after it hold its JSON."""

    kind: DeltaKind
    text: str


class OutputParser:
    """A state machine. Each state consumes what it can of the held text, and returns True if it moved on.

    Whitespace beside a tag is dropped. The result does not depend on how the text is cut into tokens.
    """

    def __init__(self, markup: Markup) -> None:
        self.calls = 0
        self._tools, self._format, self._thought = markup.tools, markup.call_format, markup.thought
        states = {"no": self._text, "possible": self._start, "open": self._reasoning}
        self._state: Callable[[], bool] = states[markup.thinking]
        self._after_tag = markup.thinking == "open"
        self._held = ""
        self._deltas: list[Delta] = []
        self._last = self._is_whole = False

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
        begun, start = self._held.lstrip(), self._thought.start
        if begun.startswith(start):
            return self._pass(start, self._reasoning)
        return (self._is_whole or not start.startswith(begun)) and self._go(self._text)

    def _reasoning(self) -> bool:
        closing = self._thought.closing
        return self._up_to(closing, "reasoning") and self._pass(closing, self._text)

    def _text(self) -> bool:
        opening = self._format.opening
        if not self._up_to(opening if self._tools else None, "text"):
            return False
        reader = CallReader(self._format.closing, self._tools, self._emit)
        reader.unused.append(self._take(self._held.index(opening) + len(opening)))
        return self._go(partial(self._in_calls, reader, self._read_calls(reader)))

    def _in_calls(self, reader: CallReader, reading: Reading[None]) -> bool:
        reader.held, reader.ended = self._held, self._is_whole
        is_done = next(reading, True)
        self._held = reader.held
        return bool(is_done) and self._go(self._text)

    def _read_calls(self, reader: CallReader) -> Reading[None]:
        """Read up to the closing tag. A call that goes wrong midway keeps its arguments unfinished."""
        try:
            yield from reader.run()
            is_json = (yield from reader.peek()) == "{"
            yield from (JSON_CALLS if is_json else self._format).read(reader)
        except Malformed:
            self._emit("text", "".join(reader.unused))
            return
        self._after_tag = True
        if not (yield from reader.accept(reader.closing)) and reader.closing.startswith(reader.held):
            reader.held = ""  # the answer has ended within the tag

    def _up_to(self, tag: str | None, kind: DeltaKind) -> bool:
        """Emit what is surely before the tag, and say whether the tag has come."""
        if self._after_tag:
            self._held = self._held.lstrip()
            self._after_tag = not self._held
        held = self._held
        end = found = held.find(tag) if tag else -1
        if tag and found < 0 and not self._is_whole:
            end = unfinished_start(held, tag)
            end = -1 if self._last and end == len(held) else end
        self._emit(kind, self._take(len(held if end < 0 else held[:end].rstrip())))
        return found >= 0

    def _pass(self, tag: str, state: Callable[[], bool]) -> bool:
        self._held, self._after_tag = self._held.partition(tag)[2], True
        return self._go(state)

    def _go(self, state: Callable[[], bool]) -> bool:
        self._state = state
        return True

    def _take(self, length: int) -> str:
        taken, self._held = self._held[:length], self._held[length:]
        return taken

    def _emit(self, kind: DeltaKind, text: str) -> None:
        self.calls += kind == "call"
        if text:
            self._deltas.append(Delta(kind, text))
