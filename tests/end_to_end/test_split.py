"""Two servers on one store: one encodes or prefills, and the other answers. Also behind the SMG gateway."""

import asyncio
import json
import subprocess
import sys
import uuid
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import httpx
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foveal import LLM, SamplingParams
from tests.support.pictures import image, noise, user
from tests.support.protocols import COMPLETIONS, IMAGE_ROUTES, RESPONSES, ask, prompt_tokens, reuse
from tests.support.servers import agrees, details, eventually, serving, tokens_of
from tests.support.stores import MEDIA, counted, empty_store, free_port

FIRST, SECOND = noise(1), noise(2, 30, 70)
MESSAGES = [user("Compare ", FIRST, " with ", SECOND, " please.")]
# What vLLM's proxies send to a prefill server.
PREFILL = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    "remote_engine_id": None,
    "remote_port": None,
}
only_folder = pytest.mark.parametrize("servers", ["folder"], indirect=True)


@pytest.fixture(scope="module", params=MEDIA)
async def servers(request, tiny_vision, tmp_path_factory):
    with empty_store(request.param, tmp_path_factory.mktemp("split")) as place:
        settings = {"store": place.address, "max_num_batched_tokens": 57, "kv_cache_mb": 16}
        async with serving(tiny_vision, **settings) as a, serving(tiny_vision, **settings) as b:
            yield a, b
            for server in (a, b):
                await server.audit()
                assert server.pipeline.backend.restarts == await counted(server, "store_faults") == 0


@pytest.fixture
def salt():
    return {"cache_salt": uuid.uuid4().hex}


@pytest.fixture(scope="module")
def expected(oracle):
    return oracle.chat(MESSAGES, 8, ignore_eos=True)


@pytest.mark.parametrize("fields", [{}, {"ec_transfer_params": {"encode_only": True}, "max_tokens": 9}])
async def test_encode_on_one_and_the_other_encodes_nothing(servers, expected, salt, fields):
    (a, b), merged = servers, {}
    before = await a.stats()
    for reply in await asyncio.gather(
        *(a.post([user(picture)], **fields, **salt) for picture in (FIRST, SECOND))
    ):
        ((key, handle),) = reply.json()["ec_transfer_params"].items()
        assert handle == {"modality": "image", "tokens": reuse(reply)["encoded_tokens"]}
        merged[key] = handle
    assert len(merged) == 2
    assert (await a.stats()).generated_tokens - before.generated_tokens == (0 if fields else 2)
    assert (await agrees(b, MESSAGES, expected, ec_transfer_params=merged, **salt)).encoded_tokens == 0


async def test_prefill_on_one_and_the_other_computes_at_most_one_block(servers, oracle, salt):
    a, b = servers
    for padding in range(16):  # every length of the last block
        messages = [user("x" * padding, FIRST)]
        expected = oracle.chat(messages, 3, ignore_eos=True)
        params = (await a.post(messages, kv_transfer_params=PREFILL, **salt)).json()["kv_transfer_params"]
        stored = len(expected.prompt) // 16 * 16
        assert params == {"do_remote_prefill": True, "do_remote_decode": False, "remote_num_tokens": stored}
        reused = await agrees(b, messages, expected, kv_transfer_params=params, **salt)
        assert (len(expected.prompt) - reused.cached_tokens <= 16, reused.encoded_tokens) == (True, 0)


async def test_a_prefix_hit_is_handed_over_too_and_several_choices_read_it_once(servers, expected, salt):
    a, b = servers
    await a.chat(MESSAGES, **salt)
    whole = await a.chat(MESSAGES, kv_transfer_params=PREFILL, ignore_eos=True, **salt)
    assert tokens_of(whole) == expected.tokens
    before = await counted(b, "store_entries", kind="block")
    reply = await b.chat(MESSAGES, n=4, ignore_eos=True, **salt)
    assert [choice.token_ids for choice in reply.choices] == [expected.tokens] * 4
    blocks = (len(expected.prompt) - 1) // 16
    assert details(reply).cached_tokens == blocks * 16
    assert await counted(b, "store_entries", kind="block") - before == blocks


@only_folder
async def test_kv_is_written_only_on_request(servers, salt):
    a, b = servers
    assert "kv_transfer_params" not in (await a.post(MESSAGES, **salt)).json()
    assert details(await b.chat(MESSAGES, **salt)).cached_tokens == 0


