"""What was encoded or named outlives the server, and serves no other checkpoint or tenant."""

import asyncio
import base64
import fcntl
import os
import shutil
import subprocess
import threading
from contextlib import closing

import numpy as np
import pytest
import safetensors.torch
import torch

from foveal import LLM, SamplingParams
from foveal.backends.local.model_files import ModelFiles
from foveal.errors import StartError
from foveal.models.download import find_model
from foveal_engine.kernels.device import Placement
from foveal_engine.store.naming import StoreKeys
from foveal_shared.keys import digest
from tests.support.checkpoints import ROWS, WHISPER
from tests.support.clips import video
from tests.support.oracle import Oracle, listed
from tests.support.pictures import encoded, image, noise, user
from tests.support.protocols import TRANSCRIPTIONS, reuse
from tests.support.servers import FOVEAL, agrees, details, foveal_serve, serving, tokens_of
from tests.support.sounds import recording
from tests.support.speech import spoken
from tests.support.stores import counted, flush

only_folder = pytest.mark.parametrize("place", ["folder"], indirect=True)
PICTURE, OTHER = noise(1), noise(2)


async def test_after_a_restart_nothing_is_encoded_and_uuids_still_name_their_media(
    tiny_vision, oracle, place, site
):
    frames, url = [noise(3), noise(4)], site.url("/a?secret", encoded(OTHER))
    cases = [
        ([user(image(PICTURE, uuid="a"))], [user(image(None, uuid="a"))], [user(PICTURE)], {}),
        ([user(image(url, uuid="b"))], [user(image(url, uuid="b"))], [user(OTHER)], {}),
        (
            [user(video(frames, uuid="a"))],
            [user(video(None, uuid="a"))],
            [user(video(frames))],
            listed(frames),
        ),
    ]
    answers = [oracle.chat(messages, 4, True, **theirs) for *_, messages, theirs in cases]
    settings = {"store": place.address, "allowed_media_domains": ["127.0.0.1"]}
    async with serving(tiny_vision, **settings) as server:
        for (first, *_), answer in zip(cases, answers, strict=True):
            assert (await agrees(server, first, answer)).encoded_tokens
    async with serving(tiny_vision, **settings) as server:
        assert (await agrees(server, [user(PICTURE)], answers[0])).encoded_tokens == 0
        for (_, again, *_), answer in zip(cases, answers, strict=True):
            assert (await agrees(server, again, answer)).encoded_tokens == 0
        assert (site.hits["/a?secret"], (await server.audit()).asked_units) == (1, 0)
        assert not any(b"secret" in entry for entry in place.entries().values())

        stranger = await server.post([user(image(None, uuid="a"))], cache_salt="another")
        assert stranger.json()["error"]["type"] == "media_cache_miss"
        assert details(await server.chat([user(PICTURE)], cache_salt="another")).encoded_tokens
        assert await counted(server, "store_faults") == 0


@only_folder
def test_the_command_and_the_python_class_share_a_store(tmp_path, tiny_vision, place):
    """The store's path is relative for one, and the model's path differs."""
    with foveal_serve(tmp_path, tiny_vision, "--dtype", "float32", "--store", place.path.name) as server:
        create = server.client().chat.completions.create
        first = create(model="", messages=[user(image(PICTURE, uuid="a"))], max_tokens=2, temperature=0)
    with LLM(shutil.copytree(tiny_vision, tmp_path / "moved"), dtype="float32", store=place.path) as llm:
        (second,) = llm.chat([user(image(None, uuid="a"))], SamplingParams(temperature=0, max_tokens=2))
    assert second.outputs[0].text == first.choices[0].message.content
    assert (bool(details(first).encoded_tokens), details(second).encoded_tokens) == (True, 0)


@only_folder
def test_an_object_s_uuid_outlives_the_process_but_yields_to_a_new_object(tiny_vision, place):
    def ask(llm, picture, name):
        prompt = {
            "prompt": "<image>",
            "multi_modal_data": {"image": picture},
            "multi_modal_uuids": {"image": name},
        }
        return llm.generate(prompt, SamplingParams(temperature=0, max_tokens=8))[0].outputs[0].token_ids

    with LLM(tiny_vision, store=place.path) as llm:
        first, _ = (ask(llm, np.asarray(PICTURE), name) for name in "ab")
    with LLM(tiny_vision, store=place.path) as llm:
        assert ask(llm, OTHER, "b") == ask(llm, None, "b") != first == ask(llm, None, "a")


def test_rows_of_the_earlier_int8_have_another_key_and_those_of_plain_weights_the_same():
    def key(quantization):
        return StoreKeys.of_model(
            [b"file"], Placement(torch.device("cpu"), torch.float32, quantization)
        ).model

    assert key(None) == digest(b"float32", b"", b"file")
    assert key("int8") == digest(b"float32", b"int8/64", b"file")


