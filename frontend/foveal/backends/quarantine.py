"""Find the request that keeps killing the engine, and refuse it when it is sent again.

A request that was in flight at two crashes, and gave no token between them, is a suspect. Suspects run in
isolation, one at a time and alone on an engine. A token clears a suspect, and two more crashes quarantine
it. Each request's own progress counts, so others that advance meanwhile do not hide a slow culprit.
"""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Generic, TypeVar

import msgspec
from cachetools import TTLCache
from msgspec.structs import replace

from foveal.backends.base import Choice
from foveal.errors import Quarantined
from foveal_shared.keys import digest

MAX_CRASHES = 2
_REFUSED_SECONDS, _MOST_REFUSED = 300, 1024

R = TypeVar("R", bound=Hashable)


class Quarantine(Generic[R]):
    def __init__(self) -> None:
        # For each request that has given no token since a crash under it: its crashes in isolation.
        self._crashes: dict[R, int] = {}
        self._suspects: list[R] = []

    def __contains__(self, request: R) -> bool:
        return request in self._suspects

    @property
    def isolated(self) -> R | None:
        """The only suspect that may run now."""
        return self._suspects[0] if self._suspects else None

    def crashed(self, in_flight: Sequence[R]) -> R | None:
        """Record a crash under these requests, oldest first. Returns the culprit, once it is known."""
        isolated = self.isolated
        if isolated is None or isolated not in in_flight:
            self._suspects += [r for r in in_flight if r in self._crashes and r not in self._suspects]
            self._crashes = dict.fromkeys(in_flight, 0) | self._crashes
        elif list(in_flight) == [isolated]:
            self._crashes[isolated] += 1
            if self._crashes[isolated] == MAX_CRASHES:
                del self._crashes[isolated]
                self._suspects.clear()  # the crashes are explained
                return isolated
        return None

    def clear(self, request: R) -> bool:
        """Clear a request that has given a token or has ended. Returns whether it was the isolated one."""
        if self._crashes.pop(request, None) is None or request not in self._suspects:
            return False
        was_isolated = request == self.isolated
        self._suspects.remove(request)
        return was_isolated


class QuarantinedRequests:
    def __init__(self) -> None:
        self._causes: TTLCache[bytes, str] = TTLCache(_MOST_REFUSED, _REFUSED_SECONDS)

    @contextmanager
    def refusing(self, choices: Sequence[Choice]) -> Iterator[None]:
        """Refuse a request that was quarantined lately, and remember one that is quarantined in the block."""
        if self._causes and (cause := self._causes.get(_fingerprint(choices))):
            raise Quarantined(f"{cause}; it is refused for {_REFUSED_SECONDS // 60} minutes from then")
        try:
            yield
        except Quarantined as error:
            self._causes[_fingerprint(choices)] = str(error)
            raise


def _fingerprint(choices: Sequence[Choice]) -> bytes:
    """Hash a request with its tenant, but without its seed, which a client's retry may change."""
    firsts = (
        (choice.prompt, replace(choice.sampling, seed=None)) for choice in choices if choice.number == 0
    )
    parts = ((p.scope, p.tokens, [item.key for item in p.items], sampling) for p, sampling in firsts)
    return digest(*map(msgspec.msgpack.encode, parts))
