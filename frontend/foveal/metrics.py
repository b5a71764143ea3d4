"""What `/metrics` counts."""

from itertools import product
from typing import get_args

from prometheus_client import CollectorRegistry, Counter

from foveal_shared.messages import Direction, EntryKind, Fault


class Metrics:
    """Every series exists from the start, so that its first rise shows as one."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        traffic = {"kind": get_args(EntryKind), "direction": get_args(Direction)}
        self.engine_restarts = self._counter("engine_restarts", "Engines that replaced a lost one.")
        self.store_entries = self._counter(
            "store_entries", "Entries read from the store, or written.", **traffic
        )
        self.store_bytes = self._counter("store_bytes", "The bytes of those entries.", **traffic)
        self.store_faults = self._counter("store_faults", "What went wrong there.", fault=get_args(Fault))

    def _counter(self, name: str, meaning: str, **labels: tuple[str, ...]) -> Counter:
        counter = Counter(name, meaning, list(labels), namespace="foveal", registry=self.registry)
        for values in filter(None, product(*labels.values())):
            counter.labels(*values)
        return counter
