"""Serve the application on a socket with uvicorn, until a signal stops it."""

import asyncio
import contextlib
import errno
import gc
import logging
import resource
import socket
import ssl
from collections.abc import AsyncIterator, Iterator
from functools import partial
from typing import Any, cast

import uvicorn

from foveal.errors import StartError, quoted
from foveal.media.config import MediaConfig
from foveal.pipeline.pipeline import Pipeline
from foveal.pipeline.startup import start_pipeline
from foveal.runtime.admission import MIB
from foveal.runtime.fork_server import ForkServer
from foveal.runtime.tasks import cancel_on_signals
from foveal.server.app import build_app
from foveal.server.config import ServerConfig
from foveal.server.connection import IDLE_TIMEOUT_SECONDS, Connection, Connections
from foveal.server.middleware import is_local
from foveal.server.websocket import MAX_MESSAGE_BYTES, WebSocket
from foveal_shared.config import EngineConfig

logger = logging.getLogger(__name__)

_GRACE_SECONDS = 1  # time to send errors to the requests that a shutdown cuts short
_LISTEN_BACKLOG = 2048  # connections that the kernel holds for us


def bind(host: str, port: int) -> socket.socket:
    """Claim the port before the model loads. Connections are refused until the server is ready."""
    with _explaining(host, port):
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    return listener


@contextlib.contextmanager
def _explaining(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        advice = {
            errno.EADDRINUSE: "stop the program that has it, or give another --port (0 takes a free one)",
            errno.EACCES: "give a --port above 1023",
        }.get(getattr(error, "errno", 0), "give a --host of this machine, such as 127.0.0.1 or 0.0.0.0")
        cause = getattr(error, "strerror", error)
        raise StartError(f"cannot listen on {host}:{port}: {cause}; {advice}") from error


async def serve(
    config: EngineConfig,
    media: MediaConfig,
    server: ServerConfig,
    listener: socket.socket,
    tls: ssl.SSLContext | None,
    fork_server: ForkServer,
) -> None:
    """Load the model and serve it until a signal. Raises `StartError` if the first engine cannot start."""
    cancel_on_signals()  # the cancellation makes `listening` wait for the open requests
    with contextlib.suppress(asyncio.CancelledError):
        async with start_pipeline(config, media, server.admission(), fork_server=fork_server) as pipeline:
            for path in pipeline.options.unknown:
                logger.warning("unknown option %s was ignored", quoted(path))
            gc.freeze()  # a full collection over the imported modules would pause every stream
            async with listening(pipeline, server, listener, tls) as url:
                logger.info("serving %s at %s", ", ".join(server.served_model_name), url)
                if not pipeline.checkpoint.task:
                    logger.info("open that address in a browser for the playground")
                await pipeline.backend.lost()


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.leaving = asyncio.Event()

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def main_loop(self) -> None:
        """Wake once a second. uvicorn's loop wakes ten times, and each time takes a core from the engine."""
        while not self.leaving.is_set():
            await self.on_tick(0)  # sets the date header
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.leaving.wait(), 1)


@contextlib.asynccontextmanager
async def listening(
    pipeline: Pipeline,
    config: ServerConfig,
    listener: socket.socket,
    tls: ssl.SSLContext | None = None,
    keep_alive: int = 5,
) -> AsyncIterator[str]:
    """Serve inside the block, and yield the URL. Leaving waits for open requests, up to the timeout."""
    host, port = listener.getsockname()[:2]
    with _explaining(host, port):  # two servers that load at the same time can both bind one port
        listener.listen(_LISTEN_BACKLOG)
    connections = Connections(_allow_many_files())
    pipeline.admission.most_requests = connections.most_requests
    options = uvicorn.Config(
        build_app(pipeline, config, is_local(host)),
        http=cast(Any, partial(Connection, connections, root_path=config.root_path)),
        ssl_context_factory=(lambda *_: tls) if tls else None,
        backlog=_LISTEN_BACKLOG,
        ws=WebSocket,
        ws_max_size=int(min(config.max_body_mb * MIB, MAX_MESSAGE_BYTES)),
        ws_ping_timeout=IDLE_TIMEOUT_SECONDS,
        ws_per_message_deflate=False,  # frames are compressed already, and a small message could become huge
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=keep_alive,
    )
    server = _Server(options)
    serving = asyncio.create_task(server.serve([listener]))
    try:
        yield f"{'https' if tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
    finally:
        server.leaving.set()
        if open_requests := len(server.server_state.tasks):
            logger.info("waiting for %d open requests; Ctrl-C ends them", open_requests)
        try:
            # Closing TLS waits for the client's answer, which one that is idle does not give.
            if awaited := set(server.server_state.tasks) if tls else {serving}:
                await asyncio.wait(awaited, timeout=config.shutdown_timeout)
        finally:
            pipeline.backend.stop("the server is shutting down")
            await asyncio.wait([serving], timeout=_GRACE_SECONDS)
            for connection in list(server.server_state.connections):
                connection.transport.abort()
            await serving


def _allow_many_files() -> int:
    """Raise the limit on open files, and return it. The usual 1024 is below the queue's length."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
