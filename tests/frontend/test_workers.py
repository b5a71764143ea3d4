"""The media workers, and the caches that save them work."""

import asyncio
import os
import tracemalloc
import weakref

import psutil
import pytest
from msgspec.structs import replace
from PIL import Image

from foveal.media import content
from foveal.media.config import MediaConfig
from foveal.media.content import Size, hashed
from foveal.media.item import MediaError, MediaPart
from foveal.media.options import Stated
from foveal.media.processor import MediaProcessor
from foveal.media.sources.reader import SourceReader
from foveal.media.uuids.cache import UuidCache
from foveal.media.workers.jobs import Decode, Probe
from foveal.media.workers.pool import MediaWorkers
from foveal.models.checkpoint import load_checkpoint
from foveal.pipeline.planning import MediaPlanner
from foveal.runtime.admission import Admission
from foveal_shared.fairness import FairThreads
from foveal_shared.forks import MemoryFile
from tests.support.checkpoints import TILE
from tests.support.clips import film, moving, video
from tests.support.pictures import data_url, encoded, noise

DATA = encoded(noise(0))


async def probed(workers, data=DATA):
    (size,) = await workers.run(Probe("image"), hashed(data))
    return size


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
    return Decode(options, (1,), b""), hashed(encoded(Image.new("L", (13_000, 13_000))))


async def test_a_job_past_its_deadline_is_ended_and_the_next_one_is_served(workers, family):
    with pytest.raises(MediaError, match=r"could not be decoded within 0\.5 s"):
        await workers.run(*slow_job(family))
    assert await probed(workers) == Size(30, 40)


async def test_a_worker_that_is_frozen_costs_one_job_and_is_ended(workers):
    await probed(workers)
    frozen = workers._idle[-1].process
    frozen.suspend()
    with pytest.raises(MediaError, match="could not be decoded within"):
        await probed(workers)
    assert not (await asyncio.to_thread(psutil.wait_procs, [frozen], 10))[1]
    assert await probed(workers) == Size(30, 40)


async def test_a_large_file_reaches_a_worker_without_a_copy_in_the_frontend(workers, monkeypatch):
    monkeypatch.setattr(workers, "_deadline", 60)
    data = DATA + bytes(2**26)
    tracemalloc.start()
    try:
        assert await probed(workers, data) == Size(30, 40)
        assert tracemalloc.get_traced_memory()[1] < len(data) / 8
    finally:
        tracemalloc.stop()


async def test_a_file_is_copied_once_for_all_its_jobs_and_held_once(workers, family, monkeypatch):
    monkeypatch.setattr(workers, "_deadline", 60)
    copies, copy = [], MemoryFile.of
    monkeypatch.setattr(MemoryFile, "of", lambda data: copies.append(len(data)) or copy(data))
    monkeypatch.setattr(content, "_shared", weakref.WeakSet())
    job, file = long_job(family, 3)
    data = file.data
    await workers.run(Probe("video"), file)
    assert len(await workers.run(job, file)) == 3
    assert copies == [len(data)]
    assert isinstance(file.data, MemoryFile)
    assert hashed(data, kept=file) is file
    assert hashed(data[:-1] + b"?", kept=file).key != file.key
    with pytest.raises(PermissionError):
        os.pwrite(file.data.descriptor, b"?", 0)


async def test_files_that_are_kept_take_few_descriptors(workers):
    await probed(workers)
    before, files = psutil.Process().num_fds(), [hashed(DATA + bytes(size)) for size in range(200)]
    for file in files:
        assert await workers.run(Probe("image"), file) == [Size(30, 40)]
    assert psutil.Process().num_fds() <= before + 32


async def test_a_worker_that_dies_while_its_file_is_on_the_way_costs_no_job(workers, monkeypatch):
    monkeypatch.setattr(workers, "_deadline", 60)
    await probed(workers)
    doomed = workers._idle[-1].process
    doomed.suspend()
    asyncio.get_running_loop().call_later(0.05, doomed.kill)
    assert await probed(workers, DATA + bytes(2**23)) == Size(30, 40)
    assert await probed(workers) == Size(30, 40)


def long_job(family, frames):
    """Each frame is quick, and all of them are not."""
    tiling = replace(family.planners["video"].resolve({}).tiling, size=2000)
    return Decode(tiling, (1,), b"", tuple(range(frames))), hashed(film(moving(frames)))


async def test_each_frame_of_a_video_has_the_whole_deadline(workers, family):
    assert len(await workers.run(*long_job(family, 80))) == 80


async def test_videos_leave_a_worker_for_images_and_stop_when_nobody_waits(workers, family):
    job = long_job(family, 5000)
    videos = [asyncio.create_task(workers.run(*job)) for _ in range(workers.size)]
    await asyncio.sleep(0.2)
    assert await probed(workers) == Size(30, 40)
    assert not any(task.done() for task in videos)
    busy = [worker.process for worker in workers._workers - set(workers._idle)]
    for task in videos:
        task.cancel()
    assert busy
    assert not (await asyncio.to_thread(psutil.wait_procs, busy, 10))[1]
    assert len(await workers.run(*long_job(family, 2))) == 2


@pytest.fixture
def units_of(workers, family, monkeypatch):
    """Gives an item's units and the pixels at hand, and lists the jobs that it took."""
    monkeypatch.setattr(workers, "_deadline", 60)  # one of a thousand jobs may meet a busy machine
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
        return await planner.item(found, await planner.plan(part, found.header), tenant).make_units()

    def listed(job, file, *rest):
        units.jobs.append(job)
        units.files.append(bytes(file.view()))
        return run(job, file, *rest)

    units.jobs, units.files = [], []
    monkeypatch.setattr(workers, "run", listed)
    return units


async def test_an_item_is_probed_and_decoded_once_however_often_it_comes(units_of):
    url = data_url(DATA)
    first, second = await asyncio.gather(units_of(url), units_of(url))
    again, pixels = await units_of(url)
    assert list(map(type, units_of.jobs)) == [Probe, Decode]
    assert first[0] == second[0] == again
    assert not pixels
    assert set(again).isdisjoint((await units_of(url, tenant=b"another tenant"))[0])


async def test_other_options_need_no_second_probe_and_the_same_layout_no_second_decoding(units_of):
    for options in ({}, {"max_pixels": 10**9}, {"max_pixels": 1}, {"size.longest_edge": TILE}):
        await units_of(data_url(DATA), **options)
    assert list(map(type, units_of.jobs)) == [Probe, Decode, Decode]


async def test_only_the_new_frames_of_a_clip_are_decoded(units_of):
    pictures, clip = [noise(seed) for seed in range(5)], video(film(moving(21)))["video_url"]["url"]
    await units_of(video(pictures[:4])["video_url"]["url"], "video")
    await units_of(clip, "video", num_frames=2)
    units_of.jobs.clear()
    await units_of(video(pictures[1:])["video_url"]["url"], "video")
    await units_of(clip, "video", num_frames=3)
    _, _, file = units_of.jobs
    assert (*units_of.files[-3:-1], file.frames) == (encoded(pictures[4]), encoded(pictures[4]), (10,))


async def test_the_caches_of_a_small_engine_forget_the_oldest_of_many_images(units_of):
    urls = [data_url(encoded(noise(seed, 2, 2))) for seed in range(1100)]
    for url in urls:
        await units_of(url)
    units_of.jobs.clear()
    await units_of(urls[-1])
    await units_of(urls[0])
    assert list(map(type, units_of.jobs)) == [Probe, Decode]
    assert list(map(data_url, units_of.files[-2:])) == [urls[0]] * 2
