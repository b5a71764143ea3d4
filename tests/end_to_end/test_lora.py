"""LoRA adapters through a real server, against PEFT on the same weights."""

import asyncio
import json
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from foveal import LLM, AsyncLLM, LoRARequest, SamplingParams
from foveal.errors import StartError
from foveal.models.download import find_model, with_models_found
from foveal_shared.config import EngineConfig
from tests.support.adapters import DECODER, linear_modules, modules, save_adapter, with_adapter
from tests.support.checkpoints import ROWS, SMOLVLM2
from tests.support.clips import video
from tests.support.families import FAMILIES, KINDS
from tests.support.gguf_files import family_model, save_gguf
from tests.support.hub import hub_at, publish
from tests.support.live import connected, text_of
from tests.support.oracle import Oracle, listed
from tests.support.pictures import noise, shape, user
from tests.support.protocols import MESSAGES, RESPONSES, ask
from tests.support.quantised import save_quantised
from tests.support.servers import agrees, eventually, foveal_serve, refusal, serving, tokens_of
from tests.support.stores import flush

TOKENS = 6
OPENING = "Please describe the quick brown fox that jumps over a lazy dog in this image. " * 3
QUICK = ("qwen3_5", "gemma4", "lfm2_vl")
GREEDY = SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True)


@pytest.fixture(scope="module")
def folders(oracle, tmp_path_factory):
    model, root = oracle.model, tmp_path_factory.mktemp("adapters")
    decoder = linear_modules(model, DECODER)
    patterns = {"rank_pattern": {"k_proj": 11}, "alpha_pattern": {r"layers\.1\.mlp\..*": 2}}
    return {
        "text": save_adapter(model, root / "text", 1, decoder),
        "some": save_adapter(model, root / "some", 2, linear_modules(model, r"text_model.*(v|up)_proj")),
        "sight": save_adapter(model, root / "sight", 3, linear_modules(model, "vision_model")),
        "connector": save_adapter(model, root / "connector", 4, linear_modules(model, "connector")),
        "patterns": save_adapter(model, root / "patterns", 5, use_rslora=True, strength=0.1, **patterns),
        "dora": save_adapter(
            model, root / "dora", 6, [*linear_modules(model), "patch_embedding"], use_dora=True
        ),
    }


@pytest.fixture(scope="module")
def oracles(oracle, folders):
    return {"model": oracle} | {name: with_adapter(oracle, folder) for name, folder in folders.items()}


@pytest.fixture(scope="module")
async def adapted(tiny_vision, folders):
    async with serving(tiny_vision, lora_modules=modules(**folders), max_num_batched_tokens=90) as running:
        yield running
        await running.audit()


async def all_agree(server, oracles, messages, theirs=None, **fields):
    """Ask every model at once. Their answers must differ, or agreement would show nothing."""
    expected = {name: oracle.chat(messages, TOKENS, True, **theirs or {}) for name, oracle in oracles.items()}
    firsts = [answer.logits[0] for answer in expected.values()]
    assert all((a - b).abs().max() > 0.01 for n, a in enumerate(firsts) for b in firsts[:n])
    asked = (agrees(server, messages, answer, model=name, **fields) for name, answer in expected.items())
    return dict(zip(expected, await asyncio.gather(*asked), strict=True))


async def test_the_base_and_its_adapters_share_a_batch_and_each_equals_peft(adapted, oracles):
    messages = [user(OPENING, noise(1, 96, 60), "What is it?")]
    await all_agree(adapted, oracles, messages)
    again = await all_agree(adapted, oracles, messages)
    assert all(reuse.cached_tokens > 5 * ROWS and not reuse.encoded_tokens for reuse in again.values())


async def test_an_adapter_enters_the_keys_of_only_what_it_changes(adapted, oracles):
    messages, reuse = [user("Now. " + OPENING, noise(2, 96, 60), "And this?")], {}
    for name, oracle in oracles.items():
        reuse[name] = await agrees(adapted, messages, oracle.chat(messages, TOKENS, True), model=name)
    rows, text = reuse["model"].encoded_tokens, len(await adapted.tokens("Now. " + OPENING)) // 16 * 16
    counts = {name: (counted.encoded_tokens, counted.cached_tokens) for name, counted in reuse.items()}
    assert rows
    assert [counts[name] for name in ("text", "some", "patterns", "dora")] == [(0, 0)] * 2 + [(rows, 0)] * 2
    for name in ("sight", "connector"):  # the text before the picture is the base's
        assert counts[name][0] == rows
        assert text - 32 <= counts[name][1] <= text


