"""Real servers: in this process, where a test can inspect the engine, or as the `foveal` command."""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import anthropic
import httpx
import openai
import psutil
import torch

from foveal.backends.local.process import ENGINE_ENVIRONMENT
from foveal.media.config import MediaConfig
from foveal.media.workers import pool as workers
from foveal.pipeline.pipeline import Pipeline
from foveal.pipeline.startup import start_pipeline
from foveal.runtime.fork_server import ForkServer
from foveal.server.config import ServerConfig
from foveal.server.server import bind, listening
from foveal_shared.config import EngineConfig
from tests.support.pictures import user

FOVEAL = str(Path(sys.executable).with_name("foveal"))
# The tests may be a shell's background job, which ignores Ctrl-C and hands that on.
INTERRUPTIBLE_FOVEAL = (
    *(sys.executable, "-c"),
    "import signal, foveal.cli; signal.signal(signal.SIGINT, signal.default_int_handler); foveal.cli.main()",
)
_STRICT = {"api_key": "none", "max_retries": 0, "_strict_response_validation": True}


async def eventually(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


@dataclass
class Server:
    url: str
    pipeline: Pipeline
    openai: openai.AsyncOpenAI
    http: httpx.AsyncClient
    # These two hold every reply and every event to the SDK's own type.
    strict: openai.AsyncOpenAI
    anthropic: anthropic.AsyncAnthropic

    async def chat(self, messages, max_tokens=8, temperature=0, stream=False, **fields):
        return await self.openai.chat.completions.create(
            model="model",
            messages=messages,
            max_tokens=max_tokens,
            temperature=temperature,
            stream=stream,
            extra_body={"return_token_ids": True} | fields,
        )

    async def post(self, messages, route="/v1/chat/completions", **fields):
        """Post a request, and return the reply even if it is an error."""
        return await self.http.post(route, json={"messages": messages, "max_tokens": 1} | fields)

    async def count(self, messages, **fields):
        return (await self.post(messages, "/tokenize", **fields)).raise_for_status().json()["count"]

    async def tokens(self, *parts, **fields):
        """The prompt of one user's message with these parts."""
        return (await self.post([user(*parts)], "/tokenize", **fields)).raise_for_status().json()["tokens"]

    async def stats(self):
        return await self.pipeline.backend.stats()

    async def until(self, condition):
        async with asyncio.timeout(30):
            while not condition(stats := await self.stats()):  # noqa: ASYNC110
                await asyncio.sleep(0.005)
        return stats

    async def kill_the_engine(self):
        """Kill the engine, and return once the frontend has noticed."""
        (pid,) = self.pipeline.backend.pids
        os.kill(pid, signal.SIGKILL)
        await eventually(lambda: pid not in self.pipeline.backend.pids)

    async def audit(self):
        """Wait until no request is left, and check that nothing is still held."""
        stats = await self.until(lambda stats: stats.running == stats.waiting == 0)
        assert (stats.pinned_blocks, stats.pinned_states, stats.pinned_units) == (0, 0, 0)
        admission = self.pipeline.admission
        return await self.until(lambda stats: stats.held_pixels == admission.choices == admission.bytes == 0)

    async def audit_admission(self):
        await eventually(lambda: self.pipeline.admission.choices == self.pipeline.admission.bytes == 0)

    async def prepare(self, prompt):
        with self.pipeline.admission.reserve() as reservation:
            return await self.pipeline.prepare(reservation, prompt)

    async def send(self, data):
        """Send raw bytes on a new connection."""
        reader, writer = await asyncio.open_connection("127.0.0.1", self.http.base_url.port)
        writer.write(data)
        return reader, writer


class KeptForkServer(ForkServer):
    """A fork server that outlives each server, so that the next one need not import torch again."""

    def close(self):
        if self._running and self._running[0].poll() is not None:
            super().close()


KEPT_ENGINE_FORK_SERVER = KeptForkServer("foveal_engine", ENGINE_ENVIRONMENT, 60)
KEPT_MEDIA_FORK_SERVER = KeptForkServer(
    "tests.support.warm_media_workers",
    {
        **workers.MediaWorkers()._fork_server._environment,
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *sys.path]),
    },
    60,
)


