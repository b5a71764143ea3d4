"""What is left when one of the processes is killed."""

import os
import signal
import tempfile
import time
from pathlib import Path

import httpx
import openai
import psutil
import pytest

from tests.support.pictures import noise, user
from tests.support.servers import foveal_serve


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_when_the_frontend_ends_no_process_or_socket_file_is_left(tmp_path, tiny_vision, number):
    with (
        tempfile.TemporaryDirectory() as temp,  # short enough to hold a socket
        foveal_serve(tmp_path, tiny_vision, env=os.environ | {"TMPDIR": temp}) as server,
    ):
        children = server.children()
        assert len(children) == 3  # the engine, the nursery and one media worker
        (folder,) = Path(temp).glob("foveal-*")
        assert folder.stat().st_mode & 0o777 == 0o700
        server.process.send_signal(number)
        server.process.wait(30)
        deadline = time.monotonic() + 30
        while not all(map(has_ended, children)):
            assert time.monotonic() < deadline
            time.sleep(0.05)
        assert not folder.exists()
        assert "Traceback" not in server.log.read_text()


def test_when_the_engine_dies_streams_end_with_an_error_and_health_says_so(tmp_path, tiny_vision):
    fields = {"model": str(tiny_vision), "messages": [user("hello")], "extra_body": {"ignore_eos": True}}
    with foveal_serve(tmp_path, tiny_vision) as server, server.client() as client:
        (engine,) = httpx.get(f"{server.url}/health").json()["engines"]
        stream = client.chat.completions.create(**fields, stream=True)
        next(stream)
        os.kill(engine["pid"], signal.SIGKILL)
        with pytest.raises(openai.APIError, match="the engine process has exited"):
            list(stream)
        health = httpx.get(f"{server.url}/health")
        assert (health.status_code, health.json()) == (503, {"engines": []})
        with pytest.raises(openai.InternalServerError, match="503"):
            client.chat.completions.create(**fields)
        assert httpx.post(f"{server.url}/tokenize", json={"messages": [user(noise(0))]}).json()["count"] > 160
