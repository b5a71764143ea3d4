"""The formats of weight files. Each gives its tensors as transformers names and keeps them."""

import json
from pathlib import Path

from foveal_engine.models.files.base import TensorFiles
from foveal_engine.models.files.gguf import GgufFiles
from foveal_engine.models.files.plain import PlainFiles
from foveal_engine.models.files.quantised import QuantisedFiles
from foveal_shared.quantisation import scheme_of
from foveal_shared.weights import GGUF_INDEX


def open_files(folder: Path) -> TensorFiles:
    config = json.loads((folder / "config.json").read_bytes())
    if (folder / GGUF_INDEX).exists():
        return GgufFiles(folder, config)
    return QuantisedFiles(folder, scheme) if (scheme := scheme_of(config)) else PlainFiles(folder)