async def test_frames_that_are_encoded_early_take_the_adapter(adapted, oracles):
    frames = [noise(seed, 32, 32) for seed in range(20, 26)]
    for name in ("sight", "model"):
        messages = [user(video(frames), "Well?")]
        await agrees(
            adapted, messages, oracles[name].chat(messages, TOKENS, True, **listed(frames)), model=name
        )


async def test_every_protocol_chooses_an_adapter_by_its_model(adapted, oracles):
    cards = (await adapted.openai.models.list()).data
    assert [(card.id, getattr(card, "parent", None)) for card in cards[:2]] == [
        ("model", None),
        ("text", "model"),
    ]
    assert (await adapted.openai.models.retrieve("dora")).id == "dora"
    for route, field in ((MESSAGES, "content"), (RESPONSES, "output")):
        base, other = [
            (await ask(adapted, route, model=name, temperature=0)).json() for name in ("model", "text")
        ]
        texts = [
            reply[field][0] if route == MESSAGES else reply[field][0]["content"][0] for reply in (base, other)
        ]
        assert (base["model"], other["model"], texts[0]["text"] == texts[1]["text"]) == (
            "model",
            "text",
            False,
        )
    async with connected(adapted, model="text") as live:
        assert text_of(await live.ask("Why?")) in oracles["text"].chat([user("Why?")], 6, True).texts
        event = {"type": "session.update", "session": {"type": "realtime", "model": "some"}}
        assert (await live.refusal(event)).param == "session.model"
    unknown = await adapted.post([user("a")], model="txet")
    assert (unknown.status_code, "'text'" in unknown.json()["error"]["message"]) == (404, True)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.long) for name in FAMILIES]
)
async def test_every_linear_map_of_each_family_takes_an_adapter(name, tiny, tmp_path):
    oracle, small = Oracle(tiny(name)), {"images_kwargs": KINDS[name].small}
    unread = r"|vision_tower.*(layers\.1\.|head\.)" * name.startswith("llava")  # past the layer that it reads
    targets = linear_modules(oracle.model, without=r"experts?\.|audio|lm_head|\.head\." + unread)
    folders = {
        "plain": save_adapter(oracle.model, tmp_path / "plain", 1, targets, 0.1),
        "dora": save_adapter(oracle.model, tmp_path / "dora", 2, targets, 0.1, use_dora=True),
    }
    oracles = {"model": oracle} | {key: with_adapter(oracle, folder) for key, folder in folders.items()}
    async with serving(tiny(name), lora_modules=modules(**folders)) as server:
        await all_agree(
            server, oracles, [user("Look. ", noise(1, 150, 70), "Well?")], small, mm_processor_kwargs=small
        )


async def test_layers_of_torch_operators_take_adapters(oracles, folders, tiny_vision, monkeypatch, capfd):
    monkeypatch.setenv("CC", "no-such-compiler")
    settings = {"lora_modules": modules(**folders), "max_num_batched_tokens": 90}
    async with serving(tiny_vision, new_fork_servers=True, **settings) as server:
        assert "layers of torch operators" in capfd.readouterr().err
        await all_agree(server, oracles, [user(OPENING, noise(1, 96, 60), "What is it?")])


