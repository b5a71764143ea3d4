"""`python -m foveal_engine SOCKET CONFIG`: connect to a frontend's socket and serve until it is gone."""

import asyncio
import contextlib
import gc
import logging
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import uvloop
import zmq.asyncio

from foveal_shared.config import EngineConfig
from foveal_shared.logs import configure_logging
from foveal_shared.messages import CannotStart, Ready
from foveal_shared.wire import open_socket, pack_events

logger = logging.getLogger("foveal_engine")


def exit_with_the_frontend(socket_path: Path) -> None:
    """The frontend holds the other end of standard input, so the pipe closes however it ends."""
    while os.read(sys.stdin.fileno(), 4096):
        pass
    with contextlib.suppress(OSError):
        socket_path.unlink()
        socket_path.parent.rmdir()
    os._exit(0)


async def serve(socket_path: Path, config: EngineConfig) -> None:
    # Imported here, so that a frontend which dies during the seconds that torch takes is noticed.
    from foveal_engine.core import Core
    from foveal_engine.startup import start_engine

    socket = open_socket(zmq.asyncio.Context.instance())
    socket.connect(f"ipc://{socket_path}")
    # All torch work stays on this thread, loading too. OpenMP keeps a team for each thread that uses
    # it, and with more threads than cores it sleeps between operators where it would have spun.
    thread = ThreadPoolExecutor(1, thread_name_prefix="runner")
    try:
        engine = await asyncio.get_running_loop().run_in_executor(thread, start_engine, config)
    except Exception as error:
        if not isinstance(error, ValueError):
            logger.exception("cannot start")
        await socket.send(pack_events([CannotStart(str(error))]))
        await asyncio.Event().wait()  # the frontend ends this process once it has read the reason
        return
    gc.collect()
    gc.freeze()
    await socket.send(pack_events([Ready(engine.door.max_model_len, engine.door.vocab_size)]))
    await Core(engine, socket, thread).run()


def main() -> None:
    socket_path, config = Path(sys.argv[1]), msgspec.json.decode(sys.argv[2], type=EngineConfig)
    configure_logging("foveal_engine", "engine")
    threading.Thread(target=exit_with_the_frontend, args=(socket_path,), daemon=True).start()
    uvloop.run(serve(socket_path, config))


if __name__ == "__main__":
    main()
