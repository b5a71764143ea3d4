"""Requests through stand-ins for vLLM, SGLang and TensorRT-LLM: what each protocol carries, and the start."""

import asyncio
import json
import logging
import re
import shutil
import sys

import httpx
import pytest
from huggingface_hub import constants

import foveal
from foveal.errors import StartError
from foveal.models.download import find_model
from foveal.models.hub import short_name
from tests.support.checkpoints import SMOLVLM2, save_text_model
from tests.support.payloads import fronting
from tests.support.pictures import image, noise, user
from tests.support.servers import details, eventually, foveal_serve, serving, tokens_of
from tests.support.thinker import CITY, CLOCK, SCRIPT, THOUGHT, WEATHER, save_thinker
from tests.support.workers import CONTEXT, STAND_INS, counting, standing_in

HELLO, PICTURE = [user("Hello")], [user(noise(1), "What is it?")]
END = 1  # the tiny tokenizers' end token
TOOLS = [{"type": "function", "function": tool} for tool in (WEATHER, CLOCK)]


@pytest.fixture(scope="module", params=STAND_INS)
async def shared(request, tiny_vision):
    async with fronting(tiny_vision, request.param) as both:
        yield both


@pytest.fixture
async def server(shared):
    yield shared[0]
    await shared[0].audit_admission()


@pytest.fixture
async def worker(shared):
    """As it was started, after each test."""
    stand_in_worker, before = shared[1], dict(vars(shared[1]))
    yield stand_in_worker
    await eventually(lambda: not stand_in_worker.open)
    vars(stand_in_worker).update(before, requests=[], aborted=[], release=asyncio.Event())


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    return save_thinker(tmp_path_factory.mktemp("thinker"))


