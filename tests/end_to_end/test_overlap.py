"""The engine encodes a clip's first frames while the last is not yet decoded."""

import asyncio
from contextlib import asynccontextmanager, closing
from itertools import count

import numpy as np
import psutil
import pytest

from foveal.runtime.fork_server import ForkServer
from tests.support.checkpoints import DECODER, ROWS
from tests.support.clips import film, video
from tests.support.oracle import sampled
from tests.support.pictures import noise, user
from tests.support.servers import KEPT_MEDIA_FORK_SERVER, details, eventually, serving, tokens_of

FRAMES = 6
UNIT_BYTES = ROWS * DECODER["hidden_size"] * 4
OPTIONS = {"mm_processor_kwargs": {"do_sample_frames": False}}
seeds = count(31_000)


def new_clip():
    return film([np.asarray(noise(next(seeds), 64, 48)) for _ in range(FRAMES)])


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    path = tmp_path_factory.mktemp("gate") / "open"
    environment = {**KEPT_MEDIA_FORK_SERVER._environment, "GATE": str(path)}
    with closing(ForkServer("tests.support.gated_media_workers", environment, 60)) as fork_server:
        yield path, fork_server


@pytest.fixture
def gated(tiny_vision, gate, monkeypatch):
    """Gives a server whose media workers wait before a last frame, and what lets them go on."""
    path, fork_server = gate
    path.unlink(missing_ok=True)

    @asynccontextmanager
    async def start(**settings):
        async with serving(tiny_vision, **settings) as server:
            workers = server.pipeline.media.workers
            workers._end(workers._idle.pop())
            with monkeypatch.context() as patch:
                patch.setattr(workers, "_fork_server", fork_server)
                yield server, path.touch
            await server.audit()
            for supervisor in server.pipeline.backend._supervisors:
                ready = server.pipeline.backend._readies[supervisor]
                assert supervisor.engine.early_rows == ready.encoder_cache_rows // 2

    return start


async def until_encoded(server, units):
    return await server.until(
        lambda stats: stats.encoder_cache_bytes == units * UNIT_BYTES and not stats.running + stats.waiting
    )


def ask(server, clip, **fields):
    return asyncio.create_task(server.chat([user(video(clip))], **OPTIONS, **fields))


def expected(oracle, clip):
    return oracle.chat([user(video(clip))], 8, **sampled(clip, do_sample_frames=False)).tokens


@pytest.mark.parametrize("engines", [1, 2])
async def test_the_engine_encodes_before_the_last_frame_is_decoded(gated, oracle, engines):
    clip = new_clip()
    async with gated(engines=engines) as (server, let_through):
        reply = ask(server, clip, n=2)
        await until_encoded(server, FRAMES - 1)
        assert not reply.done()
        let_through()
        assert [choice.token_ids for choice in (await reply).choices] == [expected(oracle, clip)] * 2
        assert details(await reply).encoded_tokens == FRAMES * ROWS
        assert details(await ask(server, clip)).encoded_tokens == 0  # it goes to the same engine
        assert (await server.stats()).asked_units == 0


async def test_early_units_take_half_the_cache_and_evicted_ones_are_not_decoded_again(gated, oracle):
    clip = new_clip()
    async with gated(encoder_cache_mb=4 * UNIT_BYTES / 2**20) as (server, let_through):
        reply = ask(server, clip)
        await until_encoded(server, 2)
        for _ in range(4):
            await server.chat([user(noise(next(seeds), 8, 8))], 1, mm_processor_kwargs={"max_pixels": 1})
        server.pipeline.media.workers.run = None
        let_through()
        assert tokens_of(await reply) == expected(oracle, clip)
        assert (await server.stats()).asked_units == 2


async def test_a_clip_outlives_the_engine_that_encoded_its_first_frames(gated, oracle):
    clip = new_clip()
    async with gated() as (server, let_through):
        reply = ask(server, clip)
        await until_encoded(server, FRAMES - 1)
        await server.kill_the_engine()
        let_through()
        assert tokens_of(await reply) == expected(oracle, clip)
        assert details(await reply).encoded_tokens == FRAMES * ROWS


async def test_a_hang_up_during_decoding_leaves_nothing_behind(gated):
    async with gated() as (server, _):
        reply = ask(server, new_clip())
        await until_encoded(server, FRAMES - 1)
        reply.cancel()
        await eventually(lambda: not server.pipeline.backend._streams)


async def test_units_that_are_still_being_encoded_count_once(tiny_vision, tmp_path):
    async with serving(tiny_vision, store=str(tmp_path), max_num_batched_tokens=16) as server:
        replies = await asyncio.gather(*(ask(server, new_clip(), max_tokens=1) for _ in range(4)))
        assert [details(reply).encoded_tokens for reply in replies] == [FRAMES * ROWS] * 4
        await server.audit()


async def test_a_token_that_overtakes_the_early_request_still_counts_its_units(gated):
    async with gated(max_num_batched_tokens=4096) as (server, let_through):
        backend = server.pipeline.backend
        engine = psutil.Process(*backend.pids)
        engine.suspend()  # it will run both requests in one step
        reply = ask(server, new_clip(), max_tokens=1)
        let_through()
        await eventually(lambda: any(stream.has_units for stream in backend._streams.values()))
        engine.resume()
        assert details(await reply).encoded_tokens == FRAMES * ROWS
