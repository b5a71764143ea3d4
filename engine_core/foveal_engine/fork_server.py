"""The spare: it imports torch once, and forks each engine, so that a restart costs only the weights.

An order is a `Launch` and one end of a socket pair, the link. The engine writes its pid there, and the
spare its exit status. When the frontend's end closes, however that comes about, both clean up and exit.
"""

import contextlib
import faulthandler
import gc
import importlib
import logging
import os
import select
import shutil
import signal
import socket
import threading
from pathlib import Path
from typing import NoReturn

import msgspec
import uvloop

from foveal_shared.config import Launch
from foveal_shared.forks import pack_number

logger = logging.getLogger(__name__)

_ORDER_BYTES = 2**16


class Spare:
    def __init__(self, control: socket.socket) -> None:
        self._control = control
        self._engines: dict[int, tuple[socket.socket, Launch]] = {}
        self._signals, self._wake = socket.socketpair()

    def run(self) -> NoReturn:
        self._wake.setblocking(False)
        signal.set_wakeup_fd(self._wake.fileno())
        signal.signal(signal.SIGCHLD, lambda *_: None)
        try:
            _import_the_engine()
            while self._take_one_event():
                pass
        except Exception:
            logger.exception("the spare process has failed")
            os._exit(1)
        for pid, (_, launch) in self._engines.items():
            os.kill(pid, signal.SIGKILL)  # one that is frozen cannot see the frontend go
            os.waitpid(pid, 0)
            _remove_socket(launch)
        os._exit(0)

    def _take_one_event(self) -> bool:
        """False once the frontend is gone."""
        if self._signals in select.select([self._signals, self._control], [], [])[0]:
            self._signals.recv(4096)
            self._report_exits()
            return True
        order, descriptors, *_ = socket.recv_fds(self._control, _ORDER_BYTES, 1)
        if descriptors:
            self._fork(socket.socket(fileno=descriptors[0]), msgspec.json.decode(order, type=Launch))
        return bool(descriptors)

    def _report_exits(self) -> None:
        for pid in list(self._engines):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                link, launch = self._engines.pop(pid)
                _remove_socket(launch)
                with link, contextlib.suppress(OSError):
                    link.sendall(pack_number(os.waitstatus_to_exitcode(status)))

    def _fork(self, link: socket.socket, launch: Launch) -> None:
        from foveal_engine.core import serve
        from foveal_engine.startup import warm_up

        with contextlib.suppress(Exception):  # the engine meets the same error, and can report it
            warm_up(launch.config)
        gc.freeze()  # a collection in the engine would copy every page that the two share
        if pid := os.fork():
            self._engines[pid] = link, launch
            return
        try:
            self._leave_the_spare()
            threading.Thread(target=_exit_with_the_frontend, args=(link, launch), daemon=True).start()
            uvloop.run(serve(launch))
        except BaseException:
            logger.exception("the engine has failed")
        finally:
            os._exit(1)

    def _leave_the_spare(self) -> None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for inherited in (self._control, self._signals, self._wake, *(e[0] for e in self._engines.values())):
            inherited.close()
        faulthandler.enable()  # a crash in native code prints where it was


def _import_the_engine() -> None:
    """Before the first order, which comes only once the frontend has found the model."""
    gc.disable()  # imports make many objects and little garbage
    importlib.import_module("foveal_engine.core")
    gc.freeze()
    gc.enable()


def _exit_with_the_frontend(link: socket.socket, launch: Launch) -> NoReturn:
    with contextlib.suppress(OSError):
        link.sendall(pack_number(os.getpid()))
        link.recv(1)
    _remove_socket(launch)
    os._exit(0)


def _remove_socket(launch: Launch) -> None:
    """And the links to the model's files beside it."""
    path = Path(launch.socket_path)
    shutil.rmtree(path.with_suffix(".model"), ignore_errors=True)
    with contextlib.suppress(OSError):
        path.unlink(missing_ok=True)
        path.parent.rmdir()
