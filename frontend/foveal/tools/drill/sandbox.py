"""What the drill may safely break: links to the model's files, a temporary folder, and a private Redis."""

import asyncio
import contextlib
import shutil
import socket
import subprocess
import tempfile
from collections.abc import AsyncIterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from foveal.errors import BenchError

_POLL_SECONDS = 0.02


class RedisProcess:
    def __init__(self, folder: Path) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        self.address, self._folder = f"redis://127.0.0.1:{self._port}", folder
        self._process: asyncio.subprocess.Process | None = None

    async def start(self) -> None:
        """Start Redis, from its last snapshot if it has one."""
        flags = ("--bind", "127.0.0.1", "--port", str(self._port), "--save", "")
        self._process = await asyncio.create_subprocess_exec(
            "redis-server", *flags, cwd=self._folder, stdout=subprocess.DEVNULL
        )
        while self._process.returncode is None:
            with contextlib.suppress(BenchError):
                return await self._command("PING")
            await asyncio.sleep(_POLL_SECONDS)
        raise BenchError("redis-server did not start")

    async def snapshot(self) -> None:
        await self._command("SAVE")

    async def kill(self) -> None:
        if self._process and self._process.returncode is None:
            self._process.kill()
            await self._process.wait()

    async def _command(self, name: str) -> None:
        import redis  # an optional extra

        try:
            with redis.Redis.from_url(self.address, protocol=2) as client:
                await asyncio.to_thread(client.execute_command, name)
        except redis.RedisError as error:
            raise BenchError(f"Redis failed at {name}: {error}") from error


@dataclass(frozen=True)
class Sandbox:
    model: Path
    temporary: Path  # where the server makes its temporary files
    redis: RedisProcess | None  # None if it is not wanted, or not installed


@contextlib.asynccontextmanager
async def open_sandbox(model: Path, with_redis: bool) -> AsyncIterator[Sandbox]:
    with tempfile.TemporaryDirectory(prefix="drill-") as name:
        links, temporary, usual = Path(name, "model"), Path(name, "tmp"), tempfile.tempdir
        await asyncio.to_thread(_link, model, links)
        temporary.mkdir()  # noqa: ASYNC240
        has_redis = with_redis and shutil.which("redis-server") and find_spec("redis")
        redis = RedisProcess(Path(name)) if has_redis else None
        tempfile.tempdir = str(temporary)
        try:
            if redis:
                await redis.start()
            yield Sandbox(links, temporary, redis)
        finally:
            tempfile.tempdir = usual
            if redis:
                await redis.kill()


def _link(model: Path, links: Path) -> None:
    shutil.copytree(model, links, copy_function=lambda source, target: Path(target).symlink_to(source))
    for folder in (links, *(path for path in links.rglob("*") if path.is_dir())):
        folder.chmod(0o700)  # the model's folders may be read-only
