"""Media workers that decode a video's last frame only once the file `$GATE` exists."""

import os
import time

from foveal.media.workers import video
from foveal.media.workers.main import main


def gated(data, frames, decode=video.decode):
    decoded = decode(data, frames)
    for number in frames:
        while number == frames[-1] and not os.path.exists(os.environ["GATE"]):
            time.sleep(0.005)
        yield next(decoded)


video.decode = gated
main()
