"""The benchmark's client, its workloads, and the verdicts of `make bench`."""

import asyncio
import importlib
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from foveal.bench.client import Target, Timing, connect
from foveal.bench.workloads import Workloads
from foveal.errors import BenchError

TOKEN = b'data: {"choices": [{"delta": {"content": "a"}}]}\n\n'
HEAD = b"HTTP/1.1 200 OK\r\n"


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
    async with site, connect(Target(f"127.0.0.1:{site.sockets[0].getsockname()[1]}", "model")) as client:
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


class ShortStreams:
    """Its clock is the tokens' times: the photo is sent at 104 and answered at 215, in the third stream."""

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
    ours = figures("Foveal", 0, {"cold": 10, "decode_1": 60, "decode_16": 220, "start-up": 5})
    vllm = figures("vLLM", 0, {"cold": 20, "decode_1": 90, "decode_16": 100, "start-up": 50})
    llama = figures("llama.cpp", 0, {"cold": 40, "decode_1": 50, "decode_16": 200, "start-up": 1})
    comparison = script("comparison").Comparison(ours, [vllm, llama], {"cold": 8})
    targets = comparison.targets(has_vnni=True)
    assert {name: value for name, value, *_ in targets if value} == {
        "cold / its limit": 1.25,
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


def test_a_peer_that_does_not_start_is_noted_in_the_table(script):
    peers, figures = script("peers"), script("figures").Figures
    ((name, place),) = peers.read_peers("broken='false {port}'").items()
    peers.measure_peer(peer := figures(name, 0), place, ["cold"])
    table = script("comparison").Comparison(figures("Foveal", 0), [peer], {}).table()
    assert "broken failed at start-up: the server did not start" in table
