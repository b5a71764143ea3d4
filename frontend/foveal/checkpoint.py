"""What the frontend reads from a model's folder: all but the weights."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import tokenizers
from msgspec import Struct

from foveal.download import SMALL_FILES, read_model_type
from foveal.errors import StartError
from foveal.families import FAMILIES
from foveal.families.base import Family
from foveal.media import resize
from foveal.template import ChatTemplate
from foveal.tokenizer import Tokenizer
from foveal_shared.disk_cache import remembered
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


class _Contents(Struct, frozen=True):
    """The files as transformers reads them, with every layout and default understood as it does."""

    tokenizer: str  # as JSON
    template: str | None
    special_tokens: dict[str, Any]
    eos_tokens: tuple[int, ...]
    sampling: dict[str, Any]
    family: dict[str, Any]


def load_checkpoint(folder: Path) -> Checkpoint:
    make_family = FAMILIES[read_model_type(folder)]
    code = [Path(__file__), *Path(__file__).parent.glob("families/*.py"), Path(resize.__file__)]
    try:
        files = [file for pattern in SMALL_FILES for file in folder.glob(pattern)]
        contents = remembered(_Contents, sorted(code) + sorted(files), partial(_read, folder, make_family))
        tokenizer = Tokenizer(
            tokenizers.Tokenizer.from_str(contents.tokenizer),
            make_family.placeholders.values() if make_family else (),
        )
        family = make_family(contents.family, tokenizer) if make_family else None
    except Exception as error:  # transformers raises many kinds for a missing or damaged file
        raise StartError(f"cannot load the tokenizer or the processor in {folder}: {error}") from error

    source = contents.template
    for_video = (family and family.video_template) or source
    return Checkpoint(
        tokenizer=tokenizer,
        template=ChatTemplate(source, contents.special_tokens) if source else None,
        video_template=ChatTemplate(for_video, contents.special_tokens) if for_video else None,
        family=family,
        eos_tokens=contents.eos_tokens,
        sampling=SamplingParams(**contents.sampling),
    )


def _read(folder: Path, family: type[Family] | None) -> _Contents:
    # Imported late: these bring in torch and torchvision, which take seconds.
    from transformers import AutoConfig, AutoProcessor, AutoTokenizer, GenerationConfig

    loader: Any = AutoProcessor if family else AutoTokenizer
    processor = loader.from_pretrained(folder, trust_remote_code=False)
    if (folder / "generation_config.json").exists():
        generation = GenerationConfig.from_pretrained(folder)
    else:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        generation = GenerationConfig.from_model_config(config)
    tokenizer = processor.tokenizer if family else processor
    template = processor.chat_template or tokenizer.chat_template
    eos: Any = generation.eos_token_id
    stated = generation.to_diff_dict()
    return _Contents(
        tokenizer=tokenizer.backend_tokenizer.to_str(),
        template=template.get("default") if isinstance(template, dict) else template,
        special_tokens=tokenizer.special_tokens_map,
        eos_tokens=tuple(
            sorted({*(eos if isinstance(eos, list) else [eos]), tokenizer.eos_token_id} - {None})
        ),
        sampling={key: stated[key] for key in _SAMPLING_DEFAULTS if stated.get(key) is not None},
        family=family.settings_of(processor) if family else {},
    )