@pytest.mark.parametrize("form", ["fp8", "gguf", "int8"])
async def test_an_adapter_changes_quantised_weights_as_it_does_the_original_ones(form, tmp_path):
    """Rounding moves the logits, so the measure is how the adapter's effect follows PEFT's."""
    model, processor = family_model("qwen3_vl")
    folder, settings = save_quantised(tmp_path, model, processor, "FP8"), {}
    oracle = Oracle(folder / "original")
    if form == "gguf":
        folder = find_model(str(save_gguf(tmp_path / "gguf", oracle.model, processor)), tokenizer=str(folder))
    elif form == "int8":
        folder, settings = folder / "original", {"quantization": "int8"}
    adapter = save_adapter(oracle.model, tmp_path / "adapter", 1, strength=0.5)
    messages, small = [user("Look. ", noise(1, 96, 64), "Well?")], {"images_kwargs": KINDS["qwen3_vl"].small}
    expected = [each.chat(messages, 1, **small) for each in (oracle, with_adapter(oracle, adapter))]
    async with serving(folder, lora_modules=modules(tuned=adapter), **settings) as server:
        if form == "fp8":
            await agrees(server, messages, expected[1], model="tuned", mm_processor_kwargs=small)
        fields = {"logprobs": True, "top_logprobs": 20}
        reply = await server.chat(messages, 1, model="tuned", mm_processor_kwargs=small, **fields)
    token, logprob = tokens_of(reply)[0], reply.choices[0].logprobs.content[0].logprob
    base, tuned = (answer.logits[0].log_softmax(0)[token].item() for answer in expected)
    assert abs(logprob - tuned) < abs(logprob - base) / 3


async def test_the_store_keeps_each_adapters_blocks_apart(tiny_vision, folders, oracles, place):
    messages = [user(OPENING, noise(3, 96, 60), "What is it?")]
    expected = {
        name: oracles[name].chat(messages, TOKENS, True) for name in ("text", "some", "model", "dora")
    }
    async with serving(tiny_vision, store=place.address, lora_modules=modules(a=folders["text"])) as server:
        await server.chat(messages, 1, model="a", kv_transfer_params={"do_remote_decode": True})
        await flush(server)
    renamed = modules(a=folders["some"], text=folders["text"], dora=folders["dora"])
    async with serving(tiny_vision, store=place.address, lora_modules=renamed) as server:
        taken = {"kv_transfer_params": {"do_remote_prefill": True}}
        reuse = [
            await agrees(server, messages, expected[key], model=name, **taken)
            for name, key in (("a", "some"), ("model", "model"), ("dora", "dora"), ("text", "text"))
        ]
    assert [(r.cached_tokens > 0, r.encoded_tokens > 0) for r in reuse] == [
        *[(False, False)] * 2,
        (False, True),
        (True, False),
    ]


async def survive_a_kill(server, oracles, messages, tokens, theirs=None, **fields):
    """Stream from every model at once, and kill the engine once each has begun."""
    expected = {
        name: oracle.chat(messages, tokens, True, **theirs or {}).tokens for name, oracle in oracles.items()
    }
    assert len(set(map(tuple, expected.values()))) == len(expected)
    got = {name: [] for name in oracles}

    async def stream(name):
        async for chunk in await server.chat(
            messages, tokens, stream=True, model=name, ignore_eos=True, **fields
        ):
            got[name] += chunk.choices[0].token_ids or ()

    streams = asyncio.gather(*map(stream, oracles))
    await eventually(lambda: all(got.values()))
    await server.kill_the_engine()
    await streams
    assert server.pipeline.backend.interrupted == len(oracles)
    assert got == expected


async def test_streams_go_on_after_a_kill_with_the_adapter_that_the_server_began_with(
    tiny_vision, folders, oracles, tmp_path
):
    copies = {name: shutil.copytree(folders[name], tmp_path / name) for name in ("text", "dora")}
    async with serving(tiny_vision, lora_modules=modules(**copies)) as server:
        shutil.copy(folders["some"] / "adapter_model.safetensors", copies["text"])
        shutil.rmtree(copies["dora"])
        await survive_a_kill(
            server, {name: oracles[name] for name in ("model", *copies)}, [user(noise(4), "?")], 200
        )


@pytest.mark.long
async def test_on_real_weights_the_base_and_three_adapters_give_pefts_tokens_across_a_kill(tmp_path):
    oracle = Oracle(folder := find_model(SMOLVLM2))
    decoder, attention = linear_modules(oracle.model, DECODER), linear_modules(oracle.model, "[qv]_proj")
    folders = {
        "decoder": save_adapter(oracle.model, tmp_path / "decoder", 1, decoder, 0.5, r=16, lora_alpha=16),
        "attention": save_adapter(
            oracle.model, tmp_path / "attention", 2, attention, 0.3, r=8, lora_alpha=16
        ),
        "all": save_adapter(oracle.model, tmp_path / "all", 3, strength=0.1, r=8, use_dora=True),
    }
    oracles = {"model": oracle} | {name: with_adapter(oracle, path) for name, path in folders.items()}
    messages, one_tile = [user(shape("red"), "Describe this picture.")], {"do_image_splitting": False}
    async with serving(folder, lora_modules=modules(**folders), max_num_batched_tokens=4096) as server:
        await survive_a_kill(server, oracles, messages, 32, one_tile, mm_processor_kwargs=one_tile)


