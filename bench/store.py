"""What a store costs a new photo, and what it saves after a restart and on another server.

The store is a temporary folder, or the Redis that $STORE names. Other arguments go to `foveal serve`.
"""

import os
import secrets
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing
from statistics import median
from typing import Any

import httpx
import uvloop
from overhead import measure_overhead
from serving import Server, foveal_serve
from verdicts import Target, judge

from foveal.errors import BenchError
from foveal.tools.bench.pictures import image_part, new_photo
from foveal_shared.messages import EntryKind, StoreFault, StoreNote
from foveal_shared.store import Store

Part = dict[str, object]

_PAIRS, _REPEATS = 6, 3
# The entries of the benchmark's photo at 16 bits: their count, and the bytes of each.
_ENTRIES: dict[EntryKind, tuple[int, int]] = {"rows": (13, 64 * 576 * 2), "block": (54, 16 * 30 * 384 * 2)}


def measure_store(flags: Sequence[str] = ()) -> list[Target]:
    with tempfile.TemporaryDirectory() as folder:
        address = os.environ.get("STORE") or folder
        uvloop.run(_print_rates(address))
        stored, photos = (*flags, "--store", address), [image_part(new_photo()) for _ in range(_PAIRS + 1)]
        with foveal_serve(*stored) as first:
            with foveal_serve(*flags) as plain:
                cold, slowdown = _cold(plain, first, photos)
                overheads = [measure_overhead(server.url) * 1000 for server in (plain, first)]
                print(
                    "overhead of a cached text request: {:.2f} ms, and {:.2f} with a store".format(*overheads)
                )
            with foveal_serve(*stored) as second:
                _print_splits(first, second)
        restarted = []
        for photo in photos[-_REPEATS:]:
            with foveal_serve(*stored) as server:
                restarted.append(_ask(server, photo, must_reuse=True)[0])
    _print("a stored photo after a restart", restarted)
    return [
        ("a stored photo after a restart / cold", median(restarted) / cold, "at most", 0.12),
        ("cold with a store / cold without, less 1", slowdown, "under", 0.03),
    ]


def _cold(plain: Server, storing: Server, photos: Sequence[Part]) -> tuple[float, float]:
    """Time new photos without and with a store. The servers alternate, so that drift in speed cancels.

    The first photo is a warm-up. With one token asked for, the reply also waits until the rows are written.
    """
    seconds: dict[Server, list[float]] = {plain: [], storing: []}
    for number, photo in enumerate(photos):
        for server in (plain, storing) if number % 2 else (storing, plain):
            seconds[server].append(_ask(server, photo)[0])
    without, with_store = seconds[plain][1:], seconds[storing][1:]
    _print("cold", without)
    _print("cold with a store", with_store)
    return median(without), median(a / b for a, b in zip(with_store, without, strict=True)) - 1


def _print_splits(first: Server, second: Server) -> None:
    _ask(second, image_part(new_photo()))
    splits = {"ec_transfer_params": {"encode_only": True}, "kv_transfer_params": {"do_remote_decode": True}}
    for field, params in splits.items():
        legs = []
        for _ in range(_REPEATS):
            before, reply = _ask(first, photo := image_part(new_photo()), **{field: params})
            legs.append((before, _ask(second, photo, must_reuse=True, **{field: reply[field]})[0]))
        _print(f"{field}, the first server", [before for before, _ in legs])
        _print(f"{field}, the second server", [after for _, after in legs])


def _ask(server: Server, photo: Part, must_reuse: Any = False, **fields: Any) -> tuple[float, Any]:
    """The seconds to an answer of one token, and the reply."""
    messages = [{"role": "user", "content": [photo, {"type": "text", "text": "Describe this image."}]}]
    with httpx.Client(base_url=server.url, timeout=900, trust_env=False) as http:
        body = {"messages": messages, "max_tokens": 1, "temperature": 0} | fields
        request = http.build_request("POST", "/v1/chat/completions", json=body)
        began = time.perf_counter()
        reply = http.send(request).raise_for_status().json()
        seconds = time.perf_counter() - began
    if bool(encoded := reply["usage"]["prompt_tokens_details"]["encoded_tokens"]) == must_reuse:
        raise BenchError(f"{encoded} rows of a {'stored' if must_reuse else 'new'} photo were encoded")
    return seconds, reply


async def _print_rates(address: str) -> None:
    """Print the store's throughput, checksums included. A folder's files are read from the page cache."""
    notes: list[StoreNote] = []
    with closing(Store(address, 10, notes.append)) as store:
        await store.check()
        for kind, (count, size) in _ENTRIES.items():
            writes, reads = [], []
            for _ in range(9):
                bodies = {secrets.token_bytes(32): secrets.token_bytes(size) for _ in range(count)}
                began = time.perf_counter()
                await store.write(kind, bodies)
                written = time.perf_counter()
                await store.read(kind, dict.fromkeys(bodies, size))
                reads.append(time.perf_counter() - written)
                writes.append(written - began)
            for name, seconds in (("written", median(writes)), ("read", median(reads))):
                mb = count * size / 1e6
                print(f"{kind}: {mb:.3g} MB {name} in {seconds * 1000:.3g} ms, {mb / seconds:.0f} MB/s")
    if faults := [note.message for note in notes if isinstance(note, StoreFault)]:
        raise BenchError(f"the store failed: {faults[0]}")


def _print(name: str, seconds: Sequence[float]) -> None:
    print(f"{name}: {median(seconds):.3f} s, of", *(f"{value:.3f}" for value in seconds), flush=True)


if __name__ == "__main__":
    judge(measure_store(sys.argv[1:]))
