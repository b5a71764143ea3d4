"""The keyword arguments of `LLM` and `AsyncLLM`: the flags of `foveal serve`, by the same names."""

import os
from collections.abc import Mapping
from typing import Any, ClassVar, get_args

from foveal.media.config import MediaConfig
from foveal.server.config import ServerConfig
from foveal.server.reading.fields import Fields, Reader, Unsupported, convert
from foveal_shared.config import EngineConfig, LoraModule, Quantization, dtype_named


class _Others(Fields, frozen=True):
    unsupported: ClassVar[Unsupported] = {
        "generation_config": ("auto",),
        "hf_overrides": ({},),
        "override_generation_config": ({},),
        "own_adapter": (),
        "quantization": get_args(Quantization),
    }
    ignored = frozenset({"host", "port", "ssl_certfile", "ssl_keyfile", "enable_lora"}).union(
        EngineConfig.__struct_fields__, MediaConfig.__struct_fields__, ServerConfig.__struct_fields__
    )

    seed: int | None = None


def read_settings(reader: Reader, given: dict[str, Any]) -> tuple[EngineConfig, MediaConfig, int | None]:
    """Return the two configs, and the seed for requests that have none."""
    given = {name: value for name, value in given.items() if value is not None}
    given |= {name: os.fspath(value) for name, value in given.items() if isinstance(value, os.PathLike)}
    if isinstance(given.get("backend"), str):
        given["backend"] = [given["backend"]]
    if isinstance(modules := given.get("lora_modules"), Mapping):
        given["lora_modules"] = [{"name": name, "path": str(path)} for name, path in modules.items()]
    elif isinstance(modules, list | tuple):  # as the flag takes them
        given["lora_modules"] = [LoraModule.fields_of(m) if isinstance(m, str) else m for m in modules]
    if "device" in given:
        given["device"] = str(given["device"])
    if "dtype" in given:
        given["dtype"] = dtype_named(str(given["dtype"]))
    seed = reader.read(_Others, given).seed  # first, since it names what is not supported
    return convert(given, EngineConfig), convert(given, MediaConfig), seed
