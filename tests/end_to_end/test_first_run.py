"""The errors that a new user meets, and the advice that they give."""

import json
import os
import socket
import struct
import subprocess
import sys
from http.server import BaseHTTPRequestHandler

import psutil
import pytest

from foveal.cli import read_arguments
from foveal.errors import StartError
from foveal.server.config import ServerConfig
from foveal.server.server import bind, listening
from foveal_engine.worker.sizing import MIB, choose_sizes
from foveal_shared.config import EngineConfig
from tests.support.checkpoints import save_text_model
from tests.support.hub import hub_at, publish
from tests.support.pictures import user
from tests.support.servers import FOVEAL, refusal


@pytest.mark.parametrize("command", [[], ["serve"], ["chat"], ["bench"], ["drill"], ["run-batch"]])
def test_help_imports_no_slow_library(command):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", FOVEAL, *command, "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert (done.returncode, done.stdout.startswith("usage: foveal"), "argparse" in imported) == (
        0,
        True,
        True,
    )
    assert not imported & {
        "asyncio",
        "httpx",
        "huggingface_hub",
        "matplotlib",
        "numpy",
        "PIL",
        "torch",
        "zmq",
    }


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("serve --prot 80", "no flag --prot; did you mean --port?"),
        ("serve a/b --max_model_len=9", "no flag --max_model_len; did you mean --max-model-len?"),
        ("serve -port 80", "did you mean --port?"),
        ("serve --max-model 9", "did you mean --max-model-len?"),
        ("serve a/b --mm-processor-cache-gb 4", "use --encoder-cache-mb"),
        ("serve --model a/b", "as in `foveal serve MODEL`"),
        ("serve --xyzzy", "no flag --xyzzy\n`foveal serve --help` lists"),
        ("run-batch --input a", "did you mean --input-file?"),
        ("sevre", "no command 'sevre'; did you mean serve?"),
        ("", "chat "),
    ],
)
def test_a_mistyped_word_gets_the_likely_one(capsys, line, advice):
    with pytest.raises(SystemExit, match="2"):
        read_arguments(line.split())
    assert advice in capsys.readouterr().err


def test_flags_and_words_come_in_any_order():
    assert read_arguments(["chat", "a.jpg", "--max-tokens=3", "-5 or not?"]).words == ["a.jpg", "-5 or not?"]
    assert read_arguments(["chat", "--", "--what"]).words == ["--what"]
    assert read_arguments(["serve", "--api-key", "a", "b", "--port", "1", "model"]).model == "model"
    assert read_arguments(["run-batch", "-iin", "-o", "out"]).input_file[0].name == "in"


def test_a_port_that_is_taken_is_reported_before_anything_loads():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use; stop the program" in refusal("serve", "--port", taken.getsockname()[1])


async def test_a_port_that_is_taken_while_the_model_loads_is_reported_too(server):
    with bind("127.0.0.1", 0) as first, bind(*first.getsockname()) as second:
        first.listen()
        with pytest.raises(StartError, match="give another --port"):
            async with listening(server.pipeline, ServerConfig(served_model_name=("model",)), second):
                pass


async def test_counting_a_chat_on_whisper_names_the_route_to_use(whisper):
    assert "use /v1/audio/transcriptions" in (await whisper.post([user("a")], "/tokenize")).text


@pytest.mark.parametrize(
    ("status", "code", "advice"),
    [
        (401, "RepoNotFound", "no such model; check the spelling, and if it is private, run `hf auth login`"),
        (403, "GatedRepo", "behind a gate; accept its terms at {hub}/owner/model, then run `hf auth login`"),
        (404, "EntryNotFound", "no config.json for it"),
        (403, "", "answered '403 Forbidden"),
    ],
)
def test_the_hub_s_refusals_say_what_to_do(site, tmp_path, monkeypatch, status, code, advice):
    def head(handler):
        handler.answer(b"", status, {"x-error-code": code, "content-length": 0})

    monkeypatch.setattr(BaseHTTPRequestHandler, "do_HEAD", head, raising=False)
    site.url("/api/models/owner/model?expand=siblings&expand=gguf", b'{"id": "owner/model", "siblings": []}')
    said = refusal("serve", "owner/model", "--port", 0, env=hub_at(site.url(""), tmp_path))
    assert advice.format(hub=site.url("")) in said


