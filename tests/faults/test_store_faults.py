"""Whatever happens to the store, the answer is right, and a metric and one line in the log tell of it."""

import asyncio
import itertools
import resource
import signal
import threading
from typing import get_args

import psutil
import pytest

from foveal_shared.messages import Fault
from tests.support.pictures import encoded, image, noise, user
from tests.support.servers import agrees, eventually, serving
from tests.support.sites import held
from tests.support.stores import counted, warnings_in
from tests.support.streams import read

only_folder = pytest.mark.parametrize("place", ["folder"], indirect=True)
only_redis = pytest.mark.parametrize("place", ["redis"], indirect=True)
PICTURE, OTHER = noise(1), noise(2)
MESSAGES, NAMED = [user(PICTURE)], [user(image(None, uuid="a"))]
PREFILL = {"kv_transfer_params": {"do_remote_decode": True}}
DAMAGE = {
    "cut": lambda data: data[: len(data) // 2],
    "changed": lambda data: data[:-1] + bytes([data[-1] ^ 1]),
}


@pytest.fixture
async def stored(tiny_vision, place):
    async with serving(tiny_vision, store=place.address, allowed_media_domains=["127.0.0.1"]) as server:
        yield server
        await server.audit()


@pytest.fixture(scope="module")
def expected(oracle):
    return oracle.chat(MESSAGES, 4, ignore_eos=True)


async def tells_of(server, caplog, fault, cause):
    told = [kind for kind in get_args(Fault) if await counted(server, "store_faults", fault=kind)]
    assert told == [fault]
    (line,) = warnings_in(caplog)
    assert cause in line


async def until_it_is_back(server):
    """Its rows and its name are written again."""
    async with asyncio.timeout(30):
        for seed in itertools.count(100):
            before = await counted(server, "store_faults")
            reply = await server.post([user(image(noise(seed), uuid="probe"))])
            if reply.json()["ec_transfer_params"] and before == await counted(server, "store_faults"):
                break
            await asyncio.sleep(0.1)
    await eventually(lambda: not server.pipeline.media.uuids._stored._unsaved)


@pytest.mark.parametrize("damage", DAMAGE)
async def test_damaged_entries_are_computed_again_and_replaced(stored, place, expected, caplog, damage):
    await agrees(stored, [user(image(PICTURE, uuid="a"))], expected, **PREFILL)
    whole = place.entries()
    await stored.kill_the_engine()
    for name, data in whole.items():
        place.put(name, DAMAGE[damage](data))
    reused = await agrees(stored, NAMED, expected, **PREFILL)
    assert (reused.cached_tokens, reused.encoded_tokens) == (0, reused.multimodal_tokens["image"])
    await tells_of(stored, caplog, "damaged", "does not match its checksum")
    await stored.kill_the_engine()
    assert len(expected.prompt) - (await agrees(stored, NAMED, expected)).cached_tokens <= 16


@only_folder
async def test_one_damaged_entry_costs_only_what_depends_on_it(stored, place, expected):
    await agrees(stored, MESSAGES, expected, **PREFILL)
    blocks = [name for name, data in place.entries().items() if len(data) == 40 + 2 * 16 * 4 * 8 * 4]
    assert len(blocks) == len(expected.prompt) // 16
    place.put(min(blocks), b"")
    await stored.kill_the_engine()
    reused = await agrees(stored, MESSAGES, expected)
    assert (reused.cached_tokens < len(blocks) * 16, reused.encoded_tokens) == (True, 0)


@only_folder
async def test_a_disk_that_takes_no_more_costs_no_answer_and_leaves_no_file(stored, place, expected, caplog):
    engine = psutil.Process(*stored.pipeline.backend.pids)
    engine.rlimit(resource.RLIMIT_FSIZE, (100, resource.RLIM_INFINITY))
    reply = (await stored.post(MESSAGES, **PREFILL)).json()
    assert (reply["kv_transfer_params"]["remote_num_tokens"], reply["ec_transfer_params"]) == (0, {})
    await agrees(stored, MESSAGES, expected, **PREFILL)
    await tells_of(stored, caplog, "refused", "File too large")
    assert (place.entries(), place.drafts()) == ({}, [])
    engine.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    assert (await stored.post(MESSAGES, **PREFILL)).json()["ec_transfer_params"]


@only_redis
async def test_a_name_that_a_full_store_refuses_does_not_leave_the_earlier_picture_there(
    stored, tiny_vision, place, expected, caplog
):
    await stored.post([user(image(OTHER, uuid="a"))])
    place.client.config_set("maxmemory", 1)
    await agrees(stored, [user(image(PICTURE, uuid="a"))], expected)
    await agrees(stored, NAMED, expected)
    await tells_of(stored, caplog, "refused", "maxmemory")
    async with serving(tiny_vision, store=place.address) as other:
        assert (await other.post(NAMED)).json()["error"]["type"] == "media_cache_miss"
        place.client.config_set("maxmemory", 0)
        await agrees(stored, NAMED, expected)
        await agrees(other, NAMED, expected)


@only_folder
async def test_a_kill_during_a_write_leaves_no_part_of_an_entry(stored, place, oracle, caplog):
    messages, engine = [user(PICTURE, "x" * 2000)], psutil.Process(*stored.pipeline.backend.pids)
    killed = threading.Event()

    def kill_in_a_write():
        while not killed.is_set():
            if place.drafts():
                engine.suspend()
                while any(
                    psutil.Process(thread.id).status() != psutil.STATUS_STOPPED for thread in engine.threads()
                ):
                    pass
                if place.drafts():
                    killed.set()
                engine.kill() if killed.is_set() else engine.resume()

    expected = oracle.chat(messages, 4, ignore_eos=True)
    killer = threading.Thread(target=kill_in_a_write)
    killer.start()
    try:
        for salt in range(50):
            await agrees(stored, messages, expected, **PREFILL, cache_salt=str(salt))
            if killed.is_set():
                break
    finally:
        killed.set()
        killer.join()
    await stored.kill_the_engine()
    reused = await agrees(stored, messages, expected, cache_salt=str(salt))
    assert (len(expected.prompt) - reused.cached_tokens <= 16, place.drafts()) == (True, [])
    await tells_of(stored, caplog, "unfinished", "died during a write")


@only_redis
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["stopped", "frozen"])
async def test_redis_is_lost_in_the_middle_of_a_request_and_used_again_when_it_is_back(
    stored, tiny_vision, place, expected, site, caplog, number
):
    await stored.post([user(image(OTHER, uuid="a"))], **PREFILL)
    gate = threading.Event()
    url = site.url("/", held(gate, encoded(PICTURE)))
    asked = asyncio.create_task(agrees(stored, [user(image(url, uuid="a"))], expected, **PREFILL))
    await eventually(lambda: site.hits["/"])
    place.process.send_signal(number)
    gate.set()
    await asked
    await agrees(stored, NAMED, expected)
    await tells_of(stored, caplog, "unreachable", "cannot be reached")

    if number == signal.SIGSTOP:
        place.process.send_signal(signal.SIGCONT)
    else:
        place.stop()
        place.start()
    await until_it_is_back(stored)
    await agrees(stored, NAMED, expected)
    async with serving(tiny_vision, store=place.address) as other:
        await agrees(other, NAMED, expected)
    assert stored.pipeline.backend.restarts == 0


@only_redis
async def test_steps_go_on_while_a_read_hangs(stored, place):
    begun = asyncio.Event()
    stream = asyncio.create_task(read(stored.openai, [user("a")], begun, max_tokens=4000))
    await begun.wait()
    place.process.send_signal(signal.SIGSTOP)
    newcomer = asyncio.create_task(stored.post(MESSAGES))
    before = await stored.until(lambda stats: stats.waiting)
    await stored.until(lambda stats: stats.waiting and stats.generated_tokens > before.generated_tokens + 10)
    stream.cancel()
    place.process.send_signal(signal.SIGCONT)
    assert (await newcomer).status_code == 200


@only_redis
async def test_a_server_starts_while_redis_is_down(tiny_vision, place, expected, caplog):
    place.stop()
    async with serving(tiny_vision, store=place.address) as server:
        await agrees(server, MESSAGES, expected)
        await tells_of(server, caplog, "unreachable", "Connection refused")
        place.start()
        await until_it_is_back(server)
