"""The source pictures of a load test, and copies of them that no cache has seen."""

import base64
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, JpegImagePlugin

from foveal.errors import BenchError, quoted
from foveal.media.item import MediaError
from foveal.media.workers.image import decode, opened
from foveal.tools.bench.pictures import new_photo
from foveal.tools.bench.terminal import warn

_LOSSY = ("WEBP", "AVIF", "HEIF", "JPEG2000")
_SUFFIXES = ".avif .bmp .gif .heic .heif .jp2 .jpeg .jpg .png .ppm .tif .tiff .webp"
_CELLS = 64
_TINT = 3  # of 255


@dataclass(frozen=True)
class Original:
    """A source picture. It is kept encoded, since a folder's pixels may not fit in memory."""

    data: bytes
    kind: str
    options: dict[str, Any]

    def new_copy(self, random: np.random.Generator) -> str:
        """Return a data URL of the picture with a faint random tint in each grid cell, so every tile differs.

        Noise in single pixels would be averaged away when a server shrinks the picture, and would make a
        screenshot's PNG many times larger.
        """
        pixels = decode(self.data)
        height, width, _ = pixels.shape
        cells = random.integers(-_TINT, _TINT + 1, (_CELLS, _CELLS, 3), dtype=np.int16)
        tint = cells[:, np.arange(width) * _CELLS // width][np.arange(height) * _CELLS // height]
        tint += pixels
        file = io.BytesIO()
        Image.fromarray(tint.clip(0, 255).astype(np.uint8)).save(file, self.kind, **self.options)
        return f"data:image/{self.kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def read_original(data: bytes, where: str) -> Original:
    """Check a picture, and pick its copies' format. A JPEG keeps its quality, and so its cost to decode."""
    try:
        decode(data)
        with opened(data) as image:
            if isinstance(image, JpegImagePlugin.JpegImageFile):
                # The first entry quantises a block's mean. A coarse step there would round the tint away.
                tables = [[min(steps[0], 4), *steps[1:]] for steps in image.quantization.values()]
                sampling = JpegImagePlugin.get_sampling(image)
                return Original(data, "jpeg", {"qtables": tables, "subsampling": sampling})
            is_lossy = image.format in _LOSSY
    except MediaError as error:
        raise BenchError(f"{where} {error}") from error
    return Original(data, "jpeg", {"quality": 90}) if is_lossy else Original(data, "png", {})


def drawn_original(size: tuple[int, int], seed: int) -> Original:
    file = io.BytesIO()
    new_photo(*size, np.random.default_rng(seed)).save(file, "jpeg", quality=90)
    return read_original(file.getvalue(), "--image-size: the picture")


def read_originals(paths: Sequence[Path], limit: int, seed: int) -> list[Original]:
    """Read up to `limit` pictures in a seeded random order, so that all of a large folder is sampled."""
    try:
        files = [file for path in paths for file in _files(path)]
        chosen = [files[index] for index in np.random.default_rng([seed, 2]).permutation(len(files))[:limit]]
        named = set(paths).intersection(files)  # these are checked even if they are not chosen
        read = {
            file: read_original(file.read_bytes(), f"--images: {_named(file)}") for file in {*chosen, *named}
        }
        return [read[file] for file in chosen]
    except OSError as error:
        raise BenchError(f"--images: cannot read {_named(error.filename)}: {error.strerror}") from error


def _files(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        path.stat()
        yield path
        return
    inside = (file for file in sorted(path.rglob("*")) if file.is_file())
    shown = [file for file in inside if not any(part[0] == "." for part in file.relative_to(path).parts)]
    images = [file for file in shown if file.suffix.lower() in _SUFFIXES.split()]
    if not images:
        raise BenchError(f"--images: {_named(path)} has no file that ends in one of {_SUFFIXES}")
    if others := len(shown) - len(images):
        warn(f"--images: files in {_named(path)} that are left out, having no image's suffix: {others}")
    yield from images


def _named(path: object) -> str:
    return quoted(str(path), 500)
