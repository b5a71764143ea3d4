"""`foveal watch`, as a user runs it."""

import asyncio
import re
import signal
import subprocess
import threading

import pytest
from PIL import Image

from foveal.errors import ChatError
from foveal.tools.watch.source import frames_of
from tests.support.cameras import marked, noisy, scene
from tests.support.clips import every_frame, film, moving
from tests.support.pictures import encoded, user
from tests.support.servers import FOVEAL, INTERRUPTIBLE_FOVEAL, serving

STILL = scene(20)
MOVED = marked(STILL, 30, 30, 20, 20, 80)
CLIP = film(
    [noisy(picture, seed) for seed, picture in enumerate([STILL] * 8 + [MOVED] * 6)], rate=2, crf="23"
)
FLAGS = "--frequency-penalty", "0", "--max-tokens", "6", "--max-pixels", "1024"


async def watch(*words):
    command = [FOVEAL, "watch", *map(str, words), *FLAGS]
    done = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True, timeout=120)
    assert "Traceback" not in done.stderr
    return done


def answer(oracle, *numbers):
    frames = every_frame(CLIP)
    files = (encoded(Image.fromarray(frames[number]), "JPEG", quality=90) for number in numbers)
    text = oracle.chat([user(*files, "What?")], 6, size={"longest_edge": 32}).text.removesuffix("\ufffd")
    return " ".join(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text).split())


def lines_of(done):
    assert done.returncode == 0, done.stderr
    return [(line[1:8], line[10:].removesuffix("\ufffd")) for line in done.stdout.splitlines()]


@pytest.fixture
def clip(tmp_path):
    (file := tmp_path / "front door: 1.mp4").write_bytes(CLIP)
    return file


async def test_a_file_is_asked_about_when_it_changes_or_at_an_interval(server, oracle, clip, site):
    first, second = answer(oracle, 0), answer(oracle, 8)
    for source in clip, site.url("/clip", film(every_frame(CLIP), "matroska", "ffv1", rate=2)):
        done = await watch(source, "What?", "--url", server.url)
        assert [time for time, _ in lines_of(done)] == ["0:00:00", "0:00:04"]
    done = await watch(clip, "What?", "--every", 2, "--url", server.url)
    assert lines_of(done) == [
        ("0:00:00", first),
        ("0:00:02", first),
        ("0:00:04", second),
        ("0:00:06", second),
    ]
    done = await watch(clip, "What?", "--on-change", "--max-frames", 2, "--url", server.url)
    assert lines_of(done) == [("0:00:00", first), ("0:00:04", answer(oracle, 0, 8))]


def camera(moves, ends):
    """A camera's page of JPEG frames, which shows a change once `moves` is set."""

    def page(handler):
        handler.answer(b"", headers={"content-type": "multipart/x-mixed-replace;boundary=frame"})
        seed = 0
        while not (ends.wait(0.02) or handler.server.closing.is_set()):
            file = encoded(
                Image.fromarray(noisy(MOVED if moves.is_set() else STILL, seed := seed + 1)), "JPEG"
            )
            head = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % len(file)
            handler.wfile.write(head + file + b"\r\n")

    return page


@pytest.mark.parametrize("status", [1, 130])
async def test_a_live_stream_is_watched_with_a_key_until_it_breaks_off_or_ctrl_c(tiny_vision, site, status):
    moves, ends = threading.Event(), threading.Event()
    async with serving(tiny_vision, api_key=("sésame",)) as server:
        words = site.url("/camera", camera(moves, ends)), "What?", "--url", server.url, "--api-key", "sésame"
        process = await asyncio.create_subprocess_exec(
            *INTERRUPTIBLE_FOVEAL, "watch", *words, "--fps", "20", *FLAGS, stdout=-1, stderr=-1
        )
        lines = [await process.stdout.readline()]
        moves.set()
        lines.append(await process.stdout.readline())
        process.send_signal(signal.SIGINT) if status == 130 else ends.set()
        rest, errors = await process.communicate()
        assert (rest, process.returncode) == (b"", status)
        assert re.fullmatch(rb"foveal: cannot read 'http.*\n" if status == 1 else b"", errors)
        assert all(re.match(rb"\[\d\d:\d\d:\d\d\] ", line) for line in lines)
        await server.audit()


def test_frames_come_at_the_rate_asked_for_and_none_twice(tmp_path):
    (file := tmp_path / "clip.mp4").write_bytes(film(moving(25), rate=10))
    frames = [frame.tobytes() for frame in every_frame(file.read_bytes())]
    for fps, numbers in (0.5, [0, 20]), (4, [0, 2, 5, 7, 10, 12, 15, 17, 20, 22]), (50, list(range(25))):
        assert [frames.index(frame.pixels.tobytes()) for frame in frames_of(str(file), fps)] == numbers


def test_a_source_that_cannot_be_read_is_named_without_its_password(tmp_path, site):
    (tmp_path / "notes.mp4").write_bytes(b"%PDF-1.4")
    for source, cause in [
        (tmp_path / "missing.mp4", "missing.mp4': No such file"),
        (tmp_path, "Is a directory"),
        (tmp_path / "notes.mp4", "notes.mp4' is a PDF"),
        (987, "'/dev/video987': No such file"),
        (site.url("/none").replace("//", "//me:secret@"), "/none': .*404"),
    ]:
        with pytest.raises(ChatError, match=cause) as refusal:
            next(frames_of(str(source), 1))
        assert "secret" not in str(refusal.value)


async def test_an_option_that_the_server_refuses_ends_the_command(server, clip):
    done = await watch(clip, "What?", "--url", server.url, "--mm-processor-kwargs", '{"noise_tolerance": -1}')
    assert (done.returncode, done.stderr.partition(" must be")[0]) == (
        1,
        "foveal: mm_processor_kwargs.noise_tolerance",
    )
