"""Text to token ids and back, with users' text kept as text."""

import re
import secrets
from itertools import groupby

import tokenizers

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a printable byte as itself, and the others as code points from 256 on."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + n): byte for n, byte in enumerate(others)}


class Tokenizer:
    """Safe to use from several threads: nothing is set after construction."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        backend.no_truncation()
        backend.no_padding()
        self._backend = backend
        serialized = backend.to_str()
        self._literal = tokenizers.Tokenizer.from_str(serialized)
        self._literal.encode_special_tokens = True  # that is, encode them like any other text
        self._added = backend.get_added_tokens_decoder()
        self._special = {token: added.content for token, added in self._added.items() if added.special}
        self._alphabet = _byte_level_alphabet() if "ByteLevel" in repr(backend.decoder) else None
        self.longest_token: int = max(map(len, backend.get_vocab()))

        # Where a special token begins, or where text ends in the start of one: the next part may complete it.
        whole = set(self._special.values())
        starts = {text[:length] for text in whole for length in range(1, len(text))}
        firsts = re.escape("".join({text[0] for text in whole}))
        pattern = rf"(?=[{firsts}])(?={_any_of(whole)}|{_any_of(starts)}\s*\Z)." if whole else "(?!)"
        self._lookalike = re.compile(pattern, re.DOTALL)
        self._mark = f"\ufdd0{secrets.token_hex(8)}"
        self._marked = re.compile(f"{self._mark}([0-9a-f]+)\ufdd1")

    def escape(self, text: str) -> str:
        """Disguise what looks like a special token, so that `encode` will read it as plain text."""
        return self._lookalike.sub(lambda found: f"{self._mark}{ord(found[0]):x}\ufdd1", text)

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        # The batch call releases the GIL.
        (encoding,) = self._backend.encode_batch([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        if self._mark not in text:
            return ids
        # Encode again, undisguised and literally, each stretch between special tokens that has a mark.
        tokens: list[int] = []
        pairs = zip(ids, encoding.offsets, strict=True)
        for special, group in groupby(pairs, key=lambda pair: pair[0] in self._special):
            stretch, offsets = zip(*group, strict=True)
            source = text[offsets[0][0] : offsets[-1][1]]
            if special or self._mark not in source:
                tokens += stretch
            else:
                plain = self._marked.sub(lambda found: chr(int(found[1], 16)), source)
                tokens += self._literal.encode_batch([plain], add_special_tokens=False)[0].ids
        return tokens

    def special_token(self, text: str) -> int:
        token: int | None = self._backend.token_to_id(text)
        if token is None or token not in self._special:
            raise ValueError(f"the tokenizer has no special token {text}")
        return token

    def decode(self, tokens: list[int], skip_special_tokens: bool) -> str:
        text: str = self._backend.decode(tokens, skip_special_tokens=skip_special_tokens)
        return text

    def token_bytes(self, token: int) -> bytes:
        """The bytes that one token stands for, which may be a part of a character."""
        piece: str = (
            self._backend.id_to_token(token) or ""
        )  # an embedding table may be padded past the last id
        if token in self._added:
            return piece.encode()
        if self._alphabet:
            return bytes(self._alphabet[char] for char in piece)
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return piece.replace("\u2581", " ").encode()


def _any_of(texts: set[str]) -> str:
    return f"(?:{'|'.join(map(re.escape, sorted(texts))) or '(?!)'})"
