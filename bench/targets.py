"""`make bench`: measure Foveal and then each peer, one server at a time, and check the targets.

$PEERS names the peers, as NAME=URL or NAME='COMMAND {port}'. Other arguments go to `foveal serve`, a model
first. The exit status is 1 if a target is missed, or if a measurement of Foveal fails.
"""

import argparse
import os
import signal
import sys
from collections.abc import Collection, Sequence
from pathlib import Path

import uvloop
from backends import measure_backends
from comparison import INT8, OVERHEAD, Comparison
from figures import START, Figures
from idle import measure_idle
from memory import PeakMemory
from overhead import measure_overhead
from peers import measure_peer, read_peers
from recovery import measure_pause
from scaling import measure_scaling
from schema import measure_schema
from serving import Server, foveal_serve, split_model
from sharing import measure_busy, measure_neighbours
from speculation import measure_speculation
from store import measure_store
from verdicts import Target, judge
from video import measure_video
from work import work_of

from foveal.cli.bench import WORKLOADS
from foveal.errors import BenchError
from foveal.models.download import find_model
from foveal.tools.bench import client
from foveal.tools.bench.limits import limits, measure_rates
from foveal.tools.bench.workload_run import format_rates
from foveal.tools.bench.workloads import Workloads

_ON_A_SERVER = (START, *WORKLOADS)
_ON_FOVEAL = (*_ON_A_SERVER, OVERHEAD, "schema", "idle", "memory", "recovery")
_PARTS = (*_ON_FOVEAL, INT8, "busy", "neighbours", "store", "speculation", "scaling", "backends", "video")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--only", nargs="+", choices=_PARTS, default=_PARTS, metavar="PART", help="of: %(choices)s (all)")
    add("--skip", nargs="+", choices=_PARTS, default=(), metavar="PART", help="parts to leave out")
    add("--seconds", type=float, default=30, help="a workload is not repeated after this long (%(default)s)")
    arguments, flags = parser.parse_known_args()
    parts, places = set(arguments.only) - set(arguments.skip), read_peers(os.environ.get("PEERS", ""))
    workloads = [name for name in WORKLOADS if name in parts]

    bounds: dict[str, float] = {}
    if workloads:
        rates = measure_rates()
        model, _ = split_model(flags)
        print(format_rates(rates, model))
        bounds = limits(rates, work_of(find_model(model)))
    ours = Figures("Foveal", arguments.seconds)
    targets = measure_foveal(ours, parts, flags)
    peers = [Figures(name, arguments.seconds) for name in places if parts & set(_ON_A_SERVER)]
    for peer in peers:
        measure_peer(peer, places[peer.name], workloads)

    comparison = Comparison(ours, peers, bounds)
    print(f"\n{comparison.table()}\n")
    has_vnni = "vnni" in Path("/proc/cpuinfo").read_text()
    judge(comparison.targets(has_vnni) + targets, failed=bool(ours.failures))


def measure_foveal(ours: Figures, parts: Collection[str], flags: Sequence[str]) -> list[Target]:
    """Fills in the figures of the table, and returns the targets of the other parts."""
    targets: list[Target] = []
    if any(part in parts for part in _ON_FOVEAL):
        with foveal_serve(*flags):  # fills the disk caches for the start that is timed
            pass
        with foveal_serve(*flags) as server:
            ours.medians[START] = server.start_seconds
            ours.measure(server.url, [name for name in WORKLOADS if name in parts])
            if OVERHEAD in parts:
                with ours.noting_failure(OVERHEAD):
                    ours.medians[OVERHEAD] = measure_overhead(server.url)
            if "schema" in parts:
                with ours.noting_failure("schema"):
                    targets += measure_schema(server.url)
            for part, measure in (("idle", idle), ("memory", memory), ("recovery", recovery)):
                if part in parts:
                    with ours.noting_failure(part):
                        targets.append(measure(server))
    if INT8 in parts:
        with ours.noting_failure(INT8):
            ours.medians[INT8] = cold_in_int8(flags, ours.seconds)
    for part, run in (("busy", measure_busy), ("neighbours", measure_neighbours), ("store", measure_store)):
        if part in parts:
            with ours.noting_failure(part):
                targets += run(flags)
    if "speculation" in parts:
        with ours.noting_failure("speculation"):
            targets += measure_speculation(flags)
    if "scaling" in parts:
        with ours.noting_failure("scaling"):
            targets += measure_scaling()
    if "backends" in parts:
        targets += measure_backends()
    if "video" in parts:
        print(video := measure_video())
        targets.append(("sampled frames / all frames", video.sampled / video.whole, "at most", 0.1))
    return targets


def idle(server: Server) -> Target:
    return "cores taken while idle", measure_idle(server.pid), "at most", 0.01


def memory(server: Server) -> Target:
    async def run_the_largest_workloads() -> None:
        async with client.connect(client.Endpoint(server.url)) as connected:
            workloads = Workloads(connected)
            await workloads.followup_12mp()  # its photo is new
            await workloads.decode_16()

    with PeakMemory(server) as peak:
        uvloop.run(run_the_largest_workloads())
    print(f"peak PSS with the KV cache: {peak.total / 1e9:.2f} GB")
    return "peak PSS without the KV cache, GB", peak.without_kv / 1e9, "at most", 3


def recovery(server: Server) -> Target:
    pause = measure_pause(server.url, repeats=3)
    print(f"a text stream's pause after a kill: {pause:.2f} s")
    return "pause after a kill / start-up", pause / server.start_seconds, "at most", 1 / 3


def cold_in_int8(flags: Sequence[str], seconds: float) -> float:
    int8 = Figures("Foveal, int8", seconds)
    with foveal_serve(*flags, "--quantization", "int8") as server:
        int8.measure(server.url, ["cold"])
    if int8.failures:
        raise BenchError(*int8.failures.values())
    return int8.medians["cold"]


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server under test is stopped
    try:
        main()
    except BenchError as error:
        sys.exit(f"bench: {error}")
