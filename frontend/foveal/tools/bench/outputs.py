"""A run's output files. They are checked before it starts, and written even if it fails."""

import importlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from foveal.errors import BenchError
from foveal.tools.bench.load import LoadRun
from foveal.tools.bench.terminal import printable, without_login
from foveal.tools.bench.workload_run import WorkloadRun

_PLOTS = (".png", ".svg", ".pdf")


@dataclass(frozen=True)
class Outputs:
    document: Path | None
    plot: Path | None

    def check(self, inputs: Sequence[Path]) -> None:
        if self.plot:
            if self.plot.suffix.lower() not in _PLOTS:
                raise BenchError(f"--plot: {printable(self.plot)} must end in one of {', '.join(_PLOTS)}")
            try:
                importlib.import_module("matplotlib.figure")
            except ImportError as error:
                raise BenchError("--plot needs matplotlib: pip install 'foveal[plots]'") from error
        taken = set(map(os.path.realpath, inputs))
        for flag, path in (("--output-json", self.document), ("--plot", self.plot)):
            if path:
                if (real := os.path.realpath(path)) in taken:
                    raise BenchError(f"{flag}: {printable(path)} is also given to another flag")
                taken.add(real)
                _try_writing(flag, path)

    def write(self, run: LoadRun | WorkloadRun, settings: Mapping[str, object], interrupted: bool) -> None:
        try:
            if self.document:
                _write_document(self.document, run, settings, interrupted)
        finally:
            if self.plot:
                from foveal.tools.bench.plots import save_plot

                try:
                    save_plot(run, self.plot)
                except OSError as error:
                    raise _unwritable("--plot", self.plot, error) from error


def _write_document(
    path: Path, run: LoadRun | WorkloadRun, settings: Mapping[str, object], interrupted: bool
) -> None:
    servers = [
        {"name": name, "url": printable(without_login(endpoint.url)), "error": run.failures.get(name)}
        for name, endpoint in run.endpoints.items()
    ]
    whole = {"version": 1, "interrupted": interrupted, "settings": settings, "servers": servers}
    data = msgspec.json.encode(whole | run.document(), enc_hook=printable)
    try:
        path.write_bytes(msgspec.json.format(data) + b"\n")
    except OSError as error:
        raise _unwritable("--output-json", path, error) from error


def _try_writing(flag: str, path: Path) -> None:
    """Check that a path is writable, without changing an existing file or leaving an empty one."""
    try:
        existed = os.path.lexists(path)
        if not path.is_fifo():  # closing a FIFO would send its reader end-of-file
            path.open("ab").close()
        if not existed:
            path.unlink()
    except OSError as error:
        raise _unwritable(flag, path, error) from error


def _unwritable(flag: str, path: Path, error: OSError) -> BenchError:
    return BenchError(f"{flag}: cannot write {printable(path)}: {error.strerror}")
