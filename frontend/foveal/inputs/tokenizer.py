"""Convert text to token ids and back, without letting user text become special tokens."""

import re
import secrets
from collections.abc import Callable, Collection, Iterable

import tokenizers

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_CHUNK_CHARACTERS = 2**15
_CUT_TOKENS = 64  # an upper bound on the tokens that splitting a text in two adds
# Markers that neither the template nor the tokenizer's settings list: media tokens, padding and unused slots.
_MARKER_NAME = re.compile(
    r"(?<![a-z])(pad|mask|unk|unused|reserved|im|turn|role|eot|eom|eop|(start|end|begin)_?of_?(text|sentence)"
    r"|image|img|video|vision|audio|row_\d+_col)(?![a-z])",
    re.IGNORECASE,
)


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a printable byte as itself, and the others as code points from 256 on."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + n): byte for n, byte in enumerate(others)}


class Tokenizer:
    """A checkpoint's tokenizer. It is thread-safe, because nothing changes after construction."""

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        placeholders: Iterable[str] = (),
        is_marker: Callable[[int, str], bool] = lambda token, text: False,
        tags: Collection[str] = (),
    ) -> None:
        """Placeholders that are tokens become special tokens. `escape` protects all placeholders.

        `is_marker` says which special tokens the checkpoint uses to structure a prompt. `escape` also
        protects those `tags` that are tokens, even if they are not special.
        """
        placeholders = set(placeholders)
        for added in backend.get_added_tokens_decoder().values():
            if added.content in placeholders and not added.special:
                added.special = True
                backend.add_special_tokens([added])
        backend.no_truncation()
        backend.no_padding()
        self._backend = backend
        self._added = backend.get_added_tokens_decoder()
        special = {token: added for token, added in self._added.items() if added.special}
        self.special_tokens = frozenset(special)
        # Tokens for turns, padding and media. Other special tokens, such as document tags, stay in an answer.
        self.markers = frozenset(
            token
            for token, added in special.items()
            if added.content in placeholders
            or is_marker(token, added.content)
            or _MARKER_NAME.search(added.content)
        )
        self.added_tokens = {added.content: token for token, added in self._added.items()}
        self.longest_token: int = max(map(len, backend.get_vocab()))
        self._alphabet = _byte_level_alphabet() if "ByteLevel" in repr(backend.decoder) else None

        # A second tokenizer reads protected tokens as plain text, but knows each by a secret alias. `encode`
        # swaps the template's for their aliases, and so tokenizes a prompt in one pass.
        protected = special | {token: added for token, added in self._added.items() if added.content in tags}
        self._secret = secrets.token_hex(12)
        self._alias = {added.content: f"[{self._secret}{token}]" for token, added in protected.items()}
        self._literal = tokenizers.Tokenizer.from_str(backend.to_str())
        self._literal.add_special_tokens([added.content for added in protected.values() if not added.special])
        self._literal.encode_special_tokens = True
        self._literal.add_tokens(
            [
                tokenizers.AddedToken(
                    self._alias[a.content], lstrip=a.lstrip, rstrip=a.rstrip, normalized=False
                )
                for a in protected.values()
            ]
        )
        self._token_of_alias = {
            self._literal.token_to_id(self._alias[a.content]): t for t, a in protected.items()
        }

        special_texts = {added.content for added in special.values()}
        self._special_text = re.compile(_any_of(special_texts))
        self._protected_text = re.compile(_any_of(self._alias))
        self._lookalike = _lookalikes({*self._alias, *placeholders})
        self._special_lookalike = _lookalikes(special_texts | placeholders)
        self._disguised = re.compile(rf"\({self._secret}(\d+)\)")

    def as_json(self) -> str:
        source: str = self._backend.to_str()
        return source

    def escape(self, text: str, keep_tags: bool = False) -> str:
        """Disguise what looks like a special token or a tag, so that `encode` will read it as plain text."""
        lookalike = self._special_lookalike if keep_tags else self._lookalike
        return lookalike.sub(lambda found: f"({self._secret}{ord(found[0])})", text)

    def unescape(self, text: str) -> str:
        return self._disguised.sub(lambda found: chr(int(found[1])), text)

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        if self._secret not in text:
            return _encode(self._backend, text, add_special_tokens)
        text = self.unescape(self._protected_text.sub(lambda found: self._alias[found[0]], text))
        return [self._token_of_alias.get(t, t) for t in _encode(self._literal, text, add_special_tokens)]

    def surely_exceeds(self, text: str, most_tokens: int) -> bool:
        """Detect an overlong text in chunks, because tokenizing it whole takes hundreds of bytes a token."""
        count = 0
        for start in range(0, len(text), _CHUNK_CHARACTERS):
            if count + len(text) - start <= max(2 * most_tokens, _CHUNK_CHARACTERS):
                break
            count += max(len(self.encode(text[start : start + _CHUNK_CHARACTERS])) - _CUT_TOKENS, 0)
            if count > most_tokens:
                return True
        return False

    def split_plain_ends(self, text: str) -> tuple[str, str, str]:
        """Split a text in three, before its first special token and after its last."""
        found = list(self._special_text.finditer(text))
        start, end = found[0].start(), found[-1].end()
        return text[:start], text[start:end], text[end:]

    def special_token(self, text: str) -> int:
        token: int | None = self._backend.token_to_id(text)
        if token is None or token not in self.special_tokens:
            raise ValueError(f"the tokenizer has no special token {text}")
        return token

    def decode(self, tokens: list[int], skip_special_tokens: bool) -> str:
        text: str = self._backend.decode(tokens, skip_special_tokens=skip_special_tokens)
        return text

    def decode_long(self, tokens: list[int]) -> str:
        """Decode with special tokens. This uses the batch call, which releases the GIL."""
        text: str = self._backend.decode_batch([tokens], skip_special_tokens=False)[0]
        return text

    def piece(self, token: int) -> str:
        """A token's text in the vocabulary, or "" for an id in the embedding table's padding."""
        return self._backend.id_to_token(token) or ""

    def token_bytes(self, token: int) -> bytes:
        """The bytes that one token stands for, which may be a part of a character."""
        piece = self.piece(token)
        if token in self._added:
            return piece.encode()
        if self._alphabet:
            is_byte_level = self._alphabet.keys() >= set(piece)
            return bytes(self._alphabet[char] for char in piece) if is_byte_level else piece.encode()
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return piece.replace("\u2581", " ").encode()


def _encode(backend: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    """Tokenize with the batch call, which releases the GIL."""
    tokens: list[int] = backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
    return tokens


def _lookalikes(texts: Collection[str]) -> re.Pattern[str]:
    """Match the first character of each text, or of a prefix of one that the next part could complete."""
    starts = _any_of({text[:length] for text in texts for length in range(1, len(text))})
    firsts = _any_of({text[0] for text in texts})
    return re.compile(rf"(?={firsts})(?={_any_of(texts)}|{starts}\s*\Z).", re.DOTALL)


def _any_of(texts: Iterable[str]) -> str:
    """A regex that matches the longest of the texts, or nothing if there are none."""
    return f"(?:{'|'.join(map(re.escape, sorted(texts, key=len, reverse=True))) or '(?!)'})"
