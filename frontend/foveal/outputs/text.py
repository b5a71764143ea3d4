"""Turn tokens into text as they come, holding back unfinished characters and possible stop strings."""

import codecs
from collections.abc import Collection, Sequence

from foveal.inputs.markup import Markup
from foveal.inputs.tokenizer import Tokenizer

_CONTEXT = 4  # tokens of the prompt, which decide whether the first word keeps its space


def hidden_tokens(tokenizer: Tokenizer, skip_special_tokens: bool | None, markup: Markup) -> Collection[int]:
    """Return the tokens that an answer's text leaves out. The tags that the parser needs are kept."""
    if skip_special_tokens is False:
        return ()
    hidden = tokenizer.special_tokens if skip_special_tokens else tokenizer.markers
    if not (markup.tags or markup.wrappers):
        return hidden
    tags = {tokenizer.added_tokens.get(tag) for tag in markup.tags}
    return (hidden - tags) | {tokenizer.added_tokens[wrapper] for wrapper in markup.wrappers}


class Detokenizer:
    """Decodes tokens one by one, and reads from their bytes whether a character is finished.

    `tokenizers.decoders.DecodeStream` takes a trailing U+FFFD for an unfinished character, so it loses
    real ones. With byte fallback it also raises when a stray byte follows a complete character.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], hidden: Collection[int]) -> None:
        self._tokenizer, self._hidden = tokenizer, hidden
        self._has_begun = any(token not in hidden for token in prompt[-_CONTEXT:])
        self._bytes = codecs.getincrementaldecoder("utf-8")("replace")

    def push(self, token: int) -> str:
        """Return the characters that this token completes."""
        if token in self._hidden or not (data := self._tokenizer.token_bytes(token)):
            return ""
        has_begun, self._has_begun = self._has_begun, True
        try:
            data.decode()
        except UnicodeDecodeError:
            return self._bytes.decode(data)
        broken = self._bytes.decode(b"", final=True)
        text = self._tokenizer.decode([token], False)
        # A decoder may strip the space from a text's first word, so a later token is decoded second of two.
        return broken + (self._tokenizer.decode([token, token], False)[len(text) :] if has_begun else text)


class StopStrings:
    """Holds back text for as long as it could be the start of a stop string."""

    def __init__(self, stops: Sequence[str], include: bool) -> None:
        self.found: str | None = None
        self._stops = stops
        self._include = include
        self._held = ""

    def push(self, text: str, last: bool, may_stop: bool = True) -> str:
        """Return the text that is safe to show. The stop string that is completed first wins."""
        if not self._stops:
            return text
        text, passed = self._held + text, len(self._held)
        starts = ((text.find(stop, max(passed - len(stop) + 1, 0)), stop) for stop in self._stops)
        if may_stop and (matches := [(at + len(stop), at, stop) for at, stop in starts if at >= 0]):
            end, start, self.found = min(matches)
            return text[: end if self._include else start]
        safe = len(text) if last else self._first_possible_start(text)
        self._held = text[safe:]
        return text[:safe]

    def _first_possible_start(self, text: str) -> int:
        starts = (start for start in range(len(text)) if any(s.startswith(text[start:]) for s in self._stops))
        return next(starts, len(text))


class AnswerStops:
    """Applies stop strings to the answer, and to its reasoning only those that contain a reasoning tag."""

    def __init__(self, stops: Sequence[str], include: bool, markup: Markup) -> None:
        self._thought = thought = markup.thought
        tagged = [stop for stop in stops if thought.opening in stop or thought.closing in stop]
        self._in_thought = StopStrings(tagged, include)
        self._in_answer = StopStrings(stops, include)
        self._state: str = markup.thinking if stops else "no"  # or "closed", in the whitespace after it
        self._seen = ""  # held while a thought is possible; within one, its last characters

    @property
    def found(self) -> str | None:
        return self._in_thought.found or self._in_answer.found

    def push(self, text: str, last: bool, may_stop: bool = True) -> str:
        if self._state == "no":
            return self._in_answer.push(text, last, may_stop)
        thought, answer = self._split(text, last)
        shown = self._in_thought.push(thought, last or bool(answer), may_stop)
        return shown if self.found else shown + self._in_answer.push(answer, last, may_stop)

    def _split(self, text: str, last: bool) -> tuple[str, str]:
        start, closing = self._thought.start, self._thought.closing
        if self._state == "possible":
            text = self._seen = self._seen + text
            if not (begun := text.lstrip()).startswith(start) and start.startswith(begun) and not last:
                return "", ""
            self._state, self._seen = "open" if begun.startswith(start) else "no", ""
        answer = text
        if self._state == "open":
            self._seen, closed, answer = (self._seen[-len(closing) :] + text).partition(closing)
            self._state = "closed" if closed else "open"
        if self._state == "closed" and (answer := answer.lstrip()):
            self._state = "no"
        return text[: len(text) - len(answer)], answer
