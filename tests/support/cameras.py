"""What a camera or a screen recorder makes of a still scene, and small changes to plant in one."""

import functools
import io
import os
from pathlib import Path

import numpy as np
from matplotlib import cbook
from PIL import Image

from tests.support.clips import every_frame, film
from tests.support.pictures import encoded

CONTRAST = 32  # levels of 255: light grey text on white has about twice as much


@functools.cache
def scenes():
    """matplotlib's photograph, the docs' screenshot, and any pictures in the folder FOVEAL_TEST_PHOTOS."""
    files = [
        cbook.get_sample_data("grace_hopper.jpg", False),
        Path(__file__).parents[2] / "docs/playground.png",
    ]
    if folder := os.environ.get("FOVEAL_TEST_PHOTOS"):
        files += sorted(Path(folder).iterdir())
    pictures = (np.asarray(Image.open(file).convert("RGB")) for file in files)
    return [picture[: len(picture) // 2 * 2, : picture.shape[1] // 2 * 2] for picture in pictures]


def scene(seed, width=192, height=128):
    """Smooth colours with room for noise and for a change."""
    coarse = np.random.default_rng(seed).integers(70, 186, (4, 6, 3), np.uint8)
    return np.asarray(Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR))


def noisy(picture, seed, deviation=2):
    grain = np.random.default_rng(seed).standard_normal(picture.shape, np.float32) * deviation
    return (picture + grain).round().clip(0, 255).astype(np.uint8)


def marked(picture, top, left, height=6, width=6, contrast=CONTRAST):
    """Make a patch lighter, or darker if it is light."""
    changed = picture.astype(np.int16)
    patch = changed[top : top + height, left : left + width]
    patch += contrast if patch.mean() < 128 else -contrast
    return changed.clip(0, 255).astype(np.uint8)


def through_jpeg(frames):
    files = (encoded(Image.fromarray(frame), "JPEG", quality=80) for frame in frames)
    return [np.asarray(Image.open(io.BytesIO(file))) for file in files]


def through_h264(frames):
    return every_frame(film(frames, crf="23", threads="1"))
