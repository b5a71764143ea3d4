"""Guess a request's next tokens, by finding its last ones in its prediction or in its earlier tokens.

Tokens are held as the characters of a string, so that a search is one call. A draft model's guesses are made
in the runner; this file only estimates how often they are right.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import count
from typing import NamedTuple

from foveal_engine.scheduler.batch import PENDING

# The prior chance that the next token agrees too, after a match of 0, 1, 2, 4, 8 and 16 tokens.
_HISTORY_PRIORS, _PREDICTION_PRIORS = (0, 0, 0.25, 0.45, 0.65, 0.85), (0.6, 0.4, 0.65, 0.8, 0.9, 0.95)
_PRIOR_TRIES, _TOKEN_TRIES = 4, 2  # how many tries a prior counts as, for a length and for a token
_LONGEST_MATCH, _SURE_MATCH = 16, 8
_NEAR_TOKENS, _NEAR_MATCH = 4, 4  # a token found so near the last match counts as a match of this length
_MOST_UNSEEN = 64  # a matcher that is further behind skips the earlier tokens
_MODEL_HITS, _MODEL_TRIES = 6.4, 8  # the prior for a draft model or an MTP head
_FIRST_RETRY = 128  # at this length of the answer, and at each double of it, a poor model is tried again

_TokenKey = tuple[bool, bool, str]


class Guess(NamedTuple):
    token: int
    chance: float  # that this token and all before it are right


class _Matcher:
    """Tracks where in a text the answer's last tokens match. It counts hits for every token, drafted or not.

    A guess's chance starts from the hit rate after matches of that length. The hit rates after the same
    token, and of the same guess, refine it: in markup the tags are certain, and the numbers in them are not.
    """

    def __init__(self, priors: Sequence[float], place: int | None) -> None:
        self._place, self._matched = place, 0
        self._hits = [prior * _PRIOR_TRIES for prior in priors]
        self._tries = [_PRIOR_TRIES] * len(priors)
        self._token_hits, self._token_tries = Counter[_TokenKey](), Counter[_TokenKey]()
        self._least_match = next(2**level for level, prior in enumerate(priors[1:]) if prior)

    def see(self, answer: str, end: int, text: str, stop: int) -> bool:
        """Take in the token before `end`, and say whether it was the guess. A match must end by `stop`."""
        place = self._place
        if place is not None and place < len(text):
            level, is_hit = _level(self._matched), text[place] == answer[end - 1]
            self._tries[level] += 1
            self._hits[level] += is_hit
            for key in _token_keys(text, place, self._matched):
                self._token_tries[key] += 1
                self._token_hits[key] += is_hit
            if is_hit:
                self._place, self._matched = place + 1, self._matched + 1
                return True
        self._place, self._matched, length = None, 0, self._least_match
        while length <= min(end, _LONGEST_MATCH):
            found = self._find(answer[end - length : end], text, stop)
            if found < 0:
                break
            self._place, self._matched, length = found + length, length, 2 * length
        return False

    def guesses(self, text: str, repeats: bool) -> Iterator[Guess]:
        """Yield the tokens after the match. With `repeats`, they start over at the end of the text."""
        if self._place is None or self._place >= len(text):
            return
        chance, left = 1.0, len(text) - self._place
        for ahead in count() if repeats else range(left):
            level, place = _level(self._matched + ahead), self._place + ahead % left
            share = self._hits[level] / self._tries[level]
            for key in _token_keys(text, place, self._matched + ahead):
                share = (self._token_hits[key] + _TOKEN_TRIES * share) / (
                    self._token_tries[key] + _TOKEN_TRIES
                )
            chance *= share
            yield Guess(ord(text[place]), chance)

    def _find(self, tokens: str, text: str, stop: int) -> int:
        return text.rfind(tokens, 0, stop)


class _HistoryMatcher(_Matcher):
    """Markup and tables repeat a form with other values, so a match goes on past one token that differs."""

    _has_just_missed = False

    def see(self, answer: str, end: int, text: str, stop: int) -> bool:
        place, may_go_on = self._place, not self._has_just_missed
        self._has_just_missed = not super().see(answer, end, text, stop)
        if self._has_just_missed and may_go_on and place is not None and self._matched < _SURE_MATCH:
            self._place, self._matched = place + 1, self._least_match
        return not self._has_just_missed


class _PredictionMatcher(_Matcher):
    """An edit or a reading goes through its text in order, so a search begins where the last match ended."""

    _reached = 0

    def see(self, answer: str, end: int, text: str, stop: int) -> bool:
        if is_hit := super().see(answer, end, text, stop):
            self._reached = (self._place or 0) if self._matched >= _NEAR_MATCH else self._reached
        elif self._matched < _NEAR_MATCH:
            found = text.find(answer[end - 1], self._reached, self._reached + _NEAR_TOKENS)
            if found >= 0:
                self._place, self._matched = found + 1, _NEAR_MATCH
        return is_hit

    def _find(self, tokens: str, text: str, stop: int) -> int:
        found = text.find(tokens, max(self._reached - len(tokens), 0), stop)
        return found if found >= 0 else super()._find(tokens, text, stop)


class Drafter:
    """One request's guesses. It reads the request's own list of tokens."""

    def __init__(self, tokens: Sequence[int], prompt_length: int, prediction: Sequence[int]) -> None:
        self._tokens, self._text, self._seen = tokens, "", prompt_length
        self._prediction = _as_text(prediction)
        self._in_history = _HistoryMatcher(_HISTORY_PRIORS, None)
        self._in_prediction = _PredictionMatcher(_PREDICTION_PRIORS, 0)
        self._prompt_length, self._retry_at = prompt_length, _FIRST_RETRY
        self._model_hits, self._model_tries = _MODEL_HITS, _MODEL_TRIES

    def guesses(self) -> tuple[Iterator[Guess], bool]:
        """The likelier continuation, and whether it is from the prediction."""
        self._catch_up()
        predicted = next(self._in_prediction.guesses(self._prediction, False), None)
        repeated = next(self._in_history.guesses(self._text, True), None)
        if predicted and not (
            repeated and repeated.token != predicted.token and repeated.chance > predicted.chance
        ):
            return self._in_prediction.guesses(self._prediction, False), True
        return self._in_history.guesses(self._text, True), False

    def model_guesses(self) -> Iterator[Guess]:
        """Placeholders with a model's chances. Only drafting measures those, so a poor one is retried."""
        if (length := len(self._tokens) - self._prompt_length) >= self._retry_at:
            self._retry_at = 2 * length
            if self._model_hits / self._model_tries < _MODEL_HITS / _MODEL_TRIES:
                self._model_hits, self._model_tries = _MODEL_HITS, _MODEL_TRIES
        return (Guess(PENDING, (self._model_hits / self._model_tries) ** ahead) for ahead in count(1))

    def count_model_drafts(self, accepted: int, asked: int) -> None:
        self._model_hits += accepted
        self._model_tries += min(accepted + 1, asked)

    def _catch_up(self) -> None:
        text = self._text = self._text + _as_text(self._tokens[len(self._text) :])
        for end in range(max(self._seen, len(text) - _MOST_UNSEEN) + 1, len(text) + 1):
            self._in_history.see(text, end, text, end - 1)
            self._in_prediction.see(text, end, self._prediction, len(self._prediction))
        self._seen = len(text)


def _as_text(tokens: Sequence[int]) -> str:
    return "".join(map(chr, tokens))


def _token_keys(text: str, place: int, matched: int) -> tuple[_TokenKey, _TokenKey]:
    """The token before a guess, and the guess. A match of one token is mostly chance, so it counts apart."""
    return (False, matched > 1, text[place - 1 : place]), (True, matched > 1, text[place])


def _level(matched: int) -> int:
    return min(matched, _LONGEST_MATCH).bit_length()
