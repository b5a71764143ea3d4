"""The tables of the tuned path's decoders and encoders, by `model_type`."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from foveal_engine.models import gemma3, llama, smolvlm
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
}

TUNED_ENCODERS: dict[str, Tuned[Encoder]] = dict.fromkeys(
    ("idefics3", "smolvlm"), Tuned(smolvlm.fits, smolvlm.SmolVLMEncoder)
)
