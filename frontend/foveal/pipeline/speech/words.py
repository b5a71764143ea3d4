"""Group a segment's tokens into words."""

import unicodedata
from collections.abc import Callable, Iterator, Sequence

_UNSPACED = ("zh", "ja", "th", "lo", "my", "yue")  # languages that put no space between words


def split_words(
    tokens: Sequence[int], token_bytes: Callable[[int], bytes], language: str | None
) -> Iterator[tuple[str, range]]:
    """Yield each word, with the places of its tokens. Punctuation stays with its word.

    In a language without spaces, a word is a token, or those that spell one character.
    """
    first, data = 0, b""
    for place, token in enumerate(tokens):
        piece = token_bytes(token)
        goes_on = piece[:1] >= b"\x80" and piece[0] < 0xC0  # within a character
        begins = piece[:1].isspace() or (language in _UNSPACED and not goes_on and _has_letters(piece))
        if begins and _has_letters(data):
            yield data.decode(errors="replace").strip(), range(first, place)
            first, data = place, b""
        data += piece
    if data.strip():
        yield data.decode(errors="replace").strip(), range(first, len(tokens))


def _has_letters(data: bytes) -> bool:
    return any(unicodedata.category(character)[0] not in "PZ" for character in data.decode(errors="replace"))
