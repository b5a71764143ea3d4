"""Make an answer follow a grammar, through llguidance."""

import threading
from collections.abc import Sequence

import numpy as np
import torch
from cachetools import LRUCache
from llguidance import LLMatcher, LLTokenizer
from torch import Tensor

from foveal_engine.kernels.cuda.copies import upload
from foveal_shared.grammars import compile_grammar, error_of
from foveal_shared.messages import Vocabulary

_KEPT_GRAMMARS = 32


class GrammarProcessor:
    def __init__(self, matcher: LLMatcher) -> None:
        self.error: str | None = None
        self._matcher = matcher
        self._consumed = 0

    def restrict(self, scores: Tensor, tokens: Sequence[int], start: int) -> None:
        matcher = self._matcher
        matcher.consume_tokens(list(tokens[start + self._consumed :]))
        self._consumed = len(tokens) - start
        allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8, len(scores))
        if matcher.is_error():
            self.error = f"cannot be followed any further: {error_of(matcher)}"
        elif scores.is_cpu:
            np.putmask(scores.numpy(), allowed == 0, -np.inf)
        else:
            scores.masked_fill_(upload(torch.from_numpy(allowed == 0), scores.device), -torch.inf)


class Grammars:
    """Compiles grammars, on any thread but the runner's. The first one also indexes the tokenizer."""

    def __init__(self, vocab_size: int) -> None:
        self.vocabulary: Vocabulary | None = None
        self._vocab_size = vocab_size
        self._tokenizer: LLTokenizer | None = None
        self._compiled: LRUCache[tuple[bytes, str], LLMatcher] = LRUCache(_KEPT_GRAMMARS)
        self._lock = threading.Lock()

    def processor(self, lark: str, tenant: bytes) -> GrammarProcessor:
        """Make a logits processor for a grammar. Raises `ValueError` if it does not compile."""
        with self._lock:
            tokenizer = self._tokenizer = self._tokenizer or self._index()
            if matcher := self._compiled.get((tenant, lark)):
                return GrammarProcessor(matcher.deep_copy())
        matcher = compile_grammar(tokenizer, lark)
        with self._lock:
            self._compiled[tenant, lark] = matcher.deep_copy()
        return GrammarProcessor(matcher)

    def _index(self) -> LLTokenizer:
        if not (self.vocabulary and self.vocabulary.end_tokens):
            raise ValueError("needs a model with an end token")
        source, ends = self.vocabulary.tokenizer, list(self.vocabulary.end_tokens)
        try:
            return LLTokenizer(source, self._vocab_size, ends)
        except ValueError:  # the tokenizer may have tokens past the model's last
            return LLTokenizer(source, None, ends)
