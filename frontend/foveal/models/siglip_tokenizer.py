"""SigLIP's tokenizer. `tokenizers` cannot stand in for SentencePiece, whose rounding decides close splits."""

import re
import string
from typing import Any

import tokenizers

from foveal.inputs.tokenizer import Tokenizer

_WITHOUT_PUNCTUATION = str.maketrans("", "", string.punctuation)


class SiglipTokenizer(Tokenizer):
    """`model` is SentencePiece's. The base class gets only the `vocabulary`, with which it decodes."""

    def __init__(self, model: bytes, lowers: bool, *arguments: Any) -> None:
        from sentencepiece import SentencePieceProcessor

        super().__init__(*arguments)
        self._pieces, self._lowers = SentencePieceProcessor(model_proto=model), lowers
        self._unknown = self._pieces.id_to_piece(self._pieces.unk_id())
        self._unknown_length = len(self._pieces.encode(self._unknown))

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        text, tokens = "▁" + text.replace("▁", " "), []
        for number, part in enumerate(re.split(f"({self._special_text.pattern})", text)):
            tokens += [self.special_token(part)] if number % 2 else self._plain(self.unescape(part))
        end = self._pieces.eos_id()
        return [*tokens, end] if add_special_tokens and tokens[-1:] != [end] else tokens

    def _plain(self, text: str) -> list[int]:
        """As transformers does, split the text after a prefix, and then drop that."""
        text = " ".join((text.lower() if self._lowers else text).translate(_WITHOUT_PUNCTUATION).split())
        tokens: list[int] = self._pieces.encode(self._unknown + text)
        return tokens[self._unknown_length :]


def vocabulary(slow: Any) -> tokenizers.Tokenizer:
    pieces = [(slow.sp_model.id_to_piece(token), 0.0) for token in range(len(slow.sp_model))]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, slow.unk_token_id, False))
    tokenizer.decoder = tokenizers.decoders.Metaspace()
    tokenizer.add_special_tokens(slow.all_special_tokens)
    return tokenizer
