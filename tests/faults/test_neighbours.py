"""One client's large job does not keep another's small one waiting. Each test compares work, not time."""

import asyncio
import os
import signal
import uuid
from contextlib import asynccontextmanager

import pytest

from tests.support.pictures import encoded, noise, user
from tests.support.servers import eventually, http_post, serving, tokens_of

CHAT = "/v1/chat/completions"
KEYS = pytest.mark.parametrize("key", ["modest", "greedy"], ids=["another key", "the same key"])


@pytest.fixture(scope="module")
async def shared(tiny_vision):
    async with serving(
        tiny_vision, api_key=("greedy", "modest"), max_num_seqs=8, max_num_queued_reqs=64
    ) as running:
        yield running


@pytest.fixture
async def server(shared):
    yield shared
    await shared.audit()


def ask(server, key, messages=None, **fields):
    body = {"messages": messages or [user("Hello")], "max_tokens": 4, "ignore_eos": True} | fields
    return server.http.post(CHAT, json=body, headers={"x-api-key": key})


@asynccontextmanager
async def running(requests):
    tasks = list(map(asyncio.create_task, requests))
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()


async def until_admitted(server, tasks):
    """The first requests may have ended before the last comes in."""
    admission = server.pipeline.admission
    await eventually(lambda: admission.choices + sum(task.done() for task in tasks) >= len(tasks))


@KEYS
@pytest.mark.parametrize(("requests", "n"), [(1, 8), (8, 1)])
async def test_a_short_request_does_not_wait_for_long_ones_in_every_slot(server, key, requests, n):
    async with running(ask(server, "greedy", n=n, max_tokens=4000) for _ in range(requests)) as tasks:
        await server.until(lambda stats: stats.running == 8)
        assert (await ask(server, key)).status_code == 200
        assert not any(task.done() for task in tasks)


async def test_a_choice_that_gave_up_its_slot_has_the_answer_that_it_would_have_had(server):
    fields = {"n": 8, "max_tokens": 300, "seed": 1, "return_token_ids": True}
    expected = (await ask(server, "greedy", **fields)).json()["choices"]
    async with running([ask(server, "greedy", **fields)]) as (task,):
        await server.until(lambda stats: stats.running == 8)
        await ask(server, "modest", n=4, max_tokens=20)
        assert (await task).json()["choices"] == expected


@KEYS
async def test_a_small_picture_does_not_wait_for_many_large_ones(server, key):
    photo = encoded(noise(0, 100, 100).resize((3000, 2000)), "JPEG")
    async with running(ask(server, "greedy", [user(photo + bytes(n))]) for n in range(30)) as tasks:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        await until_admitted(server, tasks)
        waiting = sum(not task.done() for task in tasks)
        assert (await ask(server, key, [user(noise(1))], cache_salt=key)).status_code == 200
        assert sum(not task.done() for task in tasks) > waiting // 2


async def test_a_new_pattern_does_not_wait_for_another_key_s_many(server):
    def with_a_new_pattern(key):
        return ask(server, key, structured_outputs={"regex": f"{uuid.uuid4().hex}a+"})

    async with running(with_a_new_pattern("greedy") for _ in range(30)) as tasks:
        await until_admitted(server, tasks)
        assert (await with_a_new_pattern("modest")).status_code == 200
        assert sum(task.done() for task in tasks) < 15


@KEYS
async def test_unfinished_uploads_give_way(server, key):
    head = http_post({"messages": [user("Hello")]}).replace(b"Host:", b"x-api-key: greedy\r\nHost:")[:-5]
    uploads = [await server.send(head) for _ in range(64)]
    await eventually(lambda: server.pipeline.admission.choices == 64)
    await asyncio.sleep(0.6 * (key == "greedy"))  # its own give way once they have stalled
    try:
        assert (await ask(server, key)).status_code == 200
        async with running(reader.readline() for reader, _ in uploads) as reads:
            (done,), _ = await asyncio.wait(reads, return_when=asyncio.FIRST_COMPLETED)
        assert done.result().startswith(b"HTTP/1.1 429")
    finally:
        for _, writer in uploads:
            writer.close()


@KEYS
async def test_a_queue_full_of_begun_answers_loses_none_and_lets_a_small_request_in(server, key):
    async with running([ask(server, "greedy", n=64, max_tokens=4000)]) as (task,):
        before = await server.until(lambda stats: stats.running)
        await server.until(lambda stats: stats.generated_tokens > before.generated_tokens + 64)
        assert (await ask(server, key)).status_code == 200
        assert (await ask(server, "greedy", n=8)).status_code == 429
        assert not task.done()


async def test_a_picture_whose_worker_is_killed_from_outside_is_tried_again(tiny_vision, oracle):
    messages = [user(noise(5))]
    async with serving(tiny_vision) as server:
        workers = server.pipeline.media.workers
        (worker,) = workers._idle
        os.kill(worker.process.pid, signal.SIGSTOP)
        asked = asyncio.create_task(server.chat(messages))
        await eventually(lambda: not workers._idle)
        os.kill(worker.process.pid, signal.SIGKILL)
        assert tokens_of(await asked) == oracle.chat(messages, 8).tokens
