"""Running counts of a request's tokens, for the repetition, presence and frequency penalties."""

from array import array
from collections.abc import Sequence


class TokenCounts:
    """The distinct tokens of a prompt and its answer, and how often the answer has each."""

    def __init__(self) -> None:
        self.tokens = array("q")
        self.generated = array("f")
        self._index_of: dict[int, int] = {}
        self._counted = 0

    def update(self, tokens: Sequence[int], prompt_length: int) -> None:
        """Count the tokens that were added since the last call."""
        for position, token in enumerate(tokens[self._counted :], self._counted):
            index = self._index_of.setdefault(token, len(self.tokens))
            if index == len(self.tokens):
                self.tokens.append(token)
                self.generated.append(0)
            self.generated[index] += position >= prompt_length
        self._counted = len(tokens)
