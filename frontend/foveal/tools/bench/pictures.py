"""Draw the benchmark's pictures. Each is unique, so that no run hits the caches of an earlier one."""

import base64
import io
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

_random = np.random.default_rng()


def new_photo(width: int = 1024, height: int = 768, random: np.random.Generator = _random) -> Image.Image:
    """A house in a field, with faint noise over all of it so that no tile has been seen before."""
    scene = Image.new("RGB", (1024, 768), (130, 185, 235))
    draw = ImageDraw.Draw(scene)
    draw.rectangle((0, 500, 1024, 768), fill=(80, 150, 70))
    draw.ellipse((780, 60, 920, 200), fill=(245, 220, 70))
    draw.rectangle((280, 330, 600, 580), fill=(190, 70, 50))
    draw.polygon([(240, 330), (440, 170), (640, 330)], fill=(80, 55, 45))
    draw.rectangle((410, 450, 480, 580), fill=(240, 235, 225))
    pixels = np.asarray(scene.resize((width, height)), dtype=np.int16)
    noise = random.integers(-6, 7, pixels.shape, dtype=np.int16)
    return Image.fromarray((pixels + noise).clip(0, 255).astype(np.uint8))


def with_changed_corner(picture: Image.Image, random: np.random.Generator = _random) -> Image.Image:
    """A copy with a new 60-pixel square in its lower right corner."""
    changed = picture.copy()
    square = Image.fromarray(random.integers(0, 256, (60, 60, 3), dtype=np.uint8))
    changed.paste(square, (picture.width - 60, picture.height - 60))
    return changed


def camera_frames(places: Sequence[int], random: np.random.Generator = _random) -> list[Image.Image]:
    """A new scene with a sensor's noise of 2 levels, in which a figure stands at each of these places."""
    scene, frames = new_photo(512, 384, random), []
    for place in places:
        frame = scene.copy()
        ImageDraw.Draw(frame).rectangle((20 + 28 * place, 300, 32 + 28 * place, 340), fill=(30, 30, 90))
        pixels = np.asarray(frame) + random.normal(0, 2, (384, 512, 3))
        frames.append(Image.fromarray(pixels.round().clip(0, 255).astype(np.uint8)))
    return frames


def image_part(picture: Image.Image, kind: str = "jpeg") -> dict[str, object]:
    file = io.BytesIO()
    picture.save(file, kind, quality=90)
    url = f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}
