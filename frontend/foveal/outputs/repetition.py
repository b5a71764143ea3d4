"""Find the point at which an answer has begun to loop."""

import numpy as np

from foveal_shared.sampling import RepetitionDetection


class LoopDetector:
    """Counts, for each size of pattern, how many tokens in a row have equalled the one that far back."""

    def __init__(self, rule: RepetitionDetection) -> None:
        self._least = max(rule.min_pattern_size, 1)
        sizes = np.arange(self._least, rule.max_pattern_size + 1)
        self._needed, self._runs = sizes * (rule.min_count - 1), np.zeros_like(sizes)
        self._recent = np.full(rule.max_pattern_size, -1)  # the latest first

    def push(self, token: int) -> bool:
        """Add a token, and say whether the answer now ends in `min_count` copies of a pattern."""
        self._runs = (self._runs + 1) * (self._recent[self._least - 1 :] == token)
        self._recent[1:], self._recent[0] = self._recent[:-1], token
        return bool((self._runs >= self._needed).any())
