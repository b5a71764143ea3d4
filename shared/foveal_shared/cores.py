"""How many cores this process may use. Every pool of threads or workers is sized from it."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil


def usable_cores(threads: int | None = None, root: Path = Path("/")) -> int:
    """`--threads` if it is given, or else the cores of the affinity mask within the container's CPU quota."""
    if threads:
        return threads
    processors = len(os.sched_getaffinity(0))
    # Two hardware threads of one core share its arithmetic, so a second kernel thread there gains nothing.
    cores = min(processors, psutil.cpu_count(logical=False) or processors)
    return max(math.floor(min([cores, *_quotas(root)])), 1)


def _quotas(root: Path) -> Iterator[float]:
    """Yield the CPU quotas, in cores, of this process's cgroup and its ancestors, for cgroup v1 and v2."""
    try:
        groups = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
    except OSError:
        return
    for _, controllers, name in groups:
        if controllers and "cpu" not in controllers.split(","):  # v2 lists none
            continue
        mount = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        group = PurePosixPath(name.lstrip("/"))
        for folder in (group, *group.parents):
            try:
                quota, period = " ".join((mount / folder / file).read_text() for file in files).split()
            except OSError:  # a container sees its cgroup as the root, without the path to it
                continue
            if quota not in ("max", "-1"):
                yield int(quota) / int(period)