def test_a_folder_with_only_an_adapter_is_served_on_its_base_with_its_own_template(
    oracles, folders, tmp_path
):
    folder = shutil.copytree(folders["text"], tmp_path / "tuned")
    template = oracles["text"].processor.chat_template.replace("Assistant:", "Assistant: Well,")
    (folder / "chat_template.jinja").write_text(template)
    messages = [user(noise(5), "What is it?")]
    inputs = oracles["text"].inputs(messages)
    extra = oracles["text"].tokenizer(" Well,", return_tensors="pt")
    inputs |= {name: torch.cat([inputs[name], extra[name]], 1) for name in ("input_ids", "attention_mask")}
    expected = oracles["text"].generate(inputs, TOKENS, True)
    flags = "--dtype", "float32", "--enable-lora", "--lora-modules", f"other={folders['some']}"
    with foveal_serve(tmp_path, "tuned", *flags) as command:
        assert [card.id for card in command.client().models.list()] == ["tuned", "other"]
        fields = {
            "max_tokens": TOKENS,
            "temperature": 0,
            "extra_body": {"return_token_ids": True, "ignore_eos": True},
        }
        reply = command.client().chat.completions.create(model="tuned", messages=messages, **fields)
    assert (reply.prompt_token_ids, tokens_of(reply)) == (expected.prompt, expected.tokens)


def test_an_adapter_on_the_hub_is_found_as_a_model_and_as_a_module(
    folders, tiny_vision, site, monkeypatch, tmp_path
):
    files = {file.name: file.read_bytes() for file in folders["text"].iterdir()}
    fetched = publish(site, monkeypatch, files | {"optimizer.pt": b"large", "checkpoint-5/a.json": b"{}"})
    code = (
        "from foveal.models.download import *; from foveal_shared.config import *\n"
        "modules = (LoraModule('a', 'owner/model'),)\n"
        "found = with_models_found(EngineConfig(model='owner/model', lora_modules=modules))\n"
        "print(found.model, found.own_adapter.path == found.lora_modules[0].path)"
    )
    env = hub_at(site.url(""), tmp_path)
    printed = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert printed.stdout.split() == [str(tiny_vision), "True"], printed.stderr
    assert fetched == {"adapter_config.json", "adapter_model.safetensors"}


async def test_python_takes_an_adapter_for_each_prompt_and_rereads_one_that_has_changed(
    tiny_vision, folders, oracles, tmp_path
):
    messages, folder = [user(noise(6), "What is it?")], shutil.copytree(folders["text"], tmp_path / "mine")
    expected = {
        name: oracles[name].chat(messages, TOKENS, True).tokens for name in ("text", "model", "sight", "some")
    }
    mine = LoRARequest("mine", 1, folder)
    with LLM(tiny_vision, dtype="float32", enable_lora=True, lora_modules={"sight": folders["sight"]}) as llm:
        outputs = llm.chat([messages] * 3, GREEDY, False, lora_request=[mine, None, LoRARequest("sight")])
        shutil.copytree(folders["some"], folder, dirs_exist_ok=True)
        outputs += llm.chat(messages, GREEDY, False, lora_request=mine)
        assert [output.outputs[0].token_ids for output in outputs] == list(expected.values())
        head = save_adapter(
            oracles["model"].model, tmp_path / "head", 1, ["fc1", "text_model.layers.0.mlp.up_proj"]
        )
        edit_tensors(head, lambda tensors: {k.replace("up_proj", "side_proj"): v for k, v in tensors.items()})
        with pytest.raises(
            ValueError, match=r"lora_request cannot be used: .*layers\.0\.mlp\.side_proj"
        ) as raised:
            llm.chat([messages] * 2, GREEDY, False, lora_request=[LoRARequest("head", 2, head), None])
        assert raised.value.outputs[1].outputs[0].token_ids == expected["model"]
        with pytest.raises(ValueError, match=r"lora_request .* has no adapter_config\.json"):
            llm.generate("a", GREEDY, lora_request=LoRARequest("none", 3, tmp_path))
    async with AsyncLLM(tiny_vision, dtype="float32") as llm:
        *_, last = [output async for output in llm.chat(messages, GREEDY, lora_request=mine)]
    assert last.outputs[0].token_ids == expected["some"]


