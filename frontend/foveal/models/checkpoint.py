"""Load everything in a model's folder except the weights: tokenizer, chat template and processor settings."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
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
from foveal.inputs.pairs import PairTemplate
from foveal.inputs.prompt import Prompt
from foveal.inputs.template import ChatTemplate
from foveal.inputs.tokenizer import Tokenizer
from foveal.media.item import Modality
from foveal.media.transforms import resize
from foveal.media.transforms.processor import ModelSource
from foveal.models import siglip_tokenizer
from foveal.models.families.base import Family, Settings
from foveal.models.families.detect import choose_family
from foveal.models.hub import CODE_FILES, SMALL_FILES
from foveal.models.sentence_files import MODULES, PoolingTask, read_task
from foveal_shared.config import Runner
from foveal_shared.disk_cache import cached_by_files
from foveal_shared.sampling import Pooling, SamplingParams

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
    task: PoolingTask | None = None  # for a model that gives vectors or scores, and no text
    pair_template: PairTemplate | None = None  # a reranker's

    def markup(self, prompt: Prompt, text: str) -> Markup:
        """The tags to parse in the answer to a prompt, which was rendered as `text`."""
        if self.task or not (self.template and isinstance(prompt.content, Conversation)):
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
    siglip: tuple[bytes, bool] | None  # its SentencePiece model, and whether it lowers a text


def load_checkpoint(
    folder: Path,
    trust_remote_code: bool = False,
    chat_template: str | None = None,
    remote: bool = False,
    runner: Runner = "auto",
) -> Checkpoint:
    """Load a checkpoint. `chat_template` replaces its template. For `remote` workers, any decoder will do."""
    make_family = choose_family(ModelSource(str(folder), trust_remote_code), remote)
    uses_code = make_family.uses_remote_code if make_family else remote
    source = ModelSource(str(folder), trust_remote_code and uses_code)
    transforms = Path(resize.__file__).parent.glob("*.py")
    code = [
        Path(__file__),
        Path(siglip_tokenizer.__file__),
        *Path(__file__).parent.glob("families/*.py"),
        *transforms,
    ]
    patterns = (*SMALL_FILES, CODE_FILES) if source.trust_remote_code else SMALL_FILES
    try:
        files = sorted(code) + sorted(file for pattern in patterns for file in folder.glob(pattern))
        contents = cached_by_files(_Contents, files, partial(_read, source, make_family))
        settings = contents.family
        reserved = [*settings.placeholders.values(), *settings.row_tokens] if settings else []
        make = partial(siglip_tokenizer.SiglipTokenizer, *contents.siglip) if contents.siglip else Tokenizer
        tokenizer = make(
            tokenizers.Tokenizer.from_str(contents.tokenizer),
            reserved,
            partial(_is_marker, contents, make_family),
            TAGS,
        )
        family = make_family(settings, tokenizer, source) if make_family and settings else None
    except Exception as error:  # transformers raises many kinds for a missing or damaged file
        raise StartError(f"cannot load the tokenizer or the processor in {folder}: {error}") from error

    task = _task(folder, runner, has_two_towers=bool(family and family.has_two_towers))
    custom = _template_source(chat_template) if chat_template is not None else task.template if task else None
    pairs = None
    if task and task.takes_chats:
        items = _written_items(contents)
        pairs = PairTemplate(custom or contents.template or "", contents.special_tokens, items)
        task = _with_pairs(task, pairs, tokenizer, is_stated=(folder / MODULES).exists())
    if custom is None or (task and task.reranks):
        texts = contents.template, (settings and settings.video_template) or contents.template
        usual, for_video = (ChatTemplate(text, contents.special_tokens) if text else None for text in texts)
    else:
        usual = for_video = _custom_template(custom, chat_template or custom, contents.special_tokens)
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
        task=task,
        pair_template=pairs if task and task.reranks else None,
    )


def _task(folder: Path, runner: Runner, has_two_towers: bool) -> PoolingTask | None:
    if runner == "generate" and has_two_towers:
        raise StartError("--runner generate needs a decoder, and this model only gives vectors")
    if runner == "generate" or not (folder / MODULES).exists():
        return PoolingTask(takes_chats=not has_two_towers) if runner == "pooling" or has_two_towers else None
    try:
        return read_task(folder, has_two_towers)
    except ValueError as error:
        raise StartError(
            f"{folder} cannot embed or rerank as sentence-transformers would: {error}"
        ) from error


def _with_pairs(task: PoolingTask, pairs: PairTemplate, tokenizer: Tokenizer, is_stated: bool) -> PoolingTask:
    """Without sentence-transformers' files, a template for pairs makes a reranker that answers yes or no."""
    if task.reranks and not pairs.prints_pairs:
        raise StartError(
            "this reranker's template prints no query and document; give one with --chat-template"
        )
    if is_stated or not pairs.is_only_for_pairs:
        return task
    if len(tokens := [token for word in ("yes", "no") for token in tokenizer.encode(word)]) != 2:
        raise StartError("a reranker's template needs a tokenizer in which yes and no are one token each")
    return replace(task, pooling=Pooling(tokens=tuple(tokens)), add_generation_prompt=True)


def _written_items(contents: _Contents) -> dict[Modality, str]:
    """Each placeholder, with what the checkpoint's own template writes around it."""
    template = ChatTemplate(contents.template or "", contents.special_tokens)
    placeholders = contents.family.placeholders if contents.family else {}
    return {kind: text.join(template.markers_around(text, kind)) for kind, text in placeholders.items()}


def _is_marker(contents: _Contents, family: type[Family] | None, token: int, text: str) -> bool:
    """Whether a special token structures the prompt. All of Whisper's do: they name languages and tasks."""
    named = token in contents.eos_tokens or text in contents.special_tokens.values()
    return named or text in (contents.template or "") or bool(family and family.has_cross_attention)


def _template_source(given: str) -> str:
    """Read `--chat-template`: Jinja text, a Jinja file, or a JSON file with a `chat_template` field."""
    with _blamed_on_the_template(given):
        if "{{" in given or "{%" in given:
            return given
        source = Path(given).expanduser().read_text("utf-8-sig")
        return str(json.loads(source)["chat_template"]) if given.endswith(".json") else source


def _custom_template(source: str, given: str, special_tokens: dict[str, Any]) -> ChatTemplate:
    with _blamed_on_the_template(given):
        template = ChatTemplate(source, special_tokens)
        template.check()
    return template


@contextmanager
def _blamed_on_the_template(given: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise StartError(f"--chat-template {quoted(given, 200)} cannot be used: {error}") from error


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
    is_siglip = type(tokenizer).__name__ == "SiglipTokenizer"
    backend = siglip_tokenizer.vocabulary(tokenizer) if is_siglip else tokenizer.backend_tokenizer
    eos: Any = generation.eos_token_id
    stated, text = generation.to_diff_dict(), config.get_text_config()
    return _Contents(
        tokenizer=backend.to_str(),
        template=template.get("default") if isinstance(template, dict) else template,
        special_tokens=tokenizer.special_tokens_map,
        eos_tokens=tuple(
            sorted({*(eos if isinstance(eos, list) else [eos]), tokenizer.eos_token_id} - {None})
        ),
        sampling={key: stated[key] for key in _SAMPLING_DEFAULTS if stated.get(key) is not None},
        family=family.settings_of(processor, config) if family else None,
        info=ModelInfo(config.model_type, text.vocab_size, getattr(text, "max_position_embeddings", None)),
        siglip=(tokenizer.sp_model.serialized_model_proto(), tokenizer.do_lower_case) if is_siglip else None,
    )
