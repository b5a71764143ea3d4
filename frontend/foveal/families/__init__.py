"""The model types that read media, each with its family."""

from typing import TypeAlias

from foveal.families.base import Family
from foveal.families.gemma3 import Gemma3
from foveal.families.glm4v import Glm4V
from foveal.families.internvl import InternVL
from foveal.families.llava import Llava
from foveal.families.onevision import OneVision
from foveal.families.png import Png
from foveal.families.processing import Processing
from foveal.families.qwen2_audio import Qwen2Audio
from foveal.families.qwen_vl import Qwen2VL, Qwen3VL
from foveal.families.smolvlm import SmolVLM
from foveal.families.spectrum import Spectrum, Waveform
from foveal.families.tiling import Tiling
from foveal.families.views import Views
from foveal.families.whisper import Whisper

# msgspec tells them apart by tag.
AnyCutter: TypeAlias = Png | Processing | Spectrum | Tiling | Views | Waveform

FAMILIES: dict[str, type[Family]] = {
    "gemma3": Gemma3,
    "glm4v": Glm4V,
    "idefics3": SmolVLM,
    "internvl": InternVL,
    "llava": Llava,
    "llava_onevision": OneVision,
    "qwen2_5_vl": Qwen2VL,
    "qwen2_audio": Qwen2Audio,
    "qwen2_vl": Qwen2VL,
    "qwen3_vl": Qwen3VL,
    "qwen3_vl_moe": Qwen3VL,
    "smolvlm": SmolVLM,
    "whisper": Whisper,
}
