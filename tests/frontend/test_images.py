"""Images as people save them, and as Python holds them. The model sees what a viewer shows."""

import io
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms, ImageFile, ImageOps

from foveal.media.content import Animation, Size, hashed
from foveal.media.item import MediaError
from foveal.media.sources.objects import copy_frames, copy_image
from foveal.media.workers import image
from tests.support.clips import film, moving
from tests.support.pictures import encoded, noise, shape

PICTURE = np.asarray(noise(0))


def tagged(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def filled(mode, colour, kind="TIFF", **options):
    return encoded(Image.new(mode, (8, 8), colour), kind, **options)


def with_red_and_blue_swapped():
    """sRGB's profile, whose red channel now shows as blue."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return profile.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")


def cmyk_profile_of_grey_inks():
    """Paper is white and black ink is black. Any other ink prints the middle grey L* = 50."""
    corners = b"".join(bytes([lightness, 128, 128]) for lightness in [255, 0, *[128, 0] * 7])
    identity, ramp = struct.pack(">9i", *(65536 * (n % 4 == 0) for n in range(9))), bytes(range(256))
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + identity + ramp * 4 + corners + ramp * 3
    header = struct.pack(">I4xI", 144 + len(table), 0x02100000) + b"prtrCMYKLab " + bytes(12) + b"acsp"
    return header.ljust(128, b"\0") + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_picture_is_measured_and_decoded_upright(kind, orientation):
    data = encoded(noise(0), kind, exif=tagged(orientation))
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    assert image.probe(data) == (Size(40, 30) if orientation >= 5 else Size(30, 40))
    assert np.array_equal(image.decode(data), expected)
    assert np.array_equal(image.decode(copy_image(Image.open(io.BytesIO(data)))), expected)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_heic_is_turned_once(orientation):
    picture = shape("red", size=(96, 64))
    picture.paste("blue", (0, 0, 32, 16))
    data = encoded(picture, "HEIF", exif=tagged(orientation).tobytes(), quality=-1, chroma=444)
    expected = image.decode(encoded(picture, exif=tagged(orientation)))
    assert image.probe(data) == Size(*expected.shape[:2])
    assert np.abs(image.decode(data).astype(int) - expected).max() <= 2


def test_an_orientation_behind_a_png_s_pixels_or_in_xmp_is_found_without_decoding(monkeypatch):
    png, chunk = encoded(noise(0)), b"eXIf" + tagged(6).tobytes().removeprefix(b"Exif\0\0")
    late = png[:-12] + (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) + png[-12:]
    xmp = encoded(noise(0), "WEBP", lossless=True, xmp=b'<rdf:Description tiff:Orientation="6"/>')
    for data in (late, xmp):
        assert np.array_equal(image.decode(data), np.rot90(PICTURE, -1))
    monkeypatch.setattr(ImageFile.ImageFile, "load", None)
    assert image.probe(late) == image.probe(xmp) == Size(40, 30)


WHITE, GREY, RED = (255, 255, 255), (64, 64, 64), (255, 0, 0)
COLOURS = {
    "transparent": (filled("RGBA", (0, 0, 0, 0), "PNG"), WHITE),
    "half transparent": (filled("RGBA", (0, 0, 0, 191), "PNG"), GREY),
    "transparent grey": (filled("LA", (0, 0), "PNG"), WHITE),
    "transparent palette": (filled("P", 0, "GIF", transparency=0), WHITE),
    "palette with alphas": (filled("P", 0, "PNG", transparency=b"\0"), WHITE),
    "colour key": (filled("RGB", (1, 2, 3), "PNG", transparency=(1, 2, 3)), WHITE),
    "16-bit colour key": (filled("I;16", 7, "PNG", transparency=7), WHITE),
    "transparent WebP": (filled("RGBA", (0, 0, 0, 0), "WEBP"), WHITE),
    "transparent AVIF": (filled("RGBA", (0, 0, 0, 0), "AVIF"), WHITE),
    "transparent HEIC": (filled("RGBA", (0, 0, 0, 0), "HEIF"), WHITE),
    "one bit": (filled("1", 1, "PNG"), WHITE),
    "16-bit PNG": (filled("I;16", 0x4040, "PNG"), GREY),
    "dark 16-bit PNG": (filled("I;16", 100, "PNG"), (0, 0, 0)),
    "16-bit big-endian TIFF": (filled("I;16B", 0x4040), GREY),
    "16-bit PGM": (filled("I;16", 0x4040, "PPM"), GREY),
    "16-bit JPEG 2000": (filled("I;16", 0x4040, "JPEG2000"), GREY),
    "16-bit HEIC": (filled("I;16", 0x4040, "HEIF"), GREY),
    "32-bit TIFF": (filled("I", 0x4040), GREY),
    "floats up to 1": (filled("F", 64 / 255), GREY),
    "floats up to 255": (filled("F", 64), GREY),
    "CMYK JPEG": (filled("CMYK", (0, 255, 255, 0), "JPEG"), RED),
    "CMYK TIFF": (filled("CMYK", (0, 255, 255, 0)), RED),
    "CMYK with a profile": (
        filled("CMYK", (255, 0, 0, 0), "JPEG", icc_profile=cmyk_profile_of_grey_inks()),
        (119, 119, 119),
    ),
    "Lab": (filled("LAB", (255, 128, 128)), WHITE),
    "RGB with a profile": (filled("RGB", "blue", "PNG", icc_profile=with_red_and_blue_swapped()), RED),
    "damaged profile": (filled("RGB", "red", "PNG", icc_profile=b"nonsense"), RED),
    "profile of another mode": (filled("L", 64, "PNG", icc_profile=with_red_and_blue_swapped()), GREY),
    "BMP": (filled("RGB", "red", "BMP"), RED),
    "icon": (filled("RGB", "red", "ICO", sizes=[(8, 8)]), RED),
    "JPEG with a preview": (filled("L", 64, "MPO", save_all=True, append_images=[noise(0)]), GREY),
    "animation": (filled("RGB", "red", "GIF", save_all=True, append_images=[noise(0, 8, 8)]), RED),
}


@pytest.mark.parametrize("name", COLOURS)
def test_a_picture_has_the_colour_that_a_person_sees(name):
    data, colour = COLOURS[name]
    pixels = image.decode(data)
    assert image.probe(data) == (Animation(Size(8, 8)) if name == "animation" else Size(8, 8))
    assert pixels[4, 4].tolist() == pytest.approx(colour, abs=1)
    assert np.array_equal(image.decode(copy_image(Image.open(io.BytesIO(data)))), pixels)


@pytest.mark.parametrize("mode", Image.MODES)
def test_every_mode_of_pillow_can_be_read(mode):
    assert image.decode(copy_image(Image.new(mode, (5, 4)))).shape == (4, 5, 3)


def test_an_srgb_profile_changes_no_pixel():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    assert np.array_equal(image.decode(encoded(noise(0), icc_profile=profile)), PICTURE)


def test_measurements_on_no_usual_scale_are_stretched():
    heights = Image.fromarray(np.array([[-400, np.nan, 1200]], np.float32))
    assert image.decode(encoded(heights, "TIFF"))[0, :, 0].tolist() == [0, 64, 255]


def test_a_size_comes_from_the_header_alone():
    assert image.probe(encoded(noise(0))[:60]) == Size(30, 40)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "GIF", "BMP", "TIFF"])
@pytest.mark.parametrize("share", [0.01, 0.5, 0.9])
def test_a_truncated_file_is_called_damaged(kind, share):
    data = encoded(noise(0, 64, 64), kind)
    with pytest.raises(MediaError, match="is a damaged image"):
        image.decode(data[: int(len(data) * share)])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b'<?xml version="1.0"?>\n<svg>', "an SVG"),
        (b'<?xml version="1.0"?><Error>', "an XML document"),
        (b'{"error": "expired"}', "JSON"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "not an image"),
        (film(moving(2)), "a video"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_kind_of_file_is_named(data, cause):
    with pytest.raises(MediaError, match=f"is {cause}"):
        image.probe(data)


ARRAYS = {
    "bytes, channels last": PICTURE,
    "bytes, channels first": PICTURE.transpose(2, 0, 1),
    "not contiguous": PICTURE[::-1].copy()[::-1],
    "16 bits": PICTURE.astype(np.uint16) * 257,
    "wide integers": PICTURE.astype(np.int64),
    "floats up to 1": PICTURE / 255,
    "floats up to 255": PICTURE.astype(np.float32),
    "opaque alpha": np.dstack([PICTURE, np.full((30, 40), 255, np.uint8)]),
    "tensor": torch.tensor(PICTURE).permute(2, 0, 1),
    "tensor with a gradient": (torch.tensor(PICTURE).permute(2, 0, 1) / 255).requires_grad_(),
    "bfloat16 tensor": torch.tensor(PICTURE).bfloat16(),
}


@pytest.mark.parametrize("name", ARRAYS)
def test_every_form_of_an_array_is_the_same_picture(name):
    value = ARRAYS[name]
    assert copy_image(value) == copy_image(noise(0)) == copy_frames(value[None])[0]


def test_grey_arrays_masks_and_overshoots_are_read():
    assert copy_image(PICTURE[:3, :, 0]) == copy_image(Image.fromarray(PICTURE[:3, :, 0]))
    assert copy_image(np.array([[True, False]])).pixels == b"\xff\0"
    assert copy_image(np.array([[1.03, -0.02, 0.2]])).pixels == b"\xff\0\x33"


def test_one_scale_holds_for_all_the_frames_of_an_array():
    frames = np.stack([np.full((8, 8, 3), level, np.float32) for level in (1, 200)])
    assert [frame.pixels[0] for frame in copy_frames(frames)] == [1, 200]


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (np.zeros((13, 64, 576)), r"has shape \(13, 64, 576\)"),
        (np.zeros((0, 5, 3)), "has shape"),
        (np.zeros(9), "has shape"),
        (np.array([["a"]]), "must be numbers"),
        (PICTURE / 127.5 - 1, "do not normalise"),
        (np.full((4, 4), np.nan), "has values from nan"),
        (Image.new("RGB", (0, 5)), "has no pixels"),
        (Image.open(io.BytesIO(encoded(noise(0))[:900])), "damaged"),
        (3.5, "is of type float"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_object_that_is_no_picture_is_named(value, cause):
    with pytest.raises(MediaError, match=cause):
        copy_image(value)


def test_objects_with_the_same_bytes_and_another_shape_type_mode_or_palette_have_other_keys():
    data = np.arange(1800).astype(np.uint8)
    red, blue = Image.new("P", (4, 4)), Image.new("P", (4, 4))
    red.putpalette([255, 0, 0])
    blue.putpalette([0, 0, 255])
    arrays = [data.reshape(20, 30, 3), data.reshape(30, 20, 3), data.reshape(20, 90)]
    modes = [Image.frombytes(mode, (20, 30), data.tobytes()) for mode in ("HSV", "YCbCr")]
    objects = [*arrays, data.view(np.uint16).reshape(20, 45), *modes, red, blue]
    assert len({hashed(copy_image(value)).key for value in objects}) == len(objects)
