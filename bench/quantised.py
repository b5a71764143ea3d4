"""`python bench/quantised.py FILE.gguf`: speed, memory and start-up, beside llama.cpp on the same file.

$PEERS is as for `make bench`. Other arguments go to `foveal serve`.
"""

import argparse
import os
import sys

import uvloop
from comparison import Comparison
from figures import START, Figures, Side, take_turns
from memory import PeakMemory
from peers import measure_peers, read_peers
from recovery import measure_pause
from serving import foveal_serve
from verdicts import Target, judge

from foveal.errors import BenchError
from foveal.models.download import find_model
from foveal.tools.bench import client
from foveal.tools.bench.limits import Work
from foveal.tools.bench.workloads import Workloads
from foveal_shared.weights import weight_files

_WORKLOADS = ("cold", "decode_1", "decode_8")


async def take_in_a_photo(url: str) -> None:
    async with client.connect(client.Endpoint(url)) as connected:
        workloads = Workloads(connected)
        await workloads.cold()
        await workloads.decode_8()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("file")
    parser.add_argument(
        "--seconds", type=float, default=30, help="a workload is not repeated after this long"
    )
    arguments, flags = parser.parse_known_args()
    with foveal_serve(arguments.file, *flags) as server:
        print(f"the first start: {server.start_seconds:.1f} s")
    ours, limit, files = Figures("Foveal"), Figures("limit"), weight_files(find_model(arguments.file))
    places, size = read_peers(os.environ.get("PEERS", "")), sum(path.stat().st_size for path in files)
    work = Work(0, 0, 0, step_bytes=sum(path.stat().st_size for path in files if "mmproj" not in path.name))
    with foveal_serve(arguments.file, *flags) as server:
        ours.samples[START] = [server.start_seconds]
        with PeakMemory(server) as peak:
            uvloop.run(take_in_a_photo(server.url))
        take_turns(Side(ours, server.url, ["decode_1"]), [Side(limit, work, ["decode_1"])], arguments.seconds)
        peers = measure_peers(Side(ours, server.url, _WORKLOADS), places, arguments.seconds)
        pause = measure_pause(server.url, repeats=3)
    print(f"files: {size / 1e9:.2f} GB; peak PSS: {peak.without_kv / 1e9:.2f} GB without the KV cache")
    comparison = Comparison(ours, peers, limit)
    print(f"\n{comparison.table()}\n")
    targets: list[Target] = [
        comparison.to_limit("decode_1", "at least", 0.8),
        comparison.to_peers("decode_1", "at least", 1.1, only="llama"),
        comparison.to_peers("decode_8", "at least", 1.3, only="llama"),
        comparison.to_peers("cold", "at most", 0.5, only="llama"),
        ("peak PSS / (1.15 * the files + 1.2 GB)", peak.without_kv / (1.15 * size + 1.2e9), "at most", 1),
        ("a second start, s", ours.medians[START], "under", 8),
        ("a stream's pause after a kill, s", pause, "under", 8),
    ]
    judge(targets, failed=bool(ours.failures))


if __name__ == "__main__":
    try:
        main()
    except BenchError as error:
        sys.exit(f"bench: {error}")
