"""Files as cameras, scanners and older programs write them. The model sees what a viewer shows."""

import io
import struct
from fractions import Fraction

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image, ImageOps, PngImagePlugin

from foveal.media.content import Animation, Size
from foveal.media.item import MediaError
from foveal.media.workers import headers, image, sound, video
from tests.support.clips import film, with_sound
from tests.support.pictures import encoded, noise, shape
from tests.support.sounds import RATE, melody, recording

PQ, HLG, BT2020, P3 = 16, 18, 9, 12
RAMP = np.arange(0, 256, 16, dtype=np.uint8).repeat(4)[None, :, None].repeat(16, 0).repeat(3, 2)


def first_frame(data):
    return next(video.decode(data, [0]))


def tagged(kind, pixels, primaries, transfer):
    """A file whose colour space is named by number."""
    picture = Image.fromarray(pixels)
    if kind == "video":

        def tag(stream):
            stream.pix_fmt, stream.color_trc, stream.color_primaries = "yuv444p10le", transfer, primaries

        return first_frame(film([pixels], "matroska", "ffv1", prepare=tag))
    if kind == "PNG":
        chunks = PngImagePlugin.PngInfo()
        chunks.add(b"cICP", bytes([primaries, transfer, 0, 1]))
        return image.decode(encoded(picture, pnginfo=chunks))
    if kind == "AVIF":
        data = encoded(picture, "AVIF", quality=100, subsampling="4:4:4")
        return image.decode(
            data.replace(b"nclx\0\1\0\x0d", b"nclx" + struct.pack(">2H", primaries, transfer))
        )
    file, space = io.BytesIO(), {"color_primaries": primaries, "transfer_characteristics": transfer}
    pillow_heif.from_pillow(picture).save(file, quality=-1, chroma=444, **space)
    return image.decode(file.getvalue())


@pytest.mark.parametrize("kind", ["video", "PNG", "AVIF", "HEIF"])
@pytest.mark.parametrize(("transfer", "grey", "paper"), [(HLG, 6, 12), (PQ, 6, 9)])
def test_hdr_is_tone_mapped(kind, transfer, grey, paper):
    """By ITU-R BT.2408 a grey card is at 38% of both signals, and paper at 75% of HLG and 58% of PQ."""
    levels = tagged(kind, RAMP, BT2020, transfer)[8, 2::4, 1].astype(int)
    assert abs(levels[grey] - 100) < 6  # 26 of 203 nits, in sRGB
    assert 215 < levels[paper] < 240
    assert (np.diff(levels[1 : paper + 4]) > 0).all()


@pytest.mark.parametrize("kind", ["video", "PNG", "AVIF", "HEIF"])
def test_wide_primaries_are_converted_and_those_of_srgb_are_kept(kind):
    pixels = np.full((16, 16, 3), (200, 100, 50), np.uint8)
    assert np.abs(tagged(kind, pixels, P3, 13)[8, 8] - np.array([215, 93, 31])).max() <= 3  # by CSS Color 4
    assert np.abs(tagged(kind, pixels, 1, 13)[8, 8] - np.array([200, 100, 50])).max() <= 2


@pytest.mark.parametrize(
    ("container", "codec"), [("mp4", "mpeg4"), ("matroska", "libx264"), ("mpegts", "mpeg2video")]
)
def test_an_anamorphic_clip_has_the_shape_that_it_is_shown_in(container, codec):
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(64, 45)

    data = film([np.zeros((576, 720, 3), np.uint8)] * 3, container, codec, 25, prepare=widen)
    assert first_frame(data).shape == (576, 1024, 3)


def test_a_clip_is_cropped_to_its_clean_aperture():
    whole = film(
        [np.asarray(noise(0, 64, 48))], "mov", "rawvideo", prepare=lambda s: setattr(s, "pix_fmt", "uyvy422")
    )
    start = whole.index(b"clap") + 4
    cropped = whole[:start] + struct.pack(">8i", 40, 1, 60, 2, -4, 1, 3, 1) + whole[start + 32 :]
    assert first_frame(whole).shape == (48, 64, 3)
    assert np.array_equal(first_frame(cropped), first_frame(whole)[12:42, 8:48])


