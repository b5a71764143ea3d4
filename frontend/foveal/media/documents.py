"""The options of a document: which pages, at what resolution, and whether the model reads their text."""

import math
import re
from collections.abc import Mapping
from typing import Annotated

from msgspec import Meta, Struct

from foveal.errors import bad_request, quoted
from foveal.media.content import Size
from foveal.media.options import FLAG, Key, Stated, values_of

PAGES_PARAM = "mm_processor_kwargs.pages"

_PAGES = 'page numbers from 1 on, such as "1-3,7"'
_RANGE = re.compile(r"\s*([1-9][0-9]{0,8})\s*(?:([-\u2013])\s*([1-9][0-9]{0,8})?\s*)?")
_MOST_RANGES = 4096
_POINTS_AN_INCH = 72
_FULL_DPI, _FULL_PIXELS = 300, 2**24  # the most detail that a budget is offered, where no dpi is stated


class DocumentOptions(Struct, frozen=True):
    ranges: tuple[tuple[int, float], ...]  # each first and last page, counted from 1
    param: str  # where the ranges were stated
    dpi: float | None
    include_text: bool | None

    def chosen(self, count: int, document: str) -> list[int]:
        """The indices of the chosen pages, in the document's order. A range may run past the last page."""
        indices: list[int] = []
        for first, last in sorted(self.ranges):
            if first > count:
                raise bad_request(self.param, f"names page {first}, but {document} has only {count}")
            indices += range(max(first - 1, indices[-1] + 1 if indices else 0), int(min(last, count)))
        return indices

    def size_of(self, height: float, width: float) -> Size:
        """The pixels of a PDF's page that has this many points."""
        scale = (self.dpi or _FULL_DPI) / _POINTS_AN_INCH
        if self.dpi is None:
            scale = min(scale, math.sqrt(_FULL_PIXELS / (height * width)))
        return Size(math.ceil(height * scale), math.ceil(width * scale))


class Documents:
    """Takes the keys that every model has for documents. A page also takes an image's."""

    keys: Mapping[str, Key] = {
        "pages": Key(int | str, _PAGES),
        "dpi": Key(Annotated[float, Meta(ge=1, le=2400)], "a number from 1 to 2400"),
        "include_text": FLAG,
    }

    def resolve(self, stated: Mapping[str, Stated]) -> DocumentOptions:
        given, pages = values_of(stated), stated.get("pages", Stated("1-", PAGES_PARAM))
        ranges = tuple(_range(text, pages) for text in str(pages.value).split(",", _MOST_RANGES))
        return DocumentOptions(ranges, pages.param, given.get("dpi"), given.get("include_text"))


def _range(text: str, pages: Stated) -> tuple[int, float]:
    if found := _RANGE.fullmatch(text):
        first, last = int(found[1]), float(found[3] or (math.inf if found[2] else found[1]))
        if first <= last:
            return first, last
    raise bad_request(pages.param, f"must be {_PAGES}, but is {quoted(pages.value)}")
