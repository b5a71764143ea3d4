"""`POST /playground/describe` tells what a file is from its content."""

import base64
import io
import json

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from tests.support.checkpoints import save_text_model
from tests.support.clips import film, moving, video, with_sound
from tests.support.documents import book, file_part, locked, tiff
from tests.support.pictures import encoded, image, noise, png_that_declares, shape
from tests.support.servers import serving
from tests.support.sounds import melody, recording, sound

pillow_heif.register_heif_opener()

RED, BLUE = (Image.new("RGB", (1200, 600), colour) for colour in ("red", "blue"))
PARTS = {"image": image, "video": video, "audio": sound, "document": file_part}


async def describe(server, data, **fields):
    """The name and the type are wrong on purpose."""
    files = {"file": ("a.txt", data, "text/plain")}
    return await server.http.post("/playground/describe", files=files, data=fields)


def pictures(reply):
    urls = reply.raise_for_status().json()["thumbnails"]
    return [Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))) for url in urls]


def facts(reply):
    assert reply.status_code == 200, reply.text
    return {name: value for name, value in reply.json().items() if name not in ("thumbnails", "warnings")}


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        *(
            pytest.param(encoded(RED, name), {"kind": "image", "width": 1200, "height": 600}, id=name)
            for name in ("JPEG", "HEIF", "TIFF", "GIF", "BMP")
        ),
        pytest.param(tiff(RED, BLUE, BLUE), {"kind": "document", "pages": 3, "chosen_pages": 3}, id="pages"),
    ],
)
async def test_a_picture_gets_its_facts_a_thumbnail_and_its_uuid(server, data, expected):
    reply = await describe(server, data, uuid="picture")
    assert facts(reply) == expected
    thumbnail, *others = pictures(reply)
    assert len(others) == expected.get("pages", 1) - 1
    assert thumbnail.size == (512, 256)
    assert np.allclose(thumbnail.getpixel((9, 9)), (255, 0, 0), atol=8)
    part = PARTS[expected["kind"]](None, uuid="picture")
    assert await server.tokens(part) == await server.tokens(data)


async def test_a_pdf_of_more_pages_than_fit_is_drawn_and_a_text_has_no_pages(server):
    reply = await describe(server, book("first", *[""] * 1100))
    assert facts(reply) == {"kind": "document", "pages": 1101, "chosen_pages": 1101}
    page, *others = pictures(reply)
    assert len(others) == 5
    assert page.size == (384, 512)
    assert np.asarray(page).min() < 100
    for text in (b"plain words", b'{"a": 1}', b"ID3 is a tag", b"BMW and others"):
        assert facts(await describe(server, text, uuid="text")) == {"kind": "document"}
        assert await server.tokens(file_part(None, uuid="text")) == await server.tokens(text.decode())


async def test_a_document_shows_its_chosen_pages(server):
    data = tiff(RED, BLUE, RED, RED)
    reply = await describe(server, data, mm_processor_kwargs='{"pages": "2,4-9"}')
    assert facts(reply) == {"kind": "document", "pages": 4, "chosen_pages": 2}
    assert np.allclose(
        [page.getpixel((9, 9)) for page in pictures(reply)], [(0, 0, 255), (255, 0, 0)], atol=8
    )
    refused = await describe(server, data, mm_processor_kwargs='{"pages": 5}')
    assert "names page 5, but file has only 4" in refused.json()["error"]["message"]


async def test_a_clip_shows_the_frames_that_the_model_gets(server):
    greys = [np.full((48, 64, 3), 8 * number, np.uint8) for number in range(30)]
    three = {"num_frames": 3}
    reply = await describe(
        server, film(greys, "mov", "libx265"), uuid="clip", mm_processor_kwargs=json.dumps(three)
    )
    assert facts(reply) == {"kind": "video", "seconds": 3, "frames": 30, "sampled_frames": 3}
    part = video(None, uuid="clip", mm_processor_kwargs=three)
    assert await server.tokens(part) != await server.tokens(
        video(None, uuid="clip", mm_processor_kwargs={"num_frames": 2})
    )
    shown = [round(np.asarray(picture).mean() / 8) for picture in pictures(reply)]
    assert shown == np.linspace(0, 29, 3, dtype=int).tolist()

    again = {"uuid": "clip", "kind": "video", "mm_processor_kwargs": {"num_frames": 2}}
    assert len(pictures(await server.http.post("/playground/describe", json=again))) == 2
    unknown = await server.http.post("/playground/describe", json=again | {"uuid": "unknown"})
    assert unknown.json()["error"]["type"] == "media_cache_miss"
    animation = encoded(noise(1), "GIF", save_all=True, append_images=[noise(2)])
    assert facts(await describe(server, animation))["kind"] == "video"


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"", "file is empty"),
        (bytes(range(256)), "file is in an unknown format or encoding; send an image, a video"),
        (b"PK\x03\x04\0\0", "file is a ZIP archive"),
        (encoded(noise(5, 200, 200), "JPEG")[:3000], "file is a damaged image"),
        (png_that_declares(20_000, 20_000), "above the limit"),
        (film(moving(9))[:600], "file is a damaged or unfinished video"),
        (locked(), "password"),
        (recording(melody()), "file: this model reads only text, images and video"),
        (recording(melody(), container="mp4", codec="aac"), "this model reads only"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_refused_file_is_explained_and_leaves_its_uuid_alone(server, data, problem):
    await describe(server, encoded(noise(1)), uuid="kept")
    reply = await describe(server, data, uuid="kept")
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "file")
    assert problem in reply.json()["error"]["message"]
    assert await server.tokens(image(None, uuid="kept")) == await server.tokens(noise(1))


async def test_it_reads_no_url_and_needs_a_file(server):
    for body in ({}, {"uuid": "a"}, {"file": f"{server.url}/playground/icon.svg"}):
        reply = await server.http.post("/playground/describe", json=body)
        assert "file must be uploaded in a form" in reply.json()["error"]["message"]


async def test_a_model_that_hears_takes_a_sound_and_a_clip_stays_a_clip(tiny):
    async with serving(tiny("gemma4"), mm_processor_kwargs={"num_frames": 2}) as server:
        wave = recording(melody(1.5))
        assert facts(await describe(server, wave, uuid="a")) == {"kind": "audio", "seconds": 1.5}
        assert await server.tokens(sound(None, uuid="a")) == await server.tokens(sound(wave))
        in_mp4 = recording(melody(), container="mp4", codec="aac")
        assert facts(await describe(server, in_mp4))["kind"] == "audio"
        clip = with_sound(film(moving(16)), melody())
        assert facts(await describe(server, clip))["kind"] == "video"
        refused = await describe(server, clip.replace(b"avc1", b"none"))
        assert "codec that cannot be decoded" in refused.json()["error"]["message"]


async def test_a_text_model_takes_only_what_has_text_and_only_with_the_key(tmp_path):
    async with serving(save_text_model(tmp_path), api_key=["key"]) as server:
        assert (await describe(server, book("a"))).status_code == 401
        server.http.headers["x-api-key"] = "key"
        assert facts(await describe(server, book("a", "b"), uuid="a"))["pages"] == 2
        assert await server.tokens(file_part(None, uuid="a"))
        for data in (encoded(shape("red")), tiff(RED, BLUE), film(moving(3))):
            assert "this model reads" in (await describe(server, data)).json()["error"]["message"]
