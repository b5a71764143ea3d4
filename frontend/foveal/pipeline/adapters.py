"""The LoRA adapters that requests can choose."""

import os
import tempfile
import threading
from contextlib import ExitStack
from pathlib import Path

import msgspec

from foveal.errors import StartError
from foveal.models.peft import CONFIG, WEIGHTS, read_changes
from foveal_shared.adapters import Adapter, is_in_decoder
from foveal_shared.config import EngineConfig, LoraModule
from foveal_shared.keys import digest


class Adapters:
    """Each is copied to a file without a name, so an engine that starts later gets the same weights."""

    def __init__(self, config: EngineConfig) -> None:
        """The configuration's paths are folders by now, unless remote workers hold the adapters."""
        self._most_rank, self._is_remote = config.max_lora_rank, bool(config.backend)
        self._files, self._lock = ExitStack(), threading.Lock()
        self._read: dict[object, Adapter] = {}
        try:
            # If MODEL is itself an adapter, that applies to every request that names no other.
            self.default = self.open(config.own_adapter) if config.own_adapter else None
            self.named = {module.name: self.open(module) for module in config.lora_modules}
        except ValueError as error:
            self.close()
            raise StartError(str(error)) from error

    @property
    def configured(self) -> tuple[Adapter, ...]:
        return tuple(filter(None, (self.default, *self.named.values())))

    def open(self, module: LoraModule) -> Adapter:
        """Read an adapter, unless these very files have been read. Raises `ValueError`."""
        if self._is_remote:
            return Adapter(module.name)
        stats = (path.stat() for name in (CONFIG, WEIGHTS) if (path := Path(module.path, name)).exists())
        key = module, *((stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in stats)
        with self._lock:
            if key not in self._read:
                try:
                    self._read[key] = self._copy(module)
                except ValueError as error:
                    raise ValueError(f"the adapter {module.name!r} {error}") from error
                except OSError as error:
                    cause = f"cannot be copied to a temporary file: {error.strerror}"
                    raise ValueError(f"the adapter {module.name!r} {cause}") from error
            return self._read[key]

    def close(self) -> None:
        self._files.close()

    def _copy(self, module: LoraModule) -> Adapter:
        changes = read_changes(Path(module.path), self._most_rank)
        file = self._files.enter_context(tempfile.TemporaryFile(prefix="foveal-"))  # noqa: SIM115
        file.write(msgspec.msgpack.encode(changes))
        file.flush()

        def key(of_decoder: bool) -> bytes:
            part = {name: change for name, change in changes.items() if is_in_decoder(name) == of_decoder}
            return digest(msgspec.msgpack.encode(part, order="sorted")) if part else b""

        return Adapter(module.name, f"/proc/{os.getpid()}/fd/{file.fileno()}", key(True), key(False))
