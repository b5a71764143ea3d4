"""A server keeps one set of weights, and goes on trying for as long as it cannot start an engine."""

import asyncio
import json
import os
import resource
import shutil
import signal
import tempfile

import psutil
import pytest
import safetensors.torch

from tests.support.checkpoints import save_text_model
from tests.support.oracle import Oracle
from tests.support.pictures import noise, user
from tests.support.servers import agrees, eventually, serving
from tests.support.stores import flush
from tests.support.streams import POISON, read

MESSAGES = [user(noise(1, 56, 56), "What is it?")]


@pytest.fixture
def folder(tiny_vision, tmp_path):
    return shutil.copytree(tiny_vision, tmp_path / "model")


def other_weights(folder):
    weights = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    return safetensors.torch.save({name: -tensor for name, tensor in weights.items()}, {"format": "pt"})


def overwrite(folder):
    """As `cp` does. Returns the bytes that were there."""
    before = (folder / "model.safetensors").read_bytes()
    (folder / "model.safetensors").write_bytes(other_weights(folder))
    return before


def rename_over(folder):
    (folder / "new").write_bytes(other_weights(folder))
    (folder / "new").replace(folder / "model.safetensors")


def edit_the_configuration(folder):
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["rope_parameters"]["rope_theta"] = 3
    (folder / "config.json").write_text(json.dumps(config))


async def health(server, condition):
    async with asyncio.timeout(30):
        while not condition(report := (await server.http.get("/health")).json()):  # noqa: ASYNC110
            await asyncio.sleep(0.05)
    return report


@pytest.mark.parametrize("name", ["qwen2_vl", "gemma3"])
async def test_a_copy_over_the_weights_changes_no_answer_and_no_stored_entry(tiny, tmp_path, name):
    folder, store = shutil.copytree(tiny(name), tmp_path / "model"), str(tmp_path / "store")
    expected = Oracle(tiny(name)).chat(MESSAGES, 4, True)
    async with serving(folder, store=store) as server:
        overwrite(folder)
        await agrees(server, MESSAGES, expected)
        await flush(server)
    async with serving(tiny(name), store=store) as server:
        assert (await agrees(server, MESSAGES, expected)).encoded_tokens == 0


@pytest.mark.parametrize(
    "change",
    [
        rename_over,
        shutil.rmtree,
        edit_the_configuration,
        lambda folder: (folder / "model.safetensors").touch(),
    ],
    ids=["renamed over", "removed", "configured anew", "touched"],
)
async def test_a_new_engine_runs_the_first_one_s_model(folder, change):
    async with serving(folder) as server:
        expected, begun = (await read(server.openai, MESSAGES, temperature=0))[0], asyncio.Event()
        stream = asyncio.create_task(read(server.openai, MESSAGES, begun, temperature=0))
        change(folder)
        await begun.wait()
        await server.kill_the_engine()
        assert (await stream)[0] == (await read(server.openai, MESSAGES, temperature=0))[0] == expected


async def test_no_engine_starts_on_overwritten_weights_until_the_first_are_back(folder, oracle):
    async with serving(folder) as server:
        status = (file := folder / "model.safetensors").stat()
        first = overwrite(folder)
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
        await server.kill_the_engine()
        reply = await server.post(MESSAGES)
        assert (reply.status_code, "model.safetensors was overwritten" in reply.text) == (503, True)
        assert (
            "was overwritten"
            in (await health(server, lambda report: "restarting" in report))["restarting"][0]
        )
        file.write_bytes(first)
        assert "restarting" not in await health(server, lambda report: report["engines"])
        await agrees(server, MESSAGES, oracle.chat(MESSAGES, 4, True))


async def test_an_engine_starts_though_the_temporary_folder_is_gone(tiny_vision, oracle, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", temporary := tempfile.mkdtemp())
    async with serving(tiny_vision) as server:
        shutil.rmtree(temporary)
        await server.kill_the_engine()
        await agrees(server, MESSAGES, oracle.chat(MESSAGES, 4, True))


async def test_a_lost_engine_is_not_given_up_while_no_file_can_be_opened(tiny_vision, oracle):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    async with serving(tiny_vision, engines=2, new_fork_servers=True) as server:
        lost, kept = server.pipeline.backend.pids
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        try:
            os.kill(lost, signal.SIGKILL)
            await asyncio.sleep(8.5)  # six attempts
            _, report = server.pipeline.backend.health()
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        assert (report["engines"], len(report["restarting"])) == ([{"pid": kept}], 1)
        await eventually(lambda: len(server.pipeline.backend.pids) == 2)
        await agrees(server, MESSAGES, oracle.chat(MESSAGES, 4, True))


async def test_a_quarantined_request_is_refused_at_once_when_it_comes_again(tiny_vision):
    async with serving(tiny_vision, fault_hooks=True) as server:
        replies = [await server.post([user("a")], seed=seed, **POISON) for seed in range(2)]
        assert [(reply.status_code, reply.headers["x-should-retry"]) for reply in replies] == [
            (500, "false")
        ] * 2
        assert (await server.post([user("a")])).status_code == 200
        assert server.pipeline.backend.restarts == 4


@pytest.mark.parametrize("impl", ["auto", "transformers"])
async def test_dynamic_rope_gives_transformers_answer_to_the_end_of_the_context(tmp_path, impl):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e6}
    folder = save_text_model(tmp_path, "qwen2", rope_parameters=rope, max_position_embeddings=96)
    messages = [{"role": "user", "content": "x" * 60}]
    oracle = Oracle(folder)
    expected = oracle.chat(messages, 96 - len(oracle.chat(messages, 1).prompt), True)
    async with serving(folder, model_impl=impl) as server:
        await agrees(server, messages, expected)


async def test_no_weight_stays_mapped(tiny):
    async with serving(tiny("gemma3")) as server:
        engine = psutil.Process(*server.pipeline.backend.pids)
        assert [
            mapping.path for mapping in engine.memory_maps() if mapping.path.endswith(".safetensors")
        ] == []
