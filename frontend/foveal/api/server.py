"""Serve the routes on a socket until told to stop."""

import asyncio
import contextlib
import gc
import logging
import signal
import socket

import uvicorn

from foveal.api.app import build_app
from foveal.api.openai import Service
from foveal.errors import StartError, quoted
from foveal.media.config import MediaConfig
from foveal.pipeline import start_pipeline
from foveal_shared.config import EngineConfig

logger = logging.getLogger(__name__)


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


def http_server(service: Service) -> uvicorn.Server:
    app = build_app(service)
    return uvicorn.Server(uvicorn.Config(app, http="httptools", ws="none", lifespan="off", log_config=None))


async def serve(config: EngineConfig, media: MediaConfig, model_name: str, listener: socket.socket) -> None:
    """While it serves, uvicorn takes the signals, lets open requests finish, and raises them again."""
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task is not None
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(task.cancel))
    with contextlib.suppress(asyncio.CancelledError):
        async with start_pipeline(config, media) as pipeline:
            for path in pipeline.options.unknown:
                logger.warning("unknown option %s was ignored", quoted(path))
            server = http_server(Service(pipeline, model_name))
            gc.freeze()  # a full collection over torch and transformers would pause every stream
            listener.listen(server.config.backlog)
            host, port = listener.getsockname()[:2]
            logger.info("serving %s at http://%s:%d", model_name, f"[{host}]" if ":" in host else host, port)
            await server.serve([listener])
