"""Find the request that keeps killing the engine. Free of sockets and time.

A request that was in flight at two crashes, and gave no token between them, is a suspect. Suspects are
tried one at a time, alone on an engine. A token clears one, and a crash is a strike. Progress is judged
request by request, so others that advance meanwhile do not hide a slow culprit.
"""

from collections.abc import Hashable, Sequence
from typing import Generic, TypeVar

STRIKES = 2

R = TypeVar("R", bound=Hashable)


class Quarantine(Generic[R]):
    def __init__(self) -> None:
        # Of every request that was in flight at a crash, and has given no token since.
        self._strikes: dict[R, int] = {}
        self._suspects: list[R] = []

    def __contains__(self, request: R) -> bool:
        """Whether it is a suspect."""
        return request in self._suspects

    @property
    def on_trial(self) -> R | None:
        """The only suspect that may run now. It has an engine to itself."""
        return self._suspects[0] if self._suspects else None

    def crashed(self, in_flight: Sequence[R]) -> R | None:
        """Take note of a crash under these requests, oldest first. Returns the culprit, once it is known."""
        tried = self.on_trial
        if tried is None or tried not in in_flight:
            self._suspects += [own for own in in_flight if own in self._strikes and own not in self._suspects]
            self._strikes = dict.fromkeys(in_flight, 0) | self._strikes
        elif list(in_flight) == [tried]:
            self._strikes[tried] += 1
            if self._strikes[tried] == STRIKES:
                del self._strikes[tried]
                self._suspects.clear()  # the crashes are explained
                return tried
        return None

    def clear(self, request: R) -> bool:
        """For a request that has given a token, or has ended. True if that ends its trial."""
        if self._strikes.pop(request, None) is None or request not in self._suspects:
            return False
        was_on_trial = request == self.on_trial
        self._suspects.remove(request)
        return was_on_trial
