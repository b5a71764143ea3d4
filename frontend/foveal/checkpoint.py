"""What the frontend reads from a model's folder: all but the weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from foveal.download import read_model_type
from foveal.errors import StartError
from foveal.families import FAMILIES
from foveal.families.base import Family
from foveal.template import ChatTemplate
from foveal.tokenizer import Tokenizer
from foveal_shared.sampling import SamplingParams

_SAMPLING_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class Checkpoint:
    tokenizer: Tokenizer
    template: ChatTemplate | None
    video_template: ChatTemplate | None  # takes its place in a chat that has a clip
    family: Family | None  # None for a model that reads only text
    eos_tokens: tuple[int, ...]
    sampling: SamplingParams  # the defaults


def load_checkpoint(folder: Path) -> Checkpoint:
    """transformers reads the files, so every layout and default is understood as it understands them."""
    # Imported late: this takes seconds, and the engine and the media workers start meanwhile.
    from transformers import AutoConfig, AutoProcessor, AutoTokenizer, GenerationConfig

    make_family = FAMILIES[read_model_type(folder)]
    loader: Any = AutoProcessor if make_family else AutoTokenizer
    try:
        processor = loader.from_pretrained(folder, trust_remote_code=False)
        if (folder / "generation_config.json").exists():
            generation = GenerationConfig.from_pretrained(folder)
        else:
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            generation = GenerationConfig.from_model_config(config)
        loaded = processor.tokenizer if make_family else processor
        tokenizer = Tokenizer(
            loaded.backend_tokenizer, make_family.placeholders.values() if make_family else ()
        )
        family = make_family(processor, tokenizer) if make_family else None
    except Exception as error:  # transformers raises many kinds for a missing or damaged file
        raise StartError(f"cannot load the tokenizer or the processor in {folder}: {error}") from error

    source = processor.chat_template or loaded.chat_template
    if isinstance(source, dict):
        source = source.get("default")
    for_video = (family and family.video_template) or source
    eos: Any = generation.eos_token_id
    eos_tokens = {*(eos if isinstance(eos, list) else [eos]), loaded.eos_token_id} - {None}
    stated = generation.to_diff_dict()
    return Checkpoint(
        tokenizer=tokenizer,
        template=ChatTemplate(source, loaded.special_tokens_map) if source else None,
        video_template=ChatTemplate(for_video, loaded.special_tokens_map) if for_video else None,
        family=family,
        eos_tokens=tuple(sorted(eos_tokens)),
        sampling=SamplingParams(
            **{key: stated[key] for key in _SAMPLING_DEFAULTS if stated.get(key) is not None}
        ),
    )
