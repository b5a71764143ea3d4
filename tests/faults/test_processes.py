"""How the command ends, and that it leaves no process or socket file."""

import os
import signal
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import openai
import psutil
import pytest

from tests.support.checkpoints import save_text_model
from tests.support.pictures import user
from tests.support.servers import foveal_serve

TOKENS = 1500


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextmanager
def leaving_nothing(folder, model, *flags):
    """A server with a stream under way. The block must bring it to an end."""
    with (
        tempfile.TemporaryDirectory() as temp,  # short enough to hold a socket
        foveal_serve(folder, model, *flags, env=os.environ | {"TMPDIR": temp}) as server,
        server.client() as client,
    ):
        (sockets,) = Path(temp).glob("foveal-*")
        assert sockets.stat().st_mode & 0o777 == 0o700
        children = server.children()
        assert server.engine_pid() in [child.pid for child in children]
        stream = client.chat.completions.create(
            model="",
            messages=[user("hello")],
            max_tokens=TOKENS,
            stream=True,
            extra_body={"ignore_eos": True},
        )
        next(stream)
        yield server, stream
        server.process.wait(30)
        wait_for(lambda: all(map(has_ended, children)))
        assert list(Path(temp).glob("foveal-*")) == []
        assert "Traceback" not in server.log.read_text()


def begin_the_drain(server, number):
    server.process.send_signal(number)
    wait_for(lambda: "waiting for 1 open requests" in server.log.read_text())


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_drains_open_requests_even_through_a_restart(tmp_path, tiny_vision, number):
    with leaving_nothing(tmp_path, tiny_vision) as (server, stream):
        engine = psutil.Process(server.engine_pid())
        engine.suspend()
        begin_the_drain(server, number)
        server.process.terminate()  # a wrapper that relays the signal must not cut the drain short
        time.sleep(0.5)
        with pytest.raises(httpx.ConnectError):
            httpx.get(f"{server.url}/health")
        engine.kill()
        assert len(list(stream)) == TOKENS - 1
    assert server.process.returncode == 0


@pytest.mark.parametrize("flags", [[], ["--shutdown-timeout", 0.5]], ids=["a second Ctrl-C", "a timeout"])
def test_a_drain_that_is_cut_short_ends_streams_with_an_error(tmp_path, tiny_vision, flags):
    with leaving_nothing(tmp_path, tiny_vision, *flags) as (server, stream):
        os.kill(server.engine_pid(), signal.SIGSTOP)
        begin_the_drain(server, signal.SIGINT)
        if not flags:
            server.process.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="the server is shutting down"):
            list(stream)


@pytest.mark.parametrize("state", ["all frozen but the fork servers", "the fork server is gone"])
def test_a_frontend_that_is_killed_takes_its_processes_along(tmp_path, tiny_vision, state):
    with leaving_nothing(tmp_path, tiny_vision) as (server, _):
        if state == "the fork server is gone":
            psutil.Process(server.engine_pid()).parent().kill()
        else:
            for child in server.children():
                if child.ppid() != server.process.pid:
                    child.suspend()
        server.process.kill()


def test_an_engine_that_cannot_start_again_is_tried_until_the_command_is_ended(tmp_path):
    with leaving_nothing(tmp_path, save_text_model(tmp_path / "model")) as (server, stream):
        (tmp_path / "model/model.safetensors").write_bytes(b"not weights")
        os.kill(server.engine_pid(), signal.SIGKILL)
        with pytest.raises(openai.APIError, match="safetensors was overwritten"):
            list(stream)
        assert httpx.get(f"{server.url}/health").status_code == 503
        server.process.terminate()
    assert (server.process.returncode, server.log.read_text().count("was overwritten")) == (0, 1)
