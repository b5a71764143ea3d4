"""From a URL to pixels, and the workers that do it."""

import asyncio
import base64
import io
from urllib.parse import quote

import numpy as np
import psutil
import pytest
from msgspec.structs import replace
from PIL import Image, ImageOps

from foveal.checkpoint import load_checkpoint
from foveal.media import image
from foveal.media.item import MediaError, MediaPart, Size
from foveal.media.jobs import Cut, Probe
from foveal.media.library import MediaLibrary
from foveal.media.sources import read_url
from foveal.media.workers import MediaWorkers
from tests.support.pictures import data_url, encoded, noise

DATA = encoded(noise(0))


@pytest.mark.parametrize(
    "url",
    [
        "DATA:image/PNG;charset=utf-8;BASE64," + base64.b64encode(DATA).decode(),
        "data:;base64," + base64.encodebytes(DATA).decode().replace("\n", "\r\n"),
        "data:image/png;base64," + base64.urlsafe_b64encode(DATA).decode().rstrip("="),
        "data:image/png;base64," + quote(base64.b64encode(DATA), safe=""),
        "data:image/png," + quote(DATA),
    ],
    ids=["capitals", "wrapped", "url-safe", "escaped", "no base64"],
)
def test_every_spelling_of_a_data_url_gives_the_same_bytes(url):
    assert read_url(url) == DATA


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_picture_is_measured_and_decoded_upright(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encoded(noise(0), kind, exif=exif)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    assert image.probe(data) == (Size(40, 30) if orientation >= 5 else Size(30, 40))
    assert np.array_equal(image.decode(data), expected)


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (encoded(Image.new("RGBA", (4, 4), (0, 0, 0, 0))), (255, 255, 255)),
        (encoded(Image.new("P", (4, 4), 0), "GIF", transparency=0), (255, 255, 255)),
        (encoded(Image.new("I;16", (4, 4), 0x4040)), (64, 64, 64)),
        (encoded(Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
    ],
    ids=["transparent", "transparent palette", "16-bit", "CMYK"],
)
def test_a_picture_has_the_colour_that_a_person_sees(data, colour):
    assert tuple(image.decode(data)[0, 0]) == colour


def test_a_size_comes_from_the_header_alone():
    assert image.probe(DATA[:60]) == Size(30, 40)


@pytest.fixture(scope="module")
async def pool():
    before = psutil.Process().children()
    async with MediaWorkers(deadline=0.5) as workers:
        await workers.ready()
        (nursery,) = set(psutil.Process().children()) - set(before)
        yield workers, nursery


@pytest.fixture(scope="module")
def family(tiny_vision):
    return load_checkpoint(tiny_vision).family


def slow_job(family):
    """A small file that keeps native code busy for seconds."""
    options = replace(family.options, longest_edge=4096, split=False)
    return Cut(encoded(Image.new("L", (13_000, 13_000))), options, (1,), b"")


async def test_a_job_past_its_deadline_is_ended_and_the_next_one_is_served(pool, family):
    workers, _ = pool
    with pytest.raises(MediaError, match=r"could not be decoded within 0\.5 s"):
        await workers.run(slow_job(family))
    assert (await workers.run(Probe(DATA))).size == Size(30, 40)


async def test_a_worker_that_dies_costs_one_job(pool):
    workers, nursery = pool
    await workers.run(Probe(DATA))
    for worker in (stopped := nursery.children()):
        worker.suspend()
    job = asyncio.create_task(workers.run(Probe(DATA)))
    await asyncio.sleep(0.01)
    for worker in stopped:
        worker.kill()
    with pytest.raises(MediaError, match="could not be decoded"):
        await job
    assert (await workers.run(Probe(DATA))).size == Size(30, 40)


async def test_an_item_is_probed_and_cut_once_however_often_it_comes(pool, family, monkeypatch):
    workers, jobs = pool[0], []
    run = workers.run
    monkeypatch.setattr(workers, "run", lambda job: jobs.append(type(job)) or run(job))
    library = MediaLibrary("model", family, workers)

    async def units(tenant=b""):
        return await library.units(await library.identify(MediaPart("image", data_url(DATA), "part"), tenant))

    first, second = await asyncio.gather(units(), units())
    again, pixels = await units()
    assert jobs == [Probe, Cut]
    assert first[0] == second[0] == again
    assert not pixels
    assert set(again).isdisjoint((await units(b"another tenant"))[0])
