"""Read the settings of a live conversation, and the items that a client adds to it."""

from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from msgspec import Meta
from msgspec.structs import replace

from foveal.errors import RequestError, bad_request, quoted
from foveal.inputs.conversation import Conversation, Message
from foveal.inputs.prompt import Prompt
from foveal.media.options import NOISE_KEY
from foveal.pipeline.pipeline import Pipeline
from foveal.server.openai.responses.request import ItemReader
from foveal.server.reading.fields import Fields, Reader, Unsupported
from foveal.server.reading.parts import PartReader, PromptFields
from foveal.server.reading.sampling_fields import ONE_PLAIN_CHOICE, SamplingFields
from foveal.server.reading.tools import FlatTool, read_openai_tools
from foveal.server.writing import Json
from foveal_shared.sampling import SamplingError, SamplingParams, check_sampling

_USUAL_FRAMES = 32
_PART_TYPES = ("input_text", "input_image", "output_text", "text")
_ITEM_TYPES = ("message", "function_call", "function_call_output")


class _AnswerFields(SamplingFields, frozen=True, kw_only=True):
    unsupported: ClassVar[Unsupported] = ONE_PLAIN_CHOICE | {"prompt": (), "truncation": ("auto",)}
    ignored = frozenset({"audio", "include", "tracing"})  # none of them changes a text

    type: Literal["realtime"] = "realtime"
    model: str | None = None
    output_modalities: tuple[Literal["text", "audio"], ...] = ("text",)
    max_output_tokens: int | Literal["inf"] = "inf"
    max_frames: Annotated[int, Meta(ge=1)] | None = None
    drop_unchanged_frames: bool = False


class _ChatFields(PromptFields, frozen=True, kw_only=True):
    instructions: str | None = None
    tools: tuple[FlatTool, ...] = ()
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning: dict[str, Any] | None = None


class _Reasoning(Fields, frozen=True):
    effort: str | None = None


class Settings(NamedTuple):
    given: Json
    model: str | None
    params: SamplingParams
    opening: Prompt  # with the instructions and the tools, and no item
    media: PromptFields
    max_frames: int
    drops_unchanged: bool

    def prompt(self, messages: list[Message]) -> Prompt:
        chat = self.opening.content
        assert isinstance(chat, Conversation)
        system = [message for message in chat.messages if message.parts]
        return replace(self.opening, content=replace(chat, messages=(*system, *messages)))

    def describe(self) -> Json:
        defaults = {"type": "realtime", "output_modalities": ["text"], "max_output_tokens": "inf"}
        stated = {"max_frames": self.max_frames, "mm_processor_kwargs": self.media.mm_processor_kwargs or {}}
        return defaults | {name: value for name, value in self.given.items() if value is not None} | stated


def read_settings(reader: Reader, pipeline: Pipeline, given: Json, path: str) -> Settings:
    """`given` has the fields of every update so far. Errors name them under `path`."""
    try:
        return _read_settings(reader, pipeline, given)
    except SamplingError as error:
        name = "max_output_tokens" if error.field == "max_tokens" else error.field
        raise bad_request(f"{path}.{name}", error.problem) from error
    except RequestError as error:
        if error.param and str(error).startswith(error.param):
            raise RequestError(f"{path}.{error}", f"{path}.{error.param}", error.status) from error
        raise


def _read_settings(reader: Reader, pipeline: Pipeline, given: Json) -> Settings:
    answer, chat = reader.read_both(_AnswerFields, _ChatFields, given)
    if "audio" in answer.output_modalities:
        raise bad_request("output_modalities", 'has audio, but this server answers in text; send ["text"]')
    limit = answer.max_tokens if answer.max_output_tokens == "inf" else answer.max_output_tokens
    params = answer.sampling(reader, pipeline.checkpoint.sampling, max_tokens=limit)
    check_sampling(params, pipeline.backend.vocab_size)
    most_images = pipeline.item_limits.of("image")
    if answer.max_frames and answer.max_frames > most_images:
        problem = f"is {answer.max_frames}, above the limit of {most_images} images (--limit-mm-per-prompt)"
        raise bad_request("max_frames", problem)
    media = replace(chat, mm_processor_kwargs=_with_noise_tolerance(pipeline, chat.mm_processor_kwargs))
    PartReader(reader, pipeline.options, media, "")  # it checks the options
    tools = read_openai_tools(reader, chat.tools, chat.tool_choice, chat.parallel_tool_calls, nested=False)
    system = Message("system", (chat.instructions,) if chat.instructions else ())
    effort = reader.read(_Reasoning, chat.reasoning or {}, "reasoning").effort
    opening = chat.prompt(Conversation((system,), tools=tools), "conversation", effort)
    max_frames = answer.max_frames or min(_USUAL_FRAMES, most_images)
    return Settings(given, answer.model, params, opening, media, max_frames, answer.drop_unchanged_frames)


def _with_noise_tolerance(pipeline: Pipeline, kwargs: object) -> object:
    """Turn it on, unless the client or the server has set it, or no picture is resized here."""
    family, stated = pipeline.checkpoint.family, {} if kwargs is None else kwargs
    if not (family and "image" in family.planners and pipeline.backend.takes_resized_images):
        return kwargs
    if not isinstance(stated, dict) or NOISE_KEY in pipeline.options.stated_by_server("image"):
        return kwargs
    return stated if stated.get(NOISE_KEY) is not None else stated | {NOISE_KEY: True}


def read_item(
    reader: Reader, pipeline: Pipeline, settings: Settings, item: object, path: str
) -> tuple[Message, Json]:
    """Return an item's message, and what the client is shown of it. An item has the shape of a response's."""
    if not isinstance(item, dict):
        raise bad_request(path, "must be a JSON object")
    if (kind := item.get("type") or "message") not in _ITEM_TYPES:
        raise bad_request(f"{path}.type", f"is {quoted(kind)}, but must be {', '.join(_ITEM_TYPES)}")
    item = {name: value for name, value in item.items() if name != "object"} | {"type": kind}
    listed = item.get("content") if kind == "message" else item.get("output")
    parts = listed if isinstance(listed, list) else []
    for index, part in enumerate(parts):
        if (part_type := part.get("type") if isinstance(part, dict) else None) not in _PART_TYPES:
            place = f"{path}.{'content' if kind == 'message' else 'output'}[{index}].type"
            raise bad_request(place, f"is {quoted(part_type)}, but must be {', '.join(_PART_TYPES)}")
    items = ItemReader(reader, PartReader(reader, pipeline.options, settings.media, ", ".join(_PART_TYPES)))
    items.read_one(item, path)
    if parts:
        shown = [{name: part[name] for name in ("type", "text", "detail") if name in part} for part in parts]
        item["content" if kind == "message" else "output"] = shown
    return items.messages[0], item | {"object": "realtime.item"}
