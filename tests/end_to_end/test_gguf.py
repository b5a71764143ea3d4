"""GGUF files through a server, against transformers on the values that the `gguf` package reads."""

import functools

import pytest
import torch

from foveal import LLM, SamplingParams
from foveal.models.download import find_model
from tests.support.clips import video
from tests.support.gguf_files import family_model, save_gguf
from tests.support.oracle import Oracle, listed
from tests.support.pictures import noise, user
from tests.support.quantised import save_quantised
from tests.support.servers import agrees, details, foveal_serve, serving, tokens_of
from tests.support.sounds import melody, recording, sound

QUICK = ["idefics3", "qwen2_5_vl", "qwen3_5", "gemma4"]
LONG = ["smolvlm", "qwen2_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5_moe", "gemma3", "gemma4_moe"]
PICTURE, FRAMES = noise(1, 150, 100), [noise(seed, 96, 64) for seed in range(2, 4)]
CHAT = [user(PICTURE, "What is this?")]
ERROR = 2e-3  # of a log probability, from rows that keep 16 bits


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    def save(name):
        called = "SmolVLM2-BF16" if name == "smolvlm" else "tiny-BF16"
        return save_gguf(tmp_path_factory.mktemp("gguf"), *family_model(name), ["BF16"], called, parts=2)

    return functools.cache(save)


async def nearly_agrees(server, messages, expected, **fields):
    fields |= {"ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    reply = await server.chat(messages, len(expected.tokens), **fields)
    assert (reply.prompt_token_ids, tokens_of(reply)) == (expected.prompt, expected.tokens)
    ours = torch.tensor(
        [[top.logprob for top in step.top_logprobs] for step in reply.choices[0].logprobs.content]
    )
    torch.testing.assert_close(ours, expected.logits.log_softmax(1).topk(20).values, atol=ERROR, rtol=0)
    return details(reply)


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.long) for name in LONG)])
async def test_a_pair_of_files_answers_as_transformers_does_and_looks_once(files, name):
    oracle = Oracle(files(name).parent / "original")
    small = {"max_soft_tokens": 70} if "gemma4" in name else {}
    other, clip = [user(PICTURE, "Who made it?")], [user(video(FRAMES), "What happens?")]
    async with serving(find_model(str(files(name))), mm_processor_kwargs=small, kv_cache_mb=64) as server:
        cold, warm = [await agrees(server, m, oracle.chat(m, 3, True, **small)) for m in (CHAT, other)]
        assert (cold.encoded_tokens, warm.encoded_tokens) == (cold.multimodal_tokens["image"], 0)
        if name not in ("idefics3", "gemma3"):
            await agrees(server, clip, oracle.chat(clip, 3, True, **listed(FRAMES)))
        if name == "gemma4":
            expected = oracle.chat([user(sound(None), "Who is it?")], 3, True, audio=[melody(0.5)])
            await agrees(server, [user(sound(recording(melody(0.5))), "Who is it?")], expected)
        await server.audit()


async def test_a_quantised_checkpoint_keeps_its_tower_and_its_recurrent_layers_right(tmp_path):
    folder = save_quantised(tmp_path, *family_model("qwen3_5_moe"), "AWQ")
    async with serving(folder, kv_cache_mb=64) as server:
        await nearly_agrees(server, CHAT, Oracle(folder / "original").chat(CHAT, 3, ignore_eos=True))


async def test_options_uuids_the_store_and_a_restart_work_as_on_any_model(tmp_path):
    file = save_gguf(tmp_path / "model", *family_model("qwen3_vl"))
    oracle, options = Oracle(file.parent / "original"), {"max_pixels": 4096, "min_pixels": 1024}
    expected, folder = oracle.chat(CHAT, 3, True, **options), find_model(str(file))
    picture, question = CHAT[0]["content"]
    named = [{"role": "user", "content": [picture | {"uuid": "mine"}, question]}]
    by_name = [{"role": "user", "content": [{"type": "image_url", "uuid": "mine"}, question]}]
    settings = {"store": str(tmp_path / "store"), "kv_cache_mb": 64}
    async with serving(folder, **settings) as server:
        await nearly_agrees(server, named, expected, mm_processor_kwargs=options)
        file.rename(away := tmp_path / "away")
        await server.kill_the_engine()
        await nearly_agrees(server, by_name, expected, mm_processor_kwargs=options)
    away.rename(file)
    async with serving(find_model(str(file)), engines=2, threads=2, **settings) as server:
        assert (await nearly_agrees(server, CHAT, expected, mm_processor_kwargs=options)).encoded_tokens == 0


def test_the_command_and_the_python_class_take_a_folder_a_tower_and_a_tokenizer(files, tmp_path):
    folder = files("qwen3_5").parent
    original, tower = folder / "original", next(folder.glob("mmproj*"))
    expected = Oracle(original).chat(CHAT, 3)
    with foveal_serve(tmp_path, f"{folder}:bf16", "--mmproj", tower, "--dtype", "float32") as command:
        reply = command.client().chat.completions.create(
            model=f"{folder}:bf16", messages=CHAT, max_tokens=3, temperature=0
        )
    assert reply.choices[0].message.content in expected.texts
    with LLM(folder, tokenizer=original, dtype="float32", kv_cache_mb=64) as llm:
        (output,) = llm.chat(CHAT, SamplingParams(temperature=0, max_tokens=3))
    assert [*output.outputs[0].token_ids] == expected.tokens
