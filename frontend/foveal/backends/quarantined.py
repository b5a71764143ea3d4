"""Remember the requests that were quarantined, so that sending one again costs no further restart."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import msgspec
from cachetools import TTLCache
from msgspec.structs import replace

from foveal.backends.base import Choice
from foveal.errors import Quarantined
from foveal_shared.keys import digest

_SECONDS = 300
_REMEMBERED = 1024


class QuarantinedRequests:
    def __init__(self) -> None:
        self._causes: TTLCache[bytes, str] = TTLCache(_REMEMBERED, _SECONDS)

    @contextmanager
    def refusing(self, choices: Sequence[Choice]) -> Iterator[None]:
        """Run the request inside the block."""
        if self._causes and (cause := self._causes.get(_fingerprint(choices))):
            raise Quarantined(f"{cause}; it is refused for {_SECONDS // 60} minutes from then")
        try:
            yield
        except Quarantined as error:
            self._causes[_fingerprint(choices)] = str(error)
            raise


def _fingerprint(choices: Sequence[Choice]) -> bytes:
    """Without the seed, which a client's retry may draw anew. A tenant's request bars no other tenant's."""
    firsts = (choice for choice in choices if choice.number == 0)
    parts = (
        (
            own.prompt.tenant,
            own.prompt.tokens,
            [item.key for item in own.prompt.items],
            replace(own.sampling, seed=None),
        )
        for own in firsts
    )
    return digest(*map(msgspec.msgpack.encode, parts))
