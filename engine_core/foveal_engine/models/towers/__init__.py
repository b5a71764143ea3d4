"""The table of model types that read media, each with its tower."""

from collections.abc import Callable

from foveal_engine.models.base import ModelConfig, Tower
from foveal_engine.models.towers.grids import GridTower
from foveal_engine.models.towers.onevision import OneVisionTower
from foveal_engine.models.towers.qwen2_audio import SoundTower
from foveal_engine.models.towers.tiles import Gemma3Tower, InternVLTower, LlavaTower, SmolVLMTower

TOWERS: dict[str, Callable[[ModelConfig], Tower]] = {
    "gemma3": Gemma3Tower,
    "glm4v": GridTower,
    "idefics3": SmolVLMTower,
    "internvl": InternVLTower,
    "llava": LlavaTower,
    "llava_onevision": OneVisionTower,
    "qwen2_5_vl": GridTower,
    "qwen2_audio": SoundTower,
    "qwen2_vl": GridTower,
    "qwen3_vl": GridTower,
    "qwen3_vl_moe": GridTower,
    "smolvlm": SmolVLMTower,
}
