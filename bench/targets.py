"""`make bench`: measure Foveal in turns with the machine's limits and with each peer, and check the targets.

$PEERS names the peers, as NAME=URL or NAME='COMMAND {port}'. Other arguments go to `foveal serve`, a model
first. The exit status is 1 if a target is missed, or if a measurement of Foveal fails.
"""

import argparse
import contextlib
import os
import signal
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import uvloop
from adapters import measure_adapters
from backends import measure_backends
from comparison import INT8, OVERHEAD, Comparison
from embedding import measure_embedding
from figures import START, Figures, Side, take_turns
from growth import measure_growth
from idle import measure_idle
from memory import PeakMemory
from overhead import measure_overhead
from peers import measure_peers, read_peers
from recovery import measure_pause
from scaling import measure_scaling
from schema import measure_schema
from serving import Server, foveal_serve, split_model
from sharing import measure_busy, measure_neighbours
from speculation import measure_speculation
from store import measure_store
from verdicts import Target, judge
from video import measure_video
from work import Shapes

from foveal.cli.bench import WORKLOADS
from foveal.cli.model_flags import DEFAULT_MODEL
from foveal.errors import BenchError
from foveal.models.download import find_model
from foveal.tools.bench import client
from foveal.tools.bench.limits import limits, measure_rates
from foveal.tools.bench.workload_run import format_rates
from foveal.tools.bench.workloads import Workloads

T = TypeVar("T")


def idle(server: Server) -> list[Target]:
    return [("cores taken while idle", measure_idle(server.pid), "at most", 0.01)]


def memory(server: Server) -> list[Target]:
    async def run_the_largest_workloads() -> None:
        async with client.connect(client.Endpoint(server.url)) as connected:
            workloads = Workloads(connected)
            await workloads.followup_12mp()  # its photo is new
            await workloads.decode_16()

    with PeakMemory(server) as peak:
        uvloop.run(run_the_largest_workloads())
    print(f"peak PSS with the KV cache: {peak.total / 1e9:.2f} GB")
    return [("peak PSS without the KV cache, GB", peak.without_kv / 1e9, "at most", 3)]


def recovery(server: Server) -> list[Target]:
    pause = measure_pause(server.url, repeats=3)
    print(f"a text stream's pause after a kill: {pause:.2f} s")
    return [("pause after a kill / start-up", pause / server.start_seconds, "at most", 1 / 3)]


def video() -> list[Target]:
    print(times := measure_video())
    return [("sampled frames / all frames", times.sampled / times.whole, "at most", 0.1)]


# The parts that share one running Foveal server.
_ON_THE_SERVER: dict[str, Callable[[Server], list[Target]]] = {
    "schema": lambda server: measure_schema(server.url),
    "idle": idle,
    "memory": memory,
    "recovery": recovery,
}
# The parts that run after that server has stopped. They get the flags of `foveal serve`.
_STANDALONE: dict[str, Callable[[Sequence[str]], list[Target]]] = {
    "busy": measure_busy,
    "neighbours": measure_neighbours,
    "store": measure_store,
    "speculation": measure_speculation,
    "growth": measure_growth,
    "adapters": measure_adapters,
    "embedding": measure_embedding,
    "scaling": lambda flags: measure_scaling(),
    "backends": lambda flags: measure_backends(),
    "video": lambda flags: video(),
}
_WITH_PEERS = (START, *WORKLOADS)
_NEED_THE_SERVER = (*_WITH_PEERS, INT8, OVERHEAD, *_ON_THE_SERVER)
_PARTS = (*_NEED_THE_SERVER, *_STANDALONE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--only", nargs="+", choices=_PARTS, default=_PARTS, metavar="PART", help="of: %(choices)s (all)")
    add("--skip", nargs="+", choices=_PARTS, default=(), metavar="PART", help="parts to leave out")
    add(
        "--seconds",
        type=float,
        default=30,
        help="a workload is not repeated after so long a side (%(default)s)",
    )
    arguments, flags = parser.parse_known_args()
    parts, places = set(arguments.only) - set(arguments.skip), read_peers(os.environ.get("PEERS", ""))
    comparison, targets = Comparison(ours := Figures("Foveal"), [], Figures("limit")), list[Target]()
    if parts & set(_NEED_THE_SERVER):
        with foveal_serve(*flags):  # fills the disk caches for the start that is timed
            pass
        with foveal_serve(*flags) as server:
            ours.samples[START] = [server.start_seconds]
            places = places if parts & set(_WITH_PEERS) else {}
            comparison = compare(ours, server, parts, flags, places, arguments.seconds)
            if OVERHEAD in parts:
                with ours.noting_failure(OVERHEAD):
                    ours.samples[OVERHEAD] = [measure_overhead(server.url)]
            targets += run_parts(_ON_THE_SERVER, server, parts, ours)
    targets += run_parts(_STANDALONE, flags, parts, ours)
    print(f"\n{comparison.table()}\n")
    has_vnni, is_default = "vnni" in Path("/proc/cpuinfo").read_text(), split_model(flags)[0] == DEFAULT_MODEL
    failed = bool(ours.failures or (comparison.int8 and comparison.int8.failures))
    judge(comparison.targets(has_vnni, is_default) + targets, failed)


def compare(
    ours: Figures,
    server: Server,
    parts: Collection[str],
    flags: Sequence[str],
    places: Mapping[str, str],
    seconds: float,
) -> Comparison:
    """Measure the workloads. The limits and int8 go first, while no peer takes up memory."""
    workloads, limit = [name for name in WORKLOADS if name in parts], Figures("limit")
    int8 = Figures("int8") if INT8 in parts else None
    limited = [name for name in ("cold", "decode_1") if name in parts or (int8 and name == "cold")]
    with contextlib.ExitStack() as stack:
        others = []
        if workloads or int8:
            print(format_rates(rates := measure_rates(), model := split_model(flags)[0]))
            work = Shapes(find_model(model)).work()
            limit.samples = {n: [value] for n, value in limits(rates, work).items() if n in workloads}
            others.append(Side(limit, work, limited))
        if int8:
            with int8.noting_failure(START):
                rounded = stack.enter_context(foveal_serve(*flags, "--quantization", "int8"))
                others.append(Side(int8, rounded.url, limited))
        take_turns(Side(ours, server.url, limited), others, seconds)
    peers = measure_peers(Side(ours, server.url, workloads), places, seconds)
    return Comparison(ours, peers, limit, int8)


def run_parts(
    table: Mapping[str, Callable[[T], list[Target]]], argument: T, parts: Collection[str], ours: Figures
) -> list[Target]:
    """Run the chosen parts of a table. A failure is noted in `ours`, and the other parts go on."""
    targets: list[Target] = []
    for part, measure in table.items():
        if part in parts:
            with ours.noting_failure(part):
                targets += measure(argument)
    return targets


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server under test is stopped
    try:
        main()
    except BenchError as error:
        sys.exit(f"bench: {error}")
