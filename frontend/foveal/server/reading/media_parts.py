"""The shapes of a message's media parts: OpenAI's and vLLM's, and those of transformers and Qwen."""

import os
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import msgspec

from foveal.errors import bad_request, quoted
from foveal.media.content import Clip
from foveal.media.item import Kind
from foveal.media.sources.data_urls import MAX_FRAMES, Base64
from foveal.media.sources.objects import Samples, is_array
from foveal.media.sources.reader import Frames, scheme_of
from foveal.server.reading.fields import Fields, Reader, Unsupported, read_as

_BUDGET = "The media budget: max_pixels, fps, num_frames, or a key of the model's processor, such as size."
ProcessorOptions = Annotated[Any, msgspec.Meta(description=_BUDGET, extra_json_schema={"type": "object"})]

# A part's type, and the field that holds its content.
_URL_FIELDS: dict[str, tuple[Kind, str]] = {
    "image_url": ("image", "image_url"),
    "input_image": ("image", "image_url"),
    "image_pil": ("image", "image_pil"),  # from Python
    "video_url": ("video", "video_url"),
    "audio_url": ("audio", "audio_url"),
    "input_audio": ("audio", "input_audio"),
}
# The options that Qwen's tools read beside a part's content, with their names here.
_OPTIONS = {
    name: name for name in ("max_pixels", "min_pixels", "fps", "num_frames", "min_frames", "max_frames")
}
_OPTIONS |= {"nframes": "num_frames", "sample_fps": "fps", "video_start": "start", "video_end": "end"}
_HINTS = frozenset({"cache_control", "prompt_cache_breakpoint"})
USUAL_RATE = 16_000  # of samples that come without one


class Given(NamedTuple):
    """What a part holds. `source` is `None` if it has no content."""

    kind: Kind
    source: object
    param: str
    required: str  # the field that lacks the content, in that case
    options: list[tuple[str, object, str]]  # each one's name, value and path


class MediaExtensions(Fields, frozen=True):
    """The fields that Foveal adds to a media part, in every protocol."""

    uuid: Any = None
    mm_processor_kwargs: ProcessorOptions = None


class _Url(Fields, frozen=True):
    ignored = frozenset({"format"})  # LiteLLM's; the format is read from the data

    url: str | None = None
    detail: Any = None


class _InlineSound(Fields, frozen=True):
    ignored = frozenset({"format"})

    data: str | None = None


_Source = str | Annotated[dict[str, Any], read_as(_Url)] | None


class UrlPart(MediaExtensions, frozen=True):
    unsupported: ClassVar[Unsupported] = {"file_id": ()}
    ignored = _HINTS

    type: Literal["image_url", "input_image", "image_pil", "video_url", "audio_url", "input_audio"] | None = (
        None
    )
    image_url: _Source = None
    video_url: _Source = None
    audio_url: _Source = None
    input_audio: Annotated[dict[str, Any], read_as(_InlineSound)] | None = None
    image_pil: Any = None
    detail: Any = None

    def given(self, reader: Reader, part_type: str, path: str) -> Given:
        kind, field = _URL_FIELDS[part_type]
        source, param = getattr(self, field), f"{path}.{field}"
        options, required = [("detail", self.detail, f"{path}.detail")], param
        for other in {name for _, name in _URL_FIELDS.values()} - {field}:
            if getattr(self, other) is not None:
                raise bad_request(
                    f"{path}.{other}", f"does not belong in this part, whose type takes {field}"
                )
        if field == "input_audio" and source is not None:
            data, required = reader.read(_InlineSound, source, param).data, f"{param}.data"
            source = data if not data or scheme_of(data) == "data" else Base64(data)
        elif isinstance(source, dict):
            url = reader.read(_Url, source, param)
            options.append(("detail", url.detail, f"{param}.detail"))
            source, required = url.url, f"{param}.url"
        return Given(
            kind, None if isinstance(source, str) and not source else source, param, required, options
        )


class _File(Fields, frozen=True):
    ignored = frozenset({"filename", "format"})

    file_data: Any = None
    file_url: str | None = None
    file_id: str | None = None
    detail: Any = None

    def content(self, path: str) -> object:
        if self.file_id and not scheme_of(self.file_id):  # LiteLLM puts a URL there
            raise bad_request(
                f"{path}.file_id", "is not supported, since no file is stored here; send file_data"
            )
        data, url = self.file_data, self.file_url or self.file_id
        if not isinstance(data, str | bytes | os.PathLike | None):
            raise bad_request(f"{path}.file_data", f"must be base64 or a data URL, but is {quoted(data)}")
        if data and url:
            raise bad_request(f"{path}.file_data", "cannot be given together with a URL")
        return (
            Base64(data) if data and isinstance(data, str) and not scheme_of(data) else _located(data or url)
        )