@only_folder
async def test_other_weights_at_the_same_path_another_dtype_and_int8_never_hit(tmp_path, tiny_vision, place):
    folder, messages = shutil.copytree(tiny_vision, tmp_path / "model"), [user(PICTURE)]
    split = {"kv_transfer_params": {"do_remote_decode": True}}

    async def reuse_under(expected=None, **settings):
        async with serving(folder, store=place.address, **settings) as server:
            counts = await agrees(server, messages, expected) if expected else None
            counts = counts or details(await server.chat(messages, **split))
            return counts.cached_tokens > 0, counts.encoded_tokens < counts.multimodal_tokens["image"]

    assert [await reuse_under(), await reuse_under()] == [(False, False), (True, True)]
    assert await reuse_under(dtype="bfloat16") == (False, False)
    assert await reuse_under(dtype="float16") == (False, False)
    assert await reuse_under(quantization="int8", device="cpu") == (False, False)
    weights = safetensors.torch.load_file(file := folder / "model.safetensors")
    safetensors.torch.save_file({name: -tensor for name, tensor in weights.items()}, file, {"format": "pt"})
    assert await reuse_under(Oracle(folder).chat(messages, 4, True)) == (False, False)


async def test_a_remembered_hash_misses_no_edit_that_keeps_the_size_and_the_time(
    tmp_path, tiny_vision, monkeypatch
):
    async def hashes(folder):
        with closing(ModelFiles(folder, False, 1)) as files:
            return await files.hashes()

    monkeypatch.setattr("foveal_shared.keys._SETTLED_SECONDS", 0)
    folder = shutil.copytree(tiny_vision, tmp_path / "model")
    seen = {await hashes(checkpoint) for checkpoint in (tiny_vision, folder, folder)}
    assert len(seen) == 1
    for name in ("model.safetensors", "config.json"):
        before = (file := folder / name).stat()
        await asyncio.sleep(0.02)
        file.write_bytes(file.read_bytes()[:-1] + b" ")
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
        seen.add(await hashes(folder))
    assert len(seen) == 3


@only_folder
async def test_a_new_engine_takes_whisper_s_window_from_the_store(place):
    form = {"language": "en", "max_tokens": 8, "response_format": "verbose_json"}
    files = {"file": recording(spoken("Good morning."))}
    async with serving(find_model(WHISPER), dtype="auto", store=place.address) as server:
        first = await server.http.post(TRANSCRIPTIONS, files=files, data=form)
        await flush(server)
        await server.kill_the_engine()
        second = await server.http.post(TRANSCRIPTIONS, files=files, data=form)
        await server.audit()
    assert [reuse(reply)["encoded_tokens"] for reply in (first, second)] == [1500, 0]
    assert first.json()["segments"] == second.json()["segments"] != []


@only_folder
async def test_an_answer_does_not_wait_for_its_writes_but_a_split_reply_and_a_shutdown_do(tiny_vision, place):
    def hold_up_writes():
        ledger = (place.path / "foveal.ledger").open()
        fcntl.flock(ledger, fcntl.LOCK_EX)
        return threading.Timer(0.3, ledger.close).start

    async with serving(tiny_vision, store=place.address) as server:
        hold_up_writes()()
        split = await server.chat([user(PICTURE)], 1)
        assert len(place.entries()) == (units := details(split).encoded_tokens // ROWS)
        release_soon = hold_up_writes()
        await server.chat([user(OTHER)], 2)
        assert len(place.entries()) == units
        release_soon()
    assert len(place.entries()) == 2 * units


@only_folder
async def test_rows_that_the_store_has_lost_are_written_again_from_memory(tiny_vision, place):
    async with serving(tiny_vision, store=place.address) as server:
        first = await server.chat([user(PICTURE)])
        await flush(server)
        entries = place.entries()
        place.clear()
        second = await server.chat([user(PICTURE)])
        await flush(server)
    assert (tokens_of(second), details(second).encoded_tokens) == (tokens_of(first), 0)
    assert place.entries() == entries != {}


@only_folder
async def test_a_uuid_that_no_server_holds_or_whose_file_is_damaged_is_unknown(tiny_vision, place):
    cut = "data:image/png;base64," + base64.b64encode(encoded(PICTURE)[:-500]).decode()
    async with serving(tiny_vision, store=place.address) as server:
        await server.count([user(image(PICTURE, uuid="evicted"))])
        place.clear()
        assert "damaged" in (await server.post([user(image(cut, uuid="cut"))])).text
    async with serving(tiny_vision, store=place.address) as server:
        replies = [await server.post([user(image(None, uuid=name))]) for name in ("evicted", "cut")]
    assert [reply.json()["error"]["type"] for reply in replies] == ["media_cache_miss"] * 2


@pytest.mark.parametrize("place", ["redis"], indirect=True)
async def test_a_store_that_is_a_mistake_is_named_without_its_password(tmp_path, tiny_vision, place):
    (tmp_path / "file").touch()
    place.client.config_set("requirepass", "hunter2")
    at = f"127.0.0.1:{place.port}"
    mistakes = {
        str(tmp_path / "file"): "cannot be made a folder",
        f"redis://:hunter3@{at}": "invalid username-password",
        f"redis://{at}": "uthentication required",
        f"redis://:hunter2@{at}/99": "DB index is out of range",
        f"redis://:hunter2@{at}?colour=red": "colour",
        "redis://:hunter2@127.0.0.1:port": "Port",
    }
    for address, cause in mistakes.items():
        with pytest.raises(StartError, match=f"--store .* cannot be used: .*{cause}") as caught:
            async with serving(tiny_vision, store=address):
                pass
        assert "hunter" not in str(caught.value)


def test_the_command_names_a_store_of_an_unknown_kind(tiny_vision):
    command = [FOVEAL, "serve", tiny_vision, "--port", "0", "--store", "s3://bucket"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, "--store 's3://bucket' cannot be used" in done.stderr) == (1, True)
