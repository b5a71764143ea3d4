"""An engine that is lost is a pause in every stream."""

import asyncio
import os
import signal

import openai
import psutil
import pytest

from foveal import LLM, AsyncLLM, SamplingParams
from foveal.backends.local import process
from tests.support.pictures import noise, user
from tests.support.servers import eventually, foveal_serve, serving, tokens_of
from tests.support.streams import LONG, POISON, read


async def test_eight_streams_outlive_a_killed_and_a_frozen_engine_with_default_settings(
    tmp_path, tiny_vision, oracle
):
    chats = [[user(noise(n), "what?") if n < 4 else user(f"story {n}")] for n in range(8)]
    fields = [{"seed": n, "presence_penalty": 1} if n % 2 else {"temperature": 0} for n in range(8)]

    def start(client, salt, events):
        return asyncio.gather(
            *(read(client, chats[n], events[n], **fields[n], cache_salt=f"{salt} {n}") for n in range(8))
        )

    with foveal_serve(tmp_path, tiny_vision, "--dtype", "float32") as server:
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
            undisturbed = await start(client, "first", [None] * 8)
            assert undisturbed[0][0] == oracle.chat(chats[0], LONG, ignore_eos=True).tokens
            for number in (signal.SIGKILL, signal.SIGSTOP):
                pid, begun = server.engine_pid(), [asyncio.Event() for _ in range(8)]
                streams = start(client, number, begun)
                for event in begun:
                    await event.wait()
                os.kill(pid, number)
                assert await streams == undisturbed
                assert not psutil.pid_exists(pid)
        assert server.log.read_text().count("and 8 open requests go on") == 2
        assert "was silent for 10 s" in server.log.read_text()


@pytest.fixture(scope="module")
async def fragile_server(tiny_vision):
    async with serving(tiny_vision, fault_hooks=True, new_fork_servers=True, engine_timeout=3) as running:
        yield running


@pytest.fixture
async def fragile(fragile_server):
    yield fragile_server
    await fragile_server.audit()


async def interrupted(server, fault):
    """A stream's tokens, where `fault` is awaited once it has begun."""
    begun, before = asyncio.Event(), server.pipeline.backend.interrupted
    stream = asyncio.create_task(read(server.openai, [user(noise(1))], begun, temperature=0))
    await begun.wait()
    await fault()
    tokens, *_ = await stream
    assert server.pipeline.backend.interrupted > before
    return tokens


@pytest.fixture(scope="module")
def expected(oracle):
    return oracle.chat([user(noise(1))], LONG, ignore_eos=True).tokens


def fork_server_of(server):
    return psutil.Process(server.pipeline.backend.pids[0]).parent()


async def test_until_an_engine_is_back_health_is_503_and_requests_wait_and_hear_keep_alives(
    fragile, oracle, monkeypatch
):
    monkeypatch.setattr("foveal.server.exchange.KEEP_ALIVE_SECONDS", 0.05)
    fork_server_of(fragile).kill()  # so the next engine must import torch, which takes seconds
    await fragile.kill_the_engine()
    health = await fragile.http.get("/health")
    assert (health.status_code, health.json()) == (503, {"engines": []})
    assert await fragile.count([user(noise(2))]) > 160
    whole, streamed = await asyncio.gather(
        fragile.chat([user(noise(2))]), fragile.post([user("a")], stream=True)
    )
    assert tokens_of(whole) == oracle.chat([user(noise(2))], 8).tokens
    assert '"keep_alive":true' in streamed.text.splitlines()[0]
    assert streamed.text.endswith("data: [DONE]\n\n")
    assert (await fragile.http.get("/health")).status_code == 200


async def test_a_frozen_fork_server_is_replaced_too(fragile, expected):
    fork_server = fork_server_of(fragile)
    fork_server.suspend()
    assert await interrupted(fragile, fragile.kill_the_engine) == expected
    assert not fork_server.is_running()


async def test_an_engine_whose_frame_cannot_be_decoded_is_replaced(fragile, expected, monkeypatch):
    def unpack_garbage(frame):
        monkeypatch.undo()
        return process.unpack_events(b"\xc1" + frame)

    async def fault():
        monkeypatch.setattr(process, "unpack_events", unpack_garbage)

    assert await interrupted(fragile, fault) == expected