async def refused(server, param, messages=HELLO, **fields):
    reply = await server.post(messages, stream=True, **fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
    return reply.json()["error"]["message"]


def constraint(worker):
    """Its kind, and its text."""
    request = worker.requests[-1]
    if worker.kind == "trtllm":
        kinds = {2: "json_schema", 3: "regex", 5: "structural_tag"}
        return kinds[request.guided_decoding.guide_type], request.guided_decoding.guide
    kind = request.sampling_params.WhichOneof("constraint")
    return kind, getattr(request.sampling_params, kind)


async def test_an_answer_streams_with_its_counts(server, worker, oracle):
    worker.cached, prompt = 7, oracle.inputs(PICTURE)["input_ids"][0].tolist()
    stream = await server.chat(PICTURE, 6, stream=True, stream_options={"include_usage": True})
    *chunks, last = [chunk async for chunk in stream]
    expected = counting(prompt[-1], 6)
    assert [chunk.choices[0].token_ids for chunk in chunks] == [[token] for token in expected]
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == oracle.tokenizer.decode(expected)
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * 5 + ["length"]
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (len(prompt), 6)
    assert (details(last).cached_tokens, details(last).encoded_tokens) == (7, None)
    assert worker.aborted == []


async def test_nothing_counts_as_encoded_where_the_worker_had_every_rows_kv(server, worker):
    assert details(await server.chat(HELLO)).encoded_tokens == 0
    worker.cached = await server.count(PICTURE) - 2
    assert details(await server.chat(PICTURE)).encoded_tokens == 0


async def test_the_other_protocols_answer_too(server, worker):
    message = await server.anthropic.messages.create(
        model="model", max_tokens=3, messages=[{"role": "user", "content": "Hi"}]
    )
    response = await server.strict.responses.create(model="model", input="Hi", max_output_tokens=3)
    completion = await server.strict.completions.create(model="model", prompt=["a", "b"], n=2, max_tokens=3)
    assert (message.usage.output_tokens, response.usage.output_tokens, len(completion.choices)) == (3, 3, 4)
    assert len({request.request_id for request in worker.requests}) == 6


async def test_sampling_parameters_arrive_under_each_protocols_names(server, worker):
    same = {"temperature": 0.5, "top_p": 0.75, "top_k": 7, "min_p": 0.125, "repetition_penalty": 1.25}
    same |= {"presence_penalty": 0.25, "frequency_penalty": -0.5}
    await server.chat(HELLO, 9, **same, min_tokens=4, stop_token_ids=[9], logit_bias={"60": 2}, stop=["x y"])
    (request,) = worker.requests
    params = request.sampling_config if worker.kind == "trtllm" else request.sampling_params
    stops = request if worker.kind == "trtllm" else params
    assert {name: getattr(params, name) for name in same} == same
    assert (worker.most(request), set(stops.stop_token_ids), list(stops.stop)) == (9, {9, END}, [])
    assert getattr(params, "min_new_tokens" if worker.kind == "sglang" else "min_tokens") == 4
    if worker.kind == "trtllm":
        assert {token: bias for token, bias in enumerate(request.embedding_bias) if bias} == {60: 2}
        assert params.prompt_ignore_length == len(worker.ids(request))
    else:
        assert {int(token): bias for token, bias in params.logit_bias.items()} == {60: 2}


async def test_values_beyond_32_bits_keep_their_meaning(server, worker):
    await server.chat(HELLO, top_k=2**40, top_p=1e-300, seed=-(2**63))
    params = (
        worker.requests[0].sampling_config if worker.kind == "trtllm" else worker.requests[0].sampling_params
    )
    assert params.top_k <= 0 < params.top_p < 1e-20


async def test_each_choice_has_a_seed_of_its_own_where_seeds_can_go(server, worker):
    if worker.kind == "sglang":
        assert "SGLang" in await refused(server, "seed", seed=5, temperature=1)
        return
    await server.chat(HELLO, temperature=1, seed=5, n=3)
    await server.chat(HELLO, temperature=1)
    *seeded, free = (
        sent.sampling_config if worker.kind == "trtllm" else sent.sampling_params for sent in worker.requests
    )
    assert (sorted(params.seed for params in seeded), free.HasField("seed")) == ([5, 6, 7], False)


@pytest.mark.parametrize("count", [0, 3])
async def test_top_logprobs_are_the_likeliest_whatever_was_drawn(server, worker, oracle, count):
    reply = await server.chat(HELLO, 2, logprobs=True, top_logprobs=count)
    likeliest = [(oracle.tokenizer.decode(60 + rank), -1 - rank / 4) for rank in range(count)]
    assert [
        (entry.logprob, [(top.token, top.logprob) for top in entry.top_logprobs])
        for entry in reply.choices[0].logprobs.content
    ] == [(-9, likeliest)] * 2


@pytest.mark.parametrize("fields", [{}, {"ignore_eos": True, "stop_token_ids": [END]}])
async def test_a_stop_token_ends_the_answer_even_where_the_worker_goes_on(server, worker, oracle, fields):
    worker.answer = lambda request: [70, END, 71, 72, 73]
    reply = await server.chat(HELLO, **fields)
    assert (tokens_of(reply), reply.choices[0].finish_reason) == ([70, END], "stop")
    assert reply.choices[0].message.content == oracle.tokenizer.decode(70)


@pytest.mark.parametrize("reason", ["stop", "length"])
async def test_an_answer_that_the_worker_ends_by_itself_loses_no_text(server, worker, oracle, reason):
    tokens = oracle.tokenizer.encode("the quick")
    worker.answer, worker.finish_reason = lambda request: tokens, reason
    reply = await server.chat(HELLO, stop=["quick brown"])
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("the quick", reason)
    assert (tokens_of(reply), reply.usage.completion_tokens) == (tokens, len(tokens))


async def test_a_stop_string_and_a_hang_up_both_abort_the_workers_request(server, worker, oracle):
    worker.answer, worker.hold_at = lambda request: oracle.tokenizer.encode("the quick brown fox"), 3
    assert (await server.chat(HELLO, stop=[" quick"])).choices[0].message.content == "the"
    async with await server.chat(HELLO, stream=True) as stream:
        await anext(stream)
    await eventually(lambda: len(worker.aborted) == 2)
    assert worker.aborted == [request.request_id for request in worker.requests]


async def test_structured_output_goes_as_the_caller_wrote_it(server, worker):
    await server.chat(
        HELLO, response_format={"type": "json_schema", "json_schema": {"name": "", "schema": CITY}}
    )
    kind, text = constraint(worker)
    assert (kind, json.loads(text)) == ("json_schema", CITY)
    await server.chat(HELLO, structured_outputs={"regex": r"\d+/a"})
    assert constraint(worker) == ("regex", r"\d+/a")
    choices = ["a.b", "(c|d)", "two\nlines", "é\\"]
    await server.chat(HELLO, structured_outputs={"choice": choices})
    kind, text = constraint(worker)
    if worker.kind == "vllm":
        assert (kind, list(text.choices)) == ("choice", choices)
    else:
        assert [choice for choice in [*choices, "axb", "c"] if re.fullmatch(text, choice)] == choices


async def test_prompt_scores_and_a_limit_of_no_tokens_are_refused(thinker):
    async with fronting(thinker, "vllm") as (server, worker):
        for fields in ({"prompt_logprobs": 0}, {"echo": True, "logprobs": 0}, {"max_tokens": 0}):
            reply = await server.http.post("/v1/completions", json={"prompt": "a b"} | fields)
            assert (reply.status_code, "--backend" in reply.text) == (400, True)
    assert not worker.requests


@pytest.mark.parametrize("kind", STAND_INS)
async def test_thoughts_and_tool_calls_are_read_and_can_be_required(thinker, kind):
    async with fronting(thinker, kind) as (server, worker):
        tokenizer = server.pipeline.checkpoint.tokenizer
        worker.answer = lambda request: [*tokenizer.encode("".join(SCRIPT[1:])), END]
        message = (await server.chat(HELLO, 40, tools=TOOLS)).choices[0].message
        assert (message.reasoning, message.tool_calls[0].function.name) == (THOUGHT, "get_weather")
        assert "tool_call" not in str(worker.requests[0])
        await server.chat(HELLO, tools=TOOLS, tool_choice="required", parallel_tool_calls=False)
        thinking = {"type": "enabled", "budget_tokens": 1024}
        reply = await server.post(HELLO, "/v1/messages", thinking=thinking, max_tokens=2000)
        assert (reply.status_code, "thinking.budget_tokens cannot be sent" in reply.text) == (400, True)
    kind, text = constraint(worker)
    thinking, calls = json.loads(text)["format"]["elements"]
    assert (kind, thinking["elements"][0]["begin"], thinking["elements"][-1]) == (
        "structural_tag",
        "<think>",
        calls,
    )
    assert (calls["at_least_one"], calls["stop_after_first"]) == (True, True)
    assert [(tag["begin"], tag["end"]) for tag in calls["tags"]] == [
        (f'<tool_call>\n{{"name": "{name}", "arguments": ', "}\n</tool_call>")
        for name in ("get_weather", "get_time")
    ]
    assert calls["tags"][0]["content"]["json_schema"] == WEATHER["parameters"]


async def test_transfer_parameters_go_as_far_as_the_protocol_carries_them(server, worker):
    await refused(server, "ec_transfer_params", ec_transfer_params={"a": 1})
    flags = {"do_remote_decode": True, "remote_block_ids": None}
    room = {"bootstrap_host": "prefill", "bootstrap_port": 8998, "bootstrap_room": 0}
    await refused(server, "kv_transfer_params", kv_transfer_params=flags, n=2)
    if worker.kind == "vllm":
        worker.transfer = {"do_remote_prefill": True, "remote_block_ids": [[1, 2]]}
        assert (await server.chat(HELLO, 1, kv_transfer_params=flags)).kv_transfer_params == worker.transfer
        assert (json.loads(worker.requests[0].kv_transfer_params_json), worker.aborted) == (flags, [])
    elif worker.kind == "sglang":
        await server.chat(HELLO, kv_transfer_params=room)
        assert {key: getattr(worker.requests[0].disaggregated_params, key) for key in room} == room
        await refused(server, "kv_transfer_params.do_remote_decode", kv_transfer_params=flags)
        await refused(
            server, "kv_transfer_params.bootstrap_room", kv_transfer_params={"bootstrap_room": 2**40}
        )
    else:
        await refused(server, "kv_transfer_params", kv_transfer_params=flags)


async def test_only_sglang_has_a_place_for_extra_arguments(server, worker):
    await refused(server, "vllm_xargs.wide", vllm_xargs={"wide": 2**60 + 1})
    if worker.kind == "sglang":
        await server.chat(HELLO, vllm_xargs={"a": [1, "b"]})
        assert list(worker.requests[0].sampling_params.custom_params["a"]) == [1, "b"]


PART = "messages[0].content[0]"
OPTIONS = {
    "mm_processor_kwargs.do_image_splitting": (
        PICTURE,
        {"mm_processor_kwargs": {"do_image_splitting": False}},
    ),
    f"{PART}.mm_processor_kwargs.max_pixels": (
        [user(image(noise(1), mm_processor_kwargs={"max_pixels": 9}))],
        {},
    ),
    f"{PART}.detail": ([user(image(noise(1), detail="low"))], {}),
    "messages": ([user(noise(1), "Say <end_of_utterance>")], {}),
}


async def test_what_tensorrt_cannot_take_is_named_or_goes_to_another_kind(tiny_vision):
    async with fronting(tiny_vision, "trtllm") as (server, worker):
        for param, (messages, fields) in OPTIONS.items():
            assert "TensorRT-LLM" in await refused(server, param, messages, **fields)
        await server.chat([user(image(noise(1), detail="high"))], mm_processor_kwargs={"do_resize": True})
        await server.chat([user("Say <end_of_utterance>")], mm_processor_kwargs={"max_pixels": 9})
    async with fronting(tiny_vision, "trtllm", "sglang") as (server, worker, other):
        for messages, fields in OPTIONS.values():
            await server.chat(messages, **fields)
    assert (len(worker.requests), len(other.requests)) == (0, len(OPTIONS))


async def test_a_picture_goes_where_it_was_seen_and_new_ones_spread(tiny_vision):
    async with fronting(tiny_vision, *STAND_INS) as (server, *workers):

        async def place(seed, question):
            before = [len(w.requests) for w in workers]
            await server.chat([user(question, noise(seed))], 1)
            return next(w.kind for w, count in zip(workers, before, strict=True) if len(w.requests) > count)

        first = {seed: await place(seed, "First. ") for seed in range(6)}
        assert {seed: await place(seed, "Once more. ") for seed in (4, 4, 0, 5, 1, 3, 2)} == first
    assert sorted(first.values()) == sorted([*STAND_INS] * 2)


async def test_the_context_is_the_shortest_of_the_workers_and_the_flag(tiny_vision):
    async def context(server):
        return (await server.openai.models.list()).data[0].max_model_len

    async with standing_in(tiny_vision, "vllm", "trtllm") as workers:
        workers[1].model["max_context_length"] = CONTEXT - 1
        for flag, expected in ((None, CONTEXT - 1), (100, 100)):
            async with serving(tiny_vision, backend=[w.url for w in workers], max_model_len=flag) as server:
                assert await context(server) == expected


@pytest.mark.parametrize(
    ("kind", "differs", "message"),
    [
        ("vllm", {"model_type": "llava"}, "type is 'llava', not smolvlm"),
        ("sglang", {"vocab_size": 7}, "has 7 token ids"),
        ("trtllm", {"model_path": "org/Other-7B"}, "it serves 'Other-7B'"),
    ],
)
async def test_a_worker_with_another_model_stops_the_start(tiny_vision, kind, differs, message):
    async with standing_in(tiny_vision, "vllm", kind) as workers:
        workers[1].model |= differs
        with pytest.raises(StartError, match=f"{workers[1].url} cannot be used: .*{message}"):
            async with serving(tiny_vision, backend=[w.url for w in workers]):
                pass


def test_a_models_name_is_the_same_on_the_hub_in_its_cache_and_in_a_folder():
    paths = [SMOLVLM2, str(find_model(SMOLVLM2, remote=True)), "/models/SmolVLM2-256M-Video-Instruct/"]
    assert set(map(short_name, paths)) == {"SmolVLM2-256M-Video-Instruct"}


async def test_a_start_without_a_usable_worker_says_what_is_wrong(tiny_vision, monkeypatch):
    async def failure(*urls):
        with pytest.raises(StartError) as raised:
            async with serving(tiny_vision, backend=urls, stall_timeout=1):
                pass
        return str(raised.value)

    for url in (
        "127.0.0.1:1",
        "vllm://127.0.0.1",
        "http://127.0.0.1:1",
        "vllm://127.0.0.1:70000",
        "vllm://a/b:1",
    ):
        assert f"is '{url}', but must be one of vllm://HOST:PORT" in await failure(url)
    async with standing_in(tiny_vision, "vllm") as (worker,):
        assert "twice" in await failure(worker.url, worker.url)
        assert "no gRPC worker of SGLang" in await failure(worker.url.replace("vllm", "sglang"))
    assert f"{worker.url}: it cannot be reached" in await failure(worker.url)
    monkeypatch.delitem(sys.modules, "foveal.backends.remote.backend")
    monkeypatch.delitem(sys.modules, "foveal.backends.remote.dialect")
    monkeypatch.setitem(sys.modules, "grpc", None)
    assert "pip install 'foveal[grpc]'" in await failure(worker.url)


async def test_a_model_that_no_local_engine_runs_is_served_without_its_weights(tmp_path, caplog):
    folder = save_text_model(tmp_path, "olmo")
    (folder / "model.safetensors").unlink()
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "hqq"}}))
    with caplog.at_level(logging.WARNING):
        async with fronting(folder, "vllm", engines=2) as (server, _):
            assert len(tokens_of(await server.chat([{"role": "user", "content": "Hi"}], 3))) == 3
    assert "--engines has no effect with --backend" in caplog.text


