"""What a processor option is, and those that every family takes."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta

from foveal.media.item import MAX_SECONDS, MAX_UNITS, Kind

LOW_DETAIL_PIXELS = 262_144
SOUNDTRACK_KEY = "load_audio_from_video"  # transformers' name; here it is on by default


class Key(NamedTuple):
    """A known option: the type that its value must have, and that type in words for an error."""

    type: object
    wanted: str
    per_channel: bool = False  # three such values will do as well as one
    scoped_only: bool = False  # outside its scope, the name means something else to transformers


def fixed(value: object, reason: str = "as the weights need") -> Key:
    """An option that the processor knows, but for which only one value can be served."""
    return Key(Literal[value], f"{msgspec.json.encode(value).decode()}, {reason}")


def count_up_to(most: int, least: int = 1) -> Key:
    return Key(Annotated[int, Meta(ge=least, le=most)], f"an integer from {least} to {most}")


class Stated(NamedTuple):
    value: Any
    param: str


FLAG = Key(bool, "true or false")
# Every family takes these. A dot in a key's name goes into a dict.
BUDGET_KEYS = {
    "max_pixels": Key(Annotated[int, Meta(ge=1)], "a positive integer"),
    "detail": Key(Literal["auto", "low", "high", "original"], "auto, low, high or original"),
}
SAMPLING_KEYS = {
    "fps": Key(Annotated[float, Meta(ge=0.001, le=1000)], "a number from 0.001 to 1000"),
    "num_frames": count_up_to(MAX_UNITS),
}
_SECONDS = Key(Annotated[float, Meta(ge=0, le=MAX_SECONDS)], f"a number of seconds from 0 to {MAX_SECONDS}")
NOISE_KEY = "noise_tolerance"
_NOISE = Key(bool | Annotated[float, Meta(ge=0, le=64)], "true, false, or a standard deviation from 0 to 64")
# These act before or after a plan, so no family sees them.
COMMON_KEYS: dict[Kind, dict[str, Key]] = {
    "image": {NOISE_KEY: _NOISE},
    "video": {NOISE_KEY: _NOISE, "start": _SECONDS, "end": _SECONDS},
}


def values_of(stated: Mapping[str, Stated]) -> dict[str, Any]:
    return {name: value for name, (value, _) in stated.items()}
