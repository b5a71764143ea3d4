"""The tables of the tuned path's decoders and encoders, by `model_type`."""

from collections.abc import Callable
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from foveal_engine.models import gemma3, gemma4, glm, lfm2, llama, qwen3_5, text_tower
from foveal_engine.models.base import Decoder, Encoder, ModelConfig
from foveal_engine.models.decoder import TunedDecoder
from foveal_engine.models.encoders import gemma3 as gemma3_tower
from foveal_engine.models.encoders import gemma4 as gemma4_tower
from foveal_engine.models.encoders import glm as glm_tower
from foveal_engine.models.encoders import internvl, llava, paddleocr, pooled, qwen, siglip, smolvlm
from foveal_engine.models.encoders import lfm2 as lfm2_tower
from foveal_engine.models.mtp import MTPHead
from foveal_engine.models.weights import Weights
from foveal_shared.architecture import TWO_TOWERS

T = TypeVar("T")


class Tuned(NamedTuple, Generic[T]):
    """A part of a model on the tuned path."""

    fits: Callable[[ModelConfig], bool]  # whether it can run this configuration
    load: Callable[[Weights, ModelConfig], T]


# By the type of the text configuration, which `fits` takes.
TUNED_DECODERS: dict[str, Tuned[Decoder]] = {
    **dict.fromkeys(llama.VARIANTS, Tuned(llama.fits, llama.load)),
    "gemma3_text": Tuned(gemma3.fits, gemma3.load),
    "gemma4_text": Tuned(gemma4.fits, gemma4.Gemma4Decoder),
    **dict.fromkeys(("glm4", "glm4v_text", "glm_ocr_text"), Tuned(glm.fits, glm.load)),
    "lfm2": Tuned(lfm2.fits, lfm2.load),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text"), Tuned(qwen3_5.fits, qwen3_5.load)),
    **{f"{name}_text_model": Tuned(text_tower.fits, text_tower.TextTower) for name in TWO_TOWERS},
}

MTP_HEADS: dict[str, Callable[[TunedDecoder, Weights, ModelConfig], MTPHead]] = {
    "glm_ocr_text": glm.load_mtp,
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text"), qwen3_5.load_mtp),
}

# By the model's type. `fits` takes the whole configuration.
TUNED_ENCODERS: dict[str, Tuned[Encoder]] = {
    "clip": Tuned(pooled.fits, pooled.ClipEncoder),
    **dict.fromkeys(("siglip", "siglip2"), Tuned(pooled.fits, pooled.SiglipEncoder)),
    "gemma3": Tuned(gemma3_tower.fits, gemma3_tower.load),
    "gemma4": Tuned(gemma4_tower.fits, gemma4_tower.load),
    "glm4v": Tuned(glm_tower.fits, glm_tower.load),
    "glm_ocr": Tuned(glm_tower.fits, partial(glm_tower.load, is_ocr=True)),
    **dict.fromkeys(("idefics3", "smolvlm"), Tuned(siglip.fits, smolvlm.load)),
    "internvl": Tuned(internvl.fits, internvl.load),
    "lfm2_vl": Tuned(lfm2_tower.fits, lfm2_tower.load),
    "llava": Tuned(llava.fits, llava.LlavaEncoder),
    "llava_onevision": Tuned(llava.fits_onevision, llava.OneVisionEncoder),
    "paddleocr_vl": Tuned(siglip.fits, paddleocr.load),
    "qwen2_vl": Tuned(qwen.fits, qwen.load_qwen2),
    "qwen2_5_vl": Tuned(qwen.fits, qwen.load_qwen2_5),
    **dict.fromkeys(
        ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), Tuned(qwen.fits, qwen.load_qwen3)
    ),
}
