"""`python -m foveal_engine`: the spare process, which forks an engine for each order on standard input."""

import os
import socket
import sys

from foveal_engine.fork_server import Spare
from foveal_shared.logs import configure_logging

if __name__ == "__main__":
    # torch's threads would spin for 10 ms after each operator, on cores that others could use.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "20000")
    configure_logging("foveal_engine", "engine")
    Spare(socket.socket(fileno=sys.stdin.fileno())).run()
