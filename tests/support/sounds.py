"""Sounds, their files, and the chat parts that carry them."""

import base64
import io

import av
import numpy as np

RATE = 16_000


def melody(seconds=1.5, rate=RATE, seed=0):
    """Samples that sound the same at any rate: notes below 3 kHz, each of which swells and fades."""
    time = np.arange(round(seconds * rate)) / rate
    pitches = np.random.default_rng(seed).uniform(200, 3000, 200)[(time * 4).astype(int)]
    return (0.5 * np.sin(4 * np.pi * time) ** 2 * np.sin(2 * np.pi * pitches * time)).astype(np.float32)


def recording(samples, rate=RATE, container="wav", codec="pcm_f32le"):
    """Encode an audio file. `samples` are one channel, or a list of several."""
    channels, file = np.atleast_2d(samples).astype(np.float32), io.BytesIO()
    layout = {1: "mono", 2: "stereo", 6: "5.1"}[len(channels)]
    with av.open(file, "w", format=container) as output:
        stream = output.add_stream(codec, rate=rate, layout=layout, bit_rate=192_000)
        frame = av.AudioFrame.from_ndarray(channels, "fltp", layout)
        frame.sample_rate, frame.pts = rate, 0
        output.mux(stream.encode(frame) + stream.encode())
    return file.getvalue()


def sound(source, **fields):
    """An `audio_url` part, from a file's bytes, a URL or None."""
    if isinstance(source, bytes):
        source = "data:audio/wav;base64," + base64.b64encode(source).decode()
    return {"type": "audio_url", "audio_url": source and {"url": source}} | fields


def inline_sound(data, **fields):
    return {
        "type": "input_audio",
        "input_audio": {"data": base64.b64encode(data).decode(), "format": "wav"},
    } | fields