def test_no_weights_are_downloaded_for_workers(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    folder = find_model(SMOLVLM2, remote=True)
    assert folder.is_relative_to(tmp_path)
    assert ((folder / "tokenizer.json").exists(), list(folder.glob("*.safetensors"))) == (True, [])
    shutil.rmtree(tmp_path)


async def test_the_command_and_python_take_workers_and_start_no_engine(tmp_path):
    folder = save_text_model(tmp_path / "model")

    def use(urls):
        with foveal_serve(
            tmp_path, folder, *(part for url in urls for part in ("--backend", url))
        ) as command:
            reply = command.client().completions.create(model="", prompt=[60], max_tokens=3)
            health, children = httpx.get(f"{command.url}/health").json(), command.children()
        assert (command.process.returncode, children, reply.usage.completion_tokens) == (0, [], 3)
        assert "Traceback" not in command.log.read_text()
        assert health == {
            "engines": [],
            "workers": [{"backend": kind, "serving": True} for kind in STAND_INS],
        }
        with foveal.LLM(str(folder), backend=urls[0]) as llm:
            (output,) = llm.generate({"prompt_token_ids": [60]}, foveal.SamplingParams(max_tokens=3))
            odd = foveal.SamplingParams(extra_args={"kv_transfer_params": {"blocks": b"\0"}})
            with pytest.raises(ValueError, match=r"kv_transfer_params\.blocks cannot be sent to vLLM"):
                llm.generate("Hi", odd)
        assert output.outputs[0].token_ids == counting(60, 3)

    async with standing_in(folder, *STAND_INS) as workers:
        await asyncio.to_thread(use, [w.url for w in workers])


async def test_a_salt_is_refused_by_a_worker_that_would_not_keep_it(server, worker):
    assert "--share-worker-caches" in await refused(server, "cache_salt", cache_salt="mine")
    assert worker.requests == []


async def test_several_keys_share_a_worker_only_if_the_operator_says_so(tiny_vision):
    with pytest.raises(StartError, match="--share-worker-caches"):
        async with fronting(tiny_vision, "vllm", api_key=("none", "other")):
            pass
    async with fronting(tiny_vision, "vllm", api_key=("none", "other"), share_worker_caches=True) as (
        server,
        _,
    ):
        assert tokens_of(await server.chat(HELLO, cache_salt="mine"))
