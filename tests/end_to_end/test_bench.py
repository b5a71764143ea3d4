"""The benchmark's client, its workloads, its runs under load, and the verdicts of `make bench`."""

import asyncio
import contextlib
import importlib
import itertools
import json
import re
import signal
from contextlib import asynccontextmanager
from pathlib import Path
from subprocess import PIPE

import pytest
from aiohttp import test_utils, web

from foveal.errors import BenchError
from foveal.models.download import find_model
from foveal.tools.bench import workload_run
from foveal.tools.bench.client import Endpoint, Timing, connect
from foveal.tools.bench.limits import SMOLVLM2_256M
from foveal.tools.bench.open_loop import OpenLoop, Outcome, Planned, attempt
from foveal.tools.bench.outputs import Outputs
from foveal.tools.bench.workloads import Workloads
from foveal_shared.rates import Rates
from tests.support.checkpoints import ROWS, SMOLVLM2
from tests.support.metrics import rise, scrape
from tests.support.pictures import shape
from tests.support.servers import INTERRUPTIBLE_FOVEAL, eventually

TOKEN = b'data: {"choices": [{"delta": {"content": "a"}}]}\n\n'
HEAD = b"HTTP/1.1 200 OK\r\n"
ANSWER = HEAD + b"\r\n" + TOKEN * 2 + b"data: [DONE]\n\n"


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "bench")
    return importlib.import_module


@asynccontextmanager
async def client_that_hears(reply):
    async def answer(reader, writer):
        await reader.readuntil(b"}}")
        for byte in reply:
            writer.write(bytes([byte]))
            await asyncio.sleep(0)
        writer.close()

    site = await asyncio.start_server(answer, "127.0.0.1", 0)
    async with site, connect(Endpoint(f"127.0.0.1:{site.sockets[0].getsockname()[1]}", "model")) as client:
        yield client


async def test_an_answer_may_come_in_any_pieces_and_end_with_its_connection():
    async with client_that_hears(HEAD + b"\r\n" + TOKEN * 3 + b"data: [DONE]\r\n\r\n") as client:
        assert (await client.ask([])).tokens == 3


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (HEAD + b"content-length: 999\r\n\r\n" + TOKEN, "hung up"),
        (b"hello\r\n", "not HTTP"),
        (HEAD + b"\r\ndata: [1]\n\n", "no JSON object"),
    ],
)
async def test_a_broken_answer_is_no_measurement(reply, cause):
    with pytest.raises(BenchError, match=cause):
        async with client_that_hears(reply) as client:
            await client.ask([])


@pytest.mark.parametrize(
    ("events", "cause"),
    [
        (TOKEN, "no finish reason"),
        (TOKEN + b'data: {"choices": [{"finish_reason": "abort"}]}\n\n', "'abort'"),
        (TOKEN + b'data: {"error": {"message": "it died"}}\n\n', "it died"),
        (b'data: {"choices": [1]}\n\n', "no chat chunk"),
    ],
)
async def test_an_answer_that_is_cut_short_is_a_failure(events, cause):
    async with client_that_hears(HEAD + b"\r\n" + events) as client:
        await attempt(client, b"}}", outcome := Outcome(0), 60)
    assert cause in outcome.error


@asynccontextmanager
async def stand_in(reply, host="127.0.0.1"):
    """Yield a fake server's address and the requests that it received. `reply` gets their count so far."""
    heard = []

    async def answer(reader, writer):
        head = (await reader.readuntil(b"\r\n\r\n")).decode().lower()
        length = re.search(r"content-length: (\d+)", head)
        body = await reader.readexactly(int(length[1])) if length else b"null"
        heard.append((head, json.loads(body)))
        if data := await reply(len(heard)):
            writer.write(data)
        else:
            await reader.read()
        writer.close()

    async with await asyncio.start_server(answer, host, 0, backlog=512) as site:
        yield f"{host}:{site.sockets[0].getsockname()[1]}", heard


