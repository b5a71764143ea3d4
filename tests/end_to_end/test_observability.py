"""What an operator sees: metrics, headers and the log."""

import asyncio
import logging
import os
import re
import signal
import subprocess
import sys

import pytest
from prometheus_client.openmetrics.parser import text_string_to_metric_families

from tests.support.metrics import rise, scrape
from tests.support.payloads import fronting
from tests.support.pictures import image, noise, user
from tests.support.servers import details, eventually, http_post, serving
from tests.support.streams import LONG, POISON, read

CHAT = "/v1/chat/completions"


async def moved(server, work):
    before = await scrape(server)
    outcome = await work
    await server.audit_admission()
    return outcome, rise(before, await scrape(server))


def timing(reply):
    return {name: float(ms) for name, ms in re.findall(r"(\w+);dur=([\d.]+)", reply.headers["server-timing"])}


@pytest.fixture
def lines(caplog):
    caplog.set_level(logging.INFO, "foveal.server.middleware")
    return lambda: [
        record.getMessage() for record in caplog.records if record.name == "foveal.server.middleware"
    ]


async def test_a_new_picture_and_its_repeat_move_each_series_as_usage_says(server):
    messages = [user(noise(9001), "describe")]
    first, cold = await moved(server, server.chat(messages, 5, ignore_eos=True))
    second, warm = await moved(server, server.chat(messages, 3, ignore_eos=True, n=2))
    prompt, rows = first.usage.prompt_tokens, details(first).multimodal_tokens["image"]
    assert details(second).cached_tokens > 0
    expected = {
        f"requests_total {CHAT} 200": (1, 1),
        "prompt_tokens_total": (prompt, prompt),
        "generation_tokens_total": (5, 6),
        "time_to_first_token_seconds_count": (1, 1),
        "inter_token_latency_seconds_count": (4, 4),
        "e2e_request_latency_seconds_count": (1, 1),
        "stage_seconds_count queue": (1, 1),
        "stage_seconds_count encode": (1, 0),
        "stage_seconds_count worker": (0, 0),
        "cache_queries_total kv": (prompt, prompt),
        "cache_hits_total kv": (details(first).cached_tokens, details(second).cached_tokens),
        "cache_queries_total encoder": (rows, rows),
        "cache_hits_total encoder": (0, rows),
        **{f"cache_queries_total {name}": (1, 1) for name in ("headers", "unit_keys")},
        **{f"cache_hits_total {name}": (0, 1) for name in ("headers", "unit_keys")},
    }
    assert {name: (cold[name], warm[name]) for name in expected} == expected
    for name in ("encoder", "headers", "unit_keys"):
        assert cold[f"cache_bytes {name}"] > warm[f"cache_bytes {name}"] == 0
    stages = sum(value for name, value in cold.items() if name.startswith("stage_seconds_sum"))
    assert 0 < cold["time_to_first_token_seconds_sum"] < stages <= cold["e2e_request_latency_seconds_sum"]


async def test_names_and_responses_count_their_hits_and_bytes(server):
    async def work():
        await server.post([user(image(noise(9002), uuid="counted"))])
        await server.post([user(image(None, uuid="counted"))])
        await server.post([user(image(None, uuid="never sent"))])
        first = await server.openai.responses.create(model="model", input="a", max_output_tokens=1)
        for name in (first.id, "resp_none"):
            await server.http.get(f"/v1/responses/{name}")

    _, change = await moved(server, work())
    assert [change[f"cache_{what}_total uuids"] for what in ("queries", "hits")] == [3, 1]
    assert [change[f"cache_{what}_total responses"] for what in ("queries", "hits")] == [2, 1]
    assert min(change["cache_bytes uuids"], change["cache_bytes responses"]) > 0
    assert change[f"requests_total {CHAT} 400"] == change["requests_total /v1/responses/{id} 404"] == 1


async def test_a_stranger_s_paths_make_no_new_series(server):
    before = await scrape(server)
    await asyncio.gather(*(server.http.get(f"/x{n}") for n in range(3)))
    change = rise(before, await scrape(server))
    assert {name: n for name, n in change.items() if n and "_total" in name} == {
        "requests_total other 404": 3
    }


async def test_the_openmetrics_form_passes_its_strict_parser(server):
    reply = await server.http.get(
        "/metrics", headers={"accept": "application/openmetrics-text; version=1.0.0"}
    )
    assert "foveal_engine_restarts" in {family.name for family in text_string_to_metric_families(reply.text)}


async def test_the_queue_and_the_faults_show(tiny_vision, lines):
    async with serving(tiny_vision, fault_hooks=True, max_num_seqs=1, kv_cache_mb=1) as server:
        start, begun = await scrape(server), asyncio.Event()
        assert (start["engines_serving"], start["cache_bytes kv"], start["kv_cache_usage_perc"]) == (1, 0, 0)
        assert start["cache_capacity_bytes kv"] == 2**20
        streams = asyncio.gather(*(read(server.openai, [user(f"story {n}")], begun) for n in range(3)))
        await begun.wait()
        await server.until(lambda stats: stats.running + stats.waiting == 3)
        busy = await scrape(server)
        assert [busy[name] for name in ("num_requests_running", "num_requests_waiting")] == [1, 2]
        assert busy["queued_choices"] == 3
        assert min(busy["queued_bytes"], busy["cache_bytes kv"], busy["kv_cache_usage_perc"]) > 0

        os.kill(server.pipeline.backend.pids[0], signal.SIGSTOP)
        assert (await scrape(server))["num_requests_running"] == 1  # a frozen engine keeps its last figures
        await server.kill_the_engine()
        await streams
        change = rise(start, await scrape(server))
        assert (change["engine_restarts_total"], change["interruptions_total"]) == (1, 3)
        assert change["generation_tokens_total"] == 3 * LONG

        reply, change = await moved(server, server.post([user("poison")], stream=True, **POISON))
        assert (reply.status_code, change[f"requests_total {CHAT} 500"]) == (200, 1)
        assert (change["quarantines_total"], change["interruptions_total"]) == (1, 4)
        assert lines()[-1].startswith(f"POST {CHAT} 500 ")


