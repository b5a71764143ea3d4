"""The fork server's loop, and the messages between the frontend and the processes that it forks.

A fork server imports slow libraries once, and forks a child for each order. A child then starts in
milliseconds and shares the server's memory. Engines, media workers and grammar checks each have one.

The sockets are of type SEQPACKET, so the kernel keeps messages apart. A message that is too long for a
packet is put in a memory file, and the packet carries that file's descriptor.
"""

import contextlib
import ctypes
import errno
import fcntl
import gc
import mmap
import os
import select
import signal
import socket
import sys
import traceback
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Self, TypeVar

import msgspec

Order = TypeVar("Order")

_PACKET_BYTES = 2**14
_IN_A_FILE = b"\xc1"  # MessagePack never starts with this byte
# The builds of Python from conda and uv may lack os.memfd_create and its constants, so libc is called.
_libc = ctypes.CDLL(None, use_errno=True)
_MFD_CLOEXEC, _MFD_ALLOW_SEALING, _F_ADD_SEALS, _ALL_SEALS = 1, 2, 1033, 15


class MemoryFile:
    """A read-only file in memory (a memfd), which another process can read without a copy of its own."""

    def __init__(self, descriptor: int) -> None:
        """Take over the descriptor. It is closed when this object is dropped."""
        self.descriptor = descriptor
        self.path = Path(f"/proc/self/fd/{descriptor}")  # each reader that opens it has its own position
        weakref.finalize(self, os.close, descriptor)

    @classmethod
    def of(cls, data: bytes) -> Self:
        """Copy the data into a new file, and seal it so that no process can change it."""
        if (descriptor := _libc.memfd_create(b"foveal", _MFD_CLOEXEC | _MFD_ALLOW_SEALING)) < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        file = cls(descriptor)
        with open(descriptor, "wb", closefd=False) as writer:
            writer.write(data)
        fcntl.fcntl(descriptor, _F_ADD_SEALS, _ALL_SEALS)
        return file

    def __len__(self) -> int:
        return os.fstat(self.descriptor).st_size

    def view(self) -> memoryview:
        return memoryview(mmap.mmap(self.descriptor, 0, prot=mmap.PROT_READ))


class Packet(NamedTuple):
    body: bytes | MemoryFile
    descriptors: list[int]

    def decode(self, kind: Any) -> Any:
        data = self.body if isinstance(self.body, bytes) else self.body.path.read_bytes()
        return msgspec.msgpack.decode(data, type=kind)


def socket_pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(type=socket.SOCK_SEQPACKET)


def send(link: socket.socket, message: object, *descriptors: int) -> None:
    if len(body := msgspec.msgpack.encode(message)) <= _PACKET_BYTES:
        socket.send_fds(link, [body], descriptors)
    else:
        file = MemoryFile.of(body)
        socket.send_fds(link, [_IN_A_FILE], [*descriptors, file.descriptor])


def receive(link: socket.socket) -> Packet:
    """Read the next message. Raises `ConnectionError` once the other end has closed."""
    body, descriptors, flags, _ = socket.recv_fds(link, _PACKET_BYTES, 2)
    if not body:
        raise ConnectionError("the other process has closed its socket")
    if flags & socket.MSG_CTRUNC:
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
    return Packet(MemoryFile(descriptors.pop()) if body == _IN_A_FILE else body, descriptors)


def serve_forks(
    order_type: type[Order],
    run: Callable[[socket.socket, Order], object],
    before_fork: Callable[[Order], object] | None = None,
    after_exit: Callable[[Order], object] | None = None,
) -> NoReturn:
    """Fork a child for each order on standard input, until the frontend closes it. Then kill the children.

    An order comes with a socket, the child's link to the frontend. The child sends its pid there, and calls
    `run`. If `after_exit` is given, the server calls it once a child has ended, and then sends the exit
    status on the link. Otherwise the link closes with the child.

    The server must not have started a thread or initialised CUDA, since neither survives a fork.
    """
    control = socket.socket(fileno=sys.stdin.fileno())
    children: dict[int, tuple[socket.socket, Order]] = {}
    signals, wake = socket.socketpair()
    wake.setblocking(False)
    signal.set_wakeup_fd(wake.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)

    def reap(pid: int, flags: int) -> None:
        ended, status = os.waitpid(pid, flags)
        if ended:
            link, order = children.pop(pid)
            if after_exit:
                after_exit(order)
                with link, contextlib.suppress(OSError):
                    send(link, os.waitstatus_to_exitcode(status))

    while True:
        if signals in select.select([signals, control], [], [])[0]:
            signals.recv(4096)
            for pid in list(children):
                reap(pid, os.WNOHANG)
            continue
        try:
            packet = receive(control)
        except ConnectionError:
            break
        link, order = socket.socket(fileno=packet.descriptors[0]), packet.decode(order_type)
        if before_fork:
            before_fork(order)
        gc.freeze()  # a collection in the child would copy every page that the two share
        if not (pid := os.fork()):
            _run_child(run, link, order, [control, signals, wake, *(other for other, _ in children.values())])
        children[pid] = link, order
        if not after_exit:
            link.close()

    for pid in list(children):
        os.kill(pid, signal.SIGKILL)  # a frozen child cannot see the frontend go
        reap(pid, 0)
    os._exit(0)


def _run_child(
    run: Callable[[socket.socket, Order], object],
    link: socket.socket,
    order: Order,
    inherited: list[socket.socket],
) -> NoReturn:
    try:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for other in inherited:
            other.close()
        with contextlib.suppress(ConnectionError):  # the frontend is gone, or needs this child no more
            send(link, os.getpid())
            run(link, order)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
