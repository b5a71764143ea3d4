"""The peak memory of a server's processes, on Linux."""

import contextlib
import re
import threading
from pathlib import Path
from typing import Self

import psutil
from recovery import engine_pid
from serving import Server

_INTERVAL = 0.5  # reading the mappings slows the server, so nothing is timed meanwhile


def peak_resident_bytes(pid: int) -> int:
    """The kernel's record of a process's peak resident size, which includes even brief allocations."""
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


class PeakMemory:
    """Samples the peak proportional set size. `without_kv` leaves out the KV cache and the states."""

    def __init__(self, server: Server) -> None:
        self.total = self.without_kv = 0
        self._root = psutil.Process(server.pid)
        self._engine = psutil.Process(engine_pid(server.url))
        self._kv_bytes = int(re.findall(r"KV cache (\d+) MiB", server.log)[0]) * 2**20
        self._kv_bytes += sum(map(int, re.findall(r"snapshots take (\d+) MiB", server.log)[:1])) * 2**20
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._done.set()
        self._thread.join()
        self._sample()

    def _watch(self) -> None:
        while not self._done.wait(_INTERVAL):
            with contextlib.suppress(psutil.NoSuchProcess):
                self._sample()

    def _sample(self) -> None:
        processes = [self._root, *self._root.children(recursive=True)]
        total = sum(process.memory_full_info().pss for process in processes)
        # The KV cache and the states are the engine's largest mapping. The kernel may have merged neighbours
        # into it, so whatever exceeds the cache's size is taken to be resident, and not cache.
        largest = max(self._engine.memory_maps(grouped=False), key=lambda mapping: mapping.size)
        kv = max(largest.pss - abs(largest.size - self._kv_bytes), 0)
        self.total, self.without_kv = max(self.total, total), max(self.without_kv, total - kv)
