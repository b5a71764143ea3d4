"""A server on a thread of this process, for a chat that finds none running."""

import asyncio
import concurrent.futures
import secrets
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from foveal.llm.background import BackgroundPipeline
from foveal.server.config import ServerConfig
from foveal.server.reading.fields import Reader
from foveal.server.server import bind, listening


@contextmanager
def embedded_server(settings: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield the server's URL, and a random API key that keeps the machine's other users out."""
    key = secrets.token_urlsafe()
    config = ServerConfig(
        served_model_name=(settings["model"],), api_key=(key,), shutdown_timeout=0, disable_access_log=True
    )
    url: concurrent.futures.Future[Any] = concurrent.futures.Future()
    with bind("127.0.0.1", 0) as listener, closing(BackgroundPipeline(Reader(), settings)) as runtime:
        pipeline = runtime.started.result()

        async def serve() -> None:
            async with listening(pipeline, config, listener) as address:
                url.set_result(address)
                await asyncio.Event().wait()

        serving = runtime.submit(serve)
        concurrent.futures.wait([url, serving], return_when=concurrent.futures.FIRST_COMPLETED)
        if serving.done():
            serving.result()
        yield url.result(), key