@pytest.mark.parametrize("is_interlaced", [False, True])
def test_an_interlaced_clip_is_not_combed(is_interlaced):
    fields = np.zeros((64, 64, 3), np.uint8)
    fields[0::2, 8:24] = fields[1::2, 40:56] = 255  # a bar that has moved between the two fields
    options = {"x264-params": "qp=1" + ":tff=1" * is_interlaced}
    frame = first_frame(film([fields] * 3, **options))[4:-4].astype(int)
    assert (np.abs(np.diff(frame, axis=0)).max() < 30) == is_interlaced
    assert frame.max() > 240


@pytest.mark.parametrize("codec", ["libvpx", "libvpx-vp9"])
def test_what_is_transparent_in_a_webm_is_white(codec):
    pixels = np.zeros((32, 64, 4), np.uint8)
    pixels[:, 32:, 3] = 255
    options = {"auto-alt-ref": "0", "prepare": lambda stream: setattr(stream, "pix_fmt", "yuva420p")}
    for frame in video.decode(film([pixels] * 30, "webm", codec, **options), [0, 29]):
        assert frame[16, 8].min() > 245
        assert frame[16, 56].max() < 10


@pytest.mark.parametrize(
    "options", [{}, {"progressive": True}, {"restart_marker_blocks": 1}, {"optimize": True}], ids=str
)
def test_a_jpeg_may_lack_its_last_bytes_but_no_visible_part(options):
    whole = encoded(noise(0, 320, 240), "JPEG", **options)
    expected = image.decode(whole)
    assert np.array_equal(image.decode(whole[:-1]), expected)
    assert (image.decode(whole[:-2]) != expected).any(2).mean() < 0.005
    assert (image.decode(whole[:-15]) != expected).any(2).mean() < 0.005
    assert (image.is_plain(whole), image.is_plain(whole[:-2])) == (True, False)
    for share in (0.1, 0.5, 0.9):
        with pytest.raises(MediaError, match="a visible part is missing"):
            image.decode(whole[: int(share * len(whole))])


def test_an_avif_whose_alpha_has_no_size_is_read():
    picture = shape("red", size=(64, 48)).convert("RGBA")
    picture.putalpha(Image.linear_gradient("L").resize(picture.size))
    data = bytearray(whole := encoded(picture, "AVIF", quality=100, subsampling="4:4:4"))
    links = data.index(b"ipma") + 14
    alpha = links + data[links] + 4  # the second item's first link, which is to its size
    data[alpha] = data[alpha + 1]
    assert image.probe(bytes(data)) == Size(48, 64)
    assert np.abs(image.decode(bytes(data)) - image.decode(whole).astype(int)).max() <= 3


def saved(values, **options):
    tifffile.imwrite(file := io.BytesIO(), values, **{"photometric": "rgb"} | options)
    return file.getvalue()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"byteorder": ">"},
        {"tile": (16, 16)},
        {"compression": "lzw"},
        {"compression": "zlib", "predictor": True},
    ],
    ids=str,
)
@pytest.mark.parametrize(("kind", "white"), [("f2", 1), ("f4", 1), ("f4", 255), ("f8", 1)])
def test_a_tiff_with_colour_in_floats_is_read(kind, white, options):
    data = saved((np.asarray(noise(0)) / 255 * white).astype(kind), **options)
    assert image.probe(data) == Size(30, 40)
    assert np.array_equal(image.decode(data), noise(0))


