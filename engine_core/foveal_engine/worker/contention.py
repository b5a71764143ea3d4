"""Keep torch's threads to the cores that other programs leave free.

Each of torch's operators waits for all of its threads, so one that has lost its core holds up the rest. The
native kernels need none of this: they wait for no thread that is not running (`kernels/cpu/pool.h`).
"""

import asyncio
import math
import time
from collections.abc import Callable, Collection
from typing import NoReturn

import psutil

_PERIOD_SECONDS = 0.25
_LEAST_SHARE = 0.4  # of a core, for a thread to be worth having on it


async def follow_free_cores(threads: int, cpus: Collection[int], use: Callable[[int], object]) -> NoReturn:
    """Call `use` whenever the right number of threads, at most `threads`, changes."""
    used, then, taken_then = threads, time.monotonic(), _seconds_of_others(cpus)
    while True:
        await asyncio.sleep(_PERIOD_SECONDS)
        now, taken = time.monotonic(), _seconds_of_others(cpus)
        free = len(cpus) - (taken - taken_then) / (now - then)
        if (wanted := min(max(math.ceil(free - _LEAST_SHARE), 1), threads)) != used:
            use(used := wanted)
        then, taken_then = now, taken


def _seconds_of_others(cpus: Collection[int]) -> float:
    """The CPU time that other processes have had on these CPUs."""
    times = [each for number, each in enumerate(psutil.cpu_times(percpu=True)) if number in cpus]
    return sum(each.user + each.nice + each.system + each.steal for each in times) - time.process_time()
