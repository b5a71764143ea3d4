"""The values that an item passes through."""

from typing import Literal

from msgspec import Struct

from foveal_shared.keys import ItemKey
from foveal_shared.messages import Span

Modality = Literal["image"]


class MediaPart(Struct, frozen=True):
    """An item as the caller gave it."""

    modality: Modality
    url: str
    param: str  # where in the request it stands


class Size(Struct, frozen=True):
    """Of an image as it is shown, after its orientation tag."""

    height: int
    width: int


class Plan(Struct, frozen=True):
    """What an item costs. `tokens` replace its placeholder; spans count within them and its own units."""

    placeholder: int
    tokens: tuple[int, ...]
    spans: tuple[Span, ...]
    unit_rows: tuple[int, ...]


class Item(Struct, frozen=True):
    """One image, identified and planned. Its encoded bytes stay until the request ends."""

    modality: Modality
    param: str
    key: ItemKey
    scope: bytes  # the model and the tenant, which every key of this item covers
    data: bytes
    plan: Plan


class MediaError(ValueError):
    """The bytes cannot be used. The message completes a sentence that starts with the part's name."""
