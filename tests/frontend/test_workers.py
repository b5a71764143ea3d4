"""The media workers, and the library that spares them."""

import asyncio
import tracemalloc

import psutil
import pytest
from msgspec.structs import replace
from PIL import Image

from foveal.media.config import MediaConfig
from foveal.media.content import Size
from foveal.media.item import MediaError, MediaPart
from foveal.media.options import Stated
from foveal.media.processor import MediaProcessor
from foveal.media.sources.reader import SourceReader
from foveal.media.uuids.cache import UuidCache
from foveal.media.workers.jobs import Cut, Probe
from foveal.media.workers.pool import MediaWorkers
from foveal.models.checkpoint import load_checkpoint
from foveal.pipeline.planning import MediaPlanner
from foveal.runtime.admission import Admission
from foveal_shared.fairness import FairThreads
from tests.support.checkpoints import TILE
from tests.support.clips import film, moving, video
from tests.support.pictures import data_url, encoded, noise

DATA = encoded(noise(0))
PROBE = Probe(DATA, "image")


@pytest.fixture(scope="module")
async def workers():
    async with MediaWorkers(deadline=0.5) as pool:
        await pool.ready()
        yield pool


@pytest.fixture(scope="module")
def family(tiny_vision):
    return load_checkpoint(tiny_vision).family


def slow_job(family):
    """A small file that keeps native code busy for seconds."""
    options = replace(family.planners["image"].resolve({}).tiling, size=4096, split=False)
    return Cut(encoded(Image.new("L", (13_000, 13_000))), options, (1,), b"")


async def test_a_job_past_its_deadline_is_ended_and_the_next_one_is_served(workers, family):
    with pytest.raises(MediaError, match=r"could not be decoded within 0\.5 s"):
        await workers.run(slow_job(family))
    assert (await workers.run(PROBE)).facts == Size(30, 40)


async def test_a_worker_that_is_frozen_costs_one_job_and_is_ended(workers):
    await workers.run(PROBE)
    frozen = workers._idle[-1].process
    frozen.suspend()
    with pytest.raises(MediaError, match="could not be decoded within"):
        await workers.run(PROBE)
    assert not (await asyncio.to_thread(psutil.wait_procs, [frozen], 10))[1]
    assert (await workers.run(PROBE)).facts == Size(30, 40)


async def test_a_large_file_reaches_a_worker_without_a_copy_in_the_frontend(workers, monkeypatch):
    monkeypatch.setattr(workers, "_deadline", 60)
    job = Probe(DATA + bytes(2**26), "image")
    tracemalloc.start()
    try:
        assert (await workers.run(job)).facts == Size(30, 40)
        assert tracemalloc.get_traced_memory()[1] < len(job.data) / 8
    finally:
        tracemalloc.stop()


async def test_a_worker_that_dies_while_its_file_is_on_the_way_costs_no_job(workers):
    await workers.run(PROBE)
    doomed = workers._idle[-1].process
    doomed.suspend()
    asyncio.get_running_loop().call_later(0.05, doomed.kill)
    assert (await workers.run(Probe(DATA + bytes(2**23), "image"))).facts == Size(30, 40)
    assert (await workers.run(PROBE)).facts == Size(30, 40)


def long_job(family, frames):
    """Each frame is quick, and all of them are not."""
    tiling = replace(family.planners["video"].resolve({}).tiling, size=2000)
    return Cut(film(moving(frames)), tiling, (1,), b"", tuple(range(frames)))


async def test_each_frame_of_a_video_has_the_whole_deadline(workers, family):
    assert len((await workers.run(long_job(family, 80))).pictures) == 80


async def test_videos_leave_a_worker_for_images_and_stop_when_nobody_waits(workers, family):
    job = long_job(family, 5000)
    videos = [asyncio.create_task(workers.run(job)) for _ in range(workers.size)]
    await asyncio.sleep(0.2)
    assert (await workers.run(PROBE)).facts == Size(30, 40)
    assert not any(task.done() for task in videos)
    busy = [worker.process for worker in workers._workers - set(workers._idle)]
    for task in videos:
        task.cancel()
    assert busy
    assert not (await asyncio.to_thread(psutil.wait_procs, busy, 10))[1]
    assert len((await workers.run(long_job(family, 2))).pictures) == 2


@pytest.fixture
def library(workers, family, monkeypatch):
    """Gives an item's units and the pixels at hand, and lists the jobs that it took."""
    run = workers.run
    media = MediaProcessor(
        workers,
        SourceReader(MediaConfig(), Admission(), FairThreads(2, "request")),
        UuidCache(0),
        cache_mb=0,
    )

    planner = MediaPlanner(family, media)

    async def units(url, modality="image", tenant=b"", **options):
        stated = {name: Stated(value, name) for name, value in options.items()}
        part = MediaPart(modality, url, "part", family.planners[modality].resolve(stated))
        with Admission().reserve() as reservation:
            (found,) = await planner.identify([part], tenant, reservation)
        return await media.units(planner.plan(part, *found, tenant))

    units.jobs = []
    monkeypatch.setattr(workers, "run", lambda job: units.jobs.append(job) or run(job))
    return units


async def test_an_item_is_probed_and_cut_once_however_often_it_comes(library):
    url = data_url(DATA)
    first, second = await asyncio.gather(library(url), library(url))
    again, pixels = await library(url)
    assert list(map(type, library.jobs)) == [Probe, Cut]
    assert first[0] == second[0] == again
    assert not pixels
    assert set(again).isdisjoint((await library(url, tenant=b"another tenant"))[0])


async def test_other_options_need_no_second_probe_and_the_same_layout_no_second_cut(library):
    for options in ({}, {"max_pixels": 10**9}, {"max_pixels": 1}, {"size.longest_edge": TILE}):
        await library(data_url(DATA), **options)
    assert list(map(type, library.jobs)) == [Probe, Cut, Cut]


async def test_only_the_new_frames_of_a_clip_are_decoded(library):
    pictures, clip = [noise(seed) for seed in range(5)], video(film(moving(21)))["video_url"]["url"]
    await library(video(pictures[:4])["video_url"]["url"], "video")
    await library(clip, "video", num_frames=2)
    library.jobs.clear()
    await library(video(pictures[1:])["video_url"]["url"], "video")
    await library(clip, "video", num_frames=3)
    probe, frame, file = library.jobs
    assert (probe.data, frame.data, file.frames) == (encoded(pictures[4]), encoded(pictures[4]), (10,))


async def test_the_memos_of_a_small_engine_forget_the_oldest_of_many_images(library):
    urls = [data_url(encoded(noise(seed, 2, 2))) for seed in range(1100)]
    for url in urls:
        await library(url)
    library.jobs.clear()
    await library(urls[-1])
    await library(urls[0])
    assert [(type(job), data_url(job.data)) for job in library.jobs] == [(Probe, urls[0]), (Cut, urls[0])]
