"""An item as the caller gave it, its plan, and the limits and errors of media."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal, Protocol

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from foveal.errors import bad_request, quoted
from foveal.media.content import Page, Picture
from foveal.media.ranges import TimeRange
from foveal_shared.messages import Pixels, Span

Modality = Literal["image", "video", "audio"]
Kind = Literal[Modality, "document"]  # what a file was sent as
NOUNS: dict[Modality, str] = {"image": "images", "video": "video", "audio": "sound"}

# The limits of one item.
MAX_UNITS = 1024
MAX_ROWS = 2**21
MAX_PIXELS = 200_000_000  # in a picture
MAX_SECONDS = 7 * 24 * 3600
MAX_PAGES = 20_000  # in a file, whichever of them are chosen
_MAX_UUID = 1024


class MediaPart(Struct, frozen=True):
    """An item as the caller gave it."""

    modality: Modality
    source: object  # what `SourceReader.read` takes, or None if only a uuid was given
    param: str  # its path in the request
    options: object  # the merged options, of a type that only the model's family reads
    uuid: str | None = None
    option_levels: tuple[Any, ...] = ()  # the options that the part itself gave
    sound_options: object = None  # of a video whose sound the model is to hear
    is_soundtrack: bool = False  # if so, it has no placeholder, and follows its video
    stated: Mapping[str, str] = {}  # each given option's path; empty if they equal the model's defaults
    has_budget: bool = False  # whether the server, the request or the part bounds its size
    is_document: bool = False  # it was sent as one; its modality is that of its pages
    document_options: object = None  # of any image, since its file may turn out to have pages
    page: Page | None = None  # if it is one page of its source
    time_range: TimeRange | None = None  # of a clip
    noise_tolerance: float = 0
    tile_sources: tuple[Picture, ...] = ()  # of a live frame, whose unchanged tiles were found as it came

    @property
    def page_index(self) -> int | None:
        return self.page.index if self.page else None

    @property
    def kind(self) -> Kind:
        return "document" if self.is_document else self.modality


class Transform(Protocol):
    """A frozen struct that says how a picture or sound becomes tiles. `AnyTransform` lists them all.

    Each also has the `mean`, `std` and `form` of its tiles' `Pixels`.
    """

    def apply(self, decoded: NDArray[Any], /) -> list[NDArray[np.uint8]]:
        """Make the tiles of a picture that has its channels first, or of a sound's samples."""


class Plan(Struct, frozen=True):
    """What an item costs. `tokens` replace its placeholder, and `spans` index those and its units."""

    tokens: tuple[int, ...]
    spans: tuple[Span, ...]
    unit_rows: tuple[int, ...]
    transform: Transform
    pixel_bytes: int  # of all its units, once they are decoded
    frames: tuple[int, ...] = (0,)  # the sampled frames of a clip; all have the same number of tiles
    stack: int = 1  # tiles in a unit
    closing: tuple[Pixels, ...] = ()  # further units, which depend on no picture
    # Plain text around the tokens. It is tokenized with its neighbours, which can merge with it.
    before: str = ""
    after: str = ""
    unit_seconds: float | None = None  # from one unit to the next, if their positions count time
    lowered: str | None = None  # why it is below the model's own budget, as a warning after the part's name

    @property
    def row_token(self) -> int:
        return self.tokens[self.spans[0].start]

    @property
    def tile_rows(self) -> tuple[int, ...]:
        """For each tile of one picture, the rows of the unit that it belongs to."""
        units = len(self.unit_rows) - len(self.closing)
        return self.unit_rows[: max(units // len(self.frames), 1)]


class MediaError(ValueError):
    """The item cannot be used. The message completes a sentence that starts with the part's name."""


def modality_of(kind: Kind) -> Modality:
    return "image" if kind == "document" else kind


def check_uuid(uuid: object, param: str) -> str | None:
    if uuid is None or (isinstance(uuid, str) and 0 < len(uuid) <= _MAX_UUID):
        return uuid
    raise bad_request(param, f"must be a string of 1 to {_MAX_UUID} characters, but is {quoted(uuid)}")


def check_pixels(width: int, height: int) -> None:
    if not width * height:
        raise MediaError(f"is {width}x{height}, which has no pixels")
    if width * height > MAX_PIXELS:
        raise MediaError(f"is {width}x{height}, above the limit of {MAX_PIXELS} pixels")


def check_pages(count: int) -> None:
    if count > MAX_PAGES:
        raise MediaError(f"is above the limit of {MAX_PAGES} pages; split it")


@contextmanager
def blamed_on(param: str) -> Iterator[None]:
    try:
        yield
    except MediaError as error:
        raise bad_request(param, str(error)) from error


def in_frame(number: int) -> AbstractContextManager[None]:
    return _within(f"frame {number}")


def in_page(index: int | None) -> AbstractContextManager[None]:
    return nullcontext() if index is None else _within(f"page {index + 1}")


@contextmanager
def _within(place: str) -> Iterator[None]:
    try:
        yield
    except MediaError as error:
        raise MediaError(f"{place} {error}") from error
