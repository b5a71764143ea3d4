"""Messages that the frontend would never send, on a real engine's socket. Each fails alone."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from foveal.backends.process import spawn_engine
from foveal_shared.config import EngineConfig
from foveal_shared.messages import Failed, Missing, Pixels, Ready, Span, Submit, Supply, Token, Unit
from foveal_shared.sampling import SamplingParams
from foveal_shared.wire import pack_command
from tests.support.checkpoints import CONTEXT, ROWS, TILE

UNIT = Unit(b"key", ROWS)
PIXELS = Pixels(UNIT, (3, TILE, TILE), (0.0,) * 3, (255.0,) * 3, memoryview(b"\7" * 3 * TILE * TILE))
ONE = SamplingParams(max_tokens=1, seed=0)
GOOD = Submit(tokens=[2] * 20, sampling=ONE, units=(UNIT,), spans=(Span(1, ROWS, 0),), pixels=(PIXELS,))

BAD = {
    "the prompt is empty": {"tokens": []},
    "token id outside": {"tokens": [10**6] * 20},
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
    async with spawn_engine(EngineConfig(model=str(tiny_vision), kv_cache_mb=2)) as process:
        assert isinstance((await process.receive())[0], Ready)
        yield process


async def answer(engine, command):
    engine.send("id", command)
    (event,) = await engine.receive()
    return event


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
        await engine.socket.send_multipart([b"garbage", *garbage])
        (event,) = await engine.receive()
        assert (type(event), event.request_id) == (Failed, "garbage")
    assert isinstance(await answer(engine, GOOD), Token)
