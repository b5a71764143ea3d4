"""`python -m foveal.media.workers.main`: fork a media worker for each socket sent to standard input.

The libraries are imported once, here. A worker then starts in milliseconds and shares their memory.
"""

import contextlib
import gc
import os
import signal
import socket
import sys
from itertools import repeat
from pathlib import Path
from typing import BinaryIO, NoReturn

import msgspec
import torch
from PIL import Image

from foveal.media.item import MAX_PIXELS, MediaError
from foveal.media.transforms import Preload
from foveal.media.transforms.processor import ModelSource, load_processor
from foveal.media.transforms.spectrum import extractor_class
from foveal.media.workers import decoding
from foveal.media.workers.jobs import Answer, Job, Refused, pixels_of, with_media, with_pixels
from foveal.media.workers.pool import PRELOAD_VARIABLE
from foveal_shared.forks import NUMBER_BYTES, pack_number, unpack_number


def work(link: socket.socket) -> NoReturn:
    """Answer jobs. Raises `ConnectionError` when the frontend closes the socket."""
    with contextlib.suppress(OSError):  # if memory runs out, Linux ends a worker before the engine
        Path("/proc/self/oom_score_adj").write_text("1000")
    stream = link.makefile("rb")
    link.sendall(pack_number(os.getpid()))
    while True:
        job = msgspec.msgpack.decode(_read_message(stream), type=Job)
        _answer(with_media(job, _read_message(stream)), link)


def _read_message(stream: BinaryIO) -> bytes:
    def read(size: int) -> bytes:
        if len(data := stream.read(size)) < size:
            raise ConnectionError
        return data

    return read(unpack_number(read(NUMBER_BYTES)))


def _answer(job: Job, link: socket.socket) -> None:
    try:
        answer: Answer = decoding.run(job, progress=lambda: link.sendall(pack_number(0)))
    except MediaError as error:
        answer = Refused(str(error))
    head = msgspec.msgpack.encode(with_pixels(answer, repeat(b"")))
    for message in (memoryview(head), *pixels_of(answer)):
        link.sendall(pack_number(len(message)))
        link.sendall(message)


def _preload() -> None:
    preload, source = msgspec.json.decode(
        os.environ[PRELOAD_VARIABLE], type=tuple[Preload, ModelSource | None]
    )
    with contextlib.suppress(Exception):  # the frontend meets the same error, and can report it
        if preload == "feature_extractor":
            extractor_class()
        elif preload == "processor" and source:
            load_processor(source)


def main() -> None:
    control = socket.socket(fileno=sys.stdin.fileno())
    torch.set_num_threads(1)
    _preload()
    Image.init()
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # no zombies
    gc.freeze()
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as link:
            if os.fork() == 0:
                control.close()
                try:
                    work(link)
                except ConnectionError:
                    pass
                except Exception:
                    sys.excepthook(*sys.exc_info())
                finally:
                    os._exit(0)
    # The frontend is gone. This process leads a group of its own, with the workers: one may be hung.
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main()
