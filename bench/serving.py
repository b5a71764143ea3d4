"""Start `foveal serve` on a free port for the length of a measurement."""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Server:
    url: str
    pid: int
    log: str
    start_seconds: float


@contextmanager
def foveal_serve(*flags: str) -> Iterator[Server]:
    began = time.perf_counter()
    command = [sys.executable, "-m", "foveal", "serve", "--port", "0", *flags]
    with tempfile.NamedTemporaryFile() as file, subprocess.Popen(command, stderr=file) as process:
        try:
            while not (found := re.search(r"at (http://\S+)\n", log := Path(file.name).read_text())):
                if process.poll() is not None:
                    sys.exit(Path(file.name).read_text())
                time.sleep(0.1)
            yield Server(found[1], process.pid, log, time.perf_counter() - began)
        finally:
            process.terminate()
