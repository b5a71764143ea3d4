"""A client that hangs up aborts its request, wherever it is."""

import asyncio

import pytest

from tests.support.pictures import noise, user
from tests.support.servers import http_post, tokens_of

LONG = 3500


@pytest.mark.parametrize("stream", [False, True])
async def test_hanging_up_stops_the_choices_that_decode_and_those_that_queue(server, stream):
    before = await server.stats()
    body = {"messages": [user(noise(20))], "max_tokens": LONG, "ignore_eos": True, "n": 70, "stream": stream}
    _, writer = await server.send(http_post(body))
    await server.until(
        lambda stats: stats.running and stats.waiting and stats.generated_tokens > before.generated_tokens
    )
    writer.close()
    assert (await server.audit()).generated_tokens - before.generated_tokens < LONG * 10


async def test_a_request_given_up_at_any_moment_leaves_nothing_and_is_served_when_sent_again(server, oracle):
    tasks = len(asyncio.all_tasks())
    conversations = [[user(noise(30 + n, 400, 400), noise(60 + n))] for n in range(12)]
    for step, messages in enumerate(conversations):
        _, writer = await server.send(
            http_post({"messages": messages, "max_tokens": 3000, "ignore_eos": True})
        )
        await asyncio.sleep(step * 0.005)
        writer.close()
    await server.audit()
    for messages in conversations:
        assert tokens_of(await server.chat(messages, 4)) == oracle.chat(messages, 4).tokens
    await server.until(lambda _: len(asyncio.all_tasks()) <= tasks)
