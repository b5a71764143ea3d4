"""SmolVLM and SmolVLM2: an image becomes a grid of square tiles, then one tile of the whole."""

import functools
import math
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray
from PIL.Image import Resampling

from foveal.media.item import Plan, Size
from foveal.media.resize import Resizer
from foveal.tokenizer import Tokenizer
from foveal_shared.messages import Span

_MAX_EDGE = 4096
_ROW, _EDGE, _WHOLE = "<image>", "<fake_token_around_image>", "<global-img>"


class Tiling(Struct, frozen=True, tag=True, kw_only=True):
    """The effective options. Sizes go through floats as in the processor: their rounding moves counts."""

    longest_edge: int | None  # None leaves the image at its own size
    tile: int
    split: bool
    resize: Resizer
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def grid(self, size: Size) -> tuple[int, int]:
        """Rows and columns of tiles, or (0, 0) where the tile of the whole is the only one."""
        canvas = self._canvas(self._scaled(size))
        rows, columns = canvas.height // self.tile, canvas.width // self.tile
        return (rows, columns) if rows * columns > 1 else (0, 0)

    def cut(self, image: NDArray[np.uint8]) -> list[NDArray[np.uint8]]:
        size, tile = Size(*image.shape[1:]), self.tile
        scaled = self._scaled(size)
        canvas = self.resize(self.resize(image, scaled), self._canvas(scaled))
        rows, columns = self.grid(size)
        tiles = [
            canvas[:, row * tile : (row + 1) * tile, column * tile : (column + 1) * tile]
            for row in range(rows)
            for column in range(columns)
        ]
        return [*tiles, self.resize(canvas, Size(tile, tile))]

    def _scaled(self, size: Size) -> Size:
        """The longer side becomes `longest_edge`, and the other an even number."""
        if self.longest_edge is None:
            return size
        short = _shorter_side(size, self.longest_edge)
        return _oriented(size, self.longest_edge, max(short + short % 2, 1))

    def _canvas(self, size: Size) -> Size:
        """Both sides are stretched up to whole tiles."""
        if not self.split:
            return Size(self.tile, self.tile)
        long = math.ceil(max(size.height, size.width) / self.tile) * self.tile
        return _oriented(size, long, max(math.ceil(_shorter_side(size, long) / self.tile), 1) * self.tile)


def _shorter_side(size: Size, longer_side: int) -> int:
    aspect = size.width / size.height
    return int(longer_side / aspect if size.width >= size.height else longer_side * aspect)


def _oriented(like: Size, long: int, short: int) -> Size:
    return Size(short, long) if like.width >= like.height else Size(long, short)


class SmolVLM:
    def __init__(self, processor: Any, tokenizer: Tokenizer) -> None:
        images = processor.image_processor
        if images.do_resize and images.size["longest_edge"] > _MAX_EDGE:
            raise ValueError(
                f"size.longest_edge is {images.size['longest_edge']}, above the limit of {_MAX_EDGE}"
            )
        scale = 1 / images.rescale_factor if images.do_rescale else 1.0
        mean, std = (images.image_mean, images.image_std) if images.do_normalize else (0, 1)
        self.options = Tiling(
            longest_edge=images.size["longest_edge"] if images.do_resize else None,
            tile=images.max_image_size["longest_edge"],
            split=images.do_image_splitting,
            resize=Resizer(images.backend, Resampling(images.resample)),
            mean=tuple((np.broadcast_to(mean, 3) * scale).tolist()),
            std=tuple((np.broadcast_to(std, 3) * scale).tolist()),
        )
        self.placeholder = tokenizer.special_token(_ROW)
        self._tokenizer = tokenizer
        self._rows: int = processor.image_seq_len
        self._plan_of_grid = functools.cache(self._lay_out)

    def plan(self, size: Size, options: Tiling) -> Plan:
        return self._plan_of_grid(*options.grid(size))

    def _lay_out(self, rows: int, columns: int) -> Plan:
        unit = _ROW * self._rows
        lines = [
            "".join(f"{_EDGE}<row_{row + 1}_col_{column + 1}>{unit}" for column in range(columns)) + "\n"
            for row in range(rows)
        ]
        text = "".join(lines) + ("\n" if lines else "") + f"{_EDGE}{_WHOLE}{unit}{_EDGE}"
        tokens = tuple(self._tokenizer.encode(text))
        starts = [position for position, token in enumerate(tokens) if token == self.placeholder][
            :: self._rows
        ]
        spans = tuple(Span(start, self._rows, index) for index, start in enumerate(starts))
        return Plan(self.placeholder, tokens, spans, (self._rows,) * len(spans))
