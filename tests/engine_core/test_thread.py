import asyncio
import threading
import weakref
from contextlib import closing

import pytest

from foveal_engine.worker.thread import RunnerThread


@pytest.fixture
def thread():
    with closing(RunnerThread()) as running:
        yield running


async def test_every_call_runs_on_one_thread_that_is_not_the_loops(thread):
    (ident,) = {await thread.call(threading.get_ident) for _ in range(3)}
    assert ident != threading.get_ident()


@pytest.mark.parametrize(
    ("arguments", "error"),
    [((int, "x"), ValueError), ((next, iter(())), RuntimeError)],
    ids=["plain", "stop"],
)
async def test_an_error_reaches_the_caller_and_the_thread_goes_on(thread, arguments, error):
    with pytest.raises(error):
        await asyncio.wait_for(thread.call(*arguments), 10)
    assert await thread.call(int, "7") == 7


async def test_a_cancelled_call_ends_quietly(thread, caplog):
    gate = threading.Event()
    thread.call(gate.wait).cancel()
    gate.set()
    assert await thread.call(int, "7") == 7
    assert not caplog.records


async def test_an_idle_thread_holds_no_argument(thread):
    batch, gone = {"pixels"}, threading.Event()
    weakref.finalize(batch, gone.set)
    await thread.call(len, batch)
    del batch
    assert gone.wait(10)
