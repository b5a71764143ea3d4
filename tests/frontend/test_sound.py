import math
from contextlib import suppress

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from foveal.media.item import MediaError
from foveal.media.sources.objects import Samples
from foveal.media.workers import sound
from tests.support.clips import film, moving
from tests.support.mutations import CASES, damaged
from tests.support.pictures import encoded, noise
from tests.support.sounds import RATE, melody, recording

FORMATS = [
    ("wav", "pcm_s16le", 16_000, 0.001),
    ("wav", "pcm_s24le", 44_100, 0.001),
    ("wav", "pcm_mulaw", 8000, 0.03),
    ("flac", "flac", 44_100, 0.001),
    ("aiff", "pcm_s16be", 22_050, 0.001),
    ("caf", "pcm_s16le", 22_050, 0.001),
    ("au", "pcm_s16be", 22_050, 0.001),
    ("mp3", "libmp3lame", 44_100, 0.1),
    ("ipod", "aac", 44_100, 0.1),
    ("webm", "libopus", 48_000, 0.1),
    ("ogg", "libopus", 48_000, 0.1),
]


def heard(data):
    return sound.decode(data, RATE, math.ceil(sound.probe(data).seconds * RATE))


@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize(("container", "codec", "rate", "error"), FORMATS)
def test_a_file_is_mixed_and_resampled_to_the_wave_that_was_recorded(container, codec, rate, error, channels):
    """The two channels differ by another tune, which only their mean is free of."""
    wave, other = melody(rate=rate), melody(rate=rate, seed=1) / 2
    samples = heard(
        recording([wave + other, wave - other] if channels == 2 else wave, rate, container, codec)
    )
    expected = melody()
    assert 0 <= len(samples) - len(expected) < 0.03 * RATE  # AAC fills its last block
    assert np.linalg.norm(samples[: len(expected)] - expected) < error * np.linalg.norm(expected)


def test_six_channels_are_mixed_and_a_change_of_rate_is_followed():
    assert np.allclose(heard(recording([melody()] * 6)), melody(), atol=1e-6)
    halves = (recording(melody(1, rate), rate, "adts", "aac") for rate in (44_100, 22_050))
    assert len(heard(b"".join(halves))) == pytest.approx(2 * RATE, rel=0.1)


def test_a_file_that_was_cut_off_is_read_as_far_as_it_goes():
    samples = heard(recording(melody())[:40_000])
    assert len(samples) > 9000
    assert np.array_equal(samples, melody()[: len(samples)])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"<!doctype html><p>Not found", "is an HTML page"),
        (encoded(noise(0)), "is an image"),
        (b"#EXTM3U\n#EXTINF:1,\nother.mp3\n", "is a playlist"),
        (film(moving(3)), "has no sound"),
        (recording(melody())[:30], "is a damaged sound file"),
        (recording(np.full(999, np.nan)), "not numbers"),
        (Samples(np.zeros(3601 * 10, np.float32), 10).as_wav(), "longer than the limit of 3600 s"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_usable_sound_is_named(data, message):
    with pytest.raises(MediaError, match=message):
        heard(data)


@pytest.mark.parametrize(
    "form",
    [
        lambda wave: wave.astype(np.float64),
        lambda wave: wave.tolist(),
        lambda wave: torch.tensor(wave, requires_grad=True),
        lambda wave: np.stack([wave * 2, wave * 0]),
        lambda wave: np.stack([wave * 2, wave * 0], 1),
        lambda wave: np.round(wave * 2**15).astype(np.int16),
        lambda wave: np.round((wave + 1) * 2**15).astype(np.uint16),
    ],
)
def test_samples_in_any_usual_form_are_the_same_sound(form):
    assert np.allclose(heard(Samples(form(melody()), RATE).as_wav()), melody(), atol=2**-15)


@pytest.mark.parametrize(
    "values", [[], np.zeros((20, 30)), np.zeros((2, 2, 2)), "ab", [[1.0], [1.0, 2.0]], np.arange(9), {}]
)
def test_what_is_no_array_of_samples_is_refused(values):
    with pytest.raises(MediaError, match=r"must be floats|is not an array"):
        Samples(values, RATE).as_wav()


@pytest.fixture(scope="module")
def files():
    return [recording([melody(0.2, rate)] * 2, rate, *kind) for *kind, rate, _ in FORMATS]


@settings(max_examples=CASES)
@given(data=st.data())
def test_a_damaged_file_gives_finite_samples_or_a_refusal(files, data):
    file = data.draw(damaged(files[data.draw(st.integers(0, len(files) - 1))]))
    with suppress(MediaError):
        assert 0 < sound.probe(file).seconds <= 3600
        assert np.isfinite(sound.decode(file, RATE, RATE)).all()
