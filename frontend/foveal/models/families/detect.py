"""Detect a checkpoint's family from its `config.json`, or say why it cannot be served."""

import json
from pathlib import Path

from foveal.errors import StartError
from foveal.media.transforms.processor import ModelSource
from foveal.models.families import FAMILIES
from foveal.models.families.base import Family
from foveal.models.families.generic import Generic
from foveal_shared.architecture import (
    ELSEWHERE,
    TEXT_MODELS,
    Config,
    cannot_serve,
    has_unusual_parts,
    refuse_what_cannot_run,
)


def choose_family(source: ModelSource, remote: bool = False) -> type[Family] | None:
    """Return the family, or None for a text-only model. This runs none of the checkpoint's code.

    Raises `StartError` for a model that the local engine cannot run, unless it is for `remote` workers.
    """
    try:
        config = json.loads(Path(source.folder, "config.json").read_bytes())
        model_type = config["model_type"] = str(config["model_type"])
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise StartError(f"{source.folder} has no config.json with a model_type: {error}") from error
    try:
        if not remote:
            refuse_what_cannot_run(config)
        if model_type in TEXT_MODELS:
            return None
        if model_type in FAMILIES and not has_unusual_parts(config):
            return FAMILIES[model_type]
        if remote and not _reads_images(config):
            return None
        _check_generic(config, source, remote)
    except (ValueError, AttributeError) as error:  # AttributeError: a sub-config is not a JSON object
        raise StartError(str(error)) from error
    return Generic


def _in_transformers(config: Config) -> bool:
    from transformers.models.auto import modeling_auto  # late: it takes seconds

    return config["model_type"] in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


def _reads_images(config: Config) -> bool:
    return _in_transformers(config) or "AutoModelForImageTextToText" in (config.get("auto_map") or ())


def _check_generic(config: Config, source: ModelSource, remote: bool) -> None:
    from transformers import AutoConfig

    model_type = config["model_type"]
    if _in_transformers(config):
        if not remote:  # the layer types may come from the config class's defaults, not from the file
            whole = AutoConfig.from_pretrained(source.folder, trust_remote_code=False)
            refuse_what_cannot_run(whole.to_dict())
    elif not _reads_images(config):
        known = ", ".join(sorted({*FAMILIES, *TEXT_MODELS}))
        cause = f"it is no image-text model of transformers, nor one of {known}; take such a one, {ELSEWHERE}"
        raise ValueError(cannot_serve(model_type, cause))
    elif not source.trust_remote_code:
        raise ValueError(
            cannot_serve(model_type, "it needs its own code, which runs only with --trust-remote-code")
        )
