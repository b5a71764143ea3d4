"""The values that an item passes through."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal, Protocol

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from foveal.errors import bad_request, quoted
from foveal.media.content import Size
from foveal_shared.messages import Pixels, Span

Modality = Literal["image", "video", "audio"]
NOUNS: dict[Modality, str] = {"image": "images", "video": "video", "audio": "sound"}

# Of one item.
MAX_UNITS = 1024
MAX_ROWS = 2**21
MAX_PIXELS = 200_000_000  # in a picture
MAX_SECONDS = 7 * 24 * 3600
_MAX_UUID = 1024


class MediaPart(Struct, frozen=True):
    """An item as the caller gave it."""

    modality: Modality
    source: object  # what `SourceReader.read` takes, or None where the uuid stands alone
    param: str  # where in the request it stands
    options: object  # the effective ones, of a type that only the model's family reads
    uuid: str | None = None
    option_levels: tuple[Any, ...] = ()  # of options, as the part itself stated them
    stated: Mapping[str, str] = {}  # where each option stands, unless together they are the model's own


class Transform(Protocol):
    """A frozen, tagged struct that says how one picture or sound becomes pieces. It crosses to the workers.

    `mean`, `std` and `form` are those of each piece's `Pixels`.
    """

    @property
    def mean(self) -> tuple[float, ...]: ...

    @property
    def std(self) -> tuple[float, ...]: ...

    @property
    def form(self) -> tuple[int, ...]: ...

    def apply(self, decoded: NDArray[Any], /) -> list[NDArray[np.uint8]]:
        """From a picture with its channels first, or from a sound's samples."""


class Plan(Struct, frozen=True):
    """What an item costs. `tokens` replace its placeholder; spans count within them and its own units."""

    tokens: tuple[int, ...]
    spans: tuple[Span, ...]
    unit_rows: tuple[int, ...]
    transform: Transform
    pixel_bytes: int  # of all its units, once they are cut
    frames: tuple[int, ...] = (0,)  # those of a clip that are taken; each is cut into as many pieces
    stack: int = 1  # pieces in a unit
    closing: tuple[Pixels, ...] = ()  # further units, which depend on no picture
    # Plain text around the tokens. It is tokenized with its neighbours, which can merge with it.
    before: str = ""
    after: str = ""
    unit_seconds: float | None = None  # from one unit to the next, where their positions count time

    @property
    def row_token(self) -> int:
        return self.tokens[self.spans[0].start]

    @property
    def tile_rows(self) -> tuple[int, ...]:
        """For each piece of one picture, the rows of its unit."""
        units = len(self.unit_rows) - len(self.closing)
        return self.unit_rows[: max(units // len(self.frames), 1)]


class MediaError(ValueError):
    """The item cannot be used. The message completes a sentence that starts with the part's name."""


def check_uuid(uuid: object, param: str) -> str | None:
    if uuid is None or (isinstance(uuid, str) and 0 < len(uuid) <= _MAX_UUID):
        return uuid
    raise bad_request(param, f"must be a string of 1 to {_MAX_UUID} characters, but is {quoted(uuid)}")


def check_pixels(width: int, height: int) -> None:
    if not width * height:
        raise MediaError(f"is {width}x{height}, which has no pixels")
    if width * height > MAX_PIXELS:
        raise MediaError(f"is {width}x{height}, above the limit of {MAX_PIXELS} pixels")


def check_resized(size: Size) -> None:
    if size.width * size.height > MAX_PIXELS:
        raise MediaError(
            f"would be resized to {size.width}x{size.height}, above the limit of {MAX_PIXELS} pixels"
        )


@contextmanager
def blamed_on(param: str) -> Iterator[None]:
    try:
        yield
    except MediaError as error:
        raise bad_request(param, str(error)) from error


@contextmanager
def in_frame(number: int) -> Iterator[None]:
    try:
        yield
    except MediaError as error:
        raise MediaError(f"frame {number} {error}") from error