@pytest.mark.long  # the hub's client tries for 23 s
def test_no_network_says_what_to_do(tmp_path):
    with bind("127.0.0.1", 0) as closed:
        env = hub_at(f"http://127.0.0.1:{closed.getsockname()[1]}", tmp_path)
        said = refusal("serve", "owner/model", "--port", 0, env=env)
    assert "Connection refused'; check the network and HTTPS_PROXY, set HF_ENDPOINT" in said
    assert said.count("Retry 1/") <= 1


@pytest.mark.parametrize(
    ("model", "advice"),
    [
        ("owner/modle", "unset HF_HUB_OFFLINE to download it. Did you mean owner/model?"),
        ("./models/mine", "no hub name either; check the path"),
        ("mine.safetensors", "but no GGUF file; give the folder"),
        ("mine.gguf", "there is no file mine.gguf; for one on the hub, write OWNER/MODEL:Q4_K_M"),
        ("owner/model:Q4_K_M", "unset HF_HUB_OFFLINE to download it"),
    ],
)
def test_a_model_that_is_not_there_says_what_to_do(site, tmp_path, model, advice):
    (tmp_path / "hub/models--owner--model").mkdir(parents=True)
    (tmp_path / "mine.safetensors").touch()
    env = hub_at(site.url(""), tmp_path, HF_HUB_OFFLINE="1")
    assert advice in refusal("serve", model, "--port", 0, env=env, cwd=tmp_path)


def test_weights_that_cannot_fit_are_refused_before_they_load(tmp_path):
    mebibytes = (psutil.virtual_memory().total + psutil.swap_memory().total) // MIB + 1
    size = mebibytes * MIB  # in a file with a hole, which takes no disk
    header = json.dumps({"huge": {"dtype": "BF16", "shape": [size // 2], "data_offsets": [0, size]}}).encode()
    with (save_text_model(tmp_path) / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.truncate(8 + len(header) + size)
    try:
        said = refusal("serve", tmp_path, "--port", 0, "--device", "cpu")
    finally:
        os.remove(file.name)
    assert f"the weights need at least {mebibytes:,} MiB, but only " in said
    assert "take a smaller model" in said


@pytest.mark.parametrize(("free", "length"), [(0, None), (4 * MIB, None), (50 * MIB, 1024)])
def test_too_little_memory_for_the_cache_is_not_blamed_on_a_flag_that_cannot_help(free, length):
    with pytest.raises(ValueError, match=f"leaves {free // MIB} MiB free, too little for the KV cache"):
        choose_sizes(EngineConfig(model="", max_model_len=length), "cpu", free, MIB, 4096)


@pytest.mark.parametrize(
    ("module", "extra", "line"),
    [
        ("redis", "redis", "serve MODEL --port 0 --store unix://SOCKET"),
        ("grpc", "grpc", "serve MODEL --port 0 --backend vllm://PLACE"),
        ("matplotlib", "plots", "bench PLACE --plot a.png"),
    ],
)
def test_a_missing_extra_is_named(tiny_vision, tmp_path, module, extra, line):
    (tmp_path / f"{module}.py").write_text(
        f"raise ModuleNotFoundError('No module named {module}', name='{module}')"
    )
    with bind("127.0.0.1", 0) as closed:
        values = {
            "MODEL": tiny_vision,
            "SOCKET": tmp_path / "redis",
            "PLACE": f"127.0.0.1:{closed.getsockname()[1]}",
        }
        for name, value in values.items():
            line = line.replace(name, str(value))
        said = refusal(*line.split(), env=os.environ | {"PYTHONPATH": str(tmp_path)}, cwd=tmp_path)
    assert f"pip install 'foveal[{extra}]'" in said


def test_shards_of_any_name_are_downloaded_and_other_weights_are_not(site, tmp_path, monkeypatch):
    folder = save_text_model(tmp_path / "model", shard_size="40KB")
    index = folder / "model.safetensors.index.json"
    index.write_text(index.read_text().replace('"model-0', '"part-0'))
    shards = {
        shard.rename(shard.with_name(shard.name.replace("model-", "part-"))).name
        for shard in folder.glob("model-0*")
    }
    (folder / "consolidated.safetensors").write_bytes(b"the same weights for another library")
    files = {file.name: file.read_bytes() for file in folder.iterdir()}

    publish(site, monkeypatch, files)
    code = "import os, foveal.models.download as d; print(*os.listdir(d.find_model('owner/model')))"
    found = subprocess.check_output(
        [sys.executable, "-c", code], env=hub_at(site.url(""), tmp_path), text=True
    )
    assert len(shards) > 1
    assert {name for name in found.split() if name.endswith(".safetensors")} == shards