@only_folder
@pytest.mark.parametrize("route", [*IMAGE_ROUTES, COMPLETIONS])
async def test_every_route_splits_whole_and_streamed(servers, salt, route):
    (a, b), text = servers, {"prompt": "x" * 40} if route == COMPLETIONS else {}
    first = await ask(a, route, FIRST, kv_transfer_params=PREFILL, **text, **salt)
    params = {key: value for key, value in first.json().items() if key.endswith("_transfer_params")}
    assert len(params) == (1 if text else 2)
    second = await ask(b, route, FIRST, **params, **text, **salt)
    assert prompt_tokens(second) - reuse(second)["cached_tokens"] <= 16
    streamed = await ask(a, route, FIRST, kv_transfer_params=PREFILL, stream=True, **text, **salt)
    events = [json.loads(line[5:]) for line in streamed.text.splitlines() if line.startswith("data: {")]
    events = [event.get("response", event) for event in events]
    assert sum(params.items() <= event.items() for event in events) == 1

    empty = await ask(a, route, SECOND, ec_transfer_params={"encode_only": True}, **text, **salt)
    usage = empty.json()["usage"]
    assert usage.get("completion_tokens", usage.get("output_tokens")) == 0
    assert route != RESPONSES or empty.json()["status"] == "completed"


values = st.sampled_from([True, True, False, None, 1, "true", "../x", -1, 2**63, [], [[0, 1]], {"tokens": 9}])
names = [
    "do_remote_decode",
    "do_remote_prefill",
    "encode_only",
    "remote_num_tokens",
    "remote_host",
    "ab" * 32,
]
dicts = st.dictionaries(st.sampled_from(names), values, max_size=4)


@only_folder
@settings(max_examples=40)
@given(kv=dicts, ec=dicts)
async def test_no_contents_of_the_dicts_change_an_answer(servers, expected, kv, ec):
    reply = await servers[1].chat(MESSAGES, ignore_eos=True, kv_transfer_params=kv, ec_transfer_params=ec)
    assert tokens_of(reply) == ([] if ec.get("encode_only") is True else expected.tokens)


async def test_parameters_reach_no_other_tenant_s_or_prompt_s_entries(servers, oracle, expected, salt):
    a, b = servers
    reply = (await a.post(MESSAGES, kv_transfer_params=PREFILL, **salt)).json()
    params = {key: reply[key] for key in ("kv_transfer_params", "ec_transfer_params")}
    stranger = await agrees(b, MESSAGES, expected, **params, cache_salt=f"not {salt}")
    assert (stranger.cached_tokens, stranger.encoded_tokens) == (0, stranger.multimodal_tokens["image"])
    other = [user("Compare ", noise(3), " with ", SECOND, " please.")]
    assert (await agrees(b, other, oracle.chat(other, 4, True), **params, **salt)).cached_tokens == 0


async def test_a_uuid_that_one_rebinds_never_gives_the_other_the_earlier_picture(servers, oracle, salt):
    for turn, picture in enumerate([FIRST, SECOND, FIRST]):
        await servers[turn % 2].count([user(image(picture, uuid="a"))], **salt)
        expected = oracle.chat([user(picture)], 4, True)
        for server in servers:
            await agrees(server, [user(image(None, uuid="a"))], expected, **salt)


@only_folder
async def test_a_request_does_not_share_a_read_of_its_uuid_from_before_the_rebinding(
    servers, oracle, salt, monkeypatch
):
    (a, b), named = servers, [user(image(None, uuid="a"))]
    before, after = (oracle.chat([user(picture)], 4, True) for picture in (FIRST, SECOND))
    await a.count([user(image(FIRST, uuid="a"))], **salt)
    stored, gate, reads = a.pipeline.media.uuids._stored, asyncio.Event(), []

    async def slow_read(*arguments, read=stored.read):
        reads.append(found := await read(*arguments))
        await gate.wait()
        return found

    monkeypatch.setattr(stored, "read", slow_read)
    early = asyncio.create_task(agrees(a, named, before, **salt))
    await eventually(lambda: reads)
    await b.count([user(image(SECOND, uuid="a"))], **salt)
    late = asyncio.gather(*(agrees(a, named, after, **salt) for _ in range(3)))
    await eventually(
        lambda: any(
            len(readers.lock._waiters or ()) == 3 for readers in a.pipeline.media.uuids._readers.values()
        )
    )
    gate.set()
    await asyncio.gather(early, late)
    assert len(reads) == 2


