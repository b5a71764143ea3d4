"""Past a limit, a request gets a quick answer that names it. Real use stays within them."""

import asyncio
import json
import socket

import pytest
from PIL import Image

from foveal.backends.local.stream import MAX_UNREAD
from foveal.server import connection
from tests.support.checkpoints import ROWS
from tests.support.clips import film, moving, video
from tests.support.pictures import encoded, image, noise, png_that_declares, user
from tests.support.servers import details, eventually, http_post, serving, tokens_of

MIB = 2**20
PLACES = 32
ENDLESS = {"messages": [user("a")], "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
async def tight_server(tiny_vision, media_folder):
    limits = {"max_body_mb": 1, "max_queued_mb": 4, "max_num_queued_reqs": PLACES, "max_num_seqs": 4}
    media = {"allowed_media_domains": ["127.0.0.1"], "allowed_local_media_path": str(media_folder)}
    counts = {"image": 5, "video": {"count": 1, "num_frames": 8}}
    async with serving(tiny_vision, **limits, **media, limit_mm_per_prompt=counts) as running:
        yield running


@pytest.fixture
async def tight(tight_server):
    yield tight_server
    await tight_server.audit()
    assert tight_server.pipeline.backend.restarts == 0


def assert_refused(reply, status, cause):
    assert (reply.status_code, reply.json()["error"]["code"]) == (status, status)
    assert cause in reply.json()["error"]["message"]
    assert reply.headers.get("retry-after") == ("1" if status == 429 else None)


def padded(size, seed=0):
    """A PNG of about this many bytes."""
    return encoded(noise(seed)) + bytes(size)


async def test_a_body_that_is_declared_too_large_is_refused_before_it_is_sent(server):
    reader, writer = await server.send(b"POST /tokenize HTTP/1.1\r\nContent-Length: 2000000000\r\n\r\n")
    reply = await reader.readuntil(b"}}")
    writer.close()
    assert reply.startswith(b"HTTP/1.1 413")
    assert b"1536 MiB (--max-body-mb)" in reply


async def test_a_body_that_is_too_large_is_refused_whether_or_not_it_has_a_length(tight):
    async def chunks():
        for _ in range(50):
            yield b" " * MIB

    for content in (b" " * 50 * MIB, chunks()):
        assert_refused(await tight.http.post("/tokenize", content=content), 413, "1 MiB (--max-body-mb)")


@pytest.mark.parametrize(
    ("value", "status", "cause"),
    [
        ("[" * 64 + "]" * 64, 400, "limit of 64 levels"),
        ("[" + "{}," * 2**17 + "0]", 413, "strings, objects and arrays"),
        ("[" + "0," * 2**21 + "0]", 413, "2097152 values"),
    ],
    ids=["deep", "many objects", "many numbers"],
)
async def test_json_that_would_swell_is_refused_and_the_same_text_in_a_string_is_not(
    server, value, status, cause
):
    body = '{"prompt": "a", "metadata": %s}'
    assert_refused(await server.http.post("/v1/completions", content=body % value), status, cause)
    assert (await server.http.post("/v1/completions", content=body % json.dumps(value))).status_code == 200


async def test_headers_that_never_end_are_refused(server):
    reader, writer = await server.send(b"GET /health HTTP/1.1\r\nX: " + b"x" * 2**16)
    assert b"the headers are above the limit" in await reader.read()
    writer.close()


async def test_items_are_counted_by_modality_before_any_is_fetched(tight, site):
    picture, clip = image(site.url("/a", encoded(noise(0)))), video([noise(0)])
    assert_refused(await tight.post([user(*[picture] * 6)]), 400, "6 images, above the limit of 5")
    assert_refused(await tight.post([user(clip), user(clip)], "/tokenize"), 400, "--limit-mm-per-prompt")
    assert not site.hits
    assert (await tight.post([user(*[picture] * 5, clip)])).status_code == 200


async def test_a_huge_picture_or_budget_is_refused_before_a_pixel_is_made(tight, monkeypatch):
    workers, jobs = tight.pipeline.media.workers, []
    monkeypatch.setattr(
        workers, "run", lambda job, *rest, run=workers.run: jobs.append(type(job).__name__) or run(job, *rest)
    )
    huge = {"size": {"longest_edge": 1_000_000}}
    assert_refused(await tight.post([user(noise(90))], mm_processor_kwargs=huge), 400, "from 1 to 4096")
    assert jobs == []
    assert_refused(await tight.post([user(png_that_declares(60_000, 60_000))]), 400, "200000000 pixels")
    assert jobs == ["Probe"]


async def test_resized_pixels_count_as_queued_bytes(tight, monkeypatch):
    monkeypatch.setattr(tight.pipeline.admission, "_most_bytes", 200_000)
    options = {"mm_processor_kwargs": {"size": {"longest_edge": 192}}}  # 37 tiles, 114 kB
    assert_refused(await tight.post([user(noise(1, 2, 2), noise(2, 2, 2))], **options), 413, "resized pixels")
    assert (await tight.post([user(noise(1, 2, 2))], **options)).status_code == 200


async def test_media_that_is_fetched_or_read_counts_as_queued_bytes(tight, site, media_folder):
    (file := media_folder / "large.png").write_bytes(padded(5 * MIB))
    unannounced = site.url("/a", lambda handler: handler.answer(padded(5 * MIB), headers={}))
    several = [site.url(f"/{n}", padded(MIB, n)) for n in range(5)]
    for urls in ([file.as_uri()], [site.url("/b", padded(5 * MIB))], [unannounced], several):
        assert_refused(await tight.post([user(*map(image, urls))]), 413, "4 MiB for queued bytes")
        await tight.audit()


async def test_bytes_that_others_hold_give_a_429_and_a_named_item_counts_once(tight, site):
    named, other = (image(site.url(f"/{n}", padded(5 * MIB // 2, n)), uuid=str(n)) for n in range(2))
    _, writer = await tight.send(http_post(ENDLESS | {"messages": [user(named)]}))
    await tight.until(lambda stats: stats.running)
    assert_refused(await tight.post([user(other)]), 429, "--max-queued-mb")
    assert (await tight.post([user(named)])).status_code == 200
    writer.close()
    await tight.audit()
    assert (await tight.post([user(other)])).status_code == 200


async def test_a_whole_reply_counts_as_it_grows_and_a_stream_does_not(tight):
    fields = {"max_tokens": 500, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    assert_refused(await tight.post([user("a")], **fields), 413, "--max-queued-mb")
    assert (await tight.post([user("a")], **fields, stream=True)).text.count("data: {") == 500


async def test_each_choice_takes_a_place_in_the_queue(tight):
    assert_refused(await tight.post([user("a")], n=PLACES + 1), 400, "--max-num-queued-reqs")
    _, writer = await tight.send(http_post(ENDLESS | {"n": PLACES}))
    await tight.until(lambda stats: stats.running)
    assert_refused(await tight.post([user("a")], n=PLACES // 4), 429, f"limit of {PLACES} choices")
    assert (await tight.http.get("/health")).status_code == 200
    writer.close()


async def ask_all_at_once(server, oracle):
    """The statuses of 256 clients. Every answer must be right."""
    chats = [[user(noise(200 + n), "what?")] for n in range(8)]
    expected = [oracle.chat(chat, 8, ignore_eos=True).tokens for chat in chats]
    fields = {"max_tokens": 8, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    replies = await asyncio.gather(*(server.post(chats[n % 8], **fields) for n in range(256)))
    for number, reply in enumerate(replies):
        if reply.status_code == 200:
            assert reply.json()["choices"][0]["token_ids"] == expected[number % 8]
        else:
            assert_refused(reply, 429, "try again")
    return {reply.status_code for reply in replies}


async def test_256_clients_at_once_are_all_answered(server, oracle):
    assert await ask_all_at_once(server, oracle) == {200}


async def test_256_clients_at_a_short_queue_get_an_answer_or_a_429(tight, oracle):
    assert await ask_all_at_once(tight, oracle) == {200, 429}


async def connect_a_slow_reader(server, body):
    """Its receive buffer is small, and it reads nothing until it is asked to."""
    link = socket.socket()
    link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    link.connect(("127.0.0.1", server.http.base_url.port))
    link.sendall(http_post(body).replace(b"HTTP/1.1", b"HTTP/1.0"))
    return link


VERBOSE = ENDLESS | {"n": 8, "max_tokens": 1000, "seed": 1, "logprobs": True, "top_logprobs": 20}


async def test_a_slow_reader_leaves_the_engine_and_still_gets_its_whole_answer(server):
    expected = await server.chat([user("a")], 1000, 1, n=8, seed=1, ignore_eos=True)
    before = (await server.stats()).generated_tokens
    with await connect_a_slow_reader(server, VERBOSE | {"return_token_ids": True}) as link:
        stats = await server.until(
            lambda stats: stats.generated_tokens > before and not stats.running + stats.waiting
        )
        (stream,) = server.pipeline.backend._streams.values()
        assert stream._inbox.qsize() <= MAX_UNREAD
        assert stats.generated_tokens - before < 8000
        text = await asyncio.to_thread(link.makefile("rb").read)
    choices = [
        json.loads(line[5:])["choices"][0] for line in text.splitlines() if line.startswith(b"data: {")
    ]
    for whole in expected.choices:
        assert [c["token_ids"][0] for c in choices if c["index"] == whole.index] == whole.token_ids


async def test_a_client_that_neither_sends_nor_reads_is_dropped_and_one_that_waits_is_not(
    server, monkeypatch
):
    monkeypatch.setattr(connection, "IDLE_TIMEOUT_SECONDS", 0.2)
    for unfinished in (b"", b"POST /tok", http_post({"prompt": "a"})[:-1]):
        reader, writer = await server.send(unfinished)
        assert await reader.read() == b""
        writer.close()
    with await connect_a_slow_reader(server, VERBOSE):
        await eventually(lambda: server.pipeline.admission.choices)
        await eventually(lambda: not server.pipeline.admission.choices)
    reader, writer = await server.send(http_post(ENDLESS | {"stream": False, "max_tokens": 2000}))
    assert await reader.readline() == b"HTTP/1.1 200 OK\r\n"
    writer.close()


async def test_a_108_megapixel_photo_and_an_hour_of_video_pass(server):
    photo = encoded(Image.linear_gradient("L").resize((12_000, 9_000)).convert("RGB"), "JPEG")
    reply = await server.chat([user(photo, video(film(moving(3600), rate=1)))], 1)
    assert details(reply).multimodal_tokens == {"image": 10 * ROWS, "video": 12 * ROWS}
    assert len(tokens_of(reply)) == 1
