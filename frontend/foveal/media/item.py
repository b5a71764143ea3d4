"""The values that an item passes through."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, Protocol

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from foveal.errors import mistake, quoted
from foveal.media.content import Clip, Size, Stored
from foveal_shared.keys import ItemKey
from foveal_shared.messages import Span

Modality = Literal["image", "video"]

# Of one item.
MAX_UNITS = 1024
MAX_PIXELS = 200_000_000  # in a picture
MAX_SECONDS = 7 * 24 * 3600
_MAX_UUID = 1024


class MediaPart(Struct, frozen=True):
    """An item as the caller gave it."""

    modality: Modality
    source: object  # what `Sources.read` takes, or None where the uuid stands alone
    param: str  # where in the request it stands
    options: object  # the effective ones, of a type that only the model's family reads
    uuid: str | None = None


class Cutter(Protocol):
    """A family's frozen, tagged struct that says how one picture becomes units. It crosses to the workers."""

    @property
    def mean(self) -> tuple[float, ...]: ...

    @property
    def std(self) -> tuple[float, ...]: ...

    def cut(self, image: NDArray[np.uint8]) -> list[NDArray[np.uint8]]: ...


class Plan(Struct, frozen=True):
    """What an item costs. `tokens` replace its placeholder; spans count within them and its own units."""

    tokens: tuple[int, ...]
    spans: tuple[Span, ...]
    unit_rows: tuple[int, ...]
    cutter: Cutter
    pixel_bytes: int  # of all its units, once they are cut
    frames: tuple[int, ...] = (0,)  # those of a clip that are taken; each gives as many units
    # Plain text around the tokens. It is tokenized with its neighbours, which can merge with it.
    before: str = ""
    after: str = ""


class Picture(Struct, frozen=True):
    """An image, or one frame of a clip. Its key covers its content, its cutter, the model and the tenant."""

    key: bytes
    stored: Stored
    frame: int | None = None  # its number, where `stored` is a video file


class Item(Struct, frozen=True):
    """One image or clip, identified and planned. Its encoded bytes stay until the request ends."""

    part: MediaPart
    key: ItemKey
    tenant: bytes
    pictures: tuple[Picture, ...]
    plan: Plan

    @property
    def units_per_picture(self) -> int:
        return len(self.plan.unit_rows) // len(self.pictures)


Facts = Size | Clip  # what a plan needs to know of an image, or of a clip


class MediaError(ValueError):
    """The item cannot be used. The message completes a sentence that starts with the part's name."""


def check_uuid(uuid: object, param: str) -> str | None:
    if uuid is None or (isinstance(uuid, str) and 0 < len(uuid) <= _MAX_UUID):
        return uuid
    raise mistake(param, f"must be a string of 1 to {_MAX_UUID} characters, but is {quoted(uuid)}")


def check_pixels(width: int, height: int) -> None:
    if not width * height:
        raise MediaError(f"is {width}x{height}, which has no pixels")
    if width * height > MAX_PIXELS:
        raise MediaError(f"is {width}x{height}, above the limit of {MAX_PIXELS} pixels")


@contextmanager
def blamed_on(param: str) -> Iterator[None]:
    try:
        yield
    except MediaError as error:
        raise mistake(param, str(error)) from error


@contextmanager
def in_frame(number: int) -> Iterator[None]:
    try:
        yield
    except MediaError as error:
        raise MediaError(f"frame {number} {error}") from error
