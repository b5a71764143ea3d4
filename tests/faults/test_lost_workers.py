"""Remote workers that die, freeze, drain or refuse, under open streams."""

import asyncio
import io
import signal
import sys
import tracemalloc
from contextlib import AsyncExitStack, asynccontextmanager
from itertools import permutations
from subprocess import PIPE

import openai
import pytest
import torch
from grpc import StatusCode
from PIL import Image

from foveal.backends.base import MAX_UNREAD
from foveal.backends.remote import backend
from foveal.inputs.prompt import Prompt, Raw
from foveal.server import exchange
from foveal_shared.sampling import SamplingParams
from tests.support.payloads import fronting, tensors
from tests.support.pictures import noise, user
from tests.support.servers import eventually, serving, tokens_of
from tests.support.streams import LONG, read
from tests.support.workers import STAND_INS, Vllm, counting

HELLO, PICTURE = [user("Hello")], [user(noise(1), "What is it?")]
QUICK = {"engine_timeout": 1}


@asynccontextmanager
async def process(kind, folder):
    command = [sys.executable, "-m", "tests.support.workers", kind, str(folder)]
    child = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE)
    try:
        yield child, (await child.stdout.readline()).decode().strip()
    finally:
        if child.returncode is None:
            child.kill()
        await child.wait()


async def serving_now(server):
    return [entry["serving"] for entry in (await server.http.get("/health")).json()["workers"]]


async def until_serving(server, *expected):
    async with asyncio.timeout(30):
        while await serving_now(server) != list(expected):  # noqa: ASYNC110
            await asyncio.sleep(0.02)


async def lose_after(worker, tokens, answer):
    """Stop the worker once the reader has so many tokens. Gives them all, and the error if there is one."""
    worker.hold_at, got = tokens, []
    try:
        async for chunk in await answer:
            got += chunk.choices[0].token_ids
            if len(got) == tokens:
                await worker.stop()
    except openai.APIError as error:
        return got, error.message
    return got, None


@pytest.mark.parametrize(("fault", "other"), [(signal.SIGKILL, "sglang"), (signal.SIGSTOP, "trtllm")])
async def test_all_eight_streams_finish_when_one_of_two_workers_is_lost(tiny_vision, oracle, fault, other):
    async with AsyncExitStack() as stack:
        (victim, first), (survivor, second) = [
            await stack.enter_async_context(process(kind, tiny_vision)) for kind in ("vllm", other)
        ]
        server = await stack.enter_async_context(
            serving(tiny_vision, backend=(first, second), engine_timeout=2)
        )
        begun = [asyncio.Event() for _ in range(8)]
        streams = [
            asyncio.create_task(read(server.openai, [user(noise(seed), "Well?")], event))
            for seed, event in enumerate(begun)
        ]
        await asyncio.gather(*(event.wait() for event in begun))
        victim.send_signal(fault)
        answers = await asyncio.gather(*streams)
        assert await serving_now(server) == [False, True]
        await server.audit_admission()
        survivor.stdin.close()
        assert len((await survivor.stdout.read()).split()) == 8  # four of its own, and four that moved
    prompt = oracle.inputs([user(noise(0), "Well?")])["input_ids"][0].tolist()
    for tokens, _, usage in answers:
        assert (tokens, usage.prompt_tokens) == (counting(prompt[-1], LONG), len(prompt))


async def test_an_open_stream_holds_no_payload(tiny):
    async with (
        process("vllm", tiny("smolvlm")) as (_, url),
        serving(
            tiny("smolvlm"), backend=[url.replace("127.0.0.1", "localhost")], encoder_cache_mb=0
        ) as server,
    ):
        tracemalloc.start()
        try:
            async with await server.chat([user(noise(0))], 5000, stream=True, ignore_eos=True) as stream:
                await anext(stream)
                held, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert held < 8e6 < 68e6 < peak  # 13 tiles and their masks are 68 MB


def running(oracle, worker):
    """An answer from the model itself, which is given nothing but what the worker was sent."""

    def answer(request):
        ids = torch.tensor([worker.ids(request)])
        if worker.kind == "trtllm":
            images = [Image.open(io.BytesIO(file)) for file in request.multimodal_input.image_data]
            text, end = oracle.tokenizer.decode(ids[0]).rpartition("Assistant:")[:2]
            inputs = oracle.processor(text=text + end, images=[images], return_tensors="pt")
            so_far = ids[:, len(oracle.tokenizer.encode(text + end)) :]
            ids, media = torch.cat([inputs["input_ids"], so_far], 1), inputs
        else:
            media = {
                key: value[None] if worker.kind == "vllm" else value
                for key, value in tensors(request.mm_inputs).items()
            }
        inputs = {"input_ids": ids, **{key: media[key] for key in ("pixel_values", "pixel_attention_mask")}}
        inputs["attention_mask"] = torch.ones_like(ids)
        return oracle.generate(inputs, worker.most(request), True).tokens

    return answer


