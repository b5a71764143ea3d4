"""`foveal chat`, as a user runs it."""

import asyncio
import os
import pty
import re
import select
import signal
import subprocess

import pytest

from foveal.errors import ChatError
from foveal.server.server import bind
from foveal.tools.chat.files import split_arguments
from tests.support.checkpoints import TILE
from tests.support.clips import film, moving
from tests.support.documents import book, drawn
from tests.support.payloads import fronting
from tests.support.pictures import noise, turn, user
from tests.support.servers import FOVEAL, INTERRUPTIBLE_FOVEAL, serving

PICTURE = noise(8001)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    PICTURE.save(tmp_path / "my photo.png")
    (tmp_path / "clip.mp4").write_bytes(film(moving(3)))
    (tmp_path / "notes.png").write_bytes(b"%PDF-1.4")
    monkeypatch.chdir(tmp_path)
    return tmp_path


async def chat(*words, typed="", **options):
    command = [FOVEAL, "chat", "--frequency-penalty", "0", *map(str, words)]  # as the oracle answers
    done = await asyncio.to_thread(
        subprocess.run, command, input=typed.encode(), capture_output=True, **options
    )
    assert b"Traceback" not in done.stderr
    return done.returncode, done.stdout.decode(), done.stderr.decode()


def port_of(server):
    return server.http.base_url.port


def shown(text):
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text.lstrip()) + "\n"


async def test_a_running_server_is_found_and_a_conversation_reuses_its_picture(server, oracle, folder):
    flags = ["--port", port_of(server), "--max-tokens", 6]
    first = oracle.chat([user(PICTURE, "What is this?")], 6).text
    status, out, err = await chat("my photo.png", "What is this?", *flags)
    assert (status, out) == (0, shown(first))
    assert re.fullmatch(
        r"\[first token after [\d.]+ s; 0 of \d+ prompt tokens reused; (\d+) of \1 image .*\]\n", err
    )

    second = oracle.chat(
        [user(PICTURE, "What is this?"), turn("assistant", first.lstrip()), user("Why?")], 6
    ).text
    alone = oracle.chat([user("Why?")], 6).text
    _, out, err = await chat(*flags, typed="/add my photo.png\nWhat is this?\n\nWhy?\n/clear\nWhy?\n")
    assert out == shown(first) + shown(second) + shown(alone)
    assert len(re.findall(r"; 0 of \d+ image tokens encoded", err)) == 2


async def test_without_a_server_the_model_is_loaded_and_whatever_has_the_port_is_told_nothing(
    tiny_vision, oracle, folder, site
):
    flags = ["--port", site.server_port, "--model", tiny_vision, "--dtype", "float32", "--api-key", "secret"]
    seen = []
    site.url("/health", lambda handler: (seen.append(str(handler.headers)), handler.answer(b"{}")))
    status, out, err = await chat(
        "my photo.png", *flags, "--max-tokens", 6, "--max-pixels", 1, "What", "is this?"
    )
    expected = oracle.chat([user(PICTURE, "What is this?")], 6, size={"longest_edge": TILE})
    assert (status, out) == (0, shown(expected.text))
    assert f" of {len(expected.prompt)} prompt tokens" in err
    assert (list(site.hits), "secret" in seen[0]) == (["/health"], False)


async def test_errors_name_the_file_the_key_or_the_server(tiny_vision, folder):
    async def refusal(*words, **options):
        status, out, err = await chat(*words, **options)
        assert (status, out) == (1, "")
        return err

    async with serving(tiny_vision, api_key=["key"], max_model_len=200) as server:
        here, keyed = ["--url", f"{server.url}/v1"], os.environ | {"FOVEAL_API_KEY": "key other"}
        assert "needs an API key; give --api-key" in await refusal("hello", "--port", port_of(server))
        assert "'notes.png' is a damaged PDF" in await refusal(
            "clip.mp4", "notes.png", "What?", *here, env=keyed
        )
        assert "no question" in await refusal("clip.mp4", *here, env=keyed)
        assert "not UTF-8" in await refusal("caf\udce9", *here, env=keyed)
        status, _, err = await chat("clip.mp4", "What?", *here, env=keyed)  # the default length gives way
        assert (status, "video tokens encoded" in err) == (0, True)
    with bind("127.0.0.1", 0) as closed:
        assert "leave out --url" in await refusal("hello", "--url", f"127.0.0.1:{closed.getsockname()[1]}")


