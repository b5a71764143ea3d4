"""Build the native library with the system's C compiler, and keep it for the next start."""

import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from foveal_shared.disk_cache import cache_folder

_SOURCES = Path(__file__).with_name("cpu")
_OPTIONS = ("-O2", "-ffp-contract=fast", "-fno-math-errno", "-pthread", "-shared", "-fPIC")


def load_library(flags: Sequence[str]) -> ctypes.CDLL:
    """Load the cached library, or build it. Raises `OSError` or `CalledProcessError` if that fails."""
    command = [*shlex.split(os.environ.get("CC") or "cc"), *_OPTIONS, *flags]
    sources = [path.read_bytes() for path in sorted(_SOURCES.glob("*.[ch]"))]
    key = _digest(repr((command, sources, platform.machine(), platform.libc_ver())).encode())
    try:
        return _load_or_build(command, key, cache_folder().absolute() / "kernels")
    except OSError:  # the folder cannot be written, or is mounted noexec
        with tempfile.TemporaryDirectory(prefix="foveal-kernels-") as folder:
            return _load_or_build(command, key, Path(folder))


def _load_or_build(command: Sequence[str], key: str, folder: Path) -> ctypes.CDLL:
    """A file's name ends with the hash of its bytes, since loading a damaged library ends the process."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if folder.stat().st_uid != os.getuid() or folder.stat().st_mode & 0o022:
        raise PermissionError(f"others can write to {folder}")
    for kept in folder.glob(f"{key}-*.so"):
        if kept.stem == f"{key}-{_digest(kept.read_bytes())}":
            return ctypes.CDLL(str(kept))
    with tempfile.TemporaryDirectory(dir=folder) as building:
        built = Path(building, "layers.so")
        subprocess.run([*command, _SOURCES / "layers.c", "-lm", "-o", built], check=True, capture_output=True)
        return ctypes.CDLL(str(built.replace(folder / f"{key}-{_digest(built.read_bytes())}.so")))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]