@pytest.mark.parametrize("kinds", list(permutations(STAND_INS, 2)), ids="-".join)
async def test_a_stream_goes_on_with_the_same_answer_on_a_worker_of_any_kind(tiny_vision, oracle, kinds):
    expected = oracle.chat(PICTURE, 10, ignore_eos=True).tokens
    async with fronting(tiny_vision, *kinds) as (server, first, second):
        first.answer, second.answer = running(oracle, first), running(oracle, second)
        answer = server.chat(PICTURE, 10, stream=True, ignore_eos=True)
        assert await lose_after(first, 4, answer) == (expected, None)
    assert (second.ids(second.requests[0])[-4:], second.most(second.requests[0])) == (expected[:4], 6)


async def test_a_resumed_stream_keeps_its_limits_and_its_first_counts(tiny_vision):
    async with fronting(tiny_vision, "vllm", "vllm") as (server, first, second):
        first.cached, first.hold_at, second.cached = 2, 3, 9
        fields = {"min_tokens": 5, "repetition_penalty": 1.5, "seed": 1, "kv_transfer_params": {"a": 1}}
        reply = asyncio.create_task(server.chat(HELLO, 8, 1, **fields))
        await eventually(lambda: first.sent == 3)
        await asyncio.sleep(0.1)  # for them to arrive
        await first.stop()
        usage = (await reply).usage
    assert (usage.completion_tokens, usage.prompt_tokens_details.cached_tokens) == (8, 2)
    (before,), (after,) = first.requests, second.requests
    done, params = len(second.ids(after)) - len(first.ids(before)), after.sampling_params
    assert (params.max_tokens, params.min_tokens, params.repetition_penalty) == (8 - done, 5 - done, 1.5)
    assert params.seed != before.sampling_params.seed
    assert (before.kv_transfer_params_json, after.kv_transfer_params_json) == ('{"a": 1}', "")


@pytest.mark.parametrize(
    ("other", "param", "fields"),
    [
        ("vllm", "structured_outputs.regex", {"structured_outputs": {"regex": ".*"}}),
        ("vllm", "presence_penalty", {"presence_penalty": 1}),
        ("trtllm", "frequency_penalty", {"frequency_penalty": 1}),
        ("sglang", "repetition_penalty", {"repetition_penalty": 1.5}),
    ],
)
async def test_a_stream_whose_state_cannot_move_ends_with_an_error_event(tiny_vision, other, param, fields):
    async with fronting(tiny_vision, other, other) as (server, first, second):
        tokens, error = await lose_after(first, 3, server.chat(HELLO, stream=True, **fields))
        assert (len(tokens), second.requests) == (3, [])
        assert f"the worker was lost, and no other can go on: {param} depends on the answer so far" in error


async def test_such_a_stream_still_moves_before_its_first_token(tiny_vision):
    async with fronting(tiny_vision, "vllm", "sglang") as (server, first, _):
        first.hold_at = 0
        reply = asyncio.create_task(
            server.chat(HELLO, 3, presence_penalty=1, structured_outputs={"regex": ".*"})
        )
        await eventually(lambda: first.open)
        await first.stop()
        assert len(tokens_of(await reply)) == 3


async def test_a_stream_waits_for_its_only_worker_to_come_back(tiny_vision):
    async with fronting(tiny_vision, "vllm", **QUICK) as (server, worker):
        answer = asyncio.create_task(lose_after(worker, 3, server.chat(HELLO, 8, stream=True)))
        await until_serving(server, False)
        assert (await server.http.get("/health")).status_code == 503
        worker.hold_at, worker.model["model_type"] = None, "llava"
        await worker.start()
        await eventually(lambda: server.pipeline.backend._pool.workers[0].is_mismatched)
        assert (len(worker.requests), await serving_now(server)) == (1, [False])
        worker.model["model_type"] = "smolvlm"
        assert await answer == (counting(worker.ids(worker.requests[0])[-1], 8), None)
        assert (await server.http.get("/health")).status_code == 200


async def test_a_stream_that_waits_in_a_workers_queue_is_kept_alive(tiny_vision, monkeypatch):
    monkeypatch.setattr(backend, "_HEADER_SECONDS", 0.05)
    monkeypatch.setattr(exchange, "KEEP_ALIVE_SECONDS", 0.05)
    body = {"messages": HELLO, "max_tokens": 1, "stream": True}
    async with (
        fronting(tiny_vision, "vllm", workers={"hold_at": 0}) as (server, worker),
        server.http.stream("POST", "/v1/chat/completions", json=body) as reply,
    ):
        lines = reply.aiter_lines()
        assert '"keep_alive":true' in await anext(lines)
        worker.release.set()
        assert "data: [DONE]" in [line async for line in lines]


async def test_a_request_gets_503_when_no_worker_comes_back(tiny_vision):
    async with fronting(tiny_vision, "sglang", stall_timeout=1) as (server, worker):
        await worker.stop()
        reply = await server.post(HELLO, stream=True)
    assert (reply.status_code, "no worker" in reply.text, str(worker.port) in reply.text) == (
        503,
        True,
        False,
    )