@asynccontextmanager
async def serving(folder, fault_hooks=False, new_fork_servers=False, **settings):
    """Run a server in this process. `settings` are flags of `foveal serve`."""

    def take(kind):
        return kind(**{key: settings.pop(key) for key in kind.__struct_fields__ if key in settings})

    settings = {"dtype": "float32", "shutdown_timeout": 0, "served_model_name": ("model",)} | settings
    if settings.get("engines", 1) > max(torch.cuda.device_count(), 1):  # each would need a GPU of its own
        settings.setdefault("device", "cpu")
    media, server = take(MediaConfig), take(ServerConfig)
    config = EngineConfig(model=str(folder), **settings)

    @asynccontextmanager
    async def started():
        async with AsyncExitStack() as stack:
            with (
                nullcontext()
                if new_fork_servers
                else patch.object(workers, "ForkServer", lambda *_: KEPT_MEDIA_FORK_SERVER)
            ):
                fork_server = None if new_fork_servers else KEPT_ENGINE_FORK_SERVER
                pipeline = await stack.enter_async_context(
                    start_pipeline(config, media, server.admission(), fault_hooks, fork_server)
                )
            yield pipeline

    with bind("127.0.0.1", 0) as listener:
        async with (
            started() as pipeline,
            # A test blocks this loop while transformers runs, and its idle connections must outlast that.
            listening(pipeline, server, listener, keep_alive=3600) as url,
            openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client,
            openai.AsyncOpenAI(base_url=f"{url}/v1", **_STRICT) as strict,
            anthropic.AsyncAnthropic(base_url=url, **_STRICT) as other,
            httpx.AsyncClient(base_url=url, timeout=120, limits=httpx.Limits(max_connections=None)) as http,
        ):
            yield Server(url, pipeline, client, http, strict, other)


@dataclass
class Command:
    process: subprocess.Popen
    log: Path
    url: str

    def client(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    def engine_pid(self):
        (engine,) = httpx.get(f"{self.url}/health").json()["engines"]
        return engine["pid"]

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)


@contextmanager
def foveal_serve(folder, *arguments, program=FOVEAL, env=None):
    """Run `foveal serve` from `folder`, where its log goes."""
    log = folder / "serve.log"
    with log.open("w") as file:
        command = [program, "serve", *map(str, arguments), "--port", "0"]
        process = subprocess.Popen(command, cwd=folder, env=env, stdout=file, stderr=file)
    try:
        while not (found := re.search(r"serving .* at (https?://\S+)\n", log.read_text())):
            assert process.poll() is None, log.read_text()
            time.sleep(0.1)
        yield Command(process, log, found[1])
    finally:
        process.terminate()
        try:
            process.wait(30)
        finally:
            process.kill()


def refusal(*arguments, **options):
    """Run a command that must fail, and return its error message."""
    command = [FOVEAL, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode != 0
    assert "Traceback" not in done.stderr
    return done.stderr


def http_post(body, route="/v1/chat/completions"):
    data = json.dumps(body).encode()
    return (
        b"POST %s HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % (route.encode(), len(data))
        + data
    )


async def agrees(server, messages, expected, **fields):
    """Check the prompt, greedy tokens and top 20 logits against the oracle, and return the cache counts."""
    reply = await server.chat(
        messages, len(expected.tokens), ignore_eos=True, logprobs=True, top_logprobs=20, **fields
    )
    assert (reply.prompt_token_ids, tokens_of(reply)) == (expected.prompt, expected.tokens)
    ours = [[top.logprob for top in step.top_logprobs] for step in reply.choices[0].logprobs.content]
    torch.testing.assert_close(
        torch.tensor(ours), expected.logits.log_softmax(1).topk(20).values, atol=1e-4, rtol=0
    )
    return details(reply)


def details(reply):
    return reply.usage.prompt_tokens_details


def tokens_of(reply):
    return reply.choices[0].token_ids


def record_choices(running, monkeypatch, read):
    """Return a list that gains what `read` takes from each request's first choice."""
    seen, run = [], running.pipeline.backend.open
    monkeypatch.setattr(
        running.pipeline.backend, "open", lambda *given: seen.append(read(given[0][0])) or run(*given)
    )
    return seen
