"""The tables of models that have code of their own, by `model_type`."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from foveal_engine.models import gemma3, llama, smolvlm
from foveal_engine.models.base import Decoder, Encoder, ModelConfig, Tower
from foveal_engine.models.towers.grids import GridTower
from foveal_engine.models.towers.onevision import OneVisionTower
from foveal_engine.models.towers.qwen2_audio import SoundTower
from foveal_engine.models.towers.tiles import Gemma3Tower, InternVLTower, LlavaTower, SmolVLMTower
from foveal_engine.models.weights import Weights

T = TypeVar("T")


class Tuned(NamedTuple, Generic[T]):
    """A part of a model on the tuned path."""

    fits: Callable[[ModelConfig], bool]
    load: Callable[[Weights, ModelConfig], T]


# By the type of the text configuration, which `fits` takes.
TUNED_DECODERS: dict[str, Tuned[Decoder]] = {
    **dict.fromkeys(llama.VARIANTS, Tuned(llama.fits, llama.load)),
    "gemma3_text": Tuned(gemma3.fits, gemma3.load),
}

TUNED_ENCODERS: dict[str, Tuned[Encoder]] = dict.fromkeys(
    ("idefics3", "smolvlm"), Tuned(smolvlm.fits, smolvlm.SmolVLMEncoder)
)

# Every type that reads media, but Whisper and the generic family.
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
