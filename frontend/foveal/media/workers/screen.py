"""Turn a video's decoded frames into what a player shows. This runs in the media workers."""

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray
from PIL import Image

from foveal.media.colours import ColourSpace
from foveal.media.content import FileData
from foveal.media.item import check_pixels
from foveal.media.workers.containers import orientation_of, profile_of
from foveal.media.workers.headers import clean_aperture
from foveal.media.workers.image import shown


class Screen:
    def __init__(self, stream: av.VideoStream, data: FileData) -> None:
        self._reformatter, codec = VideoReformatter(), stream.codec_context
        self._pixel_aspect = stream.sample_aspect_ratio or codec.sample_aspect_ratio or 1
        self._stored = stream.width, stream.height
        is_first = "mov" in stream.container.format.name and stream is stream.container.streams.video[0]
        self._aperture = clean_aperture(data, *self._stored) if is_first else None

    def show(self, frame: av.VideoFrame) -> NDArray[np.uint8]:
        """Return the frame cropped, upright and in sRGB, with square pixels and one field."""
        space, width = ColourSpace(frame.color_primaries, frame.color_trc), frame.width * self._pixel_aspect
        check_pixels(round(width), frame.height)
        converted = self._reformatter.reformat(
            _deinterlaced(frame) if frame.interlaced_frame else frame,
            width=round(width),
            format="rgba" if any(part.is_alpha for part in frame.format.components) else "rgb24",
            threads=1,
        )
        image = Image.fromarray(converted.to_ndarray())
        if self._aperture and (frame.width, frame.height) == self._stored:
            left, top, right, bottom = self._aperture
            image = image.crop(
                (round(left * self._pixel_aspect), top, round(right * self._pixel_aspect), bottom)
            )
        image.info["icc_profile"] = profile_of(frame)
        return shown(image, orientation_of(frame), None if space.is_like_srgb else space)


def _deinterlaced(frame: av.VideoFrame) -> av.VideoFrame:
    """Interpolate one field from the other, so that a frame does not depend on its neighbours."""
    graph = av.filter.Graph()
    graph.threads = 1
    source = f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1/25"
    source += f":colorspace={int(frame.colorspace)}:range={int(frame.color_range)}"
    nodes = graph.add("buffer", source), graph.add("estdif", "mode=frame"), graph.add("buffersink")
    graph.link_nodes(*nodes).configure()
    graph.vpush(frame)
    graph.vpush(None)
    return graph.vpull()
