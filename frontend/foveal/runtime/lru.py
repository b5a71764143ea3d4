"""An LRU cache, bounded by bytes, that counts its hits for `/metrics`."""

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from cachetools import LRUCache

from foveal.runtime.metrics import CacheUse

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class Lru(Generic[K, V]):
    def __init__(self, capacity: float, size_of: Callable[[V], int]) -> None:
        self._entries: LRUCache[K, V] = LRUCache(capacity, size_of)
        self.use = CacheUse(lambda: capacity, lambda: self._entries.currsize)

    def get(self, key: K) -> V | None:
        self.use.count((value := self.peek(key)) is not None)
        return value

    def peek(self, key: K) -> V | None:
        """Look up a key without counting it in the metrics."""
        return self._entries.get(key)

    def put(self, key: K, value: V) -> None:
        """Store a value. If it is larger than the cache, the key is left without any."""
        self.drop(key)
        if self._entries.getsizeof(value) <= self._entries.maxsize:
            self._entries[key] = value

    def drop(self, key: K) -> None:
        self._entries.pop(key, None)
