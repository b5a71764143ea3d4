"""The table of model families, and the choice between the tuned and the reference path."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from transformers import AutoConfig

from foveal_engine.kernels.device import Placement
from foveal_engine.models import llama, smolvlm
from foveal_engine.models.base import Encoder, Model, ModelConfig, UnitShape
from foveal_engine.models.weights import Weights
from foveal_shared.config import ModelImpl


@dataclass(frozen=True)
class Vision:
    units: Callable[[ModelConfig], UnitShape]
    encoder: Callable[[Weights, ModelConfig], Encoder]
    fits: Callable[[ModelConfig], bool]
    decoder_prefix: str


_SMOLVLM = Vision(smolvlm.Tile, smolvlm.SmolVLMEncoder, smolvlm.fits, "model.text_model.")
_VISION = {"smolvlm": _SMOLVLM, "idefics3": _SMOLVLM}
_DECODERS = ("llama", "mistral", "qwen2")
# Other kinds change their angles as a sequence grows, so a cached prefix would change the answer.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def load_model(folder: Path, placement: Placement, impl: ModelImpl) -> Model:
    config: ModelConfig = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    text = config.get_text_config()
    vision = _VISION.get(config.model_type)
    _refuse_what_cannot_run(config, text if vision else config)
    units = vision.units(config) if vision else None
    if _is_tuned(config, impl):
        weights = Weights(folder, placement)
        prefix = vision.decoder_prefix if vision else "model."
        decoder = llama.LlamaDecoder(weights, prefix, text, config.tie_word_embeddings)
        encoder = vision.encoder(weights, config) if vision else None
        return Model(text, decoder, encoder, units, f"tuned path, {weights.make_linear}")
    # Imported late: transformers' model classes take seconds, and the tuned path needs none.
    from foveal_engine.models.reference import ReferenceModel

    reference = ReferenceModel(folder, placement, reads_images=vision is not None)
    return Model(text, reference, reference if vision else None, units, "reference path")


def warm_imports(folder: Path, impl: ModelImpl) -> None:
    """Import the modules that loading this checkpoint will need."""
    config: ModelConfig = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if not _is_tuned(config, impl):
        from foveal_engine.models.reference import import_classes

        import_classes(config)


def _is_tuned(config: ModelConfig, impl: ModelImpl) -> bool:
    vision = _VISION.get(config.model_type)
    return impl == "auto" and llama.fits(config.get_text_config()) and (vision is None or vision.fits(config))


def _refuse_what_cannot_run(config: ModelConfig, decoder: ModelConfig) -> None:
    if decoder.model_type not in _DECODERS:
        raise ValueError(f"a {decoder.model_type} decoder cannot run here; these can: {', '.join(_DECODERS)}")
    if quantization := getattr(config, "quantization_config", None):
        raise ValueError(
            f"the checkpoint is quantised ({quantization.get('quant_method')}), which cannot run"
        )
    if (kind := decoder.rope_parameters["rope_type"]) not in _ROPE_TYPES:
        raise ValueError(f"rope_type {kind} cannot run here; these can: {', '.join(_ROPE_TYPES)}")
