"""Put a model together from a decoder and an encoder, each on the tuned or on the reference path."""

from pathlib import Path

from foveal_engine.kernels.attention import Masking
from foveal_engine.kernels.device import Placement
from foveal_engine.models.base import Encoder, Model, ModelConfig, Module, Tower
from foveal_engine.models.configuration import ModelPath, choose_path
from foveal_engine.models.llama import LlamaDecoder
from foveal_engine.models.pausing import PausingEncoder
from foveal_engine.models.smolvlm import SmolVLMEncoder
from foveal_engine.models.towers import TOWERS
from foveal_engine.models.towers.generic import GenericTower
from foveal_engine.models.weights import Weights
from foveal_engine.models.whisper import load_whisper
from foveal_shared.architecture import WHISPER, cannot_serve
from foveal_shared.config import ModelImpl
from foveal_shared.disk_cache import cached_by_files


def load_model(folder: Path, placement: Placement, impl: ModelImpl, trust_remote_code: bool = False) -> Model:
    choice = choose_path(folder, impl, trust_remote_code)
    config, text = choice.config, choice.config.get_text_config()
    if config.model_type == WHISPER:
        return load_whisper(folder, config, placement, impl)
    if placement.quantization and not choice.tuned_decoder:
        cause = "--model-impl transformers" if impl == "transformers" else "this model"
        raise ValueError(f"only the tuned path has --quantization, and {cause} takes the reference path")
    tower = _tower(choice, folder, trust_remote_code)
    modules, encoder = None, None
    if choice.needs_modules:
        # Imported late: transformers' model classes take seconds, and the tuned path needs none.
        from foveal_engine.models.long_attention import attend_in_pieces
        from foveal_engine.models.reference import ReferenceDecoder, load_modules

        remote = trust_remote_code and choice.generic
        modules = load_modules(folder, config, tower, placement, not choice.tuned_decoder, remote)
        encoder = PausingEncoder(modules, tower, placement) if tower else None
        if tower and tower.any_size and placement.device.type == "cpu":
            attend_in_pieces(modules.config.vision_config)
    if choice.tuned_decoder:
        return _tuned(Weights(folder, placement), config, tower, encoder)
    masking = _masking(text, tower)
    if isinstance(tower, GenericTower):
        _check_model(folder, modules, tower, masking, placement)
    path = "reference path" + (", generic family" if choice.generic else "")
    return Model(text, ReferenceDecoder(modules), encoder, tower, path, masking)


def warm_imports(folder: Path, impl: ModelImpl, trust_remote_code: bool = False) -> None:
    """Import the modules that loading this checkpoint will need."""
    if (choice := choose_path(folder, impl, trust_remote_code)).needs_modules:
        from foveal_engine.models.reference import import_classes

        import_classes(choice.config)


def _tower(choice: ModelPath, folder: Path, trust_remote_code: bool) -> Tower | None:
    if choice.generic:
        return GenericTower(choice.config, folder, trust_remote_code)
    make = TOWERS.get(choice.config.model_type)
    return make(choice.config) if make else None


def _tuned(weights: Weights, config: ModelConfig, tower: Tower | None, encoder: Encoder | None) -> Model:
    text = config.get_text_config()
    tied = any(getattr(part, "tie_word_embeddings", False) for part in (config, text))
    decoder = LlamaDecoder(weights, text, tied)
    path = "tuned decoder with transformers' tower" if encoder else "tuned path"
    if tower and not encoder:
        encoder = SmolVLMEncoder(weights, config)
    return Model(text, decoder, encoder, tower, f"{path}, {weights.make}")


def _masking(text: ModelConfig, tower: Tower | None) -> Masking:
    layers = getattr(text, "layer_types", None) or ()
    windows = [text.sliding_window if kind == "sliding_attention" else None for kind in layers]
    return Masking(windows if any(windows) else (), bool(tower and tower.both_ways))


def _check_model(
    folder: Path, modules: Module, tower: GenericTower, masking: Masking, placement: Placement
) -> None:
    """Once for each checkpoint, so that a restart does not wait for it."""
    from foveal_engine.models.self_check import check_model

    files = [*Path(__file__).parent.rglob("*.py"), *folder.glob("*.json"), *folder.glob("*.py")]
    try:
        cached_by_files(type(None), sorted(files), lambda: check_model(modules, tower, masking, placement))
    except Exception as error:  # a model that does not fit can fail in any way
        raise ValueError(cannot_serve(modules.config.model_type, str(error) or repr(error))) from error
