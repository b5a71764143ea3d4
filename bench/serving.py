"""Run a server on a free port during a measurement: `foveal serve`, or a peer's command."""

import contextlib
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import httpx
import psutil

from foveal.cli.model_flags import DEFAULT_MODEL
from foveal.errors import BenchError

PORT = "{port}"  # in a peer's command
_START_SECONDS, _STOP_SECONDS = 1800, 20  # the first start may download the model
_POLL_SECONDS = 0.05
_LOG_CHARACTERS = 2000
# An answer that must run to a length soon repeats itself, which drafts would count as speed.
_NO_DRAFTS = ("--speculative-config", '{"num_speculative_tokens": 0}')


@dataclass(frozen=True)
class Server:
    url: str
    pid: int
    log: str
    start_seconds: float  # until a one-token chat is answered, which includes any lazy warm-up


def split_model(flags: Sequence[str]) -> tuple[str, Sequence[str]]:
    """The model that these arguments of `foveal serve` begin with, or else the default, and the rest."""
    return (flags[0], flags[1:]) if flags and not flags[0].startswith("-") else (DEFAULT_MODEL, flags)


def foveal_serve(*flags: str, **variables: str) -> contextlib.AbstractContextManager[Server]:
    def find_url(log: str) -> str | None:
        found = re.search(r"serving .* at (http://\S+)\n", log)
        return found[1] if found else None

    command = [sys.executable, "-m", "foveal", "serve", "--port", "0", *_NO_DRAFTS, *flags]
    return _running(command, find_url, **variables)


def peer_serve(command: str) -> contextlib.AbstractContextManager[Server]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    return _running(shlex.split(command.replace(PORT, str(port))), lambda log: f"http://127.0.0.1:{port}")


@contextlib.contextmanager
def _running(
    command: Sequence[str], find_url: Callable[[str], str | None], **variables: str
) -> Iterator[Server]:
    """Run a server during the block. Raises `BenchError` if it does not start."""
    keys = [("x-api-key", key) for flag, key in pairwise(command) if flag == "--api-key"]
    http = httpx.Client(headers=keys, timeout=_START_SECONDS, trust_env=False)
    with tempfile.NamedTemporaryFile() as file, http:

        def log() -> str:
            return Path(file.name).read_text(errors="replace")

        began = time.perf_counter()
        try:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
                env=os.environ | variables,
            )
        except OSError as error:
            raise BenchError(f"cannot run {command[0]}: {error.strerror}") from error
        try:
            while not ((url := find_url(log())) and _answers(http, url)):
                if process.poll() is not None or time.perf_counter() - began > _START_SECONDS:
                    raise BenchError(f"the server did not start; its log ends:\n{log()[-_LOG_CHARACTERS:]}")
                time.sleep(_POLL_SECONDS)
            yield Server(url, process.pid, log(), time.perf_counter() - began)
        finally:
            _stop(process)


def _answers(http: httpx.Client, url: str) -> bool:
    """Whether the server answers a chat. False while it refuses connections or returns 503."""
    try:
        model = http.get(f"{url}/v1/models").raise_for_status().json()["data"][0]["id"]
        chat = {"model": model, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
        reply = http.post(f"{url}/v1/chat/completions", json=chat)
        if reply.status_code == 400 and "/v1/embeddings" in reply.text:  # it is an embedder
            reply = http.post(f"{url}/v1/embeddings", json={"model": model, "input": "Hello"})
        reply.raise_for_status()
    except httpx.TransportError:
        return False
    except httpx.HTTPStatusError as error:
        if error.response.status_code == 503:
            return False
        raise BenchError(
            f"the server answered {error.response.status_code}: {error.response.text}"
        ) from error
    except (ValueError, LookupError, TypeError) as error:
        raise BenchError("the server lists no model") from error
    return True


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Stop the server's process group, and any descendants that have left the group."""
    descendants = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
    with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGTERM)
        process.wait(_STOP_SECONDS)
    process.kill()
    process.wait()
    for descendant in descendants:
        with contextlib.suppress(psutil.NoSuchProcess):
            descendant.kill()
    psutil.wait_procs(descendants, timeout=2)
