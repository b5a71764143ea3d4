"""A tokenizer, and the settings of generation, from a GGUF header."""

from collections.abc import Sequence

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from foveal.errors import StartError
from foveal.models.gguf.decoders import Config, decimal
from foveal.models.gguf.header import Header

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5
_SPACE = "\u2581"
_ENDS = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_QWEN2 = _WORDS + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _ENDS
_LLAMA3 = _WORDS + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _ENDS
# By `tokenizer.ggml.pre`, how text is split before the merges. `None` is GPT-2's way.
_SPLITS = {
    "gpt-2": None,
    "smollm": None,
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _QWEN2),
    "qwen35": _WORDS + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*" + _ENDS,
    **dict.fromkeys(("llama3", "llama-v3", "llama-bpe", "dbrx", "smaug-bpe"), _LLAMA3),
    "tekken": "|".join(rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}{a}{_LOWER}{b}" for a, b in ("*+", "+*"))
    + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*"
    + _ENDS,
}
_TAKE_WHOLE_WORDS = ("llama3", "llama-v3", "llama-bpe", "tekken")
# A file names one of the tokens that end an answer. These are the families' others.
_STOPS = (
    *("<|endoftext|>", "<|im_end|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>"),
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"),
)
_SAMPLING = {
    "temp": "temperature",
    "penalty_repeat": "repetition_penalty",
    "top_p": "top_p",
    "min_p": "min_p",
}


class Vocabulary:
    def __init__(self, model: Header, needed: Sequence[str] = ()) -> None:
        """Special tokens that are `needed` are added at the end, if the file lacks them."""
        self._model, self._kind = model, model.get("tokenizer.ggml.model")
        tokens, kinds = model.get("tokenizer.ggml.tokens"), model.get("tokenizer.ggml.token_type")
        missing = [token for token in needed if token not in tokens]
        self._kinds: list[int] = [*kinds, *[_CONTROL] * len(missing)]
        self._tokens: list[str] = [*tokens, *missing]
        if self._kind != "gpt2":  # the converter writes the spaces of added tokens as they are
            self._tokens = [token.replace(" ", _SPACE) for token in self._tokens]
        self.ids = {token: number for number, token in reversed([*enumerate(self._tokens)])}

    def __len__(self) -> int:
        return len(self._tokens)

    def tokenizer(self) -> Tokenizer:
        if self._kind not in ("gpt2", "llama", "gemma4"):
            raise self._unknown("tokenizer", self._kind)
        tokenizer = self._of_bytes() if self._kind == "gpt2" else self._of_pieces()
        added = [
            (token, kind)
            for token, kind in zip(self._tokens, self._kinds, strict=True)
            if _NORMAL < kind < _UNUSED
        ]
        # llama.cpp makes Gemma 4's tags for calls and thoughts plain, so that it prints them.
        plain = _USER_DEFINED if self._kind != "gemma4" else None
        tokenizer.add_tokens(
            [AddedToken(token, special=kind != plain, normalized=False) for token, kind in added]
        )
        adds_bos = self._kind == "llama" or self._model.get("tokenizer.ggml.pre", "") in _TAKE_WHOLE_WORDS
        adds_bos = self._model.get("tokenizer.ggml.add_bos_token", adds_bos) and self._kind != "gemma4"
        if adds_bos and (bos := self.named().get("bos_token")):
            tokenizer.post_processor = processors.TemplateProcessing(
                [bos, "$A"], None, [(bos, self.ids[bos])]
            )
        return tokenizer

    def named(self) -> dict[str, str]:
        """The special tokens that a chat template may use."""
        names = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
        numbers = {
            ours: self._model.get(f"tokenizer.ggml.{name}_token_id", -1) for ours, name in names.items()
        }
        found = {name: number for name, number in numbers.items() if 0 <= number < len(self)}
        return {f"{name}_token": self._tokens[n] for name, n in found.items() if self._kinds[n] != _NORMAL}

    def generation(self) -> Config:
        model = self._model
        stops = {model.get(f"tokenizer.ggml.{name}_token_id", None) for name in ("eos", "eot", "eom")}
        stops |= {
            n for token in _STOPS if (n := self.ids.get(token)) is not None and self._kinds[n] != _NORMAL
        }
        stated = {ours: model.get(f"general.sampling.{name}", None) for name, ours in _SAMPLING.items()}
        config: Config = {name: decimal(value) for name, value in stated.items() if value is not None}
        if (top := model.get("general.sampling.top_k", 0)) > 0:
            config["top_k"] = top
        return config | {"do_sample": True, "eos_token_id": sorted(stops - {None})}

    def _of_bytes(self) -> Tokenizer:
        if (pre := self._model.get("tokenizer.ggml.pre", "gpt-2")) not in _SPLITS:
            raise self._unknown("pre-tokenizer", pre)
        # The converter fills the rows of the table that no token has.
        used = {token: number for token, number in self.ids.items() if self._kinds[number] != _UNUSED}
        tokenizer = Tokenizer(models.BPE(used, self._merges(), ignore_merges=pre in _TAKE_WHOLE_WORDS))
        steps: list[pre_tokenizers.PreTokenizer] = []
        if pre == "smollm":
            steps.append(pre_tokenizers.Digits(individual_digits=True))
        if split := _SPLITS[pre]:
            steps.append(pre_tokenizers.Split(Regex(split), "isolated"))
        bytes_ = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not split)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, bytes_])
        tokenizer.decoder = decoders.ByteLevel()
        if "qwen" in pre:
            tokenizer.normalizer = normalizers.NFC()
        return tokenizer

    def _of_pieces(self) -> Tokenizer:
        unknown = self.named().get("unk_token")
        tokenizer = Tokenizer(models.BPE(self.ids, self._merges(), unk_token=unknown, byte_fallback=True))
        steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        if self._model.get("tokenizer.ggml.add_space_prefix", True):
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
            steps.append(decoders.Strip(" ", 1, 0))
        else:
            tokenizer.normalizer = normalizers.Replace(" ", _SPACE)
        tokenizer.decoder = decoders.Sequence(steps)
        return tokenizer

    def _merges(self) -> list[tuple[str, str]]:
        if (stated := self._model.get("tokenizer.ggml.merges", None)) is not None:
            return [(first, second) for first, _, second in (merge.partition(" ") for merge in stated)]
        from transformers.tokenization_utils_base import generate_merges  # late: it takes seconds

        scores = self._model.get("tokenizer.ggml.scores")
        if self._model.architecture == "gemma3":  # the converter overwrites the scores of added tokens
            scores = range(0, -len(scores), -1)
        return list(generate_merges(self.ids, dict(zip(self._tokens, scores, strict=False))))

    def _unknown(self, part: str, name: str) -> StartError:
        return StartError(
            f"{self._model.path} has the {part} {name}, which Foveal cannot build; "
            "name the original checkpoint with --tokenizer"
        )
