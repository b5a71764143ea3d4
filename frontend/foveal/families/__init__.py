"""The model types that Foveal serves, each with its family. `None` marks a model that reads only text."""

from collections.abc import Callable
from typing import Any, TypeAlias

from foveal.families import smolvlm
from foveal.families.base import Family
from foveal.tokenizer import Tokenizer

ImageOptions: TypeAlias = smolvlm.Tiling

# Each is called with transformers' processor for the checkpoint.
FAMILIES: dict[str, Callable[[Any, Tokenizer], Family[ImageOptions]] | None] = {
    "smolvlm": smolvlm.SmolVLM,
    "idefics3": smolvlm.SmolVLM,
    "llama": None,
    "mistral": None,
    "qwen2": None,
}
