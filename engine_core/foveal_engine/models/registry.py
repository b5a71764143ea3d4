"""The tables of the tuned path's decoders and encoders, by `model_type`."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from foveal_engine.models import gemma3, gemma4, glm, lfm2, llama, qwen3_5, smolvlm
from foveal_engine.models.base import Decoder, Encoder, ModelConfig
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
    "gemma4_text": Tuned(gemma4.fits, gemma4.Gemma4Decoder),
    **dict.fromkeys(("glm4", "glm4v_text", "glm_ocr_text"), Tuned(glm.fits, glm.load)),
    "lfm2": Tuned(lfm2.fits, lfm2.load),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text"), Tuned(qwen3_5.fits, qwen3_5.load)),
}

TUNED_ENCODERS: dict[str, Tuned[Encoder]] = dict.fromkeys(
    ("idefics3", "smolvlm"), Tuned(smolvlm.fits, smolvlm.SmolVLMEncoder)
)
