"""Messages that the frontend would never send, on a real engine's socket. Each fails alone."""

import asyncio
import math
from contextlib import closing

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from foveal.backends.local.model_files import ModelFiles
from foveal.backends.local.process import engine_fork_server, spawn_engine
from foveal_shared.config import EngineConfig, Launch
from foveal_shared.messages import (
    Abort,
    Failed,
    Inspect,
    Missing,
    Pixels,
    Ready,
    Span,
    Stats,
    Submit,
    Supply,
    Token,
    Unit,
)
from foveal_shared.sampling import TRANSFER_KEYS, SamplingParams
from foveal_shared.wire import pack_command
from tests.support.checkpoints import CONTEXT, ROWS, TILE
from tests.support.mutations import CASES, NOT_DICTS, damaged, mutated

UNIT = Unit(b"key", ROWS)
PIXELS = Pixels(UNIT, (3, TILE, TILE), (0.0,) * 3, (255.0,) * 3, memoryview(b"\7" * 3 * TILE * TILE))
ONE = SamplingParams(max_tokens=1, seed=0)
GOOD = Submit(tokens=[2] * 20, sampling=ONE, units=(UNIT,), spans=(Span(1, ROWS, 0),), pixels=(PIXELS,))

BAD = {
    "the prompt is empty": {"tokens": []},
    "token id outside": {"tokens": [10**6] * 20},
    "has a token id outside": {"generated": (-1,), "sampling": replace(ONE, max_tokens=2)},
    "1 of 1 tokens are generated already": {"generated": (3,)},
    "exceed the context": {"tokens": [2] * CONTEXT},
    "must be given": {"sampling": SamplingParams()},
    "temperature must be": {"sampling": replace(ONE, temperature=math.nan)},
    "has 16 rows, but its spans take 15": {"spans": (Span(1, ROWS - 1, 0),)},
    "outside the prompt": {"spans": (Span(10, ROWS, 0),)},
    "out of order": {"spans": (Span(8, 8, 0), Span(0, 8, 0, 8))},
    "does not continue": {"spans": (Span(1, ROWS, 1),)},
    "its pixels give 16": {"pixels": (replace(PIXELS, unit=Unit(b"key", 5)),)},
    "takes tiles of shape": {"pixels": (replace(PIXELS, shape=(3, 8, 8)),)},
    "bytes are not pixels": {"pixels": (replace(PIXELS, data=memoryview(b"short")),)},
    "std not zero": {"pixels": (replace(PIXELS, std=(0.0,) * 3),)},
}


@pytest.fixture(scope="module")
async def engine(tiny_vision):
    config, events = EngineConfig(model=str(tiny_vision), kv_cache_mb=2), asyncio.Queue()
    with (
        closing(engine_fork_server(config)) as fork_server,
        closing(ModelFiles(tiny_vision, False, 1)) as files,
    ):
        async with spawn_engine(fork_server, Launch(config), files) as process:
            listening = asyncio.create_task(process.listen(events.put_nowait))
            listening.add_done_callback(events.put_nowait)  # no test expects this among its events
            process.receive = events.get
            assert isinstance(await process.receive(), Ready)
            yield process
            assert not listening.done()
            listening.cancel()


async def answer(engine, command):
    engine.send("id", command)
    return await engine.receive()


@pytest.mark.parametrize("reason", BAD)
async def test_a_request_that_does_not_hold_together_is_refused_with_the_reason(engine, reason):
    event = await answer(engine, replace(GOOD, **BAD[reason]))
    assert isinstance(event, Failed)
    assert reason in event.message
    assert isinstance(await answer(engine, GOOD), Token)


async def test_pixels_that_were_left_out_are_asked_for_and_checked_when_they_come(engine):
    unit = Unit(b"never seen", ROWS)
    request, pixels = replace(GOOD, units=(unit,), pixels=()), replace(PIXELS, unit=unit)
    assert await answer(engine, request) == Missing("id", [unit])
    assert isinstance(await answer(engine, Supply((replace(pixels, shape=(1,)),))), Failed)
    assert await answer(engine, request) == Missing("id", [unit])
    assert (await answer(engine, Supply((pixels,)))).encoded_tokens == ROWS


@given(frames=st.lists(st.binary(max_size=20), max_size=3), cut=st.integers(0, 100))
async def test_frames_that_cannot_be_decoded_still_get_an_answer(engine, frames, cut):
    for garbage in (frames, [pack_command("id", GOOD)[1][:cut], *frames]):
        engine.send_frames([b"garbage", *garbage])
        event = await engine.receive()
        assert (type(event), event.request_id) == (Failed, "garbage")
    assert isinstance(await answer(engine, GOOD), Token)


@pytest.mark.parametrize("key", TRANSFER_KEYS)
async def test_a_transfer_value_that_is_no_dict_does_not_trouble_the_engine(engine, key):
    for value in NOT_DICTS:
        request = replace(GOOD, sampling=replace(ONE, extra_args={key: value}))
        assert isinstance(await answer(engine, request), Token)


FULL = SamplingParams(
    max_tokens=3, seed=0, logit_bias={3: 1}, logprobs=2, stop_token_ids=(1,), extra_args={"a": 1}
)
FULL = msgspec.structs.asdict(FULL)
packed_values = st.sampled_from(
    [-1, 0, 1, ROWS, 2**31, 2**63 - 1, 2**64 - 1, -(2**63), 1e-320, 1e308, math.nan]
)
packed_values |= st.sampled_from(
    [None, True, "", "Supply", b"", b"key", [], [[]], [0] * 4, {}, {(): 1}, {1: 2}]
)


@settings(max_examples=CASES)
@given(
    data=st.data(),
    command=st.sampled_from([GOOD, replace(GOOD, pixels=(), generated=(5,)), Supply((PIXELS,))]),
)
async def test_no_frame_stops_the_engine_or_leaves_anything_held(engine, data, command):
    _, body, *pixels = pack_command("", command)
    tree = msgspec.msgpack.decode(body)
    tree |= {"sampling": FULL} if "sampling" in tree else {}
    changed = mutated(tree, packed_values).map(msgspec.msgpack.encode) | damaged(msgspec.msgpack.encode(tree))
    engine.send("waiting", replace(GOOD, units=(Unit(b"absent", ROWS),), pixels=()))
    engine.send_frames(
        [data.draw(st.sampled_from([b"odd", b"waiting", b"\xff", b""])), data.draw(changed), *pixels]
    )
    engine.send("good", GOOD)
    while not isinstance(event := await engine.receive(), Token) or event.request_id != "good":
        assert event.request_id != "good" or isinstance(event, Missing)
    for request_id in ("odd", "waiting", "\ufffd", ""):
        engine.send(request_id, Abort())
    engine.send("stats", Inspect())
    while not (isinstance(stats := await engine.receive(), Stats) and stats.request_id == "stats"):
        assert stats.request_id != "good"
    assert stats.running == stats.waiting == stats.pinned_blocks == stats.pinned_units == 0