def test_python_splits_too_even_with_both_caches_off(tiny_vision, tmp_path, expected):
    settings = {"store": tmp_path, "dtype": "float32", "enable_prefix_caching": False, "encoder_cache_mb": 0}

    def chat(llm, **extra_args):
        params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, extra_args=extra_args)
        return llm.chat(MESSAGES, params)[0]

    with LLM(tiny_vision, **settings) as llm:
        encoded = chat(llm, ec_transfer_params={"encode_only": True})
        assert (len(encoded.ec_transfer_params), encoded.outputs[0].token_ids) == (2, [])
        prefilled = chat(llm, kv_transfer_params=PREFILL)
        outputs = [prefilled, chat(llm), chat(llm, kv_transfer_params=prefilled.kv_transfer_params)]
    assert [(output.outputs[0].token_ids, details(output).encoded_tokens) for output in outputs] == [
        (expected.tokens, 0)
    ] * 3
    assert [output.num_cached_tokens for output in outputs] == [0, 0, (len(expected.prompt) - 1) // 16 * 16]


async def test_without_a_store_a_split_request_is_answered_and_hands_nothing_over(server, salt):
    reply = await server.post(MESSAGES, kv_transfer_params=PREFILL, **salt)
    assert not {"kv_transfer_params", "ec_transfer_params"} & reply.raise_for_status().json().keys()
    await server.chat([user(noise(4))], ec_transfer_params={"encode_only": True}, **salt)
    warm = details(await server.chat([user(noise(4))], **salt))
    assert (warm.cached_tokens, warm.encoded_tokens) == (0, 0)


@asynccontextmanager
async def gateway(folder, *flags, workers=()):
    """`workers` are registered through its route."""
    port, log = free_port(), folder / "smg.log"
    command = [Path(sys.executable).with_name("smg"), "launch", "--host", "127.0.0.1", "--port", str(port)]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]
    with log.open("w") as file:
        process = await asyncio.create_subprocess_exec(
            *command,
            "--disable-tokenizer-autoload",
            *flags,
            cwd=folder,
            stdout=file,
            stderr=subprocess.STDOUT,
        )
    try:
        async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}") as http:

            async def until_healthy(count):
                async with asyncio.timeout(60):
                    while True:
                        assert process.returncode is None, log.read_text()
                        with suppress(httpx.TransportError):
                            known = (await http.get("/workers")).json()["workers"]
                            if sum(worker["is_healthy"] for worker in known) >= count:
                                return
                        await asyncio.sleep(0.05)

            await until_healthy(0)
            for worker in workers:
                (await http.post("/workers", json=worker)).raise_for_status()
            await until_healthy(2)
        async with openai.AsyncOpenAI(
            base_url=f"{http.base_url}/v1", api_key="none", max_retries=0
        ) as client:
            yield client
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


async def streamed(client, salt):
    fields = {"max_tokens": 8, "temperature": 0, "stream_options": {"include_usage": True}}
    stream = await client.chat.completions.create(
        model="model", messages=MESSAGES, stream=True, **fields, extra_body={"ignore_eos": True} | salt
    )
    chunks = [chunk async for chunk in stream]
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices), details(
        chunks[-1]
    )


@only_folder
async def test_behind_the_gateway_both_workers_stream_the_answer_and_one_encodes(
    servers, expected, salt, tmp_path
):
    before = [(await server.stats()).generated_tokens for server in servers]
    async with gateway(
        tmp_path, "--policy", "round_robin", "--worker-urls", *(s.url for s in servers)
    ) as client:
        (first, cold), (second, warm) = await streamed(client, salt), await streamed(client, salt)
    assert first == second == expected.text
    assert (cold.encoded_tokens, warm.encoded_tokens) == (cold.multimodal_tokens["image"], 0)
    assert [(await server.stats()).generated_tokens for server in servers] == [count + 8 for count in before]


async def test_the_gateway_prefills_on_one_worker_and_decodes_on_the_other(servers, expected, salt, tmp_path):
    before = [(await server.stats()).generated_tokens for server in servers]
    workers = [
        {"url": server.url, "worker_type": role, "runtime_type": "vllm", "kv_connector": "NixlConnector"}
        for server, role in zip(servers, ("prefill", "decode"), strict=True)
    ]
    async with gateway(tmp_path, "--pd-disaggregation", workers=workers) as client:
        text, reused = await streamed(client, salt)
    assert text == expected.text
    assert (len(expected.prompt) - reused.cached_tokens <= 16, reused.encoded_tokens) == (True, 0)
    assert [(await server.stats()).generated_tokens for server in servers] == [before[0] + 1, before[1] + 8]