async def test_a_worker_that_is_away_at_the_start_joins_later(tiny_vision):
    late = await Vllm(tiny_vision).start()
    await late.stop()
    late.model["max_context_length"] = 99
    async with AsyncExitStack() as stack:
        first = await Vllm(tiny_vision).start()
        stack.push_async_callback(first.stop)
        server = await stack.enter_async_context(serving(tiny_vision, backend=(first.url, late.url)))
        assert await serving_now(server) == [True, False]
        stack.push_async_callback((await late.start()).stop)
        await until_serving(server, True, True)
        assert (await server.openai.models.list()).data[0].max_model_len == 99


async def test_a_worker_that_drains_gets_nothing_new_and_ends_what_it_has(tiny_vision):
    async with fronting(tiny_vision, "vllm", "vllm", engine_timeout=2) as (server, first, second):
        first.pause, begun = 0.05, asyncio.Event()
        stream = asyncio.create_task(read(server.openai, HELLO, begun, presence_penalty=1))
        await begun.wait()
        first.healthy = False
        await until_serving(server, False, True)
        for _ in range(3):
            await server.chat(HELLO)
        first.pause = 0
        assert len((await stream)[0]) == LONG
    assert (len(first.requests), len(second.requests)) == (1, 3)


async def test_a_slow_health_check_costs_a_busy_worker_nothing(tiny_vision):
    class Slow(Vllm):
        checks = 0

        async def HealthCheck(self, request, context):
            self.checks += 1
            await asyncio.sleep(1.5 * (self.checks > 1))
            return await super().HealthCheck(request, context)

    worker = await Slow(tiny_vision, hold_at=0).start()
    async with serving(tiny_vision, backend=[worker.url], **QUICK) as server:
        reply = asyncio.create_task(server.chat(HELLO))
        await eventually(lambda: worker.checks == 3)
        worker.release.set()
        await reply
    await worker.stop()
    assert len(worker.requests) == 1


async def test_a_request_that_kills_workers_stops_at_two(tiny_vision):
    async with fronting(tiny_vision, *STAND_INS) as (server, *workers):
        for worker in workers:

            async def die(request, context, worker=worker):
                if worker.most(request) == 13:
                    worker.healthy = False
                    await context.abort(StatusCode.INTERNAL, "the engine is dead")

            worker.before = die
        reply = await server.post(HELLO, max_tokens=13)
        assert (reply.status_code, reply.headers["x-should-retry"]) == (500, "false")
        assert await serving_now(server) == [False, False, True]
        await server.chat(HELLO)


@pytest.mark.parametrize(
    ("code", "status", "text", "tries"),
    [
        (StatusCode.INVALID_ARGUMENT, 400, "vLLM refused the request: 'no such thing'", 1),
        (StatusCode.INTERNAL, 500, "vLLM failed the request: 'no such thing'", 1),
        (StatusCode.UNAVAILABLE, 503, "too busy", 5),
    ],
)
async def test_a_living_workers_error_is_the_replys_status(tiny_vision, code, status, text, tries):
    async def refuse(request, context):
        await context.abort(code, "no such thing")

    async with fronting(tiny_vision, "vllm", "vllm", workers={"before": refuse}) as (server, *workers):
        reply = await server.post(PICTURE, stream=True)
        assert (reply.status_code, await serving_now(server)) == (status, [True, True])
    assert text in reply.json()["error"]["message"]
    assert tries - 1 <= sum(len(w.requests) for w in workers) <= tries


async def test_an_answer_that_a_living_worker_aborts_goes_on_elsewhere(tiny_vision):
    async with fronting(tiny_vision, "sglang", "vllm") as (server, first, second):
        first.answer, first.finish_reason = lambda request: [60, 61], "abort"
        assert tokens_of(await server.chat(HELLO, 5)) == [60, 61, 62, 63, 64]
    assert second.most(second.requests[0]) == 3


async def test_a_slow_reader_holds_few_tokens_and_loses_none(tiny_vision):
    count = MAX_UNREAD + 200
    async with fronting(tiny_vision, "vllm") as (server, worker):
        with server.pipeline.admission.reserve() as reservation:
            prompt, params = Prompt(Raw([60]), "prompt"), SamplingParams(max_tokens=count)
            async with server.pipeline.generate(reservation, [prompt], params) as generation:
                await eventually(
                    lambda: worker.sent == count and generation._stream._inbox.qsize() >= MAX_UNREAD
                )
                await server.chat(HELLO)
                assert generation._stream._inbox.qsize() == MAX_UNREAD
                assert [step.token async for step in generation] == counting(60, count)


async def test_a_shutdown_aborts_the_workers_requests(tiny_vision):
    async with fronting(tiny_vision, "trtllm", workers={"hold_at": 1}) as (server, worker):
        stream = await server.chat(HELLO, stream=True)
        await anext(stream)
        server.pipeline.backend.stop("the server is shutting down")
        with pytest.raises(openai.APIError, match="shutting down"):
            await anext(stream)
        await eventually(lambda: worker.aborted)
        assert [(await reply).status_code for reply in (server.post(HELLO), server.http.get("/health"))] == [
            503,
            503,
        ]
