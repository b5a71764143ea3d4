"""Read vLLM's prompt dicts into a `Prompt`."""

import os
from collections.abc import Callable, Mapping
from numbers import Real
from pathlib import Path
from typing import Annotated, Any, ClassVar

from msgspec import Meta

from foveal.errors import bad_request, quoted
from foveal.inputs.prompt import Prompt, Raw
from foveal.llm.arguments import plain
from foveal.media.content import Clip
from foveal.media.item import MAX_SECONDS, Kind, MediaPart, check_uuid, modality_of
from foveal.media.resolver import OptionResolver
from foveal.media.sources.objects import Samples, is_array, is_image
from foveal.media.sources.reader import Frames, scheme_of
from foveal.server.reading.fields import Fields, Reader, Unsupported
from foveal.server.reading.media_parts import USUAL_RATE

_FILES = (str, os.PathLike, bytes, bytearray, memoryview)
_LEAST_RATE, _MOST_RATE = 1000, 768_000


class _Prompt(Fields, frozen=True):
    unsupported: ClassVar[Unsupported] = {"prompt_embeds": (), "encoder_prompt": ()}

    prompt: str | None = None
    prompt_token_ids: list[int] | None = None
    multi_modal_data: dict[str, Any] | None = None
    multi_modal_uuids: dict[str, Any] | None = None
    mm_processor_kwargs: Any = None
    cache_salt: str | None = None


class _VideoMetadata(Fields, frozen=True):
    """transformers' and vLLM's description of the clip that some frames come from."""

    ignored = frozenset({"height", "width", "video_backend"})

    fps: Annotated[float, Meta(ge=0.001, le=10_000)] | None = None
    duration: Annotated[float, Meta(ge=0, le=MAX_SECONDS)] | None = None
    total_num_frames: Annotated[int, Meta(ge=1, le=2**31)] | None = None
    frames_indices: tuple[Annotated[int, Meta(ge=0, le=2**31)], ...] | None = None
    do_sample_frames: bool | None = None


def is_one_prompt(value: object) -> bool:
    """Tell one prompt from a collection of prompts."""
    is_ids = isinstance(value, list | tuple) and bool(value) and all(type(entry) is int for entry in value)
    return is_ids or isinstance(value, str | bytes | Mapping) or not hasattr(value, "__iter__")


def read_prompt(reader: Reader, options: OptionResolver, value: object, param: str) -> Prompt:
    if not isinstance(value, str | list | tuple | Mapping):
        raise bad_request(param, f"must be a string, a list of token ids or a dict, but is {quoted(value)}")
    if not isinstance(value, Mapping):
        value = {"prompt" if isinstance(value, str) else "prompt_token_ids": value}
    given = reader.read(_Prompt, {**value, "prompt_token_ids": plain(value.get("prompt_token_ids"))}, param)
    content = given.prompt if given.prompt_token_ids is None else given.prompt_token_ids
    if content is None:
        raise bad_request(param, "needs a prompt or prompt_token_ids")
    levels = options.read(given.mm_processor_kwargs, f"{param}.mm_processor_kwargs", reader.unknown)
    data, uuids = given.multi_modal_data or {}, given.multi_modal_uuids or {}
    for name in uuids.keys() - data.keys():
        raise bad_request(f"{param}.multi_modal_uuids.{name}", f"has no {quoted(name)} in multi_modal_data")
    parts = []
    for name, entry in data.items():
        path = f"{param}.multi_modal_data.{name}"
        kind = next((known for known in _READERS if known == name), None)
        if kind is None:
            raise bad_request(path, f"is not a modality that can be read; give {', '.join(_READERS)}")
        for index, (item, uuid) in enumerate(_pair(kind, entry, uuids.get(name), param)):
            place = f"{path}[{index}]"
            if item is None and uuid is None:
                raise bad_request(place, "is None and has no uuid; give one or the other")
            source, modality = _READERS[kind](reader, item, place), modality_of(kind)
            part = MediaPart(modality, source, place, None, uuid, is_document=kind == "document")
            parts.append(options.settle(part, levels))
    return Prompt(Raw(content, tuple(parts)), param, add_special_tokens=True, cache_salt=given.cache_salt)


