"""Text from tokens as they come, and never half a character."""

import codecs
from collections.abc import Collection, Sequence

from foveal.inputs.markup import Markup
from foveal.inputs.tokenizer import Tokenizer

_CONTEXT = 4  # tokens of the prompt, which decide whether the first word keeps its space


def hidden_tokens(tokenizer: Tokenizer, skip_special_tokens: bool | None, markup: Markup) -> Collection[int]:
    """Those that an answer's text leaves out. Its tags stay, for the answer to be split at."""
    if skip_special_tokens is False:
        return ()
    hidden = tokenizer.special_tokens if skip_special_tokens else tokenizer.markers
    if not (markup.tags or markup.wrappers):
        return hidden
    tags = {tokenizer.added_tokens.get(tag) for tag in markup.tags}
    return (hidden - tags) | {tokenizer.added_tokens[wrapper] for wrapper in markup.wrappers}


class Detokenizer:
    """Whether a character is finished is read from the tokens' bytes, since U+FFFD may be real text."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], hidden: Collection[int]) -> None:
        self._tokenizer, self._hidden = tokenizer, hidden
        self._has_begun = any(token not in hidden for token in prompt[-_CONTEXT:])
        self._bytes = codecs.getincrementaldecoder("utf-8")("replace")

    def push(self, token: int) -> str:
        """The characters that this token completes. A last character that stays unfinished is never shown."""
        if token in self._hidden or not (data := self._tokenizer.token_bytes(token)):
            return ""
        has_begun, self._has_begun = self._has_begun, True
        try:
            data.decode()
        except UnicodeDecodeError:
            return self._bytes.decode(data)
        broken = self._bytes.decode(b"", final=True)
        text = self._tokenizer.decode([token], False)
        # A decoder may strip the space from a text's first word, so a later one is read behind itself.
        return broken + (self._tokenizer.decode([token, token], False)[len(text) :] if has_begun else text)
