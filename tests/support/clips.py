"""Video files, and the chat parts that carry them."""

import base64
import io
from fractions import Fraction

import av
import numpy as np

from tests.support.pictures import encoded


def moving(count, width=64, height=48):
    """Frames that all differ, but are similar enough for a codec to predict one from another."""
    coarse = np.random.default_rng(0).integers(
        0, 256, (height // 8 + 1, (width + count) // 8 + 1, 3), np.uint8
    )
    strip = coarse.repeat(8, 0).repeat(8, 1)
    return [np.ascontiguousarray(strip[:height, start : start + width]) for start in range(count)]


def film(frames, container="mp4", codec="libx264", rate=10, stamps=None, prepare=None, muxer=None, **options):
    """Encode a video. `stamps` are in frames, `prepare` gets the stream, and `options` go to the encoder."""
    file = io.BytesIO()
    with av.open(file, "w", format=container, options=muxer) as output:
        # With AVX-512, x264 gives other bytes in each run.
        own = {"libx264": {"x264-params": "asm=AVX2"}, "libx265": {"x265-params": "log-level=none"}}
        stream = output.add_stream(codec, rate=rate, options={"g": "12"} | own.get(codec, {}) | options)
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt = {"mjpeg": "yuvj420p", "prores": "yuv422p10le"}.get(codec, "yuv420p")
        if prepare:
            prepare(stream)
        for number, array in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(array, "rgba" if array.shape[2] == 4 else "rgb24")
            frame.pts, frame.time_base = stamps[number] if stamps else number, 1 / Fraction(rate)
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


def with_sound(clip, samples, rate=16_000, container="mov", codec="pcm_f32le"):
    """Copy a video into a new file, beside a sound track of one channel."""
    file = io.BytesIO()
    with av.open(io.BytesIO(clip)) as source, av.open(file, "w", format=container) as output:
        pictures = output.add_stream_from_template(source.streams.video[0])
        track = output.add_stream(codec, rate=rate, layout="mono")
        for packet in source.demux(video=0):
            if packet.size:
                packet.stream = pictures
                output.mux(packet)
        frame = av.AudioFrame.from_ndarray(samples[None], "fltp", "mono")
        frame.sample_rate, frame.pts = rate, 0
        output.mux(track.encode(frame) + track.encode())
    return file.getvalue()


def every_frame(data):
    """Decode a video from start to end, as transformers does."""
    with av.open(io.BytesIO(data)) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


def video(source, **fields):
    """A `video_url` part, from a file's bytes, a list of pictures, a URL or None."""
    if isinstance(source, bytes):
        source = "data:video/mp4;base64," + base64.b64encode(source).decode()
    elif isinstance(source, list):
        files = (frame if isinstance(frame, bytes) else encoded(frame) for frame in source)
        source = "data:video/jpeg;base64," + ",".join(base64.b64encode(file).decode() for file in files)
    return {"type": "video_url", "video_url": source and {"url": source}} | fields
