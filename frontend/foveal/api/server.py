"""Serve the routes on a socket until told to stop."""

import asyncio
import contextlib
import gc
import logging
import resource
import socket
from collections.abc import AsyncIterator, Iterator

import uvicorn

from foveal.api.app import build_app
from foveal.api.config import ServerConfig
from foveal.api.connection import Connection
from foveal.api.service import Service
from foveal.errors import StartError, quoted
from foveal.media.config import MediaConfig
from foveal.nursery import Nursery
from foveal.startup import start_pipeline
from foveal.tasks import cancel_on_signals
from foveal_shared.config import EngineConfig

logger = logging.getLogger(__name__)

_FAREWELL_SECONDS = 1  # for the errors of requests that a shutdown cuts short


def bind(host: str, port: int) -> socket.socket:
    """Claim the port before the model loads. Connections are refused until the server is ready."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise StartError(
            f"cannot listen on {host}:{port}: {error.strerror}; try another --host or --port"
        ) from error
    return listener


async def serve(
    config: EngineConfig,
    media: MediaConfig,
    server: ServerConfig,
    model_name: str,
    listener: socket.socket,
    spare: Nursery,
) -> None:
    """Returns after a signal. Raises `StartError` if no engine can be started, at first or later."""
    cancel_on_signals()  # which begins the drain
    with contextlib.suppress(asyncio.CancelledError):
        async with start_pipeline(config, media, server.backlog(), spare=spare) as pipeline:
            for path in pipeline.options.unknown:
                logger.warning("unknown option %s was ignored", quoted(path))
            gc.freeze()  # a full collection over the imported modules would pause every stream
            async with listening(Service(pipeline, model_name), server, listener) as url:
                logger.info("serving %s at %s", model_name, url)
                await pipeline.backend.lost()


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.leaving = asyncio.Event()

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def main_loop(self) -> None:
        """uvicorn's own wakes ten times a second, and each time takes a core from the engine."""
        while not self.leaving.is_set():
            await self.on_tick(0)  # sets the date header
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.leaving.wait(), 1)


@contextlib.asynccontextmanager
async def listening(
    service: Service, config: ServerConfig, listener: socket.socket, keep_alive: int = 5
) -> AsyncIterator[str]:
    """Gives the URL. Leaving the block lets open requests finish, unless that is cancelled or times out."""
    _allow_many_files()
    options = uvicorn.Config(
        build_app(service, config),
        http=Connection,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=keep_alive,
    )
    server = _Server(options)
    listener.listen(options.backlog)
    host, port = listener.getsockname()[:2]
    serving = asyncio.create_task(server.serve([listener]))
    try:
        yield f"http://{f'[{host}]' if ':' in host else host}:{port}"
    finally:
        server.leaving.set()
        if open_requests := len(server.server_state.tasks):
            logger.info("waiting for %d open requests; Ctrl-C ends them", open_requests)
        try:
            await asyncio.wait([serving], timeout=config.shutdown_timeout)
        finally:
            service.pipeline.backend.stop("the server is shutting down")
            await asyncio.wait([serving], timeout=_FAREWELL_SECONDS)
            for connection in list(server.server_state.connections):
                connection.transport.abort()
            await serving


def _allow_many_files() -> None:
    """The usual soft limit of 1024 is below the queue's length, and a restart needs descriptors too."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