async def at_once(number):
    return ANSWER


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2"])  # only the second may go through a proxy
async def test_no_request_waits_for_the_answer_to_another(host, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    everyone = asyncio.Barrier(150)  # aiohttp's default pool holds 100

    async def together(number):
        await everyone.wait()
        return ANSWER

    loop = OpenLoop([Planned(0, b"{}", None)] * 150, 30)
    async with stand_in(together, host) as (url, _), connect(Endpoint(url, "model")) as client:
        await loop.run(client)
    assert [outcome.error for outcome in loop.outcomes] == [None] * 150


async def test_a_proxy_is_used_except_for_localhost_and_a_login_replaces_the_key(monkeypatch):
    async with (
        stand_in(at_once) as (proxy, proxied),
        stand_in(at_once) as (local, direct),
        stand_in(at_once, "127.0.0.2") as (other, _),
    ):
        monkeypatch.setenv("http_proxy", proxy)
        monkeypatch.setenv("no_proxy", "")
        for address in (f"user:word@{local}", other):
            async with connect(Endpoint(address, "model", "key")) as client:
                await client.ask([])
    assert ["authorization: basic" in head for head, _ in direct] == [True]
    assert ["authorization: bearer key" in head for head, _ in proxied] == [True]


async def test_make_bench_asks_its_server_for_the_engines_without_the_proxy(script, server, monkeypatch):
    async with stand_in(at_once) as (proxy, proxied):
        monkeypatch.setenv("http_proxy", f"http://{proxy}")
        monkeypatch.setenv("no_proxy", "")
        pids = await asyncio.to_thread(script("recovery").engine_pids, server.url)
    assert (pids, proxied) == (list(server.pipeline.backend.pids), [])


async def start_bench(folder, *words):
    flags = " ".join(words).split()
    command = *INTERRUPTIBLE_FOVEAL, "bench", *flags, "--output-json", "out.json"
    return await asyncio.create_subprocess_exec(*command, cwd=folder, stdout=PIPE, stderr=PIPE)


async def finish(process, folder):
    output, errors = (text.decode() for text in await process.communicate())
    assert "Traceback" not in errors
    return output, errors, json.loads((folder / "out.json").read_text())


async def test_the_servers_own_counts_agree_with_the_share_at_every_rate_and_in_every_run(server, tmp_path):
    shape("red", size=(160, 120)).save(tmp_path / "only.png")
    flags = "--request-rate 200 inf --num-prompts 4 --repeated-media 0.25 --images only.png --output-len 2"
    for servers in (f"a={server.url} b={server.url}", server.url):
        process = await start_bench(tmp_path, servers, flags, "--goodput e2el:60000")
        *_, document = await finish(process, tmp_path)
        assert (process.returncode, len(document["results"])) == (0, 2 * len(servers.split()))
        for result in document["results"]:
            assert (result["failed"], result["good_share"]) == (0, 1)
            assert (result["repeated_share"], result["encoded_share"]) == (0.25, 0.75)
            # A repeat can overtake its picture's first request, which then has the hit.
            assert sum(request["cached_tokens"] > 0 for request in result["requests"]) <= 1
            assert [request["output_tokens"] for request in result["requests"]] == [2] * 4


async def test_servers_get_the_same_requests_and_one_that_fails_costs_no_results(tmp_path):
    async def failing(number):
        return ANSWER if number < 4 else b"HTTP/1.1 503 No\r\n\r\nbusy"

    async with stand_in(at_once) as (one, first), stand_in(failing) as (other, second):
        process = await start_bench(
            tmp_path,
            rf"_$\x$={one} tp=2={other} --model m --api-key tp=2=secret= --plot out.svg --image-size 64x48",
            '--request-rate 50 100 --num-prompts 4 --extra-body {"mm_processor_kwargs":{"max_pixels":9}}',
        )
        output, errors, document = await finish(process, tmp_path)
    bodies = [sorted(json.dumps(body) for _, body in heard[:5]) for heard in (first, second)]
    assert bodies[0] == bodies[1]
    assert first[0][1]["mm_processor_kwargs"] == {"max_pixels": 9}
    assert ("bearer secret=" in first[0][0], "bearer secret=" in second[0][0]) == (False, True)
    results = document["results"]
    assert [(each["server"], each["request_rate"], each["failed"]) for each in results] == [
        (r"_$\x$", 50, 0),
        ("tp=2", 50, 2),
        (r"_$\x$", 100, 0),
    ]
    ours, theirs = ([request["due_s"] for request in each["requests"]] for each in results[:2])
    assert ours == pytest.approx(theirs, abs=1e-6)
    assert "tp=2 at 50/s: 2 failed: the server answered 503: 'busy'" in output
    assert (process.returncode, "tp=2: the warm-up request failed" in errors) == (1, True)
    assert "secret" not in json.dumps(document)
    assert r"<!-- _$\x$ -->" in (tmp_path / "out.svg").read_text()


async def test_an_interrupt_keeps_what_was_measured_and_counts_what_was_open(tmp_path):
    async def until_the_second_rate(number):
        return ANSWER if number <= 4 else None

    async with stand_in(until_the_second_rate) as (url, heard):
        flags = "--model m --request-rate 99 inf --num-prompts 2 --image-size 64x48"
        process = await start_bench(tmp_path, url, flags)
        await eventually(lambda: len(heard) == 6)
        process.send_signal(signal.SIGINT)
        output, _, document = await finish(process, tmp_path)
    assert (process.returncode, document["interrupted"]) == (130, True)
    assert [(each["interrupted"], each["failed"]) for each in document["results"]] == [(False, 0), (True, 2)]
    assert "2 failed: it was open when the run was interrupted" in output


async def test_named_workloads_send_each_server_the_same_requests_and_each_run_new_ones(
    monkeypatch, tmp_path
):
    monkeypatch.setattr(workload_run, "measure_rates", lambda: Rates("cpu", 1e9, 1e9, 1e9))
    async with stand_in(at_once) as (one, first), stand_in(at_once) as (other, second):
        endpoints = {"a": Endpoint(one, "m"), "b": Endpoint(other, "m")}
        await asyncio.to_thread((run := workload_run.WorkloadRun(endpoints, ["cold", "decode_1"], 1)).measure)
        assert [body for _, body in first] == [body for _, body in second]
        await asyncio.to_thread(workload_run.WorkloadRun({"a": endpoints["a"]}, ["cold"], 1).measure)
    assert len({json.dumps(body) for _, body in first}) == len(first) == 5
    rows = [line.split()[:3] for line in run.text().splitlines()[-4:]]
    assert [(row[0], row[2]) for row in rows] == list(itertools.product(["cold", "decode_1"], "ab"))
    Outputs(tmp_path / "out.json", tmp_path / "out.png").write(run, {}, interrupted=False)
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [each["median"] for each in results] == [each.samples[0] for each in run.results]
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


async def test_the_workloads_of_frames_reuse_what_they_claim_to(server):
    async def counts_of(name):
        before = await scrape(server)
        assert await getattr(workloads, name)() > 0
        return rise(before, await scrape(server))

    async with connect(Endpoint(server.url)) as client:
        workloads = Workloads(client)
        camera, clip, live = [await counts_of(name) for name in ("camera", "clip", "live")]
    misses = (n["cache_queries_total encoder"] - n["cache_hits_total encoder"] for n in (camera, clip, live))
    assert list(misses) == [3 * ROWS, 16 * ROWS, 16 * ROWS]
    assert live["live_frames_total read"] == 16


async def test_live_sends_its_frames_twice_to_a_server_without_the_realtime_route():
    async def no_route_at_first(number):
        return ANSWER if number > 1 else b"HTTP/1.1 404 No\r\ncontent-length: 0\r\n\r\n"

    async with stand_in(no_route_at_first) as (url, heard), connect(Endpoint(url, "m")) as client:
        await Workloads(client).live()
    first, second = (body["messages"][0]["content"] for _, body in heard[1:])
    assert (len(first), first[:16] == second[:16], first[16] == second[16]) == (17, True, False)


async def test_live_sends_its_frames_twice_to_a_server_whose_realtime_route_only_transcribes():
    async def refuse(request):
        await (socket := web.WebSocketResponse()).prepare(request)
        async for _ in socket:
            await socket.send_json({"type": "error", "error": {"message": "The model does not transcribe."}})
        return socket

    async def answer(request):
        sizes.append(len((await request.json())["messages"][0]["content"]))
        return web.Response(body=TOKEN + b"data: [DONE]\n\n")

    sizes, app = [], web.Application(client_max_size=2**25)
    app.add_routes([web.get("/v1/realtime", refuse), web.post("/v1/chat/completions", answer)])
    async with test_utils.TestServer(app) as peer, connect(Endpoint(str(peer.make_url("")), "m")) as client:
        await Workloads(client).live()
    assert sizes == [17, 17]


class ShortStreams:
    """A fake client with fixed times: the photo is sent at 104 and answered at 215, in the third stream."""

    def __init__(self):
        self._streams = iter([[0, 101, 102, 103], [105, 106], [200, 207, 216, 300]])
        self._photo_sent, self._third_begun = asyncio.Event(), asyncio.Event()

    async def ask(self, parts, tokens=1, timing=None):
        if timing is None:
            self._photo_sent.set()
            await self._third_begun.wait()
            return Timing(sent=104, arrivals=[215])
        timing.arrivals += next(self._streams)
        if timing.arrivals[0] == 200:
            self._third_begun.set()
            while True:
                await asyncio.sleep(0)
                timing.arrivals.append(300)
        await self._photo_sent.wait()
        return timing


async def test_a_stall_is_the_longest_silence_within_any_stream_while_the_photo_is_taken_in():
    assert await Workloads(ShortStreams()).stall() == 216 - 207


def test_each_figure_is_held_to_the_peer_that_its_target_names(script, capsys):
    figures = script("figures").Figures
    vllm = figures("vLLM", {}, {"cold": 0.5, "decode_1": 0.6, "decode_16": 2.2, "start-up": 0.1})
    llama = figures("llama.cpp", {}, {"cold": 0.25, "decode_1": 1.2, "decode_16": 1.1, "start-up": 5})
    limit, int8 = figures("limit", {}, {"cold": 1.25}), figures("int8", {}, {"cold": 2})
    comparison = script("comparison").Comparison(figures("Foveal"), [vllm, llama], limit, int8)
    assert ("decode_1 / the best peer, vLLM", 0.6, "above", 1) in comparison.targets(True, is_default=False)
    targets = comparison.targets(has_vnni=True, is_default=True)
    assert {name: value for name, value, *_ in targets if value} == {
        "cold / its limit": 1.25,
        "cold_int8 / cold": 0.5,
        "cold / the best peer, vLLM": 0.5,
        "decode_1 / llama.cpp": 1.2,
        "decode_16 / the best peer, llama.cpp": 1.1,
        "start-up / vLLM": 0.1,
    }
    with pytest.raises(SystemExit, match="True"):
        script("verdicts").judge(targets)
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines() if "MISSED" in line] == [
        "decode_16"
    ]


