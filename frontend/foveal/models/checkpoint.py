"""Load everything in a model's folder except the weights: tokenizer, chat template and processor settings."""

import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

import tokenizers
from msgspec import Struct
from msgspec.structs import replace

from foveal.errors import StartError, quoted
from foveal.inputs.calls import TAGS
from foveal.inputs.conversation import Conversation
from foveal.inputs.markup import Markup, find_markup
from foveal.inputs.prompt import Prompt
from foveal.inputs.template import ChatTemplate
from foveal.inputs.tokenizer import Tokenizer
from foveal.media.transforms import resize
from foveal.media.transforms.processor import ModelSource
from foveal.models.families.base import Family, Settings
from foveal.models.families.detect import choose_family
from foveal.models.hub import CODE_FILES, SMALL_FILES
from foveal_shared.disk_cache import cached_by_files
from foveal_shared.sampling import SamplingParams

_SAMPLING_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


class ModelInfo(Struct, frozen=True):
    """Facts from the model's configuration, to check that a remote worker serves the same model."""

    model_type: str
    vocab_size: int
    context: int | None


@dataclass(frozen=True)
class Checkpoint:
    tokenizer: Tokenizer
    template: ChatTemplate | None
    video_template: ChatTemplate | None  # replaces `template` in a chat that has a video
    family: Family | None  # None for a model that reads only text
    eos_tokens: tuple[int, ...]
    sampling: SamplingParams  # the defaults
    bos_text: str | None
    info: ModelInfo

    def markup(self, prompt: Prompt, text: str) -> Markup:
        """The tags to parse in the answer to a prompt, which was rendered as `text`."""
        if not (self.template and isinstance(prompt.content, Conversation)):
            return Markup()
        tokens = self.tokenizer.added_tokens
        markup = find_markup(prompt.content, text, self.template, tokens)
        return replace(markup, stops=frozenset(w for w in markup.wrappers if tokens[w] in self.eos_tokens))


class _Contents(Struct, frozen=True):
    """What transformers read from the files. It is cached on disk, so later starts skip transformers."""

    tokenizer: str  # as JSON
    template: str | None
    special_tokens: dict[str, Any]
    eos_tokens: tuple[int, ...]
    sampling: dict[str, Any]
    family: Settings | None
    info: ModelInfo


def load_checkpoint(
    folder: Path, trust_remote_code: bool = False, chat_template: str | None = None, remote: bool = False
) -> Checkpoint:
    """Load a checkpoint. `chat_template` replaces its template. For `remote` workers, any decoder will do."""
    make_family = choose_family(ModelSource(str(folder), trust_remote_code), remote)
    uses_code = make_family.uses_remote_code if make_family else remote
    source = ModelSource(str(folder), trust_remote_code and uses_code)
    transforms = Path(resize.__file__).parent.glob("*.py")
    code = [Path(__file__), *Path(__file__).parent.glob("families/*.py"), *transforms]
    patterns = (*SMALL_FILES, CODE_FILES) if source.trust_remote_code else SMALL_FILES
    try:
        files = sorted(code) + sorted(file for pattern in patterns for file in folder.glob(pattern))
        contents = cached_by_files(_Contents, files, partial(_read, source, make_family))
        settings = contents.family
        reserved = [*settings.placeholders.values(), *settings.row_tokens] if settings else []
        tokenizer = Tokenizer(
            tokenizers.Tokenizer.from_str(contents.tokenizer),
            reserved,
            partial(_is_marker, contents, make_family),
            TAGS,
        )
        family = make_family(settings, tokenizer, source) if make_family and settings else None
    except Exception as error:  # transformers raises many kinds for a missing or damaged file
        raise StartError(f"cannot load the tokenizer or the processor in {folder}: {error}") from error

    if chat_template is None:
        texts = contents.template, (settings and settings.video_template) or contents.template
        usual, for_video = (ChatTemplate(text, contents.special_tokens) if text else None for text in texts)
    else:
        usual = for_video = _custom_template(chat_template, contents.special_tokens)
    stops = filter(tokenizer.added_tokens.__contains__, usual.call_format.stops if usual else ())
    return Checkpoint(
        tokenizer=tokenizer,
        template=usual,
        video_template=for_video,
        family=family,
        eos_tokens=tuple(sorted({*contents.eos_tokens, *(tokenizer.added_tokens[stop] for stop in stops)})),
        sampling=SamplingParams(**contents.sampling),
        bos_text=contents.special_tokens.get("bos_token"),
        info=contents.info,
    )


def _is_marker(contents: _Contents, family: type[Family] | None, token: int, text: str) -> bool:
    """Whether a special token structures the prompt. All of Whisper's do: they name languages and tasks."""
    named = token in contents.eos_tokens or text in contents.special_tokens.values()
    return named or text in (contents.template or "") or bool(family and family.has_cross_attention)


def _custom_template(given: str, special_tokens: dict[str, Any]) -> ChatTemplate:
    """Load `--chat-template`: Jinja text, a Jinja file, or a JSON file with a `chat_template` field."""
    try:
        source = given if "{{" in given or "{%" in given else Path(given).expanduser().read_text("utf-8-sig")
        if source is not given and given.endswith(".json"):
            source = json.loads(source)["chat_template"]
        template = ChatTemplate(source, special_tokens)
        template.check()
    except Exception as error:
        raise StartError(f"--chat-template {quoted(given, 200)} cannot be used: {error}") from error
    return template


def _read(source: ModelSource, family: type[Family] | None) -> _Contents:
    # Imported late: these bring in torch and torchvision, which take seconds.
    from transformers import AutoConfig, AutoProcessor, AutoTokenizer, GenerationConfig

    folder, loader = Path(source.folder), cast(Any, AutoProcessor if family else AutoTokenizer)
    processor = loader.from_pretrained(folder, trust_remote_code=source.trust_remote_code)
    config = AutoConfig.from_pretrained(folder, trust_remote_code=source.trust_remote_code)
    if (folder / "generation_config.json").exists():
        generation = GenerationConfig.from_pretrained(folder)
    else:
        generation = GenerationConfig.from_model_config(config)
    tokenizer = processor.tokenizer if family else processor
    template = processor.chat_template or tokenizer.chat_template
    eos: Any = generation.eos_token_id
    stated, text = generation.to_diff_dict(), config.get_text_config()
    return _Contents(
        tokenizer=tokenizer.backend_tokenizer.to_str(),
        template=template.get("default") if isinstance(template, dict) else template,
        special_tokens=tokenizer.special_tokens_map,
        eos_tokens=tuple(
            sorted({*(eos if isinstance(eos, list) else [eos]), tokenizer.eos_token_id} - {None})
        ),
        sampling={key: stated[key] for key in _SAMPLING_DEFAULTS if stated.get(key) is not None},
        family=family.settings_of(processor, config) if family else None,
        info=ModelInfo(config.model_type, text.vocab_size, getattr(text, "max_position_embeddings", None)),
    )
