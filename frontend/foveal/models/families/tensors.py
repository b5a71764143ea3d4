"""Pack the tiles of a prompt's items into the tensors that remote workers take."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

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


class Packer(ABC):
    """Packs the items of one modality. The first tensor is named `PIXELS`, even for video."""

    @abstractmethod
    def whole(self, items: Sequence[ItemTiles], values: Values) -> Tensors:
        """The tensors as the model's processor returns them."""

    @abstractmethod
    def sliced(self, items: Sequence[ItemTiles], values: Values) -> Sliced: ...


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
        counts = np.array([len(item.tiles) for item in items], np.int64)
        return Sliced({**tiles, self._counts: counts}, (self._counts,), dict.fromkeys(tiles, self._counts))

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

    def _patches(self, tile: Pixels) -> NDArray[np.uint8]:
        """Rearrange a frame as `[channels, patches, pixels of a patch]`."""
        patch, merge = self._patch, self._merge
        cells = _as_array(tile).reshape(3, -1, merge, patch, tile.shape[2] // (merge * patch), merge, patch)
        return cells.transpose(0, 1, 4, 2, 5, 3, 6).reshape(3, -1, patch * patch)


def _as_array(tile: Pixels) -> NDArray[np.uint8]:
    return np.frombuffer(tile.data, np.uint8).reshape(tile.shape)