async def test_two_poison_requests_fail_and_are_not_to_be_retried_and_the_rest_go_on(fragile, expected):
    async def fault():
        replies = await asyncio.gather(
            *(fragile.post([user("a")], **fields) for fields in (POISON, {}, POISON))
        )
        assert [reply.status_code for reply in replies] == [500, 200, 500]
        assert replies[0].headers["x-should-retry"] == "false"
        assert "quarantined" in replies[0].text
        assert "Segmentation fault" in replies[0].text

    assert await interrupted(fragile, fault) == expected


async def test_a_suspect_that_hangs_up_in_isolation_frees_the_others(fragile, expected):
    async def fault():
        poison = asyncio.create_task(fragile.post([user("not yet known")], **POISON))
        await eventually(lambda: fragile.pipeline.backend._quarantine.isolated)
        poison.cancel()

    assert await interrupted(fragile, fault) == expected


async def test_choices_stops_and_limits_go_on_as_they_would_have(fragile):
    fields = {"n": 3, "temperature": 1, "seed": 5, "min_tokens": LONG - 9, "repetition_penalty": 1.3}
    fields |= {"stop_token_ids": list(range(100)), "logprobs": True}
    undisturbed, before = await fragile.chat([user("a")], LONG, **fields), await fragile.stats()
    reply = asyncio.create_task(fragile.chat([user("a")], LONG, **fields))
    await fragile.until(lambda stats: stats.generated_tokens > before.generated_tokens + 30)
    await fragile.kill_the_engine()
    assert not reply.done()
    for resumed, choice in zip((await reply).choices, undisturbed.choices, strict=True):
        assert (resumed.token_ids, resumed.finish_reason) == (choice.token_ids, choice.finish_reason)
        assert len(resumed.logprobs.content) == len(choice.token_ids)


async def test_a_normal_server_has_no_fault_hooks(server):
    for fault in ("crash", "hang"):
        assert (
            await server.post([user("a")], vllm_xargs={"fault": fault}, fault_hooks=True)
        ).status_code == 200


async def test_a_decoder_that_segfaults_twice_costs_one_request(server, monkeypatch):
    await server.chat([user(noise(7000))])
    pool = server.pipeline.media.workers
    deaths = []

    async def crash(worker, *job, ask=pool._ask):
        deaths.append(worker.process.pid)
        worker.process.rlimit(psutil.RLIMIT_CORE, (0, 0))
        worker.process.send_signal(signal.SIGSEGV)
        return await ask(worker, *job)

    with monkeypatch.context() as patch:
        patch.setattr(pool, "_ask", crash)
        reply = await server.post([user(noise(7001))])
        assert (await server.post([user(noise(7000), "a known picture needs no worker")])).status_code == 200
    assert len(set(deaths)) == len(deaths) == 2
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "messages[0].content[0].image_url")
    assert "the decoder crashed" in reply.text
    assert (await server.post([user(noise(7001))])).status_code == 200


GREEDY = SamplingParams(temperature=0, max_tokens=LONG, ignore_eos=True)


async def test_llm_resumes(tiny_vision, expected):
    with LLM(tiny_vision, dtype="float32") as llm:
        backend = llm._pipeline.backend
        outputs = asyncio.create_task(asyncio.to_thread(llm.chat, [[user(noise(1))]] * 2, GREEDY, False))
        while not (await asyncio.wrap_future(llm._background.submit(backend.stats))).generated_tokens:
            assert not outputs.done()
        os.kill(backend.pids[0], signal.SIGKILL)
        assert [output.outputs[0].token_ids for output in await outputs] == [expected] * 2
        assert backend.interrupted == 2


async def test_async_llm_resumes(tiny_vision, expected):
    async with AsyncLLM(tiny_vision, dtype="float32", engine_timeout=2) as llm:
        stream = llm.chat([user(noise(1))], GREEDY)
        await anext(stream)
        os.kill(llm._pipeline.backend.pids[0], signal.SIGSTOP)
        assert [output async for output in stream][-1].outputs[0].token_ids == expected
        assert llm._pipeline.backend.interrupted == 1
