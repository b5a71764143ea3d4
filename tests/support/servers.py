"""Real servers: in this process, where a test can inspect the engine, or as the `foveal` command."""

import asyncio
import re
import subprocess
import sys
import time
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import openai
import psutil

from foveal.api.openai import Service
from foveal.api.server import bind, http_server
from foveal.media.config import MediaConfig
from foveal.pipeline import Pipeline, start_pipeline
from foveal_shared.config import EngineConfig

FOVEAL = str(Path(sys.executable).with_name("foveal"))


@dataclass
class Server:
    url: str
    pipeline: Pipeline
    openai: openai.AsyncOpenAI
    http: httpx.AsyncClient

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
        """For a reply that may be an error."""
        return await self.http.post(route, json={"messages": messages, "max_tokens": 1} | fields)

    async def count(self, messages, **fields):
        return (await self.post(messages, "/tokenize", **fields)).raise_for_status().json()["count"]

    async def stats(self):
        return await self.pipeline.backend.stats()

    async def until(self, condition):
        async with asyncio.timeout(30):
            while not condition(stats := await self.stats()):  # noqa: ASYNC110
                await asyncio.sleep(0.005)
        return stats

    async def audit(self):
        """Once no request is left, nothing may be held."""
        stats = await self.until(lambda stats: stats.running == stats.waiting == 0)
        assert (stats.pinned_blocks, stats.pinned_units) == (0, 0)
        return await self.until(lambda stats: stats.held_pixels == 0)


@asynccontextmanager
async def serving(folder, **settings):
    media = MediaConfig(
        **{key: settings.pop(key) for key in MediaConfig.__struct_fields__ if key in settings}
    )
    config = EngineConfig(model=str(folder), **{"dtype": "float32"} | settings)
    with bind("127.0.0.1", 0) as listener:
        async with start_pipeline(config, media) as pipeline:
            listener.listen(1024)
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            uvicorn = http_server(Service(pipeline, "model"))
            uvicorn.config.timeout_keep_alive = 3600  # a test blocks this loop while transformers runs
            uvicorn.config.load()
            uvicorn.lifespan = uvicorn.config.lifespan_class(uvicorn.config)
            await uvicorn.startup([listener])  # not `serve`, which would take pytest's signals
            try:
                async with (
                    openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client,
                    httpx.AsyncClient(base_url=url, timeout=120) as http,
                ):
                    yield Server(url, pipeline, client, http)
            finally:
                await uvicorn.shutdown()


@dataclass
class Command:
    process: subprocess.Popen
    log: Path
    url: str

    def client(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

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
        while not (found := re.search(r"serving .* at (http://\S+)\n", log.read_text())):
            assert process.poll() is None, log.read_text()
            time.sleep(0.1)
        yield Command(process, log, found[1])
    finally:
        process.terminate()
        try:
            process.wait(30)
        finally:
            process.kill()


def details(reply):
    return reply.usage.prompt_tokens_details


def tokens_of(reply):
    return reply.choices[0].token_ids
