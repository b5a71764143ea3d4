"""The `foveal` command, as a user runs it."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path
from site import getsitepackages

import httpx
import pytest
from PIL import Image

from foveal.cli.bench import USUAL_WORKLOADS
from foveal.server.server import bind
from foveal_engine.kernels.native import load_kernel
from tests.support.checkpoints import ROWS, SMOLVLM2, save_text_model
from tests.support.clips import film, moving, video
from tests.support.pictures import image, noise, shape, user
from tests.support.servers import FOVEAL, details, foveal_serve, refusal

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("height", "rows", "tokens"), [(256, 320, 344), pytest.param(768, 832, 874, marks=pytest.mark.long)]
)
def test_the_default_model_answers_rightly_and_looks_once(tmp_path, height, rows, tokens):
    # Faint noise makes all the tiles differ. Equal tiles would be encoded once.
    picture = Image.blend(shape("red", size=(1024, height)), noise(0, 1024, height), 0.03)
    changed = picture.copy()
    changed.paste("blue", (964, height - 60, 1024, height))
    with foveal_serve(tmp_path) as server, server.client() as client:

        def ask(picture, text="Describe this image.", tokens=1):
            messages = [user(picture, text)]
            return client.chat.completions.create(
                model=SMOLVLM2, messages=messages, temperature=0, max_tokens=tokens
            )

        first = ask(picture)
        assert first.usage.prompt_tokens == tokens
        assert (details(first).multimodal_tokens, details(first).encoded_tokens) == ({"image": rows}, rows)
        assert details(ask(picture)).encoded_tokens == 0
        assert 0 < details(ask(changed)).encoded_tokens <= 2 * 64
        assert "red" in ask(picture, "What colour is the circle?", 12).choices[0].message.content.lower()
        assert "tuned path" in server.log.read_text()
    assert server.process.returncode == 0


def run(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300, **options)


def succeed(*command, **options):
    done = run(*command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.long)])
def test_an_installed_foveal_serves_outside_the_checkout(tmp_path, tiny_vision, oracle, source):
    project, home = tmp_path / "project", tmp_path / "venv"
    shutil.copytree(ROOT, project, ignore=shutil.ignore_patterns(".*", "__pycache__", "dist"))
    if source == "wheel":
        succeed(sys.executable, "-m", "build", "--no-isolation", project)
        (package,) = (project / "dist").glob("*.whl")
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
        for command in (["init"], ["add", "."], [*identity, "commit", "-m", "all"]):
            succeed("git", *command, cwd=project)
        package = f"git+{project.as_uri()}"

    # The dependencies are borrowed by path. That does not follow the link to the checkout beside them.
    venv.create(home, symlinks=True)
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(getsitepackages()))
    flags = ["--no-deps", "--no-build-isolation", "--ignore-installed"]
    succeed(home / "bin/python", "-m", "pip", "install", *flags, package)
    shutil.rmtree(project)
    assert (packages / "foveal/py.typed").exists()

    messages, program = [user(noise(1), "describe")], home / "bin/foveal"
    flags = ["--served-model-name", "tiny", "--dtype", "float32", "--device", "cpu"]
    with foveal_serve(tmp_path, tiny_vision, *flags, program=program) as server, server.client() as client:
        reply = client.chat.completions.create(model="tiny", messages=messages, temperature=0, max_tokens=8)
        for name in ("", "playground/main.js", "playground/style.css", "openapi.json"):
            assert httpx.get(f"{server.url}/{name}").status_code == 200
        assert ("through the native kernel" in server.log.read_text()) == (load_kernel() is not None)
    assert reply.choices[0].message.content in oracle.chat(messages, 8).texts


def test_a_model_that_cannot_be_run_is_named(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mllama"}))
    assert "model type mllama cannot be served" in refusal("serve", tmp_path, "--port", 0)


def test_an_engine_that_cannot_start_ends_the_command_with_its_reason(tmp_path):
    (save_text_model(tmp_path) / "model.safetensors").write_bytes(b"not weights")
    assert "the engine cannot start: cannot read the weights" in refusal("serve", tmp_path, "--port", 0)


def test_a_flag_out_of_range_is_named():
    assert "--max-num-seqs: '0' is not an integer from 1" in refusal("serve", "--max-num-seqs", 0)


def test_options_that_are_wrong_stop_the_start(tiny_vision):
    flag = "--mm-processor-kwargs"
    assert f"{flag}: '{{fps: 2}}' is not JSON" in refusal("serve", flag, "{fps: 2}")
    assert "mm_processor_kwargs.fps must be" in refusal("serve", tiny_vision, "--port", 0, flag, '{"fps": 0}')


def test_the_flags_for_media_reach_the_server(tmp_path, tiny_vision, site):
    noise(0).save(tmp_path / "a.png")
    flags = ["--mm-processor-kwargs", '{"max_pixels": 1, "min_pixels": 1}', "--allowed-local-media-path", "."]
    flags += ["--media-io-kwargs", '{"video": {"num_frames": 2}}', "--allowed-media-domains", "127.0.0.1"]
    messages = [user(image((tmp_path / "a.png").as_uri()), video(site.url("/clip", film(moving(50)))))]
    with foveal_serve(tmp_path, tiny_vision, *flags) as server, server.client() as client:
        reply = client.chat.completions.create(model="", messages=messages, max_tokens=1)
    assert details(reply).multimodal_tokens == {"image": ROWS, "video": 2 * ROWS}
    assert "unknown option 'mm_processor_kwargs.min_pixels'" in server.log.read_text()


async def test_the_benchmark_measures_every_workload_and_the_limits(server):
    before = await server.stats()
    output = await asyncio.to_thread(succeed, FOVEAL, "bench", server.url, "--repeats", 1)
    rows = {
        line.split()[0]: list(map(float, line.split()[2:]))
        for line in output.splitlines()[-len(USUAL_WORKLOADS) :]
    }
    assert tuple(rows) == USUAL_WORKLOADS
    assert all(figure > 0 for name, figures in rows.items() for figure in figures[:4])
    assert [name for name, figures in rows.items() if len(figures) == 5] == [
        "cold",
        "moved",
        "screen",
        "decode_1",
    ]
    assert (await server.stats()).generated_tokens - before.generated_tokens > 128 + 16 * 96


def test_the_benchmark_names_a_server_that_is_not_there():
    with bind("127.0.0.1", 0) as closed:
        assert "cannot use the server at" in refusal("bench", f"127.0.0.1:{closed.getsockname()[1]}")


def test_an_empty_key_stops_the_start():
    assert "--api-key: a key cannot be empty" in refusal("serve", "--api-key", "")
    assert "FOVEAL_API_KEY is empty" in refusal("serve", env=os.environ | {"FOVEAL_API_KEY": ""})


@pytest.mark.parametrize(
    ("limits", "cause"), [('{"images": 1}', "has 'images'"), ('{"image": -1}', "a count")]
)
def test_a_wrong_limit_on_items_stops_the_start(tiny_vision, limits, cause):
    assert cause in refusal("serve", tiny_vision, "--port", 0, "--limit-mm-per-prompt", limits)
