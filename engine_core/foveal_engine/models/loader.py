"""Put a model together from a decoder and an encoder, each on the tuned or on the reference path."""

import copy
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from foveal_engine.kernels.device import Placement, cpu_has_amx, cpu_has_bf16
from foveal_engine.kernels.native import load_kernel
from foveal_engine.kernels.packed_cache import PackedCache
from foveal_engine.models.base import Encoder, Model, Module, Tower, Units
from foveal_engine.models.configuration import ModelPath, choose_path
from foveal_engine.models.encoders.audio_visual import AudioVisualEncoder
from foveal_engine.models.files import open_files
from foveal_engine.models.files.base import TensorFiles
from foveal_engine.models.pausing import PausingEncoder
from foveal_engine.models.towers import TOWERS
from foveal_engine.models.towers.generic import GenericTower
from foveal_engine.models.towers.pooled import PooledUnits
from foveal_engine.models.weights import Weights
from foveal_engine.models.whisper import load_whisper
from foveal_shared.architecture import TWO_TOWERS, WHISPER, cannot_serve
from foveal_shared.config import ModelImpl
from foveal_shared.disk_cache import cached_by_files
from foveal_shared.keys import digest, file_status
from foveal_shared.weights import GGUF_INDEX, weight_files


def load_model(
    folder: Path, placement: Placement, impl: ModelImpl, trust_remote_code: bool = False, pools: bool = False
) -> Model:
    """A model that `pools` may have been saved without its output head."""
    path = choose_path(folder, impl, trust_remote_code)
    config, text = path.config, path.config.get_text_config()
    if config.model_type == WHISPER:
        return load_whisper(folder, config, placement, impl)
    if placement.quantization and not path.decoder:
        cause = "--model-impl transformers" if impl == "transformers" else "this model"
        raise ValueError(f"only the tuned path has --quantization, and {cause} takes the reference path")
    tower, files = _tower(path, folder, trust_remote_code), open_files(folder)
    if config.model_type in TWO_TOWERS:
        return _load_packed(path, files, placement, _packed_key(folder, placement), PooledUnits(config), None)
    if pools and not any(name.endswith("lm_head.weight") for name in files.names):
        config.tie_word_embeddings = text.tie_word_embeddings = True
    encoder: Encoder | None = None
    if path.needs_modules:
        # Imported late: transformers' model classes take seconds, and the tuned path needs none.
        from foveal_engine.models.long_attention import attend_in_pieces
        from foveal_engine.models.reference import ReferenceDecoder, load_modules

        remote = trust_remote_code and path.generic
        if path.encoder:  # transformers builds only the tower for sounds
            config = copy.copy(config)
            config.vision_config = None
        modules = load_modules(folder, files, config, tower, placement, not path.decoder, remote)
        encoder = PausingEncoder(modules, tower, placement) if tower else None
        if tower and tower.any_size and not path.encoder and placement.device.type == "cpu":
            attend_in_pieces(modules.config.vision_config)
    if not path.decoder:
        if isinstance(tower, GenericTower):
            _check_once(folder, modules, tower, placement)
        name = "reference path" + (", generic family" if path.generic else "")
        return Model(text, ReferenceDecoder(modules), encoder, tower, name, path.context)
    return _load_packed(path, files, placement, _packed_key(folder, placement), tower, encoder)


def load_decoder(folder: Path, placement: Placement) -> Model:
    """Load a model without its tower. `--quantization` passes over one that is quantised already."""
    path, files = replace(choose_path(folder, "auto", False), encoder=None), open_files(folder)
    if not path.decoder:
        raise ValueError(f"this {path.config.model_type} model is not on the tuned path")
    placement = replace(placement, quantization=None) if files.is_quantised else placement
    key = _packed_key(folder, placement)
    return _load_packed(path, files, placement, key and digest(key, b"decoder"), None, None)


def _load_packed(
    path: ModelPath,
    files: TensorFiles,
    placement: Placement,
    key: bytes | None,
    tower: Units | None,
    encoder: Encoder | None,
) -> Model:
    """Load the tuned parts. If that wrote their packed weights to disk, load again to map them from there."""
    model = _load_tuned(path, files, placement, cache := PackedCache(key), tower, encoder)
    if not cache.save():
        return model
    del model, cache  # from the file, engines share the weights, and the system may drop unused rows
    return _load_tuned(path, files, placement, PackedCache(key), tower, encoder)


def _load_tuned(
    path: ModelPath,
    files: TensorFiles,
    placement: Placement,
    cache: PackedCache,
    tower: Units | None,
    encoder: Encoder | None,
) -> Model:
    """`encoder` runs transformers' modules, if the model needs any."""
    assert path.decoder, "the caller has checked"
    weights = Weights.open(files, placement, cache)
    decoder = path.decoder.load(weights, path.config)
    name = "tuned decoder with transformers' tower" if encoder and not path.encoder else "tuned path"
    if path.encoder:
        pictures = path.encoder.load(weights, path.config)
        if isinstance(tower, Tower) and encoder:
            encoder = AudioVisualEncoder(tower, pictures, encoder)
        else:
            encoder = pictures
    name = f"{name}, {weights.builder}" + (", mapped from the cache on disk" if cache.mapped_bytes else "")
    return Model(
        path.config.get_text_config(),
        decoder,
        encoder,
        tower,
        name,
        path.context,
        mapped_bytes=cache.mapped_bytes,
        is_quantised=bool(weights.placement.quantization),
        sites=weights.builder.sites,
        is_native=weights.builder.is_all_native,
    )


def _packed_key(folder: Path, placement: Placement) -> bytes | None:
    """A hash of all that decides what a load packs. `None` where nothing is kept."""
    statuses = [file_status(file.stat()) for file in weight_files(folder)]
    if placement.device.type != "cpu" or not all(statuses) or not (kernel := load_kernel()):
        return None
    setting = placement.dtype, placement.quantization, kernel.lanes, cpu_has_bf16(), cpu_has_amx()
    versions = version("transformers"), version("gguf")  # they fill in a configuration, and read rare types
    described = [folder / "config.json", *folder.glob(GGUF_INDEX), *source_files()]
    return digest(
        repr((setting, versions)).encode(), *map(Path.read_bytes, described), *filter(None, statuses)
    )


def source_files() -> list[Path]:
    """The engine's code. What is cached on disk depends on it."""
    return sorted(file for pattern in ("*.py", "*.[ch]") for file in Path(__file__).parents[1].rglob(pattern))


def warm_imports(folder: Path, impl: ModelImpl, trust_remote_code: bool = False) -> None:
    """Import the modules that loading this checkpoint will need."""
    if (path := choose_path(folder, impl, trust_remote_code)).needs_modules:
        from foveal_engine.models.reference import import_classes

        import_classes(path.config)


def _tower(path: ModelPath, folder: Path, trust_remote_code: bool) -> Tower | None:
    if path.generic:
        return GenericTower(path.config, folder, trust_remote_code)
    make = TOWERS.get(path.config.model_type)
    return make(path.config) if make else None


def _check_once(folder: Path, modules: Module, tower: GenericTower, placement: Placement) -> None:
    """Run the generic family's self-check. A pass is cached, so that a restart does not wait for it."""
    from foveal_engine.models.self_check import check_model

    files = [*Path(__file__).parent.rglob("*.py"), *folder.glob("*.json"), *folder.glob("*.py")]
    try:
        cached_by_files(type(None), sorted(files), lambda: check_model(modules, tower, placement))
    except Exception as error:  # a model that does not fit can fail in any way
        raise ValueError(cannot_serve(modules.config.model_type, str(error) or repr(error))) from error
