"""Speech from a Piper voice, which was trained on the public-domain LJ Speech recordings."""

import functools

import numpy as np
from huggingface_hub import hf_hub_download
from piper import PiperVoice, SynthesisConfig

from foveal.media.workers import sound
from tests.support.sounds import RATE, recording

_VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


@functools.cache
def _voice():
    repository, model = _VOICE
    return PiperVoice.load(hf_hub_download(repository, model), hf_hub_download(repository, f"{model}.json"))


@functools.cache
def spoken(text, rate=RATE):
    """Synthesise speech, with the same samples each time and a pause at both ends."""
    chunks = list(_voice().synthesize(text, SynthesisConfig(noise_scale=0, noise_w_scale=0, volume=0.7)))
    samples, voice_rate = np.concatenate([chunk.audio_float_array for chunk in chunks]), chunks[0].sample_rate
    return np.pad(
        sound.decode(recording(samples, voice_rate), rate, len(samples) * rate // voice_rate), rate // 4
    )
