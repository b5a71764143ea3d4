"""One frontend over two engines."""

import asyncio
import os
import shutil
import signal

import psutil
import pytest

from foveal.errors import StartError
from tests.support.pictures import noise, user
from tests.support.servers import agrees, details, eventually, serving
from tests.support.stores import counted
from tests.support.streams import LONG, POISON, read


@pytest.fixture(scope="module")
async def two_engines(tiny_vision):
    async with serving(tiny_vision, engines=2, kv_cache_mb=16) as server:
        yield server


@pytest.fixture
async def pair(two_engines):
    yield two_engines
    await two_engines.audit()


async def generated(server):
    return [(await s.inspect()).generated_tokens for s in server.pipeline.backend._supervisors]


async def test_each_has_its_own_share_of_the_cores(pair):
    engines = [psutil.Process(engine["pid"]) for engine in (await pair.http.get("/health")).json()["engines"]]
    first, second = (
        min((os.sched_getaffinity(t.id) for t in engine.threads()), key=len) for engine in engines
    )
    assert first | second == os.sched_getaffinity(0)
    assert first.isdisjoint(second) or len(first | second) == 1


async def test_pictures_and_conversations_return_to_their_engine_and_new_ones_spread(pair, oracle):
    chats = [[user(noise(n))] for n in range(3)] + [[user(str(n) * 200)] for n in range(3)]
    before = await generated(pair)
    for chat in chats:
        await agrees(pair, chat, oracle.chat(chat, 2, ignore_eos=True))
    assert await generated(pair) == [count + 6 for count in before]
    for n in (0, 0, 2, 1, 1, 2):
        assert details(await pair.chat([user(f"Now {n}: ", noise(n))])).encoded_tokens == 0
        assert details(await pair.chat([user(str(n) * 200, "and?")])).cached_tokens >= 192


async def test_questions_that_come_together_about_a_new_picture_encode_it_once(pair):
    replies = await asyncio.gather(*(pair.chat([user(f"{n}: ", noise(9))]) for n in range(6)))
    assert (
        sum(details(reply).encoded_tokens for reply in replies)
        == details(replies[0]).multimodal_tokens["image"]
    )


async def test_when_one_dies_its_streams_go_on_at_once_on_the_other(tiny_vision, oracle, tmp_path):
    """No engine can start again here, so nothing but the move can finish them."""
    folder, chats = shutil.copytree(tiny_vision, tmp_path / "model"), [[user(noise(n))] for n in range(8)]
    async with serving(folder, engines=2) as server:
        backend, begun = server.pipeline.backend, [asyncio.Event() for _ in chats]
        (folder / "model.safetensors").write_bytes(b"so that no engine can start again")
        streams = asyncio.gather(
            *(read(server.openai, *case, temperature=0) for case in zip(chats, begun, strict=True))
        )
        for event in begun:
            await event.wait()
        lost, survivor = backend.pids
        os.kill(lost, signal.SIGKILL)
        answers = [tokens for tokens, *_ in await streams]
        undisturbed = await asyncio.gather(*(read(server.openai, chat, temperature=0) for chat in chats))
        assert answers == [tokens for tokens, *_ in undisturbed]
        assert (backend.interrupted, backend.restarts) == (4, 0)
        report = (await server.http.get("/health")).raise_for_status().json()
        assert (report["engines"], len(report["restarting"])) == ([{"pid": survivor}], 1)
        assert (await server.post([user("a")])).status_code == 200
        (folder / "model.safetensors").write_bytes((tiny_vision / "model.safetensors").read_bytes())
        await server.audit()  # it waits for both
    assert answers[0] == oracle.chat(chats[0], LONG, ignore_eos=True).tokens


async def test_a_poison_request_is_tried_on_one_engine_while_the_other_serves(tiny_vision, oracle):
    async with serving(tiny_vision, fault_hooks=True, engines=2) as server:
        backend, begun = server.pipeline.backend, asyncio.Event()
        stream = asyncio.create_task(read(server.openai, [user(noise(1))], begun, temperature=0))
        await begun.wait()
        poison = asyncio.create_task(server.post([user("a")], **POISON))
        await eventually(lambda: backend._quarantine.isolated)
        await eventually(lambda: any(s.engine for s in backend._supervisors if s is not backend._isolating))
        (spared,) = (s.engine.pid for s in backend._supervisors if s is not backend._isolating)
        assert ((await poison).status_code, "quarantined" in (await poison).text) == (500, True)
        tokens, *_ = await stream
        await server.audit()
        assert (spared in backend.pids, await counted(server, "engine_restarts")) == (True, 4)
    assert tokens == oracle.chat([user(noise(1))], LONG, ignore_eos=True).tokens


async def test_one_named_gpu_cannot_take_several_engines(tiny_vision):
    with pytest.raises(StartError, match="choose the GPUs with CUDA_VISIBLE_DEVICES"):
        async with serving(tiny_vision, engines=2, device="cuda:0"):
            pass