def test_samples_are_taken_in_turns_so_that_a_slow_spell_moves_no_ratio(script, monkeypatch):
    module, slowness, order = script("figures"), iter([1, 1, 1, 9, 9, 9, 3, 1]), []

    @contextlib.asynccontextmanager
    async def sampler(side):
        async def sample(name):
            order.append(side.figures.name)
            if order.count("broken") == 2 and side.source is None:
                raise BenchError("gone")
            return (side.source or 1) * next(slowness, 1)

        yield sample

    monkeypatch.setattr(module.Side, "sampler", sampler)
    monkeypatch.setattr(module, "_wait_for_quiet", lambda: None)
    sources = {"ours": 1, "peer": 2, "broken": None}
    ours, peer, broken = (module.Side(module.Figures(name), by, ["cold"]) for name, by in sources.items())
    module.take_turns(ours, [peer, broken], 60)
    assert order == [*sources, *sources, "ours", "peer"]
    assert (ours.figures.samples, peer.figures.samples) == ({"cold": [1, 9, 9]}, {"cold": [2, 18, 6]})
    assert peer.figures.ratios == {"cold": 0.5}
    assert (broken.figures.failures, broken.figures.ratios) == ({"cold": "gone"}, {})


def test_a_peer_that_does_not_start_is_noted_in_the_table(script):
    peers, figures = script("peers"), script("figures")
    ours = figures.Side(figures.Figures("Foveal"), "", ["cold"])
    measured = peers.measure_peers(ours, peers.read_peers("broken='false {port}'"), 0)
    table = script("comparison").Comparison(ours.figures, measured, figures.Figures("limit")).table()
    assert "broken failed at start-up: the server did not start" in table


def test_the_work_that_is_counted_from_a_checkpoints_shapes_is_the_documented_one(script):
    counted = script("work").Shapes(find_model(SMOLVLM2)).work()
    assert tuple(counted) == pytest.approx(tuple(SMOLVLM2_256M), rel=0.02)
