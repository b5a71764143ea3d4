"""LLaVA-OneVision's tower. A unit is one of four things, told apart by its shape and its form."""

import math

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from foveal_engine.kernels.device import Placement
from foveal_engine.models.base import ModelConfig, Module, Tower
from foveal_engine.models.inputs import black, normalize
from foveal_shared.messages import Pixels

_LINE_END = (3, 1, 1)  # the shape of the unit that closes a clip: one learned row, whatever its pixel
_FRAME = (1,)  # the form of a frame, whose patches are pooled


class OneVisionTower(Tower):
    """A tiled image is its overview and then its tiles. Its form is three pairs of a height and a width:

    of the grid in tiles, of the part that is not padding in patches, and of that part once it is shrunk.
    """

    def __init__(self, config: ModelConfig) -> None:
        tile = config.vision_config.image_size
        self._tile, self._side = (3, tile, tile), int(tile // config.vision_config.patch_size)
        self._grids = [(height // tile, width // tile) for height, width in config.image_grid_pinpoints]
        self._most_tiles = int(config.vision_aspect_ratio.removeprefix("anyres_max_"))

    def rows_for(self, pixels: Pixels) -> int:
        shape, form, side = pixels.shape, pixels.form, self._side
        if shape == _LINE_END:
            return 1
        if shape == self._tile and form in ((), _FRAME):
            return math.ceil(side / 2) ** 2 if form else side**2 + 1
        tiled = len(form) == 6 and min(form[:2]) > 0 and shape == (1 + form[0] * form[1], *self._tile)
        if tiled and all(0 <= form[4 + axis] <= form[2 + axis] <= form[axis] * side for axis in (0, 1)):
            return side**2 + form[4] * (form[5] + 1)
        raise ValueError(f"the encoder takes no unit of shape {shape} and form {form}")

    def encode(self, model: Module, pixels: Pixels, placement: Placement) -> Tensor:
        base, line_end = model.model, model.model.image_newline
        if pixels.shape == _LINE_END:
            return torch.stack([line_end])
        tiles = normalize(pixels, placement).view(-1, *self._tile)
        if pixels.form == _FRAME:
            frame: Tensor = base.get_video_features(tiles[None], return_dict=True).pooler_output[0]
            return frame[: pixels.unit.rows]
        # Told that they are among several images, transformers encodes each alone, and adds a line end.
        sizes = [self._tile[1:]] * len(tiles)
        out = base.get_image_features(tiles, sizes, batch_num_images=[max(len(tiles), 2)], return_dict=True)
        encoded = torch.cat(list(out.pooler_output)).view(len(tiles), self._side**2 + 1, -1)
        return self.assemble(pixels, encoded[:, :-1].flatten(0, 1), line_end)

    def assemble(self, pixels: Pixels, patches: Tensor, line_end: Tensor) -> Tensor:
        """Put a unit's rows together from its tiles' `[patches, hidden]`, which come line by line."""
        side = self._side
        if not pixels.form or pixels.shape == _LINE_END:
            return torch.cat([patches, line_end[None]])
        if pixels.form == _FRAME:
            return (
                _resized(patches.view(side, side, -1), (math.ceil(side / 2),) * 2).flatten(0, 1).contiguous()
            )
        lines = self._lines(patches[side**2 :], *pixels.form)
        lines = torch.cat([lines, line_end.expand(len(lines), 1, -1)], 1)
        return torch.cat([patches[: side**2], lines.flatten(0, 1)])

    def _lines(self, tiles: Tensor, rows: int, columns: int, height: int, width: int, *shrunk: int) -> Tensor:
        """Join tiles into `[lines, patches, hidden]`. transformers does so only for a grid that it chose."""
        side = self._side
        whole = (
            tiles.view(rows, columns, side, side, -1).transpose(1, 2).reshape(rows * side, columns * side, -1)
        )
        top, left = (rows * side - height) // 2, (columns * side - width) // 2
        kept = whole[top : top + height, left : left + width]
        return kept if shrunk == (height, width) else _resized(kept, shrunk)

    def blank(self, rows: int) -> Pixels:
        side = self._side
        within = [grid for grid in self._grids if min(math.prod(grid), self._most_tiles) * side**2 <= rows]
        down, across = max(within, key=math.prod, default=(1, 1))
        form = (down, across, *(down * side, across * side) * 2)
        return black(side**2 + form[4] * (form[5] + 1), (1 + down * across, *self._tile), form)


def _resized(patches: Tensor, size: tuple[int, ...]) -> Tensor:
    return interpolate(patches.permute(2, 0, 1)[None], size, mode="bilinear")[0].permute(1, 2, 0)
