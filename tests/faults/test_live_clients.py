"""Keys, origins and limits hold on `/v1/realtime`, and a client that floods or never reads harms nobody."""

import asyncio
import contextlib
import gc
import json
from urllib.parse import quote

import pytest
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.frames import Frame, Opcode

from foveal.runtime.admission import MIB
from foveal.server.websocket import WebSocket
from tests.support.checkpoints import ROWS
from tests.support.live import GREEDY, connected, message, reuse_of, text_of
from tests.support.pictures import noise, user
from tests.support.servers import eventually, serving

ONE_TILE = GREEDY | {"mm_processor_kwargs": {"do_image_splitting": False}}
HANDSHAKE = (
    b"GET /v1/realtime HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
    b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: MDEyMzQ1Njc4OWFiY2RlZg==\r\n\r\n"
)


def socket_to(server, query="", **options):
    return connect(f"ws{server.url[4:]}/v1/realtime{query}", proxy=None, **options)


async def status_of(server, query="", **options):
    try:
        async with socket_to(server, query, **options) as socket:
            return json.loads(await socket.recv())["type"]
    except InvalidStatus as refusal:
        response = refusal.response
    assert json.loads(response.body)["error"]["message"]
    return response.status_code


def framed(event):
    return Frame(Opcode.TEXT, json.dumps(event).encode()).serialize(mask=True)


def create(*parts):
    return {"type": "conversation.item.create", "item": message(*parts)}


async def test_a_key_is_needed_and_each_has_its_own_caches(tiny_vision):
    async def encoded(key, **session):
        async with connected(server, ONE_TILE | session, key) as live:
            return reuse_of(await live.add(noise(1)))["encoded_tokens"] // ROWS

    async with serving(tiny_vision, api_key=("one", "tw/o=")) as server:
        assert [await status_of(server), await status_of(server, additional_headers={"x-api-key": "x"})] == [
            401
        ] * 2
        browser = ["realtime", f"openai-insecure-api-key.{quote('tw/o=', safe='')}"]
        async with socket_to(server, subprotocols=browser) as socket:
            assert socket.subprotocol == "realtime"
        assert [await encoded(key) for key in ("one", "one", "tw/o=")] == [1, 0, 1]
        assert await encoded("one", cache_salt="other") == 1


async def test_another_site_s_page_a_wrong_model_and_a_wrong_intent_are_refused(server):
    assert await status_of(server, origin=server.url) == "session.created"
    assert await status_of(server, origin="https://example.com") == 403
    assert [await status_of(server, query) for query in ("?model=other", "?intent=transcription")] == [
        404,
        400,
    ]


async def test_connections_count_in_the_queue_and_a_silent_one_gives_way(tiny_vision):
    async with serving(tiny_vision, max_num_queued_reqs=2) as server, connected(server) as active:
        async with socket_to(server) as silent:
            await silent.recv()
            await asyncio.sleep(0.6)
            assert (await active.ask("Hello")).usage.output_tokens == 6
            assert json.loads(await silent.recv())["error"]["type"] == "rate_limit_error"
        async with connected(server):
            assert await status_of(server) == 429


async def test_what_a_connection_holds_is_limited(tiny_vision):
    async with serving(tiny_vision, max_queued_mb=1, max_body_mb=2) as server:
        async with connected(server, ONE_TILE) as live:
            for seed in range(100):
                await live.send(noise(seed, 200, 200))
                if (event := await live.until("error", "conversation.item.done")).type == "error":
                    break
            assert "--max-queued-mb" in event.error.message
        for size in 1.5, 3:
            async with socket_to(server) as socket:
                with pytest.raises(ConnectionClosed) as closed:  # noqa: PT012
                    await socket.send("x" * int(size * MIB))
                    while True:
                        await socket.recv()
                assert closed.value.rcvd is None or closed.value.rcvd.code in (1008, 1009)
        await server.audit()


FLOODS = {
    "bad events": lambda: framed({"type": "x" * 50}) * 2000,
    "pings": lambda: Frame(Opcode.PING, b"x" * 125).serialize(mask=True) * 2000,
    "frames": lambda: b"".join(framed(create(noise(seed))) for seed in range(50)),
    "questions": lambda: (framed(create("Count.")) + framed({"type": "response.create"})) * 500,
}


@pytest.mark.parametrize("flood", FLOODS)
async def test_a_client_that_floods_and_never_reads_holds_little_and_stops_nobody(server, oracle, flood):
    expected, data, sent = oracle.chat([user(noise(7), "?")], 6, True), FLOODS[flood](), 0
    reader, writer = await server.send(HANDSHAKE)
    await reader.readuntil(b"session.created")
    writer.transport.pause_reading()
    with contextlib.ExitStack() as stack:
        stack.callback(writer.transport.abort)
        with contextlib.suppress(TimeoutError):  # the server has stopped reading
            while (sent := sent + len(data)) < 24 * MIB:
                writer.write(data)
                await asyncio.wait_for(writer.drain(), 1)
        async with connected(server) as live:
            assert text_of(await live.ask(noise(7), "?")) in expected.texts
        sockets = [each for each in gc.get_objects() if type(each) is WebSocket and not each.is_lost.is_set()]
        assert sockets
        assert max(each.transport.get_write_buffer_size() + len(each._unparsed) for each in sockets) < 3 * MIB
        assert max(each.queue.qsize() for each in sockets) < 1000
        assert server.pipeline.admission.bytes < 8 * MIB


async def test_a_shutdown_lets_the_answer_end_and_then_says_why_it_closes(tiny_vision):
    async def converse():
        async with connected(server) as live:
            await live.send("Count.")
            await live.connection.response.create(response={"max_output_tokens": 500})
            await live.until("response.output_text.delta")
            begun.set()
            return (await live.until("response.done")).response, (await live.until("error")).error

    begun = asyncio.Event()
    async with serving(tiny_vision, shutdown_timeout=60) as server:
        talk = asyncio.create_task(converse())
        await eventually(lambda: begun.is_set() or talk.done())
    response, error = await talk
    assert (response.usage.output_tokens, error.message) == (500, "the server is shutting down")
