"""Checkpoints as they are published: their layouts, their own code, and those that cannot run."""

import asyncio
import json
import re
import shutil

import pytest
import safetensors.torch
import torch
import transformers as hf

from foveal.errors import StartError
from foveal.media.transforms.processor import ModelSource
from foveal.models.families.detect import choose_family
from tests.support.clips import video
from tests.support.families import FAMILIES, KINDS, save
from tests.support.families.parts import decoder, template, tokenizer_with
from tests.support.families.tiles import llava, siglip
from tests.support.layouts import age, editing
from tests.support.oracle import Oracle, listed
from tests.support.pictures import noise, user
from tests.support.servers import agrees, foveal_serve, serving, tokens_of
from tests.support.sounds import RATE, melody, recording, sound

PICTURE = noise(3, 100, 100)


def questions(name, oracle):
    if name == "qwen2_audio":
        asked = [([user(sound(recording(melody())))], {"audio": [melody()], "sampling_rate": RATE})]
    else:
        asked = [([user(PICTURE)], {"images_kwargs": dict(KINDS[name].small)})]
    if KINDS[name].sampling is not None:
        asked.append(([user(video([PICTURE, noise(4, 100, 100)]))], listed([PICTURE, noise(4, 100, 100)])))
    return [(messages, oracle.chat(messages, 3, True, **options)) for messages, options in asked]


SAMPLE = ["qwen2_vl", "gemma3", "qwen2_audio"]


@pytest.mark.parametrize(
    "name",
    [*SAMPLE, *(pytest.param(other, marks=pytest.mark.long) for other in FAMILIES if other not in SAMPLE)],
)
async def test_older_files_with_shards_and_current_names_with_tied_weights_load(tmp_path, name):
    """The other tests' checkpoints are one file, untied, with the older names and the current small files."""
    older, current, kind = tmp_path / "older", tmp_path / "current", KINDS[name]
    config, processor = kind.make()
    save(older, config, processor, max_shard_size="60KB")
    assert len(list(older.glob("*.safetensors"))) > 1
    expected = {older: questions(name, Oracle(older))}
    age(older)

    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = True
    # As a head, the embeddings make logits five times as large, and with them float32's rounding.
    save(current, config, processor, logit_scale=0.25, save_original_format=False)
    # At one token of Qwen3.5's, transformers' own rounding in float32 takes over half of the tolerance.
    expected[current] = questions(
        name, Oracle(current, torch.float64 if name == "qwen3_5" else torch.float32)
    )
    for folder, asked in expected.items():
        async with serving(folder, mm_processor_kwargs={"images_kwargs": kind.small}) as server:
            await asyncio.gather(*(agrees(server, *case) for case in asked))


async def test_the_decoder_is_found_under_the_longer_names_that_transformers_5_17_saves(tmp_path):
    folder = save(tmp_path, *KINDS["qwen2_audio"].make())
    (asked,), file = questions("qwen2_audio", Oracle(folder)), folder / "model.safetensors"
    named = safetensors.torch.load(file.read_bytes())
    longer = {
        re.sub(r"^language_model(\.model)+\.", "language_model.model.model.", n): named[n] for n in named
    }
    assert "language_model.model.model.embed_tokens.weight" in longer
    safetensors.torch.save_file(longer, file, {"format": "pt"})
    async with serving(folder) as server:
        await agrees(server, *asked)


OWN_CODE = """
import os, pathlib
from transformers import LlavaConfig, LlavaForConditionalGeneration

pathlib.Path(os.environ["CODE_RAN"]).touch()


class OwnConfig(LlavaConfig):
    model_type = "own"


class OwnModel(LlavaForConditionalGeneration):
    config_class = OwnConfig
"""


