"""An engine with chosen runner options, behind its own loop and socket in the test's process."""

import asyncio
from collections import defaultdict
from contextlib import closing
from uuid import uuid4

import zmq.asyncio

from foveal_engine.core import Core
from foveal_engine.startup import start_engine
from foveal_engine.worker.thread import RunnerThread
from foveal_shared.config import EngineConfig
from foveal_shared.messages import Abort, Failed, Inspect, Stats
from foveal_shared.wire import open_socket, pack_command, unpack_events


def engine_for(folder, options, **settings):
    defaults = {"dtype": "float32", "device": "cpu", "kv_cache_mb": 1, "max_num_batched_tokens": 10_000}
    return start_engine(EngineConfig(model=str(folder), **defaults | settings), options=options)


async def answers(engine, submits, commands=None):
    """Each request's tokens, and last its error if it fails. `commands` go out after (request, tokens)."""
    got, open_ids = defaultdict(list), set(submits)
    ours, theirs = (open_socket(zmq.asyncio.Context.instance()) for _ in range(2))
    ours.bind(address := f"inproc://{uuid4()}")
    theirs.connect(address)

    async def listen():
        while open_ids:
            for event in unpack_events(await ours.recv()):
                tokens = got[event.request_id]
                tokens.append(event.message if isinstance(event, Failed) else event.token)
                if isinstance(event, Failed) or event.finish_reason:
                    open_ids.discard(event.request_id)
                for name, command in (commands or {}).get((event.request_id, len(tokens)), {}).items():
                    (open_ids.discard if isinstance(command, Abort) else open_ids.add)(name)
                    await ours.send_multipart(pack_command(name, command))
        await ours.send_multipart(pack_command("", Inspect()))
        while not isinstance(stats := unpack_events(await ours.recv())[-1], Stats):
            pass
        while engine.scheduler.has_work:  # noqa: ASYNC110 (a step that was scheduled ahead may still be out)
            await asyncio.sleep(0.001)
        return stats

    for name, submit in submits.items():
        engine.scheduler.add(name, submit)
    with ours, theirs, closing(RunnerThread()) as thread:
        tasks = [asyncio.create_task(job) for job in (listen(), Core(engine, theirs, thread).run())]
        done, _ = await asyncio.wait(tasks, timeout=120, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()
        (stats,) = (task.result() for task in done)
    assert stats.running == stats.waiting == stats.pinned_blocks == stats.pinned_units == 0
    return dict(got), stats


def spy(monkeypatch, owner, name, before=lambda *arguments: None):
    """The positional arguments of each call. `before` sees them first, and may raise."""
    calls, original = [], getattr(owner, name)

    def spied(*arguments, **keywords):
        calls.append(arguments)
        before(*arguments)
        return original(*arguments, **keywords)

    monkeypatch.setattr(owner, name, spied)
    return calls
