"""Video files as people save them. The oracle is a plain decoding of the whole file."""

import io
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from foveal.media.item import MediaError
from foveal.media.workers import video
from foveal.media.workers.jobs import Probe
from foveal.media.workers.main import clip_reader, run
from tests.support.clips import every_frame, film, moving
from tests.support.pictures import encoded, noise

FRAMES = moving(60)
FILES = {
    "mp4": {},
    "mp4, open groups": {"x264-params": "open-gop=1:b-adapt=0:bframes=3"},
    "mp4, one keyframe": {"g": "999"},
    "mp4, fragmented": {"muxer": {"movflags": "frag_keyframe+empty_moov"}},
    "mp4, 29.97 a second": {"rate": Fraction(30000, 1001)},
    "mov, hevc": {"container": "mov", "codec": "libx265"},
    "mov, hevc in layers": {"codec": "libx265", "x265-params": "log-level=none:temporal-layers=3:keyint=12"},
    "mov, prores": {"container": "mov", "codec": "prores"},
    "3gp": {"container": "3gp", "codec": "mpeg4"},
    "mkv": {"container": "matroska", "rate": 30},
    "webm, vp8": {"container": "webm", "codec": "libvpx"},
    "webm, as a browser records it": {"container": "webm", "codec": "libvpx-vp9", "muxer": {"live": "1"}},
    "avi, h264": {"container": "avi"},
    "avi, divx": {"container": "avi", "codec": "mpeg4", "bf": "2"},
    "avi, mjpeg": {"container": "avi", "codec": "mjpeg"},
    "flv": {"container": "flv"},
    "wmv": {"container": "asf", "codec": "wmv2"},
    "mpeg-ts": {"container": "mpegts"},
    "mpeg": {"container": "mpeg", "codec": "mpeg2video", "rate": 25, "bf": "2"},
    "bare h264": {"container": "h264", "rate": 25},
}


def probe(data):
    return next(run(Probe("video"), data))


def decode(data, numbers):
    return list(clip_reader(data).decode(data, numbers))


def assert_frames_are_those_of_a_whole_decoding(data):
    expected = every_frame(data)
    assert probe(data).frames == len(expected)
    last = len(expected) - 1
    for numbers in ([0], [last], range(0, last, 7), range(10, last, 13), range(last + 1)):
        assert np.array_equal(decode(data, numbers), [expected[number] for number in numbers]), numbers


@pytest.mark.parametrize("name", FILES)
def test_any_frame_of_any_container_is_the_one_that_a_whole_decoding_gives(name):
    data = film(FRAMES, **FILES[name])
    assert_frames_are_those_of_a_whole_decoding(data)
    assert probe(data).frames == len(FRAMES)
    assert probe(data).rate == pytest.approx(float(FILES[name].get("rate", 10)))


def test_av1_is_read():
    """Pillow encodes it. PyAV's encoder, run as root, takes real-time priority and can stall the machine."""
    first, *rest = map(Image.fromarray, FRAMES)
    sequence = encoded(first, "AVIF", save_all=True, append_images=rest, duration=100, codec="aom")
    file = io.BytesIO()
    with av.open(io.BytesIO(sequence)) as source, av.open(file, "w", format="mp4") as output:
        track = max(source.streams.video, key=lambda stream: stream.frames)
        stream = output.add_stream_from_template(track, opaque=True)
        for packet in filter(lambda packet: packet.size, source.demux(track)):
            packet.stream = stream
            output.mux(packet)
    assert probe(file.getvalue()).frames == len(FRAMES)
    assert_frames_are_those_of_a_whole_decoding(file.getvalue())


def test_a_trimmed_mp4_has_only_the_frames_that_it_shows():
    data = film(FRAMES, stamps=range(-17, 43))  # an edit list hides what comes before zero
    with av.open(io.BytesIO(data)) as container:
        assert container.streams.video[0].frames == 60
    assert probe(data).frames == 43
    assert_frames_are_those_of_a_whole_decoding(data)


