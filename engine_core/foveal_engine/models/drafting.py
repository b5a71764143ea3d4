"""Load what `--speculative-config` names: a draft model's decoder, or the checkpoint's own MTP head."""

from dataclasses import replace
from pathlib import Path

from foveal_engine.kernels.device import Placement
from foveal_engine.models.base import Model
from foveal_engine.models.configuration import choose_path
from foveal_engine.models.decoder import TunedDecoder
from foveal_engine.models.files import open_files
from foveal_engine.models.loader import load_decoder
from foveal_engine.models.registry import MTP_HEADS
from foveal_engine.models.weights import Weights
from foveal_shared.config import SpeculativeConfig


def load_drafter(
    config: SpeculativeConfig, target: Model, folder: Path, placement: Placement
) -> Model | None:
    """`target` was loaded from `folder`. Raises `ValueError` for what the user can put right."""
    if not (config.draft_model or config.uses_mtp):
        return None
    subject = "the draft model" if config.draft_model else "the MTP head"
    try:
        if target.attends:
            raise ValueError("this model takes no drafts")
        if config.draft_model:
            return load_decoder(Path(config.draft_model), placement)
        return _load_head(target, folder, placement)
    except ValueError as error:
        raise ValueError(f"--speculative-config: cannot use {subject}: {error}") from error


def _load_head(target: Model, folder: Path, placement: Placement) -> Model:
    if not (load := MTP_HEADS.get(target.text.model_type)):
        raise ValueError(
            f"a {target.text.model_type} decoder has none here; these do: {', '.join(MTP_HEADS)}"
        )
    if not isinstance(target.decoder, TunedDecoder):
        raise ValueError("it runs only on the tuned path, so leave out --model-impl transformers")
    weights = Weights.open(open_files(folder), placement)
    head = load(target.decoder, weights, choose_path(folder, "auto", False).config)
    return replace(
        target, decoder=head, encoder=None, tower=None, path=f"MTP head, {weights.builder}", mapped_bytes=0
    )