async def test_preemptions_are_counted_once_however_often_they_are_scraped(tiny_vision):
    async with serving(tiny_vision, fault_hooks=True, max_model_len=600) as server:  # KV for two contexts
        await asyncio.gather(*(read(server.openai, [user(f"story {n}")], None) for n in range(3)))
        counts = [(await scrape(server))["num_preemptions_total"] for _ in range(2)]
        assert counts == [(await server.stats()).preemptions] * 2
        assert counts[0] > 0


async def test_remote_workers_have_their_stage_and_their_cache(tiny_vision):
    async with fronting(tiny_vision, "vllm") as (server, _):
        replies = [await server.post([user(noise(1))]) for _ in range(2)]
        now = await scrape(server)
    assert list(timing(replies[0])) == [
        "receive",
        "identify",
        "prompt",
        "worker",
        "decode",
        "first_token",
        "total",
    ]
    assert (now["engines_serving"], now["cache_queries_total pixels"], now["cache_hits_total pixels"]) == (
        1,
        2,
        1,
    )


async def test_server_timing_has_the_stages_that_ran_and_they_add_up(server):
    messages = [user(noise(9003), "describe")]
    cold, warm = [timing(await server.post(messages)) for _ in range(2)]
    total, first = cold.pop("total"), cold.pop("first_token")
    assert set(cold) == {"receive", "identify", "prompt", "cut", "queue", "encode", "prefill", "decode"}
    rounding = 0.05 * len(cold)
    assert sum(cold.values()) - cold["decode"] - rounding <= first + 0.05 <= total + 0.1
    assert sum(cold.values()) - rounding <= total + 0.05
    assert "encode" not in warm
    assert list(timing(await server.post([user("a")], stream=True))) == [
        "receive",
        "prompt",
        "queue",
        "total",
    ]


async def test_every_reply_has_an_id_that_the_sdks_read(server):
    chat = await server.chat([user("a")], 1)
    message = await server.anthropic.messages.create(model="model", messages=[user("a")], max_tokens=1)
    others = [await server.http.get(path) for path in ("/health", "/nowhere", "/")] + [await server.post([])]
    ids = [chat._request_id, message._request_id, *(reply.headers["x-request-id"] for reply in others)]
    assert len(set(ids)) == len(ids)
    assert all(re.fullmatch("req_[0-9a-f]{32}", request_id) for request_id in ids)


@pytest.mark.parametrize(
    ("given", "kept"), [(b"trace-1:a/B", True), (b"a b", False), (b"\xff", False), (b"a" * 129, False)]
)
async def test_a_caller_s_id_is_kept_if_it_is_plain(server, given, kept):
    reply = await server.http.get("/v1/models", headers={b"x-request-id": given})
    assert (reply.headers["x-request-id"].encode("latin-1") == given) == kept


async def test_a_request_has_one_line_with_its_counts_and_none_of_its_content(server, lines):
    messages = [user(image(noise(9004), uuid="secret name"), "secret question")]
    reply = await server.chat(messages, 4, ignore_eos=True, cache_salt="secret salt")
    await server.post([{"role": "secret role", "content": "a"}])
    for path in ("/health", "/metrics", "/v1/responses/secret?cache_salt=secret", "/a%0A12:00:00%20ERROR%1b"):
        await server.http.get(path)
    await eventually(lambda: len(lines()) >= 4)
    answered, refused, stored, lost = lines()
    prompt, rows = reply.usage.prompt_tokens, details(reply).encoded_tokens
    assert answered.startswith(
        f"POST {CHAT} 200 id={reply._request_id} prompt_tokens={prompt} cached_tokens=0 media_tokens={rows} "
        f"encoded_tokens={rows} completion_tokens=4 receive_ms="
    )
    assert refused.startswith(f"POST {CHAT} 400 ")
    assert stored.startswith("GET /v1/responses/{id} 404 ")
    assert lost.startswith(r"GET '/a\n12:00:00 ERROR\x1b' 404 ")
    assert "secret" not in "".join(lines())


@pytest.mark.parametrize("stream", [False, True])
async def test_a_client_that_hangs_up_is_a_499(server, lines, stream):
    body = {"messages": [user("a")], "max_tokens": 4000, "ignore_eos": True, "stream": stream}
    _, writer = await server.send(http_post(body))
    await server.until(lambda stats: stats.running)
    writer.close()
    await eventually(lines)
    assert lines()[0].startswith(f"POST {CHAT} 499 ")


def test_a_log_that_nobody_reads_stops_nothing():
    script = """if True:
        import logging, sys
        from foveal_shared.logs import configure_logging
        configure_logging("foveal", "frontend")
        for _ in range(5000):
            logging.getLogger("foveal").info("x" * 100)
        print("done", flush=True)
        sys.stdin.read()
        logging.getLogger("foveal").info("the last")
    """
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as process:
        assert process.stdout.readline() == b"done\n"
        written = os.read(process.stderr.fileno(), 2**20).count(b"\n")
        rest = process.communicate()[1].decode().splitlines()
    assert rest[0].endswith(f": {5000 - written} lines were dropped, since nothing read the log")
    assert rest[1].endswith("the last")