def edit_tensors(folder, change):
    file = folder / "adapter_model.safetensors"
    save_file({name: t.contiguous() for name, t in change(load_file(file)).items()}, file)


async def test_an_update_that_is_zero_is_no_change(tiny_vision, oracles, folders, tmp_path):
    """PEFT's `q_proj` names the tower's too, and a frozen tower's updates stay zero."""
    folder = save_adapter(oracles["model"].model, tmp_path, 1, ["q_proj"])
    edit_tensors(
        folder,
        lambda tensors: {
            k: torch.zeros_like(v) if "vision" in k and "lora_B" in k else v for k, v in tensors.items()
        },
    )
    messages = [user(noise(7), "?")]
    async with serving(tiny_vision, lora_modules=modules(frozen=folder)) as server:
        await server.chat(messages)
        expected = with_adapter(oracles["model"], folder).chat(messages, TOKENS, True)
        assert (await agrees(server, messages, expected, model="frozen")).encoded_tokens == 0


def first_changed(change):
    return lambda tensors: tensors | {(name := min(tensors)): change(tensors[name])}


@pytest.mark.parametrize(
    ("settings", "change", "cause"),
    [
        ({"peft_type": "IA3"}, None, "sets peft_type to 'IA3'"),
        ({"modules_to_save": ["lm_head"]}, None, "sets modules_to_save"),
        ({"init_lora_weights": "pissa"}, None, "sets init_lora_weights to 'pissa'"),
        ({"bias": "all"}, None, "sets bias"),
        ({"alora_invocation_tokens": [5]}, None, "sets alora_invocation_tokens"),
        ({"a_later_invention": True}, None, "sets a_later_invention"),
        ({"r": 5}, None, "whose r is 5"),
        ({"r": "four"}, None, r"adapter_config\.json that can be read.*\$\.r"),
        ({"use_dora": True}, None, "has the tensors A, B for"),
        (
            {},
            lambda tensors: tensors | {"model.embed_tokens.lora_embedding_A": torch.ones(2)},
            "lora_embedding_A",
        ),
        ({}, first_changed(lambda tensor: tensor.double()), "F64"),
        ({}, first_changed(lambda tensor: tensor[:, 1:]), "is for another model: its layers.0.mlp.down_proj"),
        ({}, first_changed(lambda tensor: tensor * torch.inf), "not finite"),
    ],
)
async def test_what_is_not_supported_stops_the_start_by_name(
    tiny_vision, folders, tmp_path, settings, change, cause
):
    folder = shutil.copytree(folders["text"], tmp_path / "adapter")
    config = folder / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    edit_tensors(folder, change or dict)
    with pytest.raises(StartError, match=f"the adapter 'mine' .*{cause}"):
        async with serving(tiny_vision, lora_modules=modules(mine=folder)):
            pass


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"max_lora_rank": 3}, "rank 4, above the limit of 3"), ({"model_impl": "transformers"}, "tuned path")],
)
async def test_a_flag_that_rules_an_adapter_out_stops_the_start(tiny_vision, folders, settings, cause):
    with pytest.raises(StartError, match=cause):
        async with serving(tiny_vision, lora_modules=modules(mine=folders["text"]), **settings):
            pass


def test_a_folder_with_weights_and_an_adapter_is_served_with_it(tiny_vision, folders, tmp_path):
    for source in (tiny_vision, folders["text"]):
        shutil.copytree(source, tmp_path, dirs_exist_ok=True)
    found = with_models_found(EngineConfig(model=str(tmp_path)))
    assert (found.model, found.own_adapter.path) == (str(tmp_path), str(tmp_path))
    with pytest.raises(StartError, match="two adapters with the name 'a'"):
        with_models_found(EngineConfig(model=str(tmp_path), lora_modules=modules(a=tmp_path) * 2))
    assert "is not NAME=PATH" in refusal("serve", "--lora-modules", "only-a-name")
