"""The servers that Foveal is compared with: `NAME=URL` for one that runs, or `NAME='COMMAND {port}'`."""

import shlex
from collections.abc import Sequence

from figures import START, Figures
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


def measure_peer(figures: Figures, place: str, workloads: Sequence[str]) -> None:
    """Measure a peer. One that is given as a command is started, timed, measured and stopped."""
    if place.startswith(_SCHEMES):
        figures.measure(place, workloads)
        return
    with figures.noting_failure(START), peer_serve(place) as server:
        figures.medians[START] = server.start_seconds
        figures.measure(server.url, workloads)
