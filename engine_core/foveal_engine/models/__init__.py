"""The table of model families, and the choice between the tuned and the reference path."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from foveal_engine.kernels.device import Placement
from foveal_engine.models import llama, smolvlm
from foveal_engine.models.base import Encoder, Model, ModelConfig, UnitShape
from foveal_engine.models.weights import Weights
from foveal_shared.config import ModelImpl
from foveal_shared.disk_cache import remembered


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
    config = _read_config(folder, impl)
    text = config.get_text_config()
    vision = _VISION.get(config.model_type)
    units = vision.units(config) if vision else None
    if _is_tuned(config, impl):
        weights = Weights(folder, placement)
        prefix = vision.decoder_prefix if vision else "model."
        decoder = llama.LlamaDecoder(weights, prefix, text, config.tie_word_embeddings)
        encoder = vision.encoder(weights, config) if vision else None
        return Model(text, decoder, encoder, units, f"tuned path, {weights.make}")
    if placement.quantization:
        cause = "--model-impl transformers" if impl == "transformers" else "this model"
        raise ValueError(f"only the tuned path has --quantization, and {cause} takes the reference path")
    # Imported late: transformers' model classes take seconds, and the tuned path needs none.
    from foveal_engine.models.reference import ReferenceModel

    reference = ReferenceModel(folder, placement, reads_images=vision is not None)
    return Model(text, reference, reference if vision else None, units, "reference path")


def warm_imports(folder: Path, impl: ModelImpl) -> None:
    """Import the modules that loading this checkpoint will need."""
    config = _read_config(folder, impl)
    if not _is_tuned(config, impl):
        from foveal_engine.models.reference import import_classes

        import_classes(config)


class _PlainConfig(SimpleNamespace):
    """The values of a transformers configuration, without the seconds that importing its class takes."""

    def __init__(self, values: dict[str, Any]) -> None:
        parts = {
            name: _PlainConfig(values[name]) for name in ("text_config", "vision_config") if values.get(name)
        }
        super().__init__(**values | parts)

    def get_text_config(self) -> ModelConfig:
        return getattr(self, "text_config", self)


def _read_config(folder: Path, impl: ModelImpl) -> ModelConfig:
    """Plain, unless transformers' own code will read it."""

    def read() -> ModelConfig:
        from transformers import AutoConfig

        return AutoConfig.from_pretrained(folder, trust_remote_code=False)

    files = [Path(__file__), folder / "config.json"]
    config = _PlainConfig(remembered(dict[str, Any], files, lambda: read().to_dict()))
    text = config.get_text_config()
    _refuse_what_cannot_run(config, text if config.model_type in _VISION else config)
    return config if _is_tuned(config, impl) and text.rope_parameters["rope_type"] == "default" else read()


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
