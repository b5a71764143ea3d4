"""One choice's pieces, grouped into the blocks of Anthropic's messages and OpenAI's responses."""

from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Literal

from foveal.outputs.generation import Generation, TokenOutput
from foveal.outputs.parser import parsed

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


class ContentBlocks:
    """There is always a block: an empty answer is one of text."""

    last: TokenOutput  # once the iteration has ended

    def __init__(self, generation: Generation) -> None:
        self.all: list[ContentBlock] = []
        self._generation = generation

    async def __aiter__(self) -> AsyncIterator[tuple[Change, ContentBlock]]:
        async for step in self._generation:
            self.last = step
            for piece in step.pieces:
                kind = "call" if piece.kind == "arguments" else piece.kind
                if piece.kind == "call" or not self.all or self.all[-1].kind != kind:
                    if self.all:
                        yield "close", self.all[-1]
                    self.all.append(ContentBlock(kind, len(self.all), piece.text if kind == "call" else ""))
                    yield "open", self.all[-1]
                if piece.kind != "call":
                    self.all[-1].deltas.append(piece.text)
                    yield "grow", self.all[-1]
        if not self.all:
            self.all.append(ContentBlock("text", 0))
            yield "open", self.all[-1]
        block = self.all[-1]
        stopped_in_call = bool(self.last.stop_reason) and block.kind == "call" and parsed(block.text) is None
        block.is_cut_off = self.last.finish_reason == "length" or stopped_in_call
        yield "close", block
