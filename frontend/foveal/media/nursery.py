"""`python -m foveal.media.nursery DEADLINE`: fork a media worker for each socket sent to standard input.

The libraries are imported once, here. A worker then starts in milliseconds and shares their memory.
"""

import gc
import os
import select
import signal
import socket
import sys

import msgspec
import torch
import torchvision.transforms.v2  # noqa: F401
from PIL import Image

from foveal.media import decoding
from foveal.media.item import MAX_PIXELS, MediaError
from foveal.media.jobs import LENGTH_BYTES, Answer, Job, Refused


def work(link: socket.socket, deadline: float) -> None:
    """Answer jobs until the frontend closes the socket."""

    def progress() -> None:
        """Each frame of a clip has the whole deadline, for as long as someone waits for it."""
        if select.select([link], [], [], 0)[0]:
            os._exit(0)
        signal.setitimer(signal.ITIMER_REAL, deadline)

    stream = link.makefile("rb")
    link.sendall(b"!")
    while header := stream.read(LENGTH_BYTES):
        job: Job = msgspec.msgpack.decode(stream.read(int.from_bytes(header)), type=Job)
        # With no handler, the kernel ends the process at the alarm, even inside native code.
        signal.setitimer(signal.ITIMER_REAL, deadline)
        try:
            answer: Answer = decoding.run(job, progress)
        except MediaError as error:
            answer = Refused(str(error))
        signal.setitimer(signal.ITIMER_REAL, 0)
        body = msgspec.msgpack.encode(answer)
        link.sendall(len(body).to_bytes(LENGTH_BYTES))
        link.sendall(body)


def main() -> None:
    deadline = float(sys.argv[1])
    control = socket.socket(fileno=sys.stdin.fileno())
    torch.set_num_threads(1)
    Image.init()
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # no zombies
    gc.freeze()
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as link:
            if os.fork() == 0:
                control.close()
                try:
                    work(link, deadline)
                except (ConnectionError, msgspec.DecodeError):
                    pass  # the frontend went away in the middle of a message
                except Exception:
                    sys.excepthook(*sys.exc_info())
                finally:
                    os._exit(0)
    os._exit(0)


if __name__ == "__main__":
    main()
