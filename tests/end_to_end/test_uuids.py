"""Name a picture once, and never send it again."""

import asyncio
import threading
import uuid

import pytest

from tests.support.checkpoints import ROWS
from tests.support.clips import video
from tests.support.pictures import encoded, image, noise, user
from tests.support.servers import details, serving, tokens_of
from tests.support.sites import hang, held

PICTURES = [noise(seed) for seed in (50, 51, 52)]
FILES = [encoded(picture) for picture in PICTURES]


@pytest.fixture
def name():
    return uuid.uuid4().hex


@pytest.fixture(scope="module")
def answers(oracle):
    answers = [oracle.chat([user(picture)], 8, ignore_eos=True).tokens for picture in PICTURES]
    assert len({tuple(answer) for answer in answers}) == len(answers)
    return answers


@pytest.fixture
def seen(server, answers, name):
    """Which of the pictures the model answered about."""

    async def seen(source, **fields):
        reply = await server.chat([user(image(source, uuid=name))], ignore_eos=True, **fields)
        return answers.index(tokens_of(reply))

    return seen


async def until_hit(site, path):
    async with asyncio.timeout(20):
        while not site.hits[path]:  # noqa: ASYNC110
            await asyncio.sleep(0.005)


async def test_a_uuid_alone_is_served_under_any_options(server, oracle, seen, name):
    assert [await seen(PICTURES[0]), await seen(None)] == [0, 0]
    options = {"size": {"longest_edge": 64}}
    for alone in (
        image(None),
        {"type": "image_url"},
        {"type": "image_url", "image_url": {}},
        {"image_url": None},
    ):
        reply = await server.chat([user(alone | {"uuid": name})], mm_processor_kwargs=options)
        assert tokens_of(reply) == oracle.chat([user(PICTURES[0])], 8, **options).tokens


@pytest.mark.parametrize("stream", [False, True])
async def test_an_unknown_uuid_is_a_miss_that_the_engine_never_hears_of(server, name, stream, monkeypatch):
    monkeypatch.setattr(server.pipeline.backend, "open", None)
    response = await server.post([user(noise(0), image(None, uuid=name))], stream=stream)
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "media_cache_miss")
    assert error["param"] == "messages[0].content[1].image_url"
    assert name in error["message"]


async def test_a_url_is_fetched_once_under_a_uuid_and_each_time_without(server, site, seen):
    url = site.url("/a", FILES[0])
    assert [*await asyncio.gather(seen(url), seen(url)), await seen(url), await seen(None)] == [0] * 4
    assert site.hits == {"/a": 1}
    for _ in range(2):
        assert details(await server.chat([user(image(url))], 1)).encoded_tokens == 0
    assert site.hits == {"/a": 3}


async def test_other_bytes_or_another_url_rebind_a_uuid(site, seen, media_folder):
    (file := media_folder / "second.png").write_bytes(FILES[1])
    sources = [site.url("/a", FILES[0]), file.as_uri(), PICTURES[2], PICTURES[1], site.url("/a")]
    assert [(await seen(source), await seen(None)) for source in sources] == [(n, n) for n in (0, 1, 2, 1, 0)]


async def test_two_tenants_with_one_uuid_each_get_their_own_picture(server, seen, name):
    await seen(PICTURES[0], cache_salt="one")
    await seen(PICTURES[1], cache_salt="two")
    assert [await seen(None, cache_salt=salt) for salt in ("one", "two")] == [0, 1]
    assert (await server.post([user(image(None, uuid=name))])).json()["error"]["type"] == "media_cache_miss"


async def test_named_and_hashed_items_mix_and_share_their_entries(server, oracle, name):
    await server.chat([user(PICTURES[0], PICTURES[1])])
    named = [user("x", image(PICTURES[0], uuid=name), PICTURES[1], image(None, uuid=name))]
    reply = await server.chat(named)
    assert tokens_of(reply) == oracle.chat([user("x", PICTURES[0], PICTURES[1], PICTURES[0])], 8).tokens
    assert details(reply).encoded_tokens == 0


async def test_a_clip_and_an_image_can_have_the_same_uuid(server, name):
    await server.count([user(video(PICTURES, uuid=name), image(PICTURES[0], uuid=name))])
    reply = await server.chat([user(video(None, uuid=name), image(None, uuid=name))], 1)
    assert details(reply).multimodal_tokens == {"video": 3 * ROWS, "image": 10 * ROWS}


async def test_a_slow_url_does_not_undo_a_later_binding(site, seen):
    gate = threading.Event()
    slow = asyncio.create_task(seen(site.url("/slow", held(gate, FILES[0]))))
    await until_hit(site, "/slow")
    assert await seen(PICTURES[1]) == 1
    gate.set()
    assert [await slow, await seen(None)] == [0, 1]


async def test_a_later_binding_that_fails_leaves_the_one_before_it(server, site, seen, name):
    await seen(PICTURES[2])
    gate = threading.Event()
    slow = asyncio.create_task(seen(site.url("/slow", held(gate, FILES[0]))))
    await until_hit(site, "/slow")
    for wrong in (b"%PDF", site.url("/absent")):
        assert (await server.post([user(image(wrong, uuid=name))])).status_code == 400
    gate.set()
    assert [await slow, await seen(None)] == [0, 0]


async def test_a_url_whose_file_proved_damaged_is_fetched_again(server, site, seen, name):
    assert (await server.post([user(image(site.url("/a", FILES[0][:900]), uuid=name))])).status_code == 400
    assert await seen(site.url("/a", FILES[0])) == 0


async def test_a_hanging_url_holds_up_nobody_and_a_hang_up_frees_it(server, site, seen, name):
    stuck = asyncio.create_task(seen(site.url("/stuck", hang)))
    await until_hit(site, "/stuck")
    assert (await server.post([user(PICTURES[0])])).status_code == 200
    assert (await server.http.get("/health")).status_code == 200
    assert not stuck.done()
    stuck.cancel()
    media = server.pipeline.media
    await server.until(lambda _: not media.uuids._pending and not media._reader._fetches._tasks)
    assert (await server.post([user(image(None, uuid=name))])).json()["error"]["type"] == "media_cache_miss"


async def test_a_request_s_urls_are_fetched_at_once(server, site):
    together = threading.Barrier(len(FILES))  # no answer until all have asked
    urls = [site.url(f"/{number}", held(together, data)) for number, data in enumerate(FILES)]
    assert tokens_of(await server.chat([user(*map(image, urls))])) == tokens_of(
        await server.chat([user(*FILES)])
    )


async def test_an_evicted_uuid_is_a_miss_and_never_an_earlier_picture(tiny_vision):
    async def known(name):
        return (await server.post([user(image(None, uuid=name))])).status_code == 200

    async with serving(tiny_vision, uuid_cache_mb=0.013) as server:  # two of these files
        for name, picture in zip("abc", PICTURES, strict=True):
            await server.chat([user(image(picture, uuid=name))], 1)
        await server.chat([user(image(noise(0, 200, 200), uuid="c"))], 1)  # too large to keep
        assert [await known(name) for name in "abc"] == [False, True, False]