def test_a_recording_that_starts_between_keyframes_or_is_cut_off_has_the_frames_that_play():
    stream = film(FRAMES, "mpegts", bf="0")
    assert_frames_are_those_of_a_whole_decoding(stream[len(stream) // 188 // 3 * 188 :])
    whole = film(FRAMES, "matroska", bf="0")
    cut = whole[: len(whole) * 2 // 3]
    count = probe(cut).frames
    assert 10 < count < 60
    assert np.array_equal(decode(cut, [count - 1])[0], every_frame(whole)[count - 1])


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_a_rotation_tag_gives_upright_frames(degrees, mirrored):
    data = film(FRAMES[:3], prepare=lambda stream: stream.set_display_rotation(degrees, hflip=mirrored))
    expected = np.rot90(every_frame(data)[2], degrees // 90)  # both turn against the clock
    assert np.array_equal(decode(data, [2])[0], expected[:, ::-1] if mirrored else expected)


def test_an_uneven_rate_is_read_by_the_clock():
    data = film(FRAMES[:4], stamps=[0, 1, 50, 59], bf="0")  # a screen that stays still for five seconds
    clip, stored = probe(data), every_frame(data)
    assert clip.frames / clip.rate == pytest.approx(6)
    instants = [int(second * clip.rate) for second in (0, 1, 4.9, 5, 5.9)]
    assert np.array_equal(decode(data, instants), [stored[number] for number in (0, 1, 1, 2, 3)])


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "AVIF"])
def test_an_animated_image_is_a_clip(kind):
    first, *rest = (Image.new("RGB", (16, 16), (level, level, level)) for level in (0, 80, 160, 240))
    data = encoded(first, kind, save_all=True, append_images=rest, duration=500)
    assert (probe(data).frames, probe(data).rate) == (4, 2)
    assert [frame[8, 8, 0] for frame in decode(data, [1, 3])] == pytest.approx([80, 240], abs=3)


def test_a_still_image_is_a_clip_of_one_frame():
    assert probe(encoded(noise(0))).frames == 1
    assert np.array_equal(decode(encoded(noise(0)), [0])[0], noise(0))


def test_a_transparent_video_is_laid_over_white():
    clear = [np.zeros((16, 16, 4), np.uint8)]
    data = film(clear, "mov", "png", prepare=lambda stream: setattr(stream, "pix_fmt", "rgba"))
    assert decode(data, [0])[0].min() == 255


@pytest.mark.parametrize(("transfer", "white"), [(16, 148), (18, 191)], ids=["PQ", "HLG"])
def test_an_hdr_video_is_not_washed_out(transfer, white):
    """`white` is the level of paper white on that curve. Read as it stands, it is a grey."""

    def tag(stream):
        stream.pix_fmt, stream.color_trc, stream.color_primaries = "yuv420p10le", transfer, 9

    picture = np.full((32, 64, 3), white, np.uint8)
    picture[:, 32:] = 0
    frame = decode(film([picture] * 5, "mov", "libx265", prepare=tag), [0])[0]
    assert frame[16, 8].min() > white + 15
    assert frame[16, 56].max() < 10


def test_only_the_frames_that_are_needed_are_decoded(monkeypatch):
    fed, feed = [], video._Player._feed
    monkeypatch.setattr(video._Player, "_feed", lambda *arguments: fed.append(1) or feed(*arguments))
    decode(film(moving(600)), [5, 300, 590])
    assert len(fed) <= 3 * 12


def sound_only():
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as output:
        stream = output.add_stream("aac", rate=8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 1024), np.float32), "fltp", "mono")
        frame.sample_rate = 8000
        output.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b"<!doctype html><html>", "is an HTML page"),
        (b"\x01\x02\x03" * 99, "is not a video"),
        (film(FRAMES)[:2000], "is a damaged or unfinished video"),
        (sound_only(), "has no video stream"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_a_video_is_named(data, cause):
    with pytest.raises(MediaError, match=cause):
        probe(data)


def test_a_playlist_opens_nothing(site, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "clip.mp4").write_bytes(film(FRAMES))
    url = site.url("/clip.ts", film(FRAMES, "mpegts"))
    hls = f"#EXTM3U\n#EXT-X-TARGETDURATION:6\n#EXTINF:6,\n{url}\n#EXT-X-ENDLIST\n"
    for playlist in (hls, "ffconcat version 1.0\nfile clip.mp4\n"):
        with pytest.raises(MediaError, match="is a playlist"):
            probe(playlist.encode())
    assert not site.hits


@pytest.mark.parametrize("name", ["mp4", "mkv", "mpeg-ts", "avi, divx", "webm, vp8", "flv"])
def test_damaged_bytes_give_frames_or_a_refusal(name):
    whole, random, served = film(FRAMES, **FILES[name]), np.random.default_rng(0), 0
    for _ in range(40):
        data = np.frombuffer(whole, np.uint8).copy()
        data[random.integers(0, len(data), 8)] = random.integers(0, 256, 8)
        try:
            count = probe(data.tobytes()).frames
            served += len(decode(data.tobytes(), [0, count // 2, count - 1])) == 3
        except MediaError:
            continue
    assert served > 10
