"""The servers that Foveal is compared with: `NAME=URL` for one that runs, or `NAME='COMMAND {port}'`."""

import contextlib
import shlex
from collections.abc import Mapping
from dataclasses import replace

from figures import START, Figures, Side, take_turns
from serving import PORT, peer_serve

from foveal.errors import BenchError

_SCHEMES = ("http://", "https://")


def read_peers(text: str) -> dict[str, str]:
    """Parse `$PEERS` into a map from each name to its URL or command."""
    try:
        entries = shlex.split(text)
    except ValueError as error:
        raise BenchError(f"PEERS cannot be split into words: {error}") from error
    peers: dict[str, str] = {}
    for entry in entries:
        name, _, place = entry.partition("=")
        if not (name and (place.startswith(_SCHEMES) or PORT in place)):
            raise BenchError(f"PEERS has {entry!r}; write NAME=http://HOST:PORT, or NAME='COMMAND {PORT}'")
        if name in peers:
            raise BenchError(f"PEERS has {name} twice; give each peer a name of its own")
        peers[name] = place
    return peers


def measure_peers(ours: Side, places: Mapping[str, str], seconds: float) -> list[Figures]:
    """One peer after another takes turns with Foveal. One that is a command runs only for that time.

    Foveal then runs alone whatever it still has no sample of.
    """
    peers = [Figures(name) for name in places]
    for peer, place in zip(peers, places.values(), strict=True):
        with peer.noting_failure(START), contextlib.ExitStack() as stack:
            if not place.startswith(_SCHEMES):
                server = stack.enter_context(peer_serve(place))
                place, peer.samples[START] = server.url, [server.start_seconds]
                peer.ratios[START] = ours.figures.medians[START] / server.start_seconds
            take_turns(ours, [Side(peer, place, ours.workloads)], seconds)
    rest = [name for name in ours.workloads if name not in ours.figures.samples]
    take_turns(replace(ours, workloads=rest), [], seconds)
    return peers
