"""An entry's key in the store: that of its unit or block, under the identity of the model behind it."""

import hashlib
import os
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from foveal_engine.kernels.device import Placement
from foveal_engine.models.weights import weight_files
from foveal_shared.disk_cache import remembered_as
from foveal_shared.keys import BlockKey, digest
from foveal_shared.messages import Unit

_SETTLED_SECONDS = 2  # a file's times are coarse, so a younger one could change again and keep them
_HASHERS = 4


@dataclass(frozen=True)
class StoreKeys:
    model: bytes

    @classmethod
    def of_checkpoint(cls, folder: Path, placement: Placement, trust_remote_code: bool) -> Self:
        """By the files' content, wherever they lie. Raises `ValueError`."""
        code = sorted(folder.glob("*.py")) if trust_remote_code else []
        with ThreadPoolExecutor(_HASHERS) as threads:
            files = list(threads.map(_hash_of, [folder / "config.json", *weight_files(folder), *code]))
        dtype = str(placement.dtype).removeprefix("torch.")
        return cls(digest(dtype.encode(), (placement.quantization or "").encode(), *files))

    def of_block(self, key: BlockKey) -> bytes:
        return digest(b"block", self.model, key)

    def of_units(self, units: Iterable[Unit]) -> dict[bytes, Unit]:
        return {digest(b"rows", self.model, unit.key, b"%d" % unit.rows): unit for unit in units}


def _hash_of(path: Path) -> bytes:
    """Weights take seconds, so it is remembered. No copy or edit of a file can keep its change time."""
    try:
        with path.open("rb") as file:

            def read() -> bytes:
                return hashlib.file_digest(file, "sha256").digest()

            stat = os.fstat(file.fileno())
            if time.time() - stat.st_ctime < _SETTLED_SECONDS:
                return read()
            state = path.resolve(), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
            return remembered_as(bytes, digest(b"sha256", repr(state).encode()), read)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
