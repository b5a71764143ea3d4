"""The CPU time that a server uses while it has no request."""

import time

import psutil

_SETTLE_SECONDS, _SECONDS = 1, 5


def measure_idle(pid: int) -> float:
    """The cores in use by the process and its descendants."""
    time.sleep(_SETTLE_SECONDS)  # OpenMP's threads spin for a moment before they sleep
    root = psutil.Process(pid)
    processes = [root, *root.children(recursive=True)]

    def used() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    before = used()
    time.sleep(_SECONDS)
    return (used() - before) / _SECONDS
