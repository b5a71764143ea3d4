"""Compare one engine on all the cores with two on half each. Arguments go to `foveal serve`."""

import sys
import time
from collections.abc import Sequence
from statistics import median

from figures import Figures, Side, take_turns
from recovery import engine_pid, engine_pids, pause_after_a_kill
from serving import foveal_serve

_WORKLOADS = ("cold", "decode_1", "decode_16")


def compare_engines(flags: Sequence[str] = ()) -> None:
    for count in (1, 2):
        figures, pauses = Figures(f"--engines {count}"), []
        with foveal_serve(*flags, "--engines", str(count)) as server:
            take_turns(Side(figures, server.url, _WORKLOADS), [], seconds=30)
            for _ in range(3):
                while len(engine_pids(server.url)) < count:
                    time.sleep(0.1)
                pauses.append(pause_after_a_kill(server.url, engine_pid(server.url), streams=2))
        medians = (f"{name} {value:.3g}" for name, value in figures.medians.items())
        print(figures.name, *medians, f"pause {median(pauses):.3g}", *figures.failures.values(), sep="; ")


if __name__ == "__main__":
    compare_engines(sys.argv[1:])
