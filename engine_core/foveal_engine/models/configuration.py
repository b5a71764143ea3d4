"""Read a checkpoint's configuration, choose its path, and refuse by name what cannot run."""

import json
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

from foveal_engine.layers.rotary import PLAIN_ROPE_TYPES
from foveal_engine.models.base import Decoder, Encoder, ModelConfig
from foveal_engine.models.registry import TUNED_DECODERS, TUNED_ENCODERS, Tuned
from foveal_engine.models.towers import TOWERS
from foveal_shared.architecture import (
    ONLY_TUNED,
    TEXT_MODELS,
    TWO_TOWERS,
    WHISPER,
    has_unusual_parts,
    refuse_what_cannot_run,
    rope_types,
)
from foveal_shared.config import ModelImpl
from foveal_shared.disk_cache import cached_by_files

T = TypeVar("T")
# Some published files have these types' decoder settings at the top level, where transformers ignores them.
_MAY_BE_FLAT = ("glm4v",)


@dataclass(frozen=True)
class ModelPath:
    """How a checkpoint will run. A part that is not tuned runs as transformers' own modules."""

    config: ModelConfig  # plain, unless transformers' own code will read it
    context: int
    generic: bool = False
    decoder: Tuned[Decoder] | None = None
    encoder: Tuned[Encoder] | None = None
    needs_modules: bool = False


class _PlainConfig(SimpleNamespace):
    """The values of a transformers configuration, without the seconds that importing its class takes."""

    def __init__(self, values: dict[str, Any]) -> None:
        parts = {
            name: _PlainConfig(values[name]) for name in ("text_config", "vision_config") if values.get(name)
        }
        super().__init__(**values | parts)

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def get_text_config(self) -> ModelConfig:
        return getattr(self, "text_config", self)


def choose_path(folder: Path, impl: ModelImpl, trust_remote_code: bool) -> ModelPath:
    stated = json.loads((folder / "config.json").read_bytes())
    model_type = stated["model_type"]
    generic = model_type not in (*TEXT_MODELS, *TOWERS, *TWO_TOWERS, WHISPER) or has_unusual_parts(stated)

    def read() -> ModelConfig:
        from transformers import AutoConfig

        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code and generic)
        if model_type in _MAY_BE_FLAT and "text_config" not in stated:
            flat = {key: value for key, value in stated.items() if key not in ("model_type", "vision_config")}
            return type(config).from_dict(stated | {"text_config": flat})
        return config

    def described() -> tuple[dict[str, Any], int]:
        return (config := read()).to_dict(), _context(config)

    if generic:
        values, context = (config := read()).to_dict(), _context(config)
    else:
        files = [Path(__file__), folder / "config.json"]
        values, context = cached_by_files(tuple[dict[str, Any], int], files, described)
        config = _PlainConfig(values)
    refuse_what_cannot_run(values)
    if model_type == WHISPER:
        return ModelPath(config, context)
    text = config.get_text_config()
    if generic and text is config:
        raise ValueError(f"a {model_type} decoder cannot run here; these can: {', '.join(TEXT_MODELS)}")
    decoder = _fitting(TUNED_DECODERS, text) if impl == "auto" and not generic else None
    encoder = _fitting(TUNED_ENCODERS, config) if decoder else None
    if (not decoder and text.model_type in ONLY_TUNED) or (not encoder and model_type in TWO_TOWERS):
        cause = "which lacks its settings" if impl == "auto" else "so leave out --model-impl transformers"
        raise ValueError(f"a {text.model_type} decoder runs only on the tuned path, {cause}")
    needs_modules = not decoder or (
        model_type in TOWERS and (not encoder or TOWERS[model_type](config).has_audio)
    )
    if not generic and (needs_modules or rope_types(values) - {*PLAIN_ROPE_TYPES}):
        config = read()
    return ModelPath(config, context, generic, decoder, encoder, needs_modules)


def _fitting(table: dict[str, Tuned[T]], config: ModelConfig) -> Tuned[T] | None:
    tuned = table.get(config.model_type)
    return tuned if tuned and tuned.fits(config) else None


def _context(config: ModelConfig) -> int:
    """The longest request that the model can serve.

    A file may state a window that its model type does not know. Whether that applies is then unclear, and
    within the window it makes no difference.
    """
    text = config.get_text_config()
    longest: int = getattr(text, "max_target_positions", None) or getattr(text, "max_position_embeddings", 0)
    if hasattr(type(text), "sliding_window") or getattr(text, "layer_types", None):
        return longest
    return min(longest, getattr(text, "sliding_window", None) or longest)
