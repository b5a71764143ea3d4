"""Choose an engine for a request: the one that has seen its media and its prefix, unless that is too busy.

What an engine has seen is only a hint. A wrong one costs time, since the engine asks for what it lacks.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from itertools import count
from typing import Generic, TypeVar

from cachetools import LRUCache

from foveal_shared.messages import Span, Unit

E = TypeVar("E", bound=Hashable)

Marks = Mapping[int, int]  # from the hash of a unit or a prefix to the work that it stands for

# Work is counted in prompt tokens.
_STRIDE = 64  # a prefix has a mark at every multiple
_ROW_WORK = 8  # of the encoder, roughly; by its arithmetic, SmolVLM's is 13
_CHOICE_WORK = 64  # what is worth doing again to have one neighbour fewer
_MOST_MARKS = 2**16  # for each engine


def marks_of(tenant: bytes, tokens: Sequence[int], spans: Sequence[Span], units: Sequence[Unit]) -> Marks:
    marks = {hash(unit): unit.rows * _ROW_WORK for unit in units}
    seen = defaultdict(list)
    for span in spans:
        seen[span.start // _STRIDE].append(units[span.unit])
    chain = hash(tenant)
    for place in range(len(tokens) // _STRIDE):
        chain = hash((chain, *tokens[place * _STRIDE : (place + 1) * _STRIDE], *seen[place]))
        marks[chain] = _STRIDE
    return marks


class Router(Generic[E]):
    def __init__(self, slots: int) -> None:
        """`slots` is the number of choices that one engine runs at once."""
        self._slots = slots
        self._seen: dict[E, LRUCache[int, None]] = defaultdict(lambda: LRUCache(_MOST_MARKS))
        self._last_turn: dict[E, int] = {}
        self._turns = count()

    def choose(self, marks: Marks, loads: Mapping[E, int]) -> E:
        """Among the engines in `loads`, each with its open choices. Equals take turns."""

        def rank(engine: E) -> tuple[bool, int, int]:
            saved = sum(work for mark, work in marks.items() if mark in self._seen[engine])
            load = loads[engine]
            return load >= self._slots, load * _CHOICE_WORK - saved, self._last_turn.get(engine, -1)

        engine = min(loads, key=rank)
        self._seen[engine].update(dict.fromkeys(marks))
        self._last_turn[engine] = next(self._turns)
        return engine

    def forget(self, engine: E) -> None:
        """For one that was lost with its caches."""
        self._seen.pop(engine, None)