@pytest.mark.parametrize(
    ("words", "names", "question"),
    [
        (["my photo.png", "clip.mp4", "What", "differs?"], ["my photo.png", "clip.mp4"], "What differs?"),
        (["What is this?", "my photo.png"], ["my photo.png"], "What is this?"),
        (["clip.mp4", "Is it like other.jpg"], ["clip.mp4"], "Is it like other.jpg"),
        (["https://example.com/a.mp4?b=1"], ["https://example.com/a.mp4?b=1"], ""),
        (["compare", "clip.mp4", "with", "my photo.png"], ["clip.mp4", "my photo.png"], "compare with"),
        (["clip.mp4", "yes", "and/or", "no?"], ["clip.mp4"], "yes and/or no?"),
        (["x" * 5000], [], "x" * 5000),
    ],
)
def test_files_are_told_from_the_question(folder, words, names, question):
    attachments, asked = split_arguments(words)
    assert ([file.name for file in attachments], asked) == (names, question)


@pytest.mark.parametrize("name", ["phto.JPG", "my phto.heic", "./", "photos/holiday", "doc.pdf"])
def test_a_mistyped_file_is_never_taken_for_the_question(folder, name):
    with pytest.raises(ChatError, match=re.escape(f"cannot read {name!r}")):
        split_arguments([name, "What is this?"])


async def test_at_a_terminal_a_mistake_or_ctrl_c_costs_one_line_and_the_model_cannot_steer_it(
    tiny_vision, oracle, folder
):
    tokens = oracle.tokenizer.encode("a\x1b]0;b\x07\u2028c and more", add_special_tokens=False)
    workers = {"answer": lambda request: tokens, "hold_at": len(tokens) - 1}
    ours, theirs = pty.openpty()

    def typing(line, awaited):
        os.write(ours, line)
        seen = b""
        while not re.search(awaited, seen, re.DOTALL):
            assert select.select([ours], [], [], 60)[0], seen
            seen += os.read(ours, 4096)
        return seen

    async with fronting(tiny_vision, "vllm", workers=workers) as (server, worker):
        command = [*INTERRUPTIBLE_FOVEAL, "chat", "notes.png", "my photo.png", "--url", server.url]
        process = await asyncio.create_subprocess_exec(*command, stdin=theirs, stdout=theirs, stderr=theirs)
        try:
            await asyncio.to_thread(typing, b"", b"> $")
            await asyncio.to_thread(typing, b"What?\n", b"'notes.png' is a damaged PDF.*> $")
            assert "a]0;b\u2028c".encode() in await asyncio.to_thread(typing, b"What?\n", b"c and")
            process.send_signal(signal.SIGINT)
            await asyncio.to_thread(typing, b"", rb"\[stopped\].*> $")
            os.write(ours, b"/exit\n")
            assert await process.wait() == 0
        finally:
            if process.returncode is None:
                process.kill()
            os.close(ours), os.close(theirs)
    assert len(worker.requests[0].mm_inputs.mm_hashes) == 1


async def test_a_pdf_s_chosen_pages_and_a_text_are_asked_about(server, oracle, folder):
    (folder / "paper.pdf").write_bytes(paper := book("one", "two", "three"))
    (folder / "notes").write_text("a fox")
    flags = (
        "--pages",
        "2",
        "--mm-processor-kwargs",
        '{"dpi": 72}',
        "--max-tokens",
        8,
        "--port",
        port_of(server),
    )
    _, out, _ = await chat("paper.pdf", "notes", "What?", *flags)
    assert out in map(shown, oracle.chat([user(drawn(paper, 1), "a fox\nWhat?")], 8).texts)
    assert "--pages names page 4" in (await chat("paper.pdf", "What?", *flags, "--pages", 4))[2]
    assert split_arguments(["What", "is", "Node.js"]) == ([], "What is Node.js")
