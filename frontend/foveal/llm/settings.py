"""The keyword arguments of `LLM` and `AsyncLLM`: the flags of `foveal serve`, by the same names."""

import os
from typing import Any, ClassVar, get_args

from foveal.media.config import MediaConfig
from foveal.server.config import ServerConfig
from foveal.server.reading.fields import Fields, Reader, Unsupported, convert
from foveal_shared.config import EngineConfig, Quantization

_DTYPES = {"half": "float16", "float": "float32"}


class _Others(Fields, frozen=True):
    unsupported: ClassVar[Unsupported] = {
        "enable_lora": (False,),
        "generation_config": ("auto",),
        "hf_overrides": ({},),
        "override_generation_config": ({},),
        "quantization": get_args(Quantization),
        "revision": ("main",),
    }
    ignored = frozenset({"host", "port", "served_model_name"}).union(  # the first three are for a server
        EngineConfig.__struct_fields__, MediaConfig.__struct_fields__, ServerConfig.__struct_fields__
    )

    seed: int | None = None


def read_settings(reader: Reader, given: dict[str, Any]) -> tuple[EngineConfig, MediaConfig, int | None]:
    """Return the two configs, and the seed for requests that have none."""
    given = {name: value for name, value in given.items() if value is not None}
    given |= {name: os.fspath(value) for name, value in given.items() if isinstance(value, os.PathLike)}
    if isinstance(given.get("backend"), str):
        given["backend"] = [given["backend"]]
    if "device" in given:
        given["device"] = str(given["device"])
    if "dtype" in given:
        dtype = str(given["dtype"]).removeprefix("torch.")
        given["dtype"] = _DTYPES.get(dtype, dtype)
    seed = reader.read(_Others, given).seed  # first, since it names what is not supported
    return convert(given, EngineConfig), convert(given, MediaConfig), seed