def _pair(kind: Kind, data: Any, uuids: object, param: str) -> list[tuple[object, str | None]]:
    """Pair each item with its uuid. If either list is `None`, all its entries are taken as `None`."""
    path = f"{param}.multi_modal_uuids.{kind}"
    names = list(uuids) if isinstance(uuids, list | tuple) else [uuids]
    items = [None] * len(names) if data is None else _items(kind, data)
    names = [None] * len(items) if uuids is None else names
    if len(names) != len(items):
        raise bad_request(path, f"has {len(names)} entries, but multi_modal_data has {len(items)} {kind}s")
    return [(items[index], check_uuid(name, f"{path}[{index}]")) for index, name in enumerate(names)]


def _items(kind: Kind, data: Any) -> list[object]:
    if kind == "audio":
        is_one = not isinstance(data, list | tuple) or _has_rate(data) or (data and isinstance(data[0], Real))
        return [data] if is_one else list(data)
    if is_array(data):
        return list(data) if data.ndim == (5 if kind == "video" else 4) else [data]
    if not isinstance(data, list | tuple):
        return [data]
    is_one_clip = kind == "video" and (_has_metadata(data) or any(map(is_image, data)))
    return [data] if is_one_clip else list(data)


def _has_metadata(clip: object) -> bool:
    return isinstance(clip, tuple) and len(clip) == 2 and isinstance(clip[1], Mapping)


def _has_rate(sound: object) -> bool:
    return isinstance(sound, tuple | list) and [isinstance(part, Real) for part in sound[:3]] == [False, True]


def _source(item: object) -> object:
    """Take a string that is not a URL as a path. Any path is allowed, since the caller could open it too."""
    if isinstance(item, str | os.PathLike) and scheme_of(item) is None:
        return Path(os.path.expanduser(os.fsdecode(item)))
    return item


def _clip(reader: Reader, item: Any, param: str) -> object:
    frames, described = item if _has_metadata(item) else (item, {})
    if isinstance(frames, list | tuple):
        frames = [_source(frame) for frame in frames]
    elif not (is_array(frames) and frames.ndim == 4):
        if described or not (frames is None or isinstance(frames, _FILES)):
            raise bad_request(
                param, "must be a list of frames, a 4-D array or tensor, bytes, a path or a URL"
            )
        return _source(frames)
    if not len(frames):
        raise bad_request(param, "has no frames")
    meta = reader.read(_VideoMetadata, {name: plain(described[name]) for name in described}, f"{param}[1]")
    positions = meta.frames_indices
    if positions is not None and len(positions) != len(frames):
        raise bad_request(
            f"{param}[1].frames_indices", f"has {len(positions)} entries for {len(frames)} frames"
        )
    # Frames with a rate and no positions are a whole clip, to be sampled as a file is.
    whole = meta.fps is not None and positions is None
    sampled = not (whole if meta.do_sample_frames is None else meta.do_sample_frames)
    total = meta.total_num_frames or (max(positions) + 1 if positions else len(frames))
    duration = meta.duration or (total / meta.fps if meta.fps else None)
    clip = Clip(
        frames=len(frames),
        rate=meta.fps,
        sampled=sampled,
        positions=positions,
        duration=duration,
        total=total,
    )
    return Frames(frames, clip)


def _sound(reader: Reader, item: Any, param: str) -> object:
    if item is None or isinstance(item, _FILES):
        return _source(item)
    values, rate = item if _has_rate(item) else (item, USUAL_RATE)
    if not (_LEAST_RATE <= rate <= _MOST_RATE and rate % 1 == 0):
        raise bad_request(
            f"{param}[1]", f"must be a rate from {_LEAST_RATE} to {_MOST_RATE} Hz, but is {quoted(rate)}"
        )
    return Samples(values, int(rate))


_READERS: dict[Kind, Callable[[Reader, Any, str], object]] = {
    "image": lambda reader, item, param: _source(item),
    "video": _clip,
    "audio": _sound,
    "document": lambda reader, item, param: _source(item),
}
