"""`python -m foveal_engine`: the fork server of the engines.

It imports torch once, so that restarting an engine costs only the loading of the weights.
"""

import contextlib
import faulthandler
import gc
import logging
import os
import shutil
import socket
import threading
from pathlib import Path
from typing import NoReturn

import uvloop

from foveal_shared.config import Launch
from foveal_shared.forks import serve_forks
from foveal_shared.logs import configure_logging

logger = logging.getLogger("foveal_engine")


def main() -> NoReturn:
    # torch's threads would spin for 10 ms after each operator, on cores that others could use.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "20000")
    configure_logging("foveal_engine", "engine")

    gc.disable()  # imports make many objects and little garbage
    from foveal_engine.core import serve
    from foveal_engine.startup import warm_up

    gc.freeze()
    gc.enable()

    def before_fork(launch: Launch) -> None:
        with contextlib.suppress(Exception):  # the engine meets the same error, and can report it
            warm_up(launch.config)

    def run_engine(link: socket.socket, launch: Launch) -> NoReturn:
        faulthandler.enable()  # a crash in native code prints where it was
        threading.Thread(target=_exit_with_the_frontend, args=(link, launch), daemon=True).start()
        try:
            uvloop.run(serve(launch))
        except BaseException:
            logger.exception("the engine has failed")
        os._exit(1)

    serve_forks(Launch, run_engine, before_fork, after_exit=_remove_files)


def _exit_with_the_frontend(link: socket.socket, launch: Launch) -> NoReturn:
    """Exit when the link closes. The fork server would end this engine too, but it may be gone."""
    with contextlib.suppress(OSError):
        link.recv(1)
    _remove_files(launch)
    os._exit(0)


def _remove_files(launch: Launch) -> None:
    """Remove an engine's socket, and the links to the model's files beside it."""
    path = Path(launch.socket_path)
    shutil.rmtree(path.with_suffix(".model"), ignore_errors=True)
    with contextlib.suppress(OSError):
        path.unlink(missing_ok=True)
        path.parent.rmdir()


if __name__ == "__main__":
    main()
