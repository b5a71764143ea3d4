"""Compile a grammar with llguidance, with the same settings in the frontend's check and in the engine."""

import re

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

# Each running choice grows a lexer of its own, and a state can take a kilobyte.
_LIMITS = LLParserLimits(max_lexer_states=50_000, verbose_errors=False)
# Otherwise llguidance tokenizes fixed text itself, and would find special tokens in a caller's strings.
_OPTIONS = '%llguidance {"no_forcing": true}\n'
_PLACE = re.compile(r"^at \d+\(\d+\): |\n\s*\d+ \| .*|\n<non-verbose/>.*", re.DOTALL)
_LONGEST_ERROR = 300


def compile_grammar(tokenizer: LLTokenizer, lark: str) -> LLMatcher:
    """Compile a grammar, or raise `ValueError`. The first mask is computed, to catch an unsatisfiable one."""
    matcher = LLMatcher(tokenizer, _OPTIONS + lark, log_level=0, limits=_LIMITS)
    matcher.compute_bitmask()
    if matcher.is_error():
        raise ValueError(f"cannot be compiled: {error_of(matcher)}")
    return matcher


def error_of(matcher: LLMatcher) -> str:
    """A matcher's error message, without positions in the Lark text, which the caller never saw."""
    error = " ".join(_PLACE.sub("", matcher.get_error()).split())[:_LONGEST_ERROR]
    return "no text satisfies it" if error.startswith("NoExtension") else error
