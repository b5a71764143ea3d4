"""Read a checkpoint's configuration, choose its path, and refuse by name what cannot run."""

import json
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from foveal_engine.models import llama, smolvlm
from foveal_engine.models.base import ModelConfig
from foveal_engine.models.towers import TOWERS
from foveal_shared.architecture import TEXT_MODELS, WHISPER, has_unusual_parts, refuse_what_cannot_run
from foveal_shared.config import ModelImpl
from foveal_shared.disk_cache import cached_by_files

# Other kinds change their angles as a sequence grows, so a cached prefix would change the answer.
# `dynamic` does that only past the model's context, which no request reaches.
_ROPE_TYPES = ("default", "dynamic", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class ModelPath:
    config: ModelConfig  # plain, unless transformers' own code will read it
    generic: bool
    tuned_decoder: bool
    needs_modules: bool  # transformers' own, for the tower at least


class _PlainConfig(SimpleNamespace):
    """The values of a transformers configuration, without the seconds that importing its class takes."""

    def __init__(self, values: dict[str, Any]) -> None:
        parts = {
            name: _PlainConfig(values[name]) for name in ("text_config", "vision_config") if values.get(name)
        }
        super().__init__(**values | parts)

    def get_text_config(self) -> ModelConfig:
        return getattr(self, "text_config", self)


def choose_path(folder: Path, impl: ModelImpl, trust_remote_code: bool) -> ModelPath:
    stated = json.loads((folder / "config.json").read_bytes())
    model_type = stated["model_type"]
    generic = model_type not in (*TEXT_MODELS, *TOWERS, WHISPER) or has_unusual_parts(stated)

    def read() -> ModelConfig:
        from transformers import AutoConfig

        return AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code and generic)

    if generic:
        values = (config := read()).to_dict()
    else:
        values = cached_by_files(
            dict[str, Any], [Path(__file__), folder / "config.json"], lambda: read().to_dict()
        )
        config = _PlainConfig(values)
    refuse_what_cannot_run(values)
    if model_type == WHISPER:
        return ModelPath(config, generic=False, tuned_decoder=True, needs_modules=False)
    text = config.get_text_config()
    if generic and text is config:
        raise ValueError(f"a {model_type} decoder cannot run here; these can: {', '.join(TEXT_MODELS)}")
    rope_types = _rope_types(text)
    if others := rope_types - {*_ROPE_TYPES}:
        raise ValueError(f"rope_type {min(others)} cannot run here; these can: {', '.join(_ROPE_TYPES)}")
    tuned = impl == "auto" and not generic and llama.fits(text)
    needs_modules = not tuned or (model_type in TOWERS and not smolvlm.fits(config))
    if not generic and (needs_modules or rope_types != {"default"}):
        config = read()
    return ModelPath(config, generic, tuned, needs_modules)


def _rope_types(text: ModelConfig) -> set[str]:
    """A model may have one for each type of layer."""
    rope = getattr(text, "rope_parameters", None) or {}
    return {
        own["rope_type"] for own in (rope, *rope.values()) if isinstance(own, dict) and "rope_type" in own
    }
