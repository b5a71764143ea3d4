"""Choose a checkpoint's family from its `config.json`, or refuse it by name."""

import json
from pathlib import Path

from foveal.errors import StartError
from foveal.families import FAMILIES
from foveal.families.base import Family
from foveal.families.generic import Generic
from foveal.families.processing import Source
from foveal_shared.architecture import (
    TEXT_MODELS,
    Config,
    cannot_serve,
    has_unusual_parts,
    refuse_what_cannot_run,
)


def choose_family(source: Source) -> type[Family] | None:
    """None for a model that reads only text. No code of the checkpoint's runs here. Raises `StartError`."""
    try:
        config = json.loads(Path(source.folder, "config.json").read_bytes())
        model_type = config["model_type"] = str(config["model_type"])
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise StartError(f"{source.folder} has no config.json with a model_type: {error}") from error
    try:
        refuse_what_cannot_run(config)
        if model_type in TEXT_MODELS:
            return None
        if model_type in FAMILIES and not has_unusual_parts(config):
            return FAMILIES[model_type]
        _check_generic(config, source)
    except (ValueError, AttributeError) as error:  # the second, for a part that is no object
        raise StartError(str(error)) from error
    return Generic


def _check_generic(config: Config, source: Source) -> None:
    # Imported late: they take seconds.
    from transformers import AutoConfig
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

    model_type = config["model_type"]
    if model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        # The file may leave the kinds of its layers to the class's defaults.
        refuse_what_cannot_run(AutoConfig.from_pretrained(source.folder, trust_remote_code=False).to_dict())
    elif "AutoModelForImageTextToText" not in (config.get("auto_map") or ()):
        known = ", ".join(sorted({*FAMILIES, *TEXT_MODELS}))
        raise ValueError(
            cannot_serve(model_type, f"it is no image-text model of transformers, nor one of {known}")
        )
    elif not source.trust_remote_code:
        raise ValueError(
            cannot_serve(model_type, "it needs its own code, which runs only with --trust-remote-code")
        )
