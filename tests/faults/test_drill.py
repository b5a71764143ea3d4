"""The drill's own scenarios, on a tiny checkpoint."""

import shutil
import subprocess

import pytest
from msgspec.structs import replace

from foveal.backends.local.process import EngineProcess
from foveal.cli.drill import FAULTS
from foveal.tools.drill.run import start_drill
from foveal_shared.config import EngineConfig
from foveal_shared.messages import Submit
from tests.support.checkpoints import save_text_model
from tests.support.servers import FOVEAL

RESTARTS = {"kill": 1, "freeze": 1, "stall": 1, "poison": 4, "weights": 1, "temp": 1}


@pytest.fixture(scope="module")
async def drill(tiny_vision):
    config = EngineConfig(model=str(tiny_vision), dtype="float32", engine_timeout=3, stall_timeout=3)
    async with start_drill(config, streams=8, tokens=300) as started:
        yield started


@pytest.mark.parametrize("fault", [fault for fault in FAULTS if fault != "rollback"])
async def test_a_fault_under_eight_streams_loses_changes_and_leaks_nothing(drill, fault):
    outcome = await drill.run(fault, 1)
    assert outcome.failures == []
    assert outcome.tally.answers >= 8
    assert outcome.restarts == RESTARTS.get(fault, 0)
    assert outcome.interrupted >= 8 * (fault in RESTARTS)


@pytest.mark.parametrize("kills", [8, pytest.param(50, marks=pytest.mark.long)])
async def test_many_kills_lose_and_repeat_nothing(drill, kills):
    outcome = await drill.run("kill", kills)
    assert (outcome.failures, outcome.restarts) == ([], kills)
    assert outcome.interrupted > kills * 7


@pytest.mark.parametrize(
    ("change", "failure"),
    [({"generated": ()}, "answers changed"), ({"generated": (-1,)}, "an answer was lost")],
)
async def test_the_drill_notices_a_server_that_resumes_wrongly(drill, monkeypatch, change, failure):
    def send(engine, request_id, command, send=EngineProcess.send):
        resumed = isinstance(command, Submit) and command.generated
        send(engine, request_id, replace(command, **change) if resumed else command)

    monkeypatch.setattr(EngineProcess, "send", send)
    (found,) = (await drill.run("kill", 1)).failures
    assert failure in found


@pytest.mark.skipif(not shutil.which("redis-server"), reason="redis-server is not installed")
async def test_redis_that_goes_back_to_a_snapshot_costs_no_answer_and_no_name(drill, tiny_vision):
    assert "redis-server" in (await drill.run("rollback", 1)).not_run  # this drill has no store
    config = EngineConfig(model=str(tiny_vision), dtype="float32")
    async with start_drill(config, streams=4, tokens=32, with_redis=True) as with_redis:
        outcome = await with_redis.run("rollback", 1)
    assert (outcome.failures, outcome.not_run, outcome.restarts) == ([], None, 0)


def test_the_command_prints_a_row_for_each_fault_of_a_text_model(tmp_path):
    command = [
        FOVEAL,
        "drill",
        save_text_model(tmp_path),
        "--faults",
        "kill",
        "hang_ups",
        "thrash",
        "--times",
        "2",
    ]
    head, *rows, _, verdict = subprocess.check_output(command, text=True, timeout=300).splitlines()
    assert head.split()[:6] == ["fault", "times", "answers", "lost", "changed", "restarts"]
    figures = {
        name: (times, lost, changed, restarts)
        for name, times, _, lost, changed, restarts, *_ in map(str.split, rows)
    }
    assert figures == {"kill": tuple("2002"), "hang_ups": tuple("2000"), "thrash": tuple("2000")}
    assert verdict == "Nothing was lost, changed or leaked."


@pytest.mark.long
async def test_a_model_with_recurrent_states_passes_the_drill(tiny):
    config = EngineConfig(model=str(tiny("qwen3_5")), dtype="float32")
    async with start_drill(config, streams=8, tokens=300) as drill:
        for fault in ("kill", "thrash"):
            assert (await drill.run(fault, 1)).failures == []