async def test_a_checkpoint_s_own_code_runs_only_with_the_flag(tmp_path, monkeypatch):
    folder, ran, messages = save(tmp_path / "model", *llava()), tmp_path / "ran", [user(PICTURE)]
    expected = Oracle(folder).chat(messages, 3, True)
    save(folder, *llava(), save_original_format=False)
    (folder / "own.py").write_text(OWN_CODE)
    monkeypatch.setenv("CODE_RAN", str(ran))
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    with editing(folder / "config.json") as config:
        config["auto_map"] = {"AutoConfig": "own.OwnConfig", "AutoModelForImageTextToText": "own.OwnModel"}
    async with serving(folder) as server:  # transformers has a class for its type
        await agrees(server, messages, expected)

    with editing(folder / "config.json") as config:
        config["model_type"] = "own"
    with pytest.raises(StartError, match=r"model type own .* only with --trust-remote-code"):
        async with serving(folder):
            pass
    assert not ran.exists()

    with (
        foveal_serve(tmp_path, folder, "--trust-remote-code", "--dtype", "float32") as server,
        server.client() as client,
    ):
        extra = {"return_token_ids": True, "ignore_eos": True}
        reply = client.chat.completions.create(
            model="", messages=messages, max_tokens=3, temperature=0, extra_body=extra
        )
    assert (tokens_of(reply), ran.exists()) == (expected.tokens, True)
    assert "image budget: 576 tokens" in server.log.read_text()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (
            {"model_type": "llava", "text_config": {"model_type": "qwen3_next"}},
            "model type llava cannot be served: its decoder has linear_attention layers",
        ),
        (
            {"model_type": "lfm2_vl", "text_config": {"layer_types": ["conv", "mamba"]}},
            "lfm2_vl cannot be served: its decoder has mamba layers",
        ),
        ({"model_type": "qwen2", "rope_scaling": {"type": "longrope"}}, "rope_type longrope cannot run"),
        (
            {"model_type": "gemma4", "text_config": {"use_bidirectional_attention": "all"}},
            "it sets use_bidirectional_attention",
        ),
        ({"model_type": "mllama"}, "model type mllama cannot be served: its decoder has cross-attention"),
        (
            {"model_type": "florence2"},
            "model type florence2 cannot be served: its decoder has cross-attention",
        ),
        ({"model_type": "bert"}, "model type bert cannot be served"),
        ({"model_type": "qwen2_vl", "quantization_config": {"quant_method": "hqq"}}, r"quantised \(hqq\)"),
        (
            {"model_type": "gemma3", "quantization_config": {"load_in_4bit": True}},
            r"quantised \(bitsandbytes\)",
        ),
        ({"model_type": "llava", "quantization": {"bits": 4}}, r"quantised \(mlx\)"),
    ],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else "",
)
def test_what_cannot_run_is_refused_by_name_from_its_configuration_alone(tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartError, match=message):
        choose_family(ModelSource(str(tmp_path)))


async def test_glm_s_flat_configuration_keeps_its_rotary_settings(tiny, tmp_path):
    messages = [user("Look: ", noise(1, 150, 70), "What is it?")]
    expected = Oracle(tiny("glm4v")).chat(messages, 4, ignore_eos=True)
    with editing(shutil.copytree(tiny("glm4v"), tmp_path / "flat") / "config.json") as config:
        config |= config.pop("text_config") | {"model_type": "glm4v"}
        rope = config.pop("rope_parameters")
        config["rope_scaling"] = {"type": rope.pop("rope_type"), "mrope_section": rope.pop("mrope_section")}
        config |= rope
    async with serving(tmp_path / "flat") as server:
        await agrees(server, messages, expected)


async def test_a_generic_model_that_would_answer_otherwise_than_transformers_is_refused(tmp_path):
    """PaliGemma's prompt attends both ways, and Gemma 2 caps its attention scores."""
    tokenizer = tokenizer_with()
    config = hf.PaliGemmaConfig(
        vision_config=siglip(56),
        text_config=decoder(tokenizer, "gemma", head_dim=8),
        projection_dim=48,
        hidden_size=48,
    )
    images = hf.SiglipImageProcessor(size={"height": 56, "width": 56}, image_seq_length=16)
    processor = hf.PaliGemmaProcessor(images, tokenizer, chat_template=template("<image>"))
    config.image_token_index, config.text_config.vocab_size = processor.image_token_id, len(tokenizer)
    with pytest.raises(StartError, match="model type paligemma cannot be served"):
        async with serving(save(tmp_path / "paligemma", config, processor)):
            pass

    config, processor = llava()
    config.text_config = hf.Gemma2Config(
        **decoder(processor.tokenizer, head_dim=8, attn_logit_softcapping=2.0)
    )
    with pytest.raises(StartError, match="model type llava cannot be served: its decoder caps its attention"):
        async with serving(save(tmp_path / "capped", config, processor)):
            pass
