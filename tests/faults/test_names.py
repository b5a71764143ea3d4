"""A uuid gives its latest picture or a miss, whatever happens to the store."""

import asyncio
import signal

import pytest

from tests.support.pictures import image, noise, user
from tests.support.servers import serving

only_redis = pytest.mark.parametrize("place", ["redis"], indirect=True)
PICTURES = {"earlier": noise(1), "latest": noise(2)}


@pytest.fixture
def seen(oracle):
    answers = {name: oracle.chat([user(picture)], 8, True).tokens for name, picture in PICTURES.items()}
    assert answers["earlier"] != answers["latest"]

    async def seen(server, picture=None):
        messages = [user(image(PICTURES.get(picture), uuid="a"))]
        fields = {"max_tokens": 8, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
        reply = (await server.post(messages, **fields)).json()
        if "error" in reply:
            return reply["error"]["type"].removeprefix("media_cache_")
        return next(name for name, tokens in answers.items() if tokens == reply["choices"][0]["token_ids"])

    return seen


@pytest.fixture
async def pair(tiny_vision, place, seen):
    """Both hold the earlier picture."""
    async with serving(tiny_vision, store=place.address) as a, serving(tiny_vision, store=place.address) as b:
        assert [await seen(a, "earlier"), await seen(b)] == ["earlier"] * 2
        yield a, b


async def soon(seen, server):
    """What it gives after any misses."""
    async with asyncio.timeout(20):
        while (found := await seen(server)) == "miss":  # noqa: ASYNC110
            await asyncio.sleep(0.05)
    return found


@only_redis
async def test_redis_goes_back_to_a_snapshot(pair, place, seen):
    a, b = pair
    place.client.save()
    await seen(b, "latest")
    place.stop()
    place.start()
    assert await seen(a) == "miss"
    assert [await soon(seen, b), await soon(seen, a)] == ["latest"] * 2


@only_redis
async def test_redis_goes_back_to_a_snapshot_while_no_server_runs(tiny_vision, place, seen):
    async with serving(tiny_vision, store=place.address) as server:
        await seen(server, "earlier")
        place.client.save()
        await seen(server, "latest")
    place.stop()
    place.start()
    async with serving(tiny_vision, store=place.address) as server:
        assert [await seen(server), await seen(server, "latest"), await seen(server)] == [
            "miss",
            *["latest"] * 2,
        ]


@only_redis
async def test_a_name_is_rebound_while_redis_is_frozen(pair, place, seen):
    a, b = pair
    place.process.send_signal(signal.SIGSTOP)
    assert [await seen(b, "latest"), await seen(a)] == ["latest", "miss"]
    place.process.send_signal(signal.SIGCONT)
    for _ in range(30):
        assert await seen(a) != "earlier"
        await asyncio.sleep(0.05)
    assert [await soon(seen, b), await soon(seen, a)] == ["latest"] * 2


async def test_after_the_store_is_emptied_only_the_latest_copy_serves(pair, place, seen):
    a, b = pair
    await seen(b, "latest")
    place.clear()
    assert [await seen(a), await seen(b), await seen(a)] == ["miss", "latest", "latest"]


async def test_a_server_that_has_left_still_outdates_an_earlier_copy(tiny_vision, place, seen):
    async with serving(tiny_vision, store=place.address) as stays:
        await seen(stays, "earlier")
        async with serving(tiny_vision, store=place.address) as leaves:
            await seen(leaves, "latest")
        place.clear()
        assert await seen(stays) == "miss"


@only_redis
async def test_a_lone_server_serves_its_names_while_redis_is_down(tiny_vision, place, seen):
    async with serving(tiny_vision, store=place.address) as server:
        await seen(server, "latest")
        place.stop()
        assert await seen(server) == "latest"
