"""Convert to sRGB from a colour space that is named by number, as in video, AVIF, HEIC and PNG.

HDR is tone-mapped: the white of paper stays near white, and highlights share the levels above it.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter

_LINEAR, _PQ, _HLG = 8, 16, 18  # the numbers of transfer functions, and below of primaries, in ITU-T H.273
_SRGB_PRIMARIES = ((0.64, 0.33), (0.30, 0.60), (0.15, 0.06))
_WIDE_PRIMARIES = {
    9: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)),  # BT.2020
    12: ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060)),  # Display P3
}
_D65 = (0.3127, 0.3290)
_WHITE_NITS = 203  # of paper, by ITU-R BT.2408
_PEAK_NITS = {_PQ: 10_000, _HLG: 1000}
_KNEE = 0.5  # light below this share of white is shown as it is
_TABLE_SIDE = 52  # so every fifth level is exact


class ColourSpace(NamedTuple):
    primaries: int
    transfer: int

    @property
    def is_like_srgb(self) -> bool:
        """As in viewers, the transfer functions and primaries of ordinary video count as sRGB's."""
        return self.primaries not in _WIDE_PRIMARIES and self.transfer not in (_LINEAR, _PQ, _HLG)

    def to_srgb(self, image: Image.Image) -> Image.Image:
        """Convert a picture in a space that is not like sRGB, and keep its alpha."""
        return image.convert("RGBA" if image.has_transparency_data else "RGB").filter(_table(self))


@functools.lru_cache(8)
def _table(space: ColourSpace) -> ImageFilter.Color3DLUT:
    levels = np.linspace(0, 1, _TABLE_SIDE)
    coded = np.stack(np.meshgrid(levels, levels, levels, indexing="ij")[::-1], -1)  # red changes fastest
    to_xyz = _to_xyz(_WIDE_PRIMARIES.get(space.primaries, _SRGB_PRIMARIES))
    light = _light(coded, space.transfer, to_xyz[1]) @ np.linalg.solve(_to_xyz(_SRGB_PRIMARIES), to_xyz).T
    if peak := _PEAK_NITS.get(space.transfer):
        brightest = light.max(-1, keepdims=True).clip(1e-9)  # scaling all three alike keeps the hue
        light *= _tone_mapped(brightest, peak / _WHITE_NITS) / brightest
    light = light.clip(0, 1)
    shown = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return ImageFilter.Color3DLUT(_TABLE_SIDE, shown.astype(np.float32))


def _light(coded: NDArray[Any], transfer: int, luminance: NDArray[Any]) -> Any:
    """Undo a transfer function, by ITU-R BT.2100 for HDR. White is 1."""
    if transfer == _PQ:
        power = coded ** (32 / 2523)
        share = ((power - 107 / 128).clip(0) / (2413 / 128 - 2392 / 128 * power)) ** (8192 / 1305)
    elif transfer == _HLG:
        bright = (np.exp((coded - 0.55991073) / 0.17883277) + 0.28466892) / 12
        scene = np.where(coded <= 0.5, coded**2 / 3, bright)
        share = scene * (scene @ luminance)[..., None] ** 0.2
    elif transfer == _LINEAR:
        return coded
    else:
        return np.where(coded <= 0.04045, coded / 12.92, ((coded + 0.055) / 1.055) ** 2.4)
    return share * _PEAK_NITS[transfer] / _WHITE_NITS


def _tone_mapped(light: NDArray[Any], peak: float) -> Any:
    """Reinhard's curve above the knee, scaled to reach 1 at the peak."""
    above, most = (light - _KNEE).clip(0) / (1 - _KNEE), (peak - _KNEE) / (1 - _KNEE)
    return light.clip(None, _KNEE) + (1 - _KNEE) * (above / (1 + above * (1 - 1 / most))).clip(None, 1)


def _to_xyz(primaries: tuple[tuple[float, float], ...]) -> Any:
    *columns, white = (np.array([x, y, 1 - x - y]) / y for x, y in (*primaries, _D65))
    matrix = np.stack(columns, 1)
    return matrix * np.linalg.solve(matrix, white)
