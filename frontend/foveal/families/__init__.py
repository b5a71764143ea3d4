"""The model types that Foveal serves, each with its family. `None` marks a model that reads only text."""

from typing import TypeAlias

from foveal.families.base import Family
from foveal.families.smolvlm import SmolVLM
from foveal.families.tiling import Tiling

AnyCutter: TypeAlias = Tiling  # the union of the families' cutters, which msgspec tells apart by tag

FAMILIES: dict[str, type[Family] | None] = {
    "smolvlm": SmolVLM,
    "idefics3": SmolVLM,
    "llama": None,
    "mistral": None,
    "qwen2": None,
}
