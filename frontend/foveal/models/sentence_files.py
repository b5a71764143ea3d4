"""Read from sentence-transformers' files how a checkpoint embeds or reranks."""

from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from foveal.errors import quoted
from foveal_shared.sampling import Pooling

T = TypeVar("T")

MODULES = "modules.json"
NESTED_FILES = ("[0-9]_*/config.json", "additional_chat_templates/*.jinja")

_OLD_MODES = {"pooling_mode_lasttoken": "lasttoken", "pooling_mode_mean_tokens": "mean"}
_SCOPES = {"image": "images_kwargs", "video": "videos_kwargs"}
_OF_BATCHES = {"padding", "padding_side", "truncation", "max_length", "restore_suffix", "return_tensors"}


class PoolingTask(Struct, frozen=True, kw_only=True):
    """The defaults are vLLM's, for a checkpoint without such files."""

    pooling: Pooling = Pooling()  # with tokens for a reranker: the one for yes, and perhaps that for no
    activates: bool = True  # a vector gets the length 1, and a score passes a sigmoid
    prompts: dict[str, str] = {}
    default_prompt: str = ""
    dimensions: int | None = None
    most_tokens: int | None = None
    takes_chats: bool = True  # if not, a chat counts as the parts of its messages, with no system message
    uses_template: bool = False  # for plain text too
    template: str | None = None  # in place of the checkpoint's usual one
    add_generation_prompt: bool = False
    variables: dict[str, Any] = {}  # for the template
    media_options: dict[str, Any] = {}  # as `mm_processor_kwargs`

    @property
    def reranks(self) -> bool:
        return bool(self.pooling.tokens)


class _Module(Struct):
    type: str
    path: str = ""


class _Transformer(Struct):
    max_seq_length: int | None = None
    do_lower_case: bool = False
    modality_config: dict[str, Any] = {}
    processing_kwargs: dict[str, dict[str, Any]] = {}


class _Model(Struct):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    activation_fn: str | None = None
    truncate_dim: int | None = None


class _LogitScore(Struct):
    true_token_id: int
    false_token_id: int | None = None


def read_task(folder: Path, has_two_towers: bool) -> PoolingTask:
    """Raises `ValueError` for what cannot be read or is not supported, and names it."""
    modules = _read(folder / MODULES, list[_Module])
    kinds = [module.type.rpartition(".")[2] for module in modules]
    paths = {kind: folder / module.path / "config.json" for kind, module in zip(kinds, modules, strict=True)}
    model = _read(folder / "config_sentence_transformers.json", _Model, _Model())
    pooling, activates = Pooling(), "Normalize" in kinds
    match [kind for kind in kinds if kind != "Normalize"]:
        case ["Transformer" | "CLIPModel"] if has_two_towers:
            pass
        case ["Transformer", "Pooling"] if not has_two_towers:
            pooling = _pooling(_read(paths["Pooling"], dict[str, Any]))
        case ["Transformer", "LogitScore"] if not has_two_towers:
            score = _read(paths["LogitScore"], _LogitScore)
            tokens = score.true_token_id, score.false_token_id
            pooling, activates = Pooling(tokens=tuple(t for t in tokens if t is not None)), _is_sigmoid(model)
        case _:
            wanted = "a Transformer with Pooling and Normalize, or with LogitScore"
            raise ValueError(
                f"{MODULES} has the modules {quoted(kinds, 200)}, but only {wanted} is supported"
            )
    first = _read(folder / "sentence_bert_config.json", _Transformer, _Transformer())
    if first.do_lower_case:
        raise ValueError("sentence_bert_config.json sets do_lower_case, which is not supported")
    processing = first.processing_kwargs
    for scope in processing.keys() - {"chat_template", *_SCOPES}:
        for name in processing[scope].keys() - _OF_BATCHES:
            raise ValueError(
                f"sentence_bert_config.json sets processing_kwargs.{scope}.{name}, which is not supported"
            )
    variables = {k: v for k, v in processing.get("chat_template", {}).items() if k not in _OF_BATCHES}
    prompts = {name: prompt or "" for name, prompt in model.prompts.items()}
    return PoolingTask(
        pooling=pooling,
        activates=activates,
        prompts=prompts,
        default_prompt=prompts.get(model.default_prompt_name or "", ""),
        dimensions=model.truncate_dim,
        most_tokens=processing.get("text", {}).get("max_length") or first.max_seq_length,
        takes_chats=not has_two_towers,
        uses_template=not has_two_towers and "message" in first.modality_config,
        template=_template(folder, variables.pop("chat_template", None)),
        add_generation_prompt=bool(variables.pop("add_generation_prompt", False)),
        variables=variables,
        media_options={_SCOPES[name]: processing[name] for name in processing.keys() & _SCOPES},
    )


def _pooling(config: dict[str, Any]) -> Pooling:
    old = [_OLD_MODES.get(key, key) for key, on in config.items() if key.startswith("pooling_mode_") and on]
    match config.get("pooling_mode") or old or "mean":
        case "lasttoken" | ["lasttoken"]:
            return Pooling("last")
        case "mean" | ["mean"] if config.get("include_prompt", True):
            return Pooling("mean")
        case "mean" | ["mean"]:
            raise ValueError("its Pooling sets include_prompt to false, which is not supported for a mean")
        case other:
            raise ValueError(
                f"its Pooling has the mode {quoted(other)}, but only lasttoken and mean are supported"
            )


def _is_sigmoid(model: _Model) -> bool:
    if (name := (model.activation_fn or "Sigmoid").rpartition(".")[2]) not in ("Sigmoid", "Identity"):
        raise ValueError(f"its activation_fn is {quoted(name)}, but only Sigmoid and Identity are supported")
    return name == "Sigmoid"


def _template(folder: Path, given: object) -> str | None:
    """It is the name of one of the checkpoint's templates, or a template's text."""
    if given in (None, "default"):
        return None
    if "{" in str(given):
        return str(given)
    files = {file.stem: file for file in folder.glob(NESTED_FILES[1])}
    if str(given) not in files:
        raise ValueError(f"it names the chat template {quoted(given)}, which additional_chat_templates lacks")
    return files[str(given)].read_text("utf-8-sig")


def _read(file: Path, kind: type[T], default: T | None = None) -> T:
    if default is not None and not file.exists():
        return default
    try:
        return msgspec.json.decode(file.read_text("utf-8-sig"), type=kind)
    except (OSError, ValueError) as error:
        raise ValueError(f"{file.name} cannot be read: {error}") from error
