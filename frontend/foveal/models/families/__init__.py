"""The table from a checkpoint's model type to its family, for the models that read media."""

from foveal.models.families.base import Family
from foveal.models.families.gemma3 import Gemma3
from foveal.models.families.gemma4 import Gemma4
from foveal.models.families.glm4v import Glm4V
from foveal.models.families.internvl import InternVL
from foveal.models.families.lfm2_vl import Lfm2VL
from foveal.models.families.llava import Llava
from foveal.models.families.onevision import OneVision
from foveal.models.families.paddleocr import PaddleOCR
from foveal.models.families.qwen2_audio import Qwen2Audio
from foveal.models.families.qwen_vl import Qwen2VL, Qwen3VL
from foveal.models.families.smolvlm import SmolVLM
from foveal.models.families.two_towers import TwoTowers
from foveal.models.families.whisper import Whisper
from foveal_shared.architecture import TWO_TOWERS

FAMILIES: dict[str, type[Family]] = {
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "glm4v": Glm4V,
    "glm_ocr": Glm4V,
    "idefics3": SmolVLM,
    "internvl": InternVL,
    "lfm2_vl": Lfm2VL,
    "llava": Llava,
    "llava_onevision": OneVision,
    "paddleocr_vl": PaddleOCR,
    "qwen2_5_vl": Qwen2VL,
    "qwen2_audio": Qwen2Audio,
    "qwen2_vl": Qwen2VL,
    "qwen3_5": Qwen3VL,
    "qwen3_5_moe": Qwen3VL,
    "qwen3_vl": Qwen3VL,
    "qwen3_vl_moe": Qwen3VL,
    "smolvlm": SmolVLM,
    "whisper": Whisper,
    **dict.fromkeys(TWO_TOWERS, TwoTowers),
}
