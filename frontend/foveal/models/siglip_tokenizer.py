"""transformers runs SigLIP's tokenizer only through SentencePiece. This builds the same in `tokenizers`."""

import re
import string
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers, processors
from tokenizers.models import Unigram


def converted(slow: Any) -> Tokenizer:
    from transformers.convert_slow_tokenizer import import_protobuf

    model = import_protobuf().ModelProto.FromString(slow.sp_model.serialized_model_proto())
    pieces = [(piece.piece, piece.score) for piece in model.pieces]
    tokenizer = Tokenizer(Unigram(pieces, slow.unk_token_id, model.trainer_spec.byte_fallback))
    table = model.normalizer_spec.precompiled_charsmap
    final_sigma = normalizers.Replace(Regex(r"(?<=\p{Cased})Σ(?!\p{Cased})"), "ς")  # as Python lowers it
    tokenizer.normalizer = normalizers.Sequence(
        [
            *[final_sigma, normalizers.Lowercase()] * slow.do_lower_case,
            normalizers.Replace(Regex(f"[{re.escape(string.punctuation)}]"), ""),
            *([normalizers.Precompiled(table)] if table else []),
            normalizers.Replace(Regex(r"[\s▁]+"), " "),
            normalizers.Strip(),
        ]
    )
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.add_special_tokens([AddedToken(text, normalized=False) for text in slow.all_special_tokens])
    end = slow.eos_token, slow.eos_token_id
    tokenizer.post_processor = processors.TemplateProcessing(f"$A {slow.eos_token}", special_tokens=[end])
    return tokenizer
