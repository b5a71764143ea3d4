"""Write a plan as the processor would write its text, with one row token for each unit."""

from collections.abc import Sequence
from typing import Any

from foveal.inputs.tokenizer import Tokenizer
from foveal.media.item import MAX_ROWS, MediaError, Plan, Transform
from foveal_shared.messages import Grid, Span


class Layout:
    def __init__(self, tokenizer: Tokenizer, row: str) -> None:
        self.row = row
        self._tokenizer, self._row_token = tokenizer, tokenizer.special_token(row)

    def plan(
        self, text: str, rows: Sequence[int], transform: Transform, grids: Sequence[Grid] = (), **rest: Any
    ) -> Plan:
        """`rows` and `grids` are those of each unit, and `rest` are the plan's other fields."""
        if sum(rows) > MAX_ROWS:
            raise MediaError(f"would be {sum(rows)} tokens, above the limit of {MAX_ROWS}; lower max_pixels")
        before, middle, after = self._tokenizer.split_plain_ends(text)
        tokens: list[int] = []
        spans: list[Span] = []
        for token in self._tokenizer.encode(middle):
            if token != self._row_token:
                tokens.append(token)
                continue
            unit = len(spans)
            spans.append(Span(len(tokens), rows[unit], unit, grid=grids[unit] if grids else None))
            tokens += [token] * rows[unit]
        return Plan(tuple(tokens), tuple(spans), tuple(rows), transform, before=before, after=after, **rest)
