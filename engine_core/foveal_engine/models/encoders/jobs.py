"""Do a list of jobs up to some share of their arithmetic, and go on from there later."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(slots=True)
class Job:
    """Work that takes its rows in order, a range at a time."""

    run: Callable[[slice], None]
    rows: int
    row_flops: float
    step: int  # it pauses only after a multiple of so many rows
    most: int  # rows in one call
    done: int = 0


def advance(jobs: Sequence[Job], share: float, progress: Callable[[], None]) -> None:
    """Work until that share of the jobs' arithmetic is done, and call `progress` after each range."""
    flops = share * sum(job.rows * job.row_flops for job in jobs)
    for job in jobs:
        finishes = share == 1 or flops >= job.rows * job.row_flops
        end = job.rows if finishes else int(flops / job.row_flops) // job.step * job.step
        while job.done < end:
            rows = slice(job.done, min(job.done + job.most, end))
            job.run(rows)
            job.done = rows.stop
            progress()
        if not finishes:
            return
        flops -= job.rows * job.row_flops
