"""`python -m foveal_engine`: the spare process, which forks an engine for each order on standard input."""

import socket
import sys

from foveal_engine.spare import Spare
from foveal_shared.logs import configure_logging

if __name__ == "__main__":
    configure_logging("foveal_engine", "engine")
    Spare(socket.socket(fileno=sys.stdin.fileno())).run()
