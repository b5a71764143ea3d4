"""Choose an engine for a request: the one that has seen its media and its prefix, unless that is too busy.

What an engine has seen is only a hint. A wrong hint costs time, since the engine asks for what it lacks.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from itertools import count
from typing import Generic, TypeVar

from cachetools import LRUCache

from foveal.media.units import Item
from foveal_shared.keys import UnitKey
from foveal_shared.messages import Span, Unit

E = TypeVar("E", bound=Hashable)

Hashes = Mapping[int, int]  # from the hash of a unit or a prefix to the work that a cache hit on it saves

# Work is counted in prompt tokens.
_STRIDE = 64  # prefixes are hashed at every multiple of this
_ROW_WORK = 8  # roughly what encoding one row costs; by its FLOPs, SmolVLM's costs 13
_CHOICE_WORK = 64  # the recomputation that it is worth to run on an engine with one choice fewer
_MOST_HASHES = 2**16  # for each engine


def prefix_hashes(
    scope: bytes, tokens: Sequence[int], spans: Sequence[Span], units: Sequence[Unit]
) -> Hashes:
    hashes = {hash(unit): unit.rows * _ROW_WORK for unit in units}
    seen = defaultdict(list)
    for span in spans:
        seen[span.start // _STRIDE].append(units[span.unit])
    chain = hash(scope)
    for index in range(len(tokens) // _STRIDE):
        chain = hash((chain, *tokens[index * _STRIDE : (index + 1) * _STRIDE], *seen[index]))
        hashes[chain] = _STRIDE
    return hashes


def placeholder_units(item: Item) -> list[Unit]:
    """Units that are keyed by their item and their index in it, which needs no pixel."""
    return [Unit(UnitKey(item.key + n.to_bytes(2)), rows) for n, rows in enumerate(item.plan.unit_rows)]


class Router(Generic[E]):
    def __init__(self, slots: int) -> None:
        """`slots` is the number of choices that one engine runs at once."""
        self._slots = slots
        self._seen: dict[E, LRUCache[int, None]] = defaultdict(lambda: LRUCache(_MOST_HASHES))
        self._last_turn: dict[E, int] = {}
        self._turns = count()

    def choose(self, hashes: Hashes, loads: Mapping[E, int]) -> E:
        """Pick an engine from `loads`, which has the open choices of each. Equally good ones take turns."""

        def rank(engine: E) -> tuple[bool, int, int]:
            saved = sum(work for key, work in hashes.items() if key in self._seen[engine])
            load = loads[engine]
            return load >= self._slots, load * _CHOICE_WORK - saved, self._last_turn.get(engine, -1)

        engine = min(loads, key=rank)
        self.remember(engine, hashes)
        self._last_turn[engine] = next(self._turns)
        return engine

    def remember(self, engine: E, hashes: Hashes) -> None:
        self._seen[engine].update(dict.fromkeys(hashes))

    def forget(self, engine: E) -> None:
        """Call this when an engine is lost, since its caches are lost too."""
        self._seen.pop(engine, None)