class FilePart(_File, frozen=True):
    """A chat has the file's fields under `file`, and a response has them beside `type`."""

    ignored = _File.ignored | _HINTS

    type: Literal["file", "input_file"] | None = None
    file: Annotated[dict[str, Any], read_as(_File)] | None = None
    uuid: Any = None
    mm_processor_kwargs: ProcessorOptions = None

    def given(self, reader: Reader, part_type: str, path: str) -> Given:
        param = f"{path}.file" if part_type == "file" else f"{path}.file_{'url' if self.file_url else 'data'}"
        file, place = (self, path) if self.file is None else (reader.read(_File, self.file, param), param)
        options = [("detail", self.detail, f"{path}.detail"), ("detail", file.detail, f"{place}.detail")]
        return Given("document", file.content(place), param, f"{place}.file_data", options)


class PlainPart(MediaExtensions, frozen=True):
    """As transformers and Qwen's tools write a part. The content is in a field named like the type."""

    unsupported: ClassVar[Unsupported] = dict.fromkeys(
        ["resized_height", "resized_width", "total_pixels"], ()
    )

    type: Literal["image", "video", "audio"] | None = None
    image: Any = None
    video: Any = None
    audio: Any = None
    url: str | None = None
    path: Any = None
    base64: str | None = None
    max_pixels: Any = None
    min_pixels: Any = None
    fps: Any = None
    sample_fps: Any = None
    num_frames: Any = None
    nframes: Any = None
    min_frames: Any = None
    max_frames: Any = None
    video_start: Any = None
    video_end: Any = None

    def given(self, reader: Reader, part_type: str, path: str) -> Given:
        kind = _PLAIN_KINDS[part_type]
        fields = [
            name for name in (*_PLAIN_KINDS, "url", "path", "base64") if getattr(self, name) is not None
        ]
        for other in (name for name in fields if name != fields[0] or name in _PLAIN_KINDS.keys() - {kind}):
            raise bad_request(f"{path}.{other}", f"does not belong in this part, which takes one {kind}")
        field = next(iter(fields), kind)
        content, param = getattr(self, field), f"{path}.{field}"
        options = [(name, getattr(self, given), f"{path}.{given}") for given, name in _OPTIONS.items()]
        source = _plain_source(kind, content, param)
        if field == "base64" and not scheme_of(content):
            source = Base64(content)
        return Given(kind, source, param, param, options)


_PLAIN_KINDS: dict[str, Kind] = {"image": "image", "video": "video", "audio": "audio"}
SHAPES: dict[str, type[UrlPart | FilePart | PlainPart]] = {
    **dict.fromkeys(_URL_FIELDS, UrlPart),
    **dict.fromkeys(["file", "input_file"], FilePart),
    **dict.fromkeys(_PLAIN_KINDS, PlainPart),
}


def _plain_source(kind: Kind, content: Any, param: str) -> object:
    if isinstance(content, int | float | dict) or (isinstance(content, list) and kind != "video"):
        raise bad_request(param, f"must be a URL, but is {quoted(content)}")
    if kind == "audio" and is_array(content):
        return Samples(content, USUAL_RATE)
    if kind != "video" or not (isinstance(content, list | tuple) or getattr(content, "ndim", 0) == 4):
        return _located(content)
    if not 0 < len(content) <= MAX_FRAMES:
        raise bad_request(param, f"has {len(content)} frames, but must have from 1 to {MAX_FRAMES}")
    frames = content if is_array(content) else [_located(frame) for frame in content]
    return Frames(frames, Clip(frames=len(frames), sampled=True))


def _located(content: object) -> object:
    """Turn content into a source. A path object may name any file, but a string is untrusted: a URL."""
    if isinstance(content, os.PathLike):
        return Path(os.fsdecode(content)).expanduser()
    if isinstance(content, str) and content.startswith("/") and os.path.splitext(content[-16:])[1]:
        return Path(content).as_uri()  # so --allowed-local-media-path applies
    return None if isinstance(content, str) and not content else content
