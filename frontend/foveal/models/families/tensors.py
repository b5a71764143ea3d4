"""Pack the tiles of a prompt's items into the tensors that remote workers take."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from foveal.media.item import Modality, Plan
from foveal_shared.messages import Pixels

PIXELS = "pixel_values"

Tensors = dict[str, NDArray[Any]]
# Normalises a tile's uint8 pixels, in any layout with the channels first, into the output array.
Write = Callable[[Pixels, NDArray[np.uint8], NDArray[Any]], None]


class ItemTiles(Struct, frozen=True):
    """An item's plan, and the tiles of all its pictures in order."""

    plan: Plan
    tiles: Sequence[Pixels]


class Values(Struct, frozen=True):
    dtype: np.dtype[Any]
    write: Write


class Sliced(Struct, frozen=True):
    """Tensors, and how vLLM splits them among the items. One that is neither batched nor flat is shared."""

    tensors: Tensors
    batched: tuple[str, ...]  # the first axis has an entry for each item
    flat: dict[str, str]  # the tensor named by the value says how many entries each item has

    @classmethod
    def of_tiles(cls, tensors: Tensors, name: str, items: Sequence[ItemTiles]) -> Self:
        """For tensors with an entry for each tile. `name` is vLLM's for the items' counts of tiles."""
        counts = np.array([len(item.tiles) for item in items], np.int64)
        return cls({**tensors, name: counts}, (name,), dict.fromkeys(tensors, name))


class Packer(ABC):
    """Packs the items of one modality. The first tensor is named `PIXELS`, even for video."""

    @abstractmethod
    def whole(self, items: Sequence[ItemTiles], values: Values) -> Tensors:
        """The tensors as the model's processor returns them."""

    @abstractmethod
    def sliced(self, items: Sequence[ItemTiles], values: Values) -> Sliced: ...

    def nbytes(self, plans: Sequence[Plan], value_bytes: int) -> int:
        """The size of the large tensors, so that a request can be refused before a pixel is decoded."""
        return sum(plan.pixel_bytes for plan in plans) * value_bytes


class TilePacker(Packer):
    """For families whose tiles are all squares of one size."""

    def __init__(self, counts: str | None) -> None:
        """`counts` is vLLM's name for the tensor of tiles per item, or None if an item is always one tile."""
        self._counts = counts

    def whole(self, items: Sequence[ItemTiles], values: Values) -> Tensors:
        return self._tiles(items, values)

    def sliced(self, items: Sequence[ItemTiles], values: Values) -> Sliced:
        tiles = self._tiles(items, values)
        if self._counts is None:
            return Sliced(tiles, tuple(tiles), {})
        return Sliced.of_tiles(tiles, self._counts, items)

    def _tiles(self, items: Sequence[ItemTiles], values: Values) -> Tensors:
        tiles = [tile for item in items for tile in item.tiles]
        stacked = np.empty((len(tiles), *tiles[0].shape), values.dtype)
        for tile, out in zip(tiles, stacked, strict=True):
            values.write(tile, _as_array(tile), out)
        return {PIXELS: stacked}


class PatchPacker(Packer):
    """Qwen's layout: a row for each patch of `stack` frames, with the patches of a merged cell together."""

    def __init__(self, modality: Modality, patch: int, merge: int, stack: int) -> None:
        self._modality, self._patch, self._merge, self._stack = modality, patch, merge, stack

    def whole(self, items: Sequence[ItemTiles], values: Values) -> Tensors:
        patch, stack = self._patch, self._stack
        sides = ([side // patch for side in item.tiles[0].shape[1:]] for item in items)
        grids = np.array([(len(item.plan.unit_rows), *hw) for item, hw in zip(items, sides, strict=True)])
        lines = np.empty((grids.prod(1).sum(), 3, stack, patch * patch), values.dtype)
        start = 0
        for item, (_, height, width) in zip(items, grids, strict=True):
            for first in range(0, len(item.tiles), stack):
                unit, frames = lines[start : start + height * width], item.tiles[first : first + stack]
                for place, frame in enumerate(frames):
                    values.write(frame, self._patches(frame), unit[:, :, place].swapaxes(0, 1))
                unit[:, :, len(frames) :] = unit[:, :, len(frames) - 1, None]  # the last frame fills its unit
                start += len(unit)
        tensors = {
            PIXELS: lines.reshape(len(lines), -1),
            f"{self._modality}_grid_thw": grids.astype(np.int64),
        }
        if items[0].plan.unit_seconds is not None:
            tensors["second_per_grid_ts"] = np.array([item.plan.unit_seconds for item in items], np.float32)
        return tensors

    def sliced(self, items: Sequence[ItemTiles], values: Values) -> Sliced:
        tensors, counts = self.whole(items, values), f"patches_per_{self._modality}"
        tensors[counts] = tensors[f"{self._modality}_grid_thw"].prod(1)
        return Sliced(tensors, tuple(name for name in tensors if name != PIXELS), {PIXELS: counts})

    def nbytes(self, plans: Sequence[Plan], value_bytes: int) -> int:
        frames = ((plan.pixel_bytes // len(plan.frames), len(plan.unit_rows) * self._stack) for plan in plans)
        return sum(size * count for size, count in frames) * value_bytes

    def _patches(self, tile: Pixels) -> NDArray[np.uint8]:
        """Rearrange a frame as `[channels, patches, pixels of a patch]`."""
        patch, merge = self._patch, self._merge
        cells = _as_array(tile).reshape(3, -1, merge, patch, tile.shape[2] // (merge * patch), merge, patch)
        return cells.transpose(0, 1, 4, 2, 5, 3, 6).reshape(3, -1, patch * patch)


class PaddedPacker(Packer):
    """SigLIP 2's layout: each tile is its patches line by line, with the channels last, and then zeros."""

    def __init__(self, patch: int, merge: int, lengths: Sequence[int]) -> None:
        """The tiles are padded to the first of `lengths`, in embedding rows, that holds the largest."""
        self._patch, self._merge, self._lengths = patch, merge, lengths

    def nbytes(self, plans: Sequence[Plan], value_bytes: int) -> int:
        tiles = sum(len(plan.unit_rows) for plan in plans)
        return tiles * self._padded_patches(plans) * 3 * self._patch**2 * value_bytes

    def _padded(self, items: Sequence[ItemTiles], values: Values) -> tuple[NDArray[Any], NDArray[np.int64]]:
        """The pixel values, and each tile's height and width in patches."""
        patch, tiles = self._patch, [tile for item in items for tile in item.tiles]
        shapes = np.array([tile.shape[1:] for tile in tiles], np.int64) // patch
        length = self._padded_patches([item.plan for item in items])
        padded = np.zeros((len(tiles), length, 3 * patch**2), values.dtype)
        for tile, (height, width), lines in zip(tiles, shapes, padded, strict=True):
            out = lines[: height * width].reshape(height, width, patch, patch, 3).transpose(4, 0, 2, 1, 3)
            values.write(tile, _as_array(tile).reshape(out.shape), out)
        return padded, shapes

    def _padded_patches(self, plans: Sequence[Plan]) -> int:
        rows = max((max(plan.unit_rows) for plan in plans), default=0)
        return next((length for length in self._lengths if length >= rows), rows) * self._merge**2


def _as_array(tile: Pixels) -> NDArray[np.uint8]:
    return np.frombuffer(tile.data, np.uint8).reshape(tile.shape)
