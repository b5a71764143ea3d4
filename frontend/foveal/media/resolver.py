"""Check the processor options that a server, a request and a part give, and merge them for each item."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Protocol, TypeVar

import msgspec
from msgspec.structs import replace

from foveal.errors import RequestError, bad_request, quoted
from foveal.media.documents import Documents
from foveal.media.item import NOUNS, Kind, MediaPart, Modality, modality_of
from foveal.media.noise import USUAL_TOLERANCE
from foveal.media.options import (
    COMMON_KEYS,
    LOW_DETAIL_PIXELS,
    NOISE_KEY,
    SAMPLING_KEYS,
    SOUNDTRACK_KEY,
    Key,
    Stated,
    values_of,
)
from foveal.media.ranges import TimeRange

_SCOPES: dict[str, Modality] = {"images_kwargs": "image", "videos_kwargs": "video", "audio_kwargs": "audio"}
# Each row lists the ways to say one thing. A level that uses one discards the others from weaker levels.
_SPELLINGS = (
    ({"max_pixels"}, {"size.longest_edge"}, {"size.height", "size.width"}),
    ({"max_pixels"}, {"max_patches", "max_soft_tokens", "max_tiles", "max_image_tokens"}),
    ({"min_pixels"}, {"size.shortest_edge"}),
    ({"fps"}, {"num_frames"}),
)
_BUDGETS = set[str]().union(*_SPELLINGS[0])
# vLLM's loaders read these, and they would change the answer.
_UNSUPPORTED_IO = ("image.rgba_background_color", "video.duration", "video.frames_indices")


Level = dict[Kind, dict[str, Stated]]
Options_co = TypeVar("Options_co", covariant=True)


class TakesOptions(Protocol[Options_co]):
    @property
    def keys(self) -> Mapping[str, Key]: ...

    def resolve(self, stated: Mapping[str, Stated]) -> Options_co:
        """Apply the options that callers gave to the model's defaults."""


