"""Group one choice's deltas into the content blocks of Anthropic's messages and OpenAI's responses."""

from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any, Literal

from foveal.inputs.calls import JSON_CALLS
from foveal.inputs.calls.json_calls import around_arguments
from foveal.inputs.calls.reader import parsed
from foveal.outputs.generation import Generation, TokenOutput

Change = Literal["open", "grow", "close"]


@dataclass
class ContentBlock:
    kind: Literal["reasoning", "text", "call"]
    index: int
    name: str = ""  # a call's tool
    deltas: list[str] = field(default_factory=list)  # of the text, or of a call's arguments
    is_cut_off: bool = False

    @property
    def text(self) -> str:
        return "".join(self.deltas)

    @property
    def arguments(self) -> dict[str, Any] | None:
        """A call's arguments, or None if they are not a whole JSON object."""
        value = parsed(self.text)
        return value if isinstance(value, dict) else None

    @property
    def broken_call(self) -> str:
        """A call whose arguments are malformed, as text. They have become JSON, so it has that form."""
        return JSON_CALLS.opening + around_arguments(self.name)[0] + self.text


class ContentBlocks:
    """Yields each block as it opens, grows and closes. An empty answer has one empty block of text."""

    last: TokenOutput  # once the iteration has ended

    def __init__(self, generation: Generation) -> None:
        self.all: list[ContentBlock] = []
        self._generation = generation

    async def __aiter__(self) -> AsyncIterator[tuple[Change, ContentBlock]]:
        async for output in self._generation:
            self.last = output
            for delta in output.deltas:
                kind = "call" if delta.kind == "arguments" else delta.kind
                if delta.kind == "call" or not self.all or self.all[-1].kind != kind:
                    if self.all:
                        yield "close", self.all[-1]
                    self.all.append(ContentBlock(kind, len(self.all), delta.text if kind == "call" else ""))
                    yield "open", self.all[-1]
                if delta.kind != "call":
                    self.all[-1].deltas.append(delta.text)
                    yield "grow", self.all[-1]
        if not self.all:
            self.all.append(ContentBlock("text", 0))
            yield "open", self.all[-1]
        block = self.all[-1]
        stopped_in_call = bool(self.last.stop_reason) and block.kind == "call" and parsed(block.text) is None
        block.is_cut_off = self.last.finish_reason != "stop" or stopped_in_call
        yield "close", block
