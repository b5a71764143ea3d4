"""Text from tokens as they come: never half a character, and never a part of a stop string."""

from collections.abc import Sequence

from foveal.tokenizer import Tokenizer

_REPLACEMENT = "\ufffd"
_CONTEXT = 4  # tokens of the prompt, which decide whether the first word keeps its space


class Detokenizer:
    """A token's text depends on its neighbours, so new tokens are decoded behind those already given out."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], skip_special_tokens: bool, tags: Sequence[str] = ()
    ) -> None:
        """`tags` are shown even if they are special tokens."""
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_tokens if skip_special_tokens else frozenset()
        self._kept = {tokenizer.added_tokens.get(tag) for tag in tags}
        self._given = [token for token in prompt[-_CONTEXT:] if token not in self._skipped]
        self._held: list[int] = []
        if self._decode(self._given).endswith(_REPLACEMENT):
            self._given = []
        self._shown = len(self._decode(self._given))  # characters of `_given + _held` that are out

    def push(self, token: int) -> str:
        """The characters that this token completes. A last character that stays unfinished is never shown."""
        if token in self._skipped and token not in self._kept:
            return ""
        self._held.append(token)
        text = self._decode(self._given + self._held)
        complete = text.rstrip(_REPLACEMENT)
        new = complete[self._shown :]
        self._shown += len(new)
        if new and len(complete) == len(text):
            self._given, self._held = self._held, []
            self._shown = len(self._decode(self._given))
        return new

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, False)


class StopStrings:
    """Holds back text for as long as it could be the start of a stop string."""

    def __init__(self, stops: Sequence[str], include: bool) -> None:
        self.found: str | None = None
        self._stops = stops
        self._include = include
        self._held = ""

    def push(self, text: str, last: bool) -> str:
        """The text that is safe to show. The stop that is completed first wins."""
        if not self._stops:
            return text
        text = self._held + text
        matches = [
            (start + len(stop), start, stop) for stop in self._stops if (start := text.find(stop)) >= 0
        ]
        if matches:
            end, start, self.found = min(matches)
            return text[: end if self._include else start]
        safe = len(text) if last else self._first_possible_start(text)
        self._held = text[safe:]
        return text[:safe]

    def _first_possible_start(self, text: str) -> int:
        starts = (start for start in range(len(text)) if any(s.startswith(text[start:]) for s in self._stops))
        return next(starts, len(text))