class OptionResolver:
    """The options that a model knows, by modality, with those that the server was started with."""

    def __init__(
        self,
        modalities: Mapping[Modality, TakesOptions[object]],
        kwargs: object,
        media_io: object,
        checkpoint_kwargs: object = None,
    ) -> None:
        """`checkpoint_kwargs` are the options in an embedder's own files, which the server's override."""
        self.unknown: list[str] = []  # the paths of the server's options that the model does not know
        self._modalities = modalities
        self._kinds: dict[Kind, TakesOptions[object]] = {"document": Documents()}
        self._kinds.update(modalities.items())
        self._keys = {
            kind: {**taker.keys, **COMMON_KEYS.get(kind, {})} for kind, taker in self._kinds.items()
        }
        self._server = [
            *(self.read(checkpoint_kwargs, "processing_kwargs", self.unknown) if checkpoint_kwargs else ()),
            *self.read(kwargs, "mm_processor_kwargs", self.unknown, media_io=media_io),
        ]
        self._defaults: dict[Kind, object] = {}
        for kind, taker in self._kinds.items():
            self.resolve(kind, [], "mm_processor_kwargs")  # to refuse bad options at the start
            with suppress(RequestError):  # a checkpoint's defaults may need the server's options
                self._defaults[kind] = taker.resolve({})

    def read(
        self,
        kwargs: object,
        param: str,
        unknown: list[str],
        only: Modality | None = None,
        media_io: object = None,
    ) -> list[Level]:
        """Read one `mm_processor_kwargs` as two levels, flat then scoped. Unknown keys go to `unknown`."""
        flat: Level = {}
        scoped: Level = {}
        reached = [kind for kind in self._kinds if only in (None, modality_of(kind))]
        self._read_media_io(flat, media_io, param.replace("mm_processor", "media_io"), unknown)
        for name, value in _entries(kwargs, param):
            path = f"{param}.{name}"
            if name == "audio_kwargs" and "audio" not in self._modalities:
                if list(_entries(value, path)):
                    raise bad_request(path, "cannot be honoured: this model takes no sound")
            elif name in _SCOPES:
                kinds = [kind for kind in reached if modality_of(kind) == _SCOPES[name]]
                for inner, stated in _entries(value, path):
                    self._state(scoped, kinds, inner, Stated(stated, f"{path}.{inner}"), unknown)
            else:
                keys = {kind: self._keys[kind].get(name) for kind in reached}
                kinds = [kind for kind, key in keys.items() if not (key and key.scoped_only)]
                self._state(flat, kinds, name, Stated(value, path), unknown)
        return [flat, scoped]

    def stated_by_server(self, modality: Modality) -> dict[str, Stated]:
        return self._merge(modality, [], "mm_processor_kwargs")

    def add_server_level(self, level: Level) -> None:
        """Add options that are stronger than the server's flags, and weaker than any request's."""
        self._server = [*self._server, level]

    def read_beside(
        self, modality: Modality, options: Sequence[tuple[str, object, str]], unknown: list[str]
    ) -> Level:
        """Read the options that stand beside a part's content, each as its name, value and path."""
        level: Level = {}
        for name, value, param in options:
            if value is not None and modality in self._modalities:
                self._state(
                    level, [modality], name, Stated(value, param), [] if name == "detail" else unknown
                )
        return level

    def resolve(self, kind: Kind, levels: Sequence[Level], param: str) -> object:
        """Merge the options of the item at `param`. `levels` run from weakest to strongest."""
        merged = self._merge(kind, levels, param)
        _time_range(merged)  # to refuse an empty range
        return self._kinds[kind].resolve(_for_the_family(kind, merged))

    def settle(self, part: MediaPart, levels: Sequence[Level]) -> MediaPart:
        """Return the part with its merged options."""
        if part.modality == "image":
            part = replace(part, document_options=self.resolve("document", levels, part.param))
        if part.is_document and "image" not in self._modalities:
            return part
        merged, planner = self._merge(part.modality, levels, part.param), self._modalities[part.modality]
        if part.modality == "video" and "audio" in self._modalities:
            is_heard = values_of(merged).get(SOUNDTRACK_KEY, True)
            sound_options = self.resolve("audio", levels, part.param) if is_heard else None
            part = replace(part, sound_options=sound_options)
        options, given = planner.resolve(_for_the_family(part.modality, merged)), values_of(merged)
        tolerance = USUAL_TOLERANCE if (noise := given.get(NOISE_KEY, 0)) is True else float(noise)
        stated = {name: option.param for name, option in merged.items() if name != NOISE_KEY or tolerance}
        if options == self._defaults.get(part.modality):
            stated = {name: path for name, path in stated.items() if name == NOISE_KEY}
        return replace(
            part,
            options=options,
            stated=stated,
            has_budget=not _BUDGETS.isdisjoint(merged) or given.get("do_resize") is False,
            time_range=_time_range(merged),
            noise_tolerance=tolerance,
        )

    def _merge(self, kind: Kind, levels: Sequence[Level], param: str) -> dict[str, Stated]:
        if kind not in self._kinds:
            *others, last = "text", *(NOUNS[known] for known in self._modalities)
            reads = f"{', '.join(others)} and {last}" if others else last
            raise RequestError(f"{param}: this model reads only {reads}", param)
        merged: dict[str, Stated] = {}
        for level in (*self._server, *levels):
            if not (stated := level.get(kind)):
                continue
            for spellings in _SPELLINGS:
                used = [names for names in spellings if not names.isdisjoint(stated)]
                dropped = {name for names in spellings if used and names not in used for name in names}
                merged = {name: value for name, value in merged.items() if name not in dropped}
            merged |= stated
        return merged

    def _read_media_io(self, level: Level, media_io: object, param: str, unknown: list[str]) -> None:
        video: list[Modality] = ["video"] if "video" in self._modalities else []
        for modality, kwargs in _entries(media_io, param):
            for name, value in _entries(kwargs, f"{param}.{modality}"):
                path = f"{param}.{modality}.{name}"
                if f"{modality}.{name}" in _UNSUPPORTED_IO:
                    raise bad_request(path, "is not supported; leave it out")
                if modality != "video" or name not in SAMPLING_KEYS:
                    unknown.append(path)
                elif _plain(value) != -1:  # vLLM's way to leave the choice to the processor
                    self._state(level, video, name, Stated(value, path), unknown)

    def _state(
        self, level: Level, kinds: Sequence[Kind], name: str, stated: Stated, unknown: list[str]
    ) -> None:
        tables = {kind: self._keys[kind] for kind in kinds}
        if any(known.startswith(f"{name}.") for keys in tables.values() for known in keys):
            for inner, value in _entries(*stated):
                nested = Stated(value, f"{stated.param}.{inner}")
                self._state(level, kinds, f"{name}.{inner}", nested, unknown)
            return
        if not any(name in keys for keys in tables.values()):
            unknown.append(stated.param)
        for kind, keys in tables.items():
            if name in keys:
                value, options = _checked(keys[name], stated), level.setdefault(kind, {})
                if name != "detail":
                    options[name] = Stated(value, stated.param)
                elif value == "low":
                    options.setdefault("max_pixels", Stated(LOW_DETAIL_PIXELS, stated.param))


def _for_the_family(kind: Kind, merged: Mapping[str, Stated]) -> dict[str, Stated]:
    return {name: stated for name, stated in merged.items() if name not in COMMON_KEYS.get(kind, {})}


def _time_range(merged: Mapping[str, Stated]) -> TimeRange | None:
    start, end, given = merged.get("start"), merged.get("end"), values_of(merged)
    if end and end.value <= given.get("start", 0):
        raise bad_request(
            end.param, f"is {end.value:g}, but must be after the start, {given.get('start', 0):g}"
        )
    if not (first := start or end):
        return None
    return TimeRange(given.get("start", 0), given.get("end", math.inf), given.get("fps"), first.param)


def _entries(value: object, param: str) -> Iterator[tuple[str, object]]:
    """List an object's entries. A `null`, for the object or for an entry, counts as not given."""
    if value is None:
        return
    if not isinstance(value, Mapping):
        raise bad_request(param, f"must be an object, but is {quoted(value)}")
    yield from ((str(name), entry) for name, entry in value.items() if entry is not None)


def _checked(key: Key, stated: Stated) -> object:
    value = _plain(stated.value)
    try:
        # Not a union type: msgspec crashes the process on a bounded number or a tuple of fixed length.
        if key.per_channel and isinstance(value, list | tuple) and len(value) == 3:
            return tuple(msgspec.convert(_plain(entry), key.type) for entry in value)
        return msgspec.convert(value, key.type)
    except msgspec.ValidationError:
        raise bad_request(stated.param, f"must be {key.wanted}, but is {quoted(stated.value)}") from None


def _plain(value: Any) -> object:
    """Convert numpy's numbers and Pillow's constants to Python's, and `1e6` to an integer."""
    value = value.tolist() if hasattr(value, "tolist") else value
    whole = isinstance(value, int | float) and not isinstance(value, bool) and value % 1 == 0
    return int(value) if whole else value
