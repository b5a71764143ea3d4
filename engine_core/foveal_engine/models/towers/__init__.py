"""What each family's units are, and how transformers' own tower encodes one."""

from collections.abc import Callable

from foveal_engine.models.base import ModelConfig, Tower
from foveal_engine.models.towers.gemma4 import Gemma4Tower
from foveal_engine.models.towers.grids import GridTower
from foveal_engine.models.towers.lfm2_vl import Lfm2Tower
from foveal_engine.models.towers.onevision import OneVisionTower
from foveal_engine.models.towers.paddleocr import PaddleTower
from foveal_engine.models.towers.qwen2_audio import SoundTower
from foveal_engine.models.towers.tiles import Gemma3Tower, InternVLTower, LlavaTower, SmolVLMTower

# Every type that reads media, but Whisper and the generic family.
TOWERS: dict[str, Callable[[ModelConfig], Tower]] = {
    "gemma3": Gemma3Tower,
    "gemma4": Gemma4Tower,
    "glm4v": GridTower,
    "glm_ocr": GridTower,
    "idefics3": SmolVLMTower,
    "internvl": InternVLTower,
    "lfm2_vl": Lfm2Tower,
    "llava": LlavaTower,
    "llava_onevision": OneVisionTower,
    "paddleocr_vl": PaddleTower,
    "qwen2_5_vl": GridTower,
    "qwen2_audio": SoundTower,
    "qwen2_vl": GridTower,
    "qwen3_5": GridTower,
    "qwen3_5_moe": GridTower,
    "qwen3_vl": GridTower,
    "qwen3_vl_moe": GridTower,
    "smolvlm": SmolVLMTower,
}
