"""Pictures, and the chat messages that carry them."""

import base64
import io
import os
import struct
import zlib
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps


def noise(seed, width=40, height=30):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def shape(colour, kind="ellipse", size=(640, 480)):
    picture = Image.new("RGB", size, "white")
    x, y, radius = size[0] // 2, size[1] // 2, min(size) // 3
    getattr(ImageDraw.Draw(picture), kind)((x - radius, y - radius, x + radius, y + radius), fill=colour)
    return picture


def photos():
    """Four pictures for the real models: drawn ones, or the first in the folder FOVEAL_TEST_PHOTOS."""
    if folder := os.environ.get("FOVEAL_TEST_PHOTOS"):
        files = sorted(Path(folder).iterdir())[:4]
        upright = (ImageOps.exif_transpose(Image.open(file)).convert("RGB") for file in files)
        return [Image.fromarray(np.asarray(photo)) for photo in upright]  # transformers reads no profile
    return [shape("red"), shape("blue", "rectangle"), shape("green"), shape("black", "rectangle", (300, 500))]


def encoded(picture, kind="PNG", **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def png_that_declares(width, height):
    data = encoded(noise(0))
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def turn(role, *parts):
    return {"role": role, "content": [part_of(part) for part in parts]}


def user(*parts):
    return turn("user", *parts)


def image(picture, **fields):
    """An `image_url` part with extra fields, from a picture, a URL or None."""
    if picture is None or isinstance(picture, str):
        return {"type": "image_url", "image_url": picture and {"url": picture}} | fields
    return part_of(picture) | fields


def part_of(part):
    if isinstance(part, dict):
        return part
    if isinstance(part, str):
        return {"type": "text", "text": part}
    data = part if isinstance(part, bytes) else encoded(part)
    return {"type": "image_url", "image_url": {"url": data_url(data)}}