def test_such_a_tiff_may_have_planes_pages_an_orientation_and_alpha():
    values = np.asarray(noise(0), np.float32) / 255
    assert np.array_equal(image.decode(saved(np.moveaxis(values, 2, 0), planarconfig="separate")), noise(0))
    assert np.array_equal(image.decode(saved(np.stack([0 * values, values])), 1), noise(0))
    assert np.array_equal(image.decode(saved(values, extratags=[(274, "H", 1, 6)])), np.rot90(noise(0), -1))
    for alpha, red in (("unassalpha", 1), ("assocalpha", 0.5)):
        pixels = image.decode(saved(np.full((4, 4, 4), (red, 0, 0, 0.5), np.float32), extrasamples=[alpha]))
        assert pixels[0, 0].tolist() == pytest.approx([255, 127, 127], abs=1)


def test_a_whole_tiff_that_cannot_be_read_is_not_called_damaged():
    with pytest.raises(MediaError, match="a TIFF whose kind of samples or compression cannot be read"):
        image.probe(saved(np.zeros((4, 4, 7), np.float32), photometric="minisblack", planarconfig="contig"))


def test_a_jpeg_xl_may_be_lossy_or_hold_linear_light_in_16_bits():
    lossy = image.decode(encoded(Image.new("RGB", (32, 32), (200, 100, 50)), "JXL"))
    assert lossy[16, 16].tolist() == pytest.approx([200, 100, 50], abs=2)
    half = imagecodecs.jpegxl_encode(np.full((8, 8, 3), 2**15, np.uint16), lossless=True)
    grey = [188] * 3  # half the light, in sRGB
    assert image.decode(bytes(half))[4, 4].tolist() == pytest.approx(grey, abs=1)


@pytest.mark.parametrize("boxed", [False, True])
@pytest.mark.parametrize("size", [(40, 30), (64, 64), (333, 7), (160, 90), (9, 600)], ids=str)
def test_a_jpeg_xl_is_read_and_its_size_is_known_before_it_is_decoded(size, boxed):
    data = encoded(picture := noise(0, *size), "JXL", lossless=True, use_container=boxed)
    assert headers.jxl_size(data) == image.probe(data) == Size(*size[::-1])
    assert np.array_equal(image.decode(data), picture)


def test_a_jpeg_xl_that_was_made_from_a_sideways_jpeg_is_turned_once(tmp_path):
    tags = Image.Exif()
    tags[274] = 6
    shape("red", "rectangle", (60, 40)).rotate(20).save(tmp_path / "a.jpg", exif=tags)
    with Image.open(tmp_path / "a.jpg") as jpeg:
        data = encoded(jpeg, "JXL", lossless_jpeg=True)
        assert np.array_equal(image.decode(data), ImageOps.exif_transpose(jpeg))


def test_a_huge_jpeg_xl_is_refused_from_its_header():
    square = 3 << 1 | (2**20 - 1) << 3 | 1 << 33
    with pytest.raises(MediaError, match="is 1048576x1048576, above the limit"):
        image.probe(b"\xff\x0a" + square.to_bytes(14, "little"))


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "AVIF"])
def test_an_animation_is_told_from_a_still(kind):
    assert image.probe(encoded(noise(0), kind, save_all=True, append_images=[noise(1)])) == Animation(
        Size(30, 40)
    )
    assert image.probe(encoded(noise(0), kind)) == Size(30, 40)


@pytest.mark.parametrize(
    ("container", "codec"), [("ac3", "ac3"), ("eac3", "eac3"), ("wv", "wavpack"), ("tta", "tta")]
)
def test_sound_from_television_and_archives_is_read(container, codec):
    data = recording(melody(rate=48_000), 48_000, container, codec)
    assert sound.probe(data).seconds == pytest.approx(1.5, abs=0.05)
    expected, heard = melody(), sound.decode(data, RATE, len(melody()) + 200)
    assert np.correlate(heard, expected).max() > 0.9 * expected @ expected


def test_a_clip_says_whether_it_has_sound():
    clip = film([RAMP] * 3)
    assert (video.probe(clip).has_sound, video.probe(with_sound(clip, melody())).has_sound) == (False, True)
