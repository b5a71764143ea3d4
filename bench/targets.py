"""`make bench`: serve the default model, run every workload, and hold the figures to their targets.

Arguments go to `foveal serve`. The exit status is 1 if a target is missed.
"""

import sys

from memory import PeakMemory
from recovery import measure_pause
from serving import foveal_serve
from verdicts import judge
from video import measure_video

from foveal.bench.client import Target
from foveal.bench.limits import limits
from foveal.bench.report import format_report, run_benchmark
from foveal.cli.bench import WORKLOADS


def main() -> None:
    with foveal_serve(*sys.argv[1:]) as server:
        with PeakMemory(server) as memory:
            report = run_benchmark(Target(server.url), WORKLOADS, repeats=3)
        pause = measure_pause(server.url, repeats=3)
    print(format_report(report))
    print(f"\nstart-up {server.start_seconds:.1f} s; peak PSS with the KV cache {memory.total / 1e9:.2f} GB")
    print(f"a text stream's pause after a kill: {pause:.2f} s")
    video = measure_video()
    print(f"{video}\n")

    limit, median = limits(report.rates), report.median
    judge(
        [
            ("cold / its limit", median("cold") / limit["cold"], "at most", 2),
            ("cold / followup", median("cold") / median("followup"), "at least", 30),
            ("followup_12mp / followup", median("followup_12mp") / median("followup"), "at most", 2),
            ("decode_1 / its limit", median("decode_1") / limit["decode_1"], "at least", 0.25),
            ("peak PSS without the KV cache, GB", memory.without_kv / 1e9, "at most", 3),
            ("sampled frames / all frames", video.sampled / video.whole, "at most", 0.1),
            ("pause after a kill / start-up", pause / server.start_seconds, "at most", 1 / 3),
        ]
    )


if __name__ == "__main__":
    main()
