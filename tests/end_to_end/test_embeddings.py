"""Decoders that embed, through a real server, against sentence-transformers on the same weights."""

import asyncio
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from langchain_openai import OpenAIEmbeddings
from transformers.video_utils import VideoMetadata

from foveal import LLM, PoolingParams
from foveal.errors import StartError
from tests.support.adapters import DECODER, linear_modules, modules, save_adapter, with_adapter
from tests.support.checkpoints import save_text_model
from tests.support.clips import video
from tests.support.documents import book, drawn, file_part
from tests.support.embedders import PROMPTS, assert_close, edit_json, embedded, error_of, save_embedder, unit
from tests.support.hub import hub_at, publish
from tests.support.pictures import image, noise, turn, user
from tests.support.servers import serving
from tests.support.stores import flush

ROUTE = "/v1/embeddings"
TEXTS = ["a fox", "the quick brown fox jumps over a lazy dog, " * 9, "größe 港口"]
PICTURE, OTHER = noise(1, 150, 70), noise(2, 90, 200)
SMALL = {"processing_kwargs": {"image": {"size": {"shortest_edge": 1024, "longest_edge": 8192}}}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("embedder")


@pytest.fixture(scope="module")
def reference(tiny, folder):
    return save_embedder(tiny("qwen3_vl"), folder, **SMALL)


@pytest.fixture(scope="module")
async def embedder(reference, folder):
    async with serving(folder, max_num_batched_tokens=50) as running:
        yield running
        await running.audit()


async def test_texts_are_equal_alone_together_in_chunks_and_after_a_prefix_hit(embedder, reference):
    expected = reference.encode(TEXTS, batch_size=1)
    together, _ = await embedded(embedder, input=TEXTS, cache_salt="together")
    assert_close(together, expected)
    for text, vector in zip(TEXTS, expected, strict=True):
        (first, cold), (second, warm) = [await embedded(embedder, input=text) for _ in range(2)]
        assert_close(torch.cat([first, second]), np.stack([vector, vector]))
        assert warm["cached_tokens"] > cold["cached_tokens"] or text != TEXTS[1]


async def test_pictures_clips_pages_and_mixtures_are_equal(embedder, reference):
    frames, data = [noise(seed, 96, 64) for seed in range(4)], book("one", "two")
    metadata = VideoMetadata(4, 1, duration=4, frames_indices=[0, 1, 2, 3])
    as_given = {"processing_kwargs": {"video": {"do_sample_frames": False}}}
    expected = [
        reference.encode(PICTURE),
        reference.encode({"image": OTHER, "text": "and a caption"}),
        reference.encode({"video": {"array": np.stack(frames), "video_metadata": metadata}}, **as_given),
        reference.encode(drawn(data, 1)),
    ]
    page = file_part(data, mm_processor_kwargs={"pages": "2", "dpi": 72})
    chats = [[user(PICTURE)], [user(OTHER, "and a caption")], [user(video(frames))], [user(page)]]
    for fields in ({"messages": chats}, {"input": [{"content": chat[0]["content"]} for chat in chats]}):
        assert_close((await embedded(embedder, **fields))[0], np.stack(expected))


async def test_a_picture_is_equal_after_each_kind_of_hit(reference, folder, tmp_path):
    picture, fields = noise(3, 150, 70), {"store": str(tmp_path)}
    first, second = (reference.encode({"text": text, "image": picture}) for text in ("one", "another"))
    async with serving(folder, **fields) as server:
        vector, cold = await embedded(server, messages=[user("one", image(picture, uuid="u"))])
        assert_close(vector[0], first)
        vector, prefix = await embedded(server, messages=[user("one", image(None, uuid="u"))])
        assert_close(vector[0], first)
        vector, moved = await embedded(server, messages=[user("another", picture)])
        assert_close(vector[0], second)
        await flush(server)
        await server.kill_the_engine()
        vector, stored = await embedded(server, messages=[user("another", picture)])
        assert_close(vector[0], second)
    assert [bool(reuse["encoded_tokens"]) for reuse in (cold, prefix, moved, stored)] == [
        True,
        False,
        False,
        False,
    ]
    assert prefix["cached_tokens"] > moved["cached_tokens"] >= stored["cached_tokens"] == 0


async def test_a_batch_goes_on_through_a_kill(embedder, reference):
    texts = [f"{number} {TEXTS[1]}" for number in range(24)]
    os.kill(embedder.pipeline.backend.pids[0], signal.SIGSTOP)
    asked, before = (
        asyncio.create_task(embedded(embedder, input=texts)),
        embedder.pipeline.backend.interrupted,
    )
    while not any(stream.in_flight for stream in embedder.pipeline.backend._streams.values()):  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    await embedder.kill_the_engine()
    assert_close((await asked)[0], reference.encode(texts, batch_size=1))
    assert embedder.pipeline.backend.interrupted == before + 1


async def test_prompts_and_dimensions_are_those_of_sentence_transformers(embedder, reference):
    cases = [
        ({"prompt_name": "query"}, {"prompt_name": "query"}),
        ({"prompt_name": "document"}, {"prompt_name": "document"}),
        ({"instruction": "Be brief."}, {"prompt": "Be brief."}),
        ({"dimensions": 7}, {"truncate_dim": 7}),
    ]
    for ours, theirs in cases:
        assert_close(
            (await embedded(embedder, input="a dog", **ours))[0][0], unit(reference.encode("a dog", **theirs))
        )
    own_system, _ = await embedded(embedder, messages=[turn("system", PROMPTS["query"]), user("a dog")])
    assert_close(own_system[0], reference.encode("a dog", prompt_name="query"))
    raw, _ = await embedded(embedder, input="a dog", use_activation=False)
    assert raw.norm() > 2
    assert_close(unit(raw[0]), reference.encode("a dog"))


async def test_a_long_text_is_refused_unless_it_may_be_cut(reference, folder):
    limited = {"processing_kwargs": {"text": {"max_length": 96}}}
    async with serving(folder, max_model_len=96) as server:
        assert "truncate_prompt_tokens" in (await error_of(server, ROUTE, input=TEXTS[1] * 9))[1]
        vectors, _ = await embedded(server, input=[TEXTS[1] * 900, "a"], truncate_prompt_tokens=-1)
    assert_close(vectors, reference.encode([TEXTS[1] * 9, "a"], batch_size=1, **limited))


async def test_the_openai_client_and_langchain_get_the_same_vectors(embedder, reference):
    expected = reference.encode(TEXTS, batch_size=1)
    by_default = await embedder.openai.embeddings.create(model="model", input=TEXTS)  # it asks for base64
    as_floats = await embedder.strict.embeddings.create(model="model", input=TEXTS, encoding_format="float")
    for reply in (by_default, as_floats):
        assert_close([entry.embedding for entry in reply.data], expected)
    ids = [reference.preprocess([text], prompt=PROMPTS["default"])["input_ids"][0].tolist() for text in TEXTS]
    assert as_floats.usage.prompt_tokens == sum(map(len, ids))
    assert_close((await embedded(embedder, input=ids))[0], expected)
    chain = OpenAIEmbeddings(
        model="model", base_url=f"{embedder.url}/v1", api_key="none", check_embedding_ctx_length=False
    )
    assert_close(await chain.aembed_documents(TEXTS), expected)
    assert_close(await asyncio.to_thread(chain.embed_query, TEXTS[0]), expected[0])


async def test_a_special_token_in_a_text_stays_text(embedder):
    counts = [
        (await embedder.http.post(ROUTE, json={"input": text})).json()["usage"]["prompt_tokens"]
        for text in ("a", "a<|image_pad|><end_of_utterance>")
    ]
    assert counts[1] > counts[0] + 10


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({}, "input", "is required"),
        ({"input": "a", "messages": [user("a")]}, "input", "not both"),
        ({"input": []}, "input", "is empty"),
        ({"input": ["a", ""]}, "input[1]", "is empty"),
        ({"input": ["a", 1.5]}, "input[1]", "must be a string"),
        ({"input": [1, "a"]}, "input", "other values too"),
        ({"input": [[1, -1]]}, "input[0]", "has token -1"),
        ({"input": [[99_999]]}, "input[0]", "check_embedding_ctx_length=False"),
        ({"input": ["a"] * 2049}, "input", "limit of 2048"),
        (
            {"input": {"content": [{"type": "image_url", "image_url": "data:,a"}]}},
            "input.content[0].image_url",
            "",
        ),
        ({"messages": ["a"]}, "messages[0]", "conversation"),
        ({"input": "a", "dimensions": 49}, "dimensions", "have 48"),
        ({"input": "a", "dimensions": 0}, "dimensions", ">= 1"),
        ({"input": "a", "encoding_format": "bytes"}, "encoding_format", "base64"),
        ({"input": "a", "embed_dtype": "float16"}, "embed_dtype", "not supported"),
        ({"input": "a", "prompt_name": "other"}, "prompt_name", "default"),
        ({"input": [5], "instruction": "Be brief."}, "input", "takes no instruction"),
        ({"input": "a", "truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "must be -1"),
        ({"input": "a", "truncate_prompt_tokens": 2}, "truncate_prompt_tokens", "end alone"),
    ],
)
async def test_a_bad_request_names_its_field(embedder, fields, param, cause):
    named, message = await error_of(embedder, ROUTE, **fields)
    assert (named, cause in message) == (param, True), message


async def test_each_kind_of_model_refuses_the_others_routes(embedder, server):
    assert "/v1/embeddings" in (await error_of(embedder, "/v1/chat/completions", messages=[user("a")]))[1]
    assert "--runner pooling" in (await error_of(server, ROUTE, input="a"))[1]


async def test_an_embedder_scores_by_the_cosine_under_its_prompts(embedder, reference):
    documents = ["a dog", {"content": user(PICTURE)["content"]}]
    reply = await embedder.http.post("/score", json={"queries": "a fox", "documents": documents})
    theirs = np.stack([reference.encode_document(document) for document in ("a dog", PICTURE)])
    assert_close([entry["score"] for entry in reply.json()["data"]], theirs @ reference.encode_query("a fox"))


@pytest.mark.parametrize(("mode", "normalizes"), [("mean", False), ("lasttoken", True)])
async def test_a_text_model_takes_its_prompt_as_plain_text(tmp_path, mode, normalizes):
    """Early versions of these files know no templates. A mean needs every row, and so no prefix hit."""
    source = save_text_model(tmp_path / "source", "qwen3", head_dim=16, tie_word_embeddings=False)
    (source / "chat_template.jinja").unlink()
    edit_json(source / "tokenizer_config.json", pad_token="<end_of_utterance>")
    reference = save_embedder(source, folder := tmp_path / "embedder", mode, normalizes)
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 200, "do_lower_case": false}')
    old = {"word_embedding_dimension": 48, "pooling_mode_mean_tokens": mode == "mean"}
    (folder / "1_Pooling/config.json").write_text("{}")
    edit_json(folder / "1_Pooling/config.json", **old, pooling_mode_lasttoken=mode != "mean")
    async with serving(folder, max_num_batched_tokens=30, kv_cache_mb=0.12) as server:
        assert server.pipeline.backend.max_model_len == 200
        for _ in range(2):
            vectors, reuse = await embedded(server, input=TEXTS * 3)
            assert_close(vectors, np.concatenate([reference.encode(TEXTS, batch_size=1)] * 3))
        assert bool(reuse["cached_tokens"]) == (mode != "mean")


@pytest.mark.parametrize("impl", ["auto", "transformers"])
async def test_a_generating_model_pools_its_last_row_when_asked(tiny_vision, oracle, impl, tmp_path):
    messages = [user(PICTURE, "In one word:")]
    adapter = save_adapter(oracle.model, tmp_path, 1, linear_modules(oracle.model, DECODER))
    oracles = {"model": oracle} | ({"tuned": with_adapter(oracle, adapter)} if impl == "auto" else {})
    settings = {
        "runner": "pooling",
        "model_impl": impl,
        "lora_modules": modules(tuned=adapter) * (impl == "auto"),
    }
    async with serving(tiny_vision, **settings) as server:
        for name, each in oracles.items():
            with torch.no_grad():
                rows = each.model(**each.inputs(messages), output_hidden_states=True).hidden_states[-1]
            vectors, _ = await embedded(server, model=name, messages=messages, add_generation_prompt=True)
            assert_close(vectors[0], unit(rows[0, -1]))


def test_python_embeds_texts_media_chats_and_whole_prompts(reference, folder, tmp_path):
    PICTURE.save(path := tmp_path / "a.png")
    with LLM(folder, dtype="float32") as llm:
        tokenizer = llm.get_tokenizer()
        chat = [turn("system", PROMPTS["default"]), user({"type": "image"})]
        whole = tokenizer.apply_chat_template(
            chat, chat_template=reference.processor.chat_template, add_generation_prompt=True, tokenize=False
        )
        media = {"multi_modal_data": {"image": path}}
        outputs = llm.embed(["a dog", media, [user(PICTURE)], media | {"prompt": whole}], use_tqdm=False)
        (short,) = llm.embed("a dog", pooling_params=PoolingParams(dimensions=5), prompt_name="query")
        (scored,) = llm.score("a dog", [media], use_tqdm=False)
    expected = [reference.encode("a dog"), *[reference.encode(PICTURE)] * 3]
    assert_close([output.outputs.embedding for output in outputs], np.stack(expected))
    assert_close(short.outputs.embedding, unit(reference.encode_query("a dog")[:5]))
    assert_close(scored.outputs.score, reference.encode_query("a dog") @ reference.encode_document(PICTURE))


def test_an_embedder_on_the_hub_comes_with_its_modules(reference, folder, site, monkeypatch, tmp_path):
    files = {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
    fetched = publish(site, monkeypatch, files | {"onnx/config.json": b"{}"})
    code = "from foveal.models.download import find_model; find_model('owner/model')"
    subprocess.run([sys.executable, "-c", code], env=hub_at(site.url(""), tmp_path), check=True)
    assert "1_Pooling/config.json" in fetched == files.keys()


@pytest.mark.parametrize(
    ("file", "values", "cause"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "max"}, "mode 'max'"),
        ("1_Pooling/config.json", {"pooling_mode": "mean", "include_prompt": False}, "include_prompt"),
        (
            "sentence_bert_config.json",
            {"processing_kwargs": {"text": {"add_special_tokens": False}}},
            "text.add_sp",
        ),
        (
            "sentence_bert_config.json",
            {"processing_kwargs": {"chat_template": {"chat_template": "a"}}},
            "template 'a'",
        ),
        (
            "config_sentence_transformers.json",
            {"prompts": ["a"]},
            r"transformers\.json cannot be read.*prompts",
        ),
        ("modules.json", None, "Dense"),
        ("config.json", {"is_causal": False}, "is_causal"),
    ],
)
async def test_what_is_not_supported_stops_the_start_by_name(
    reference, folder, tmp_path, file, values, cause
):
    copy = shutil.copytree(folder, tmp_path / "copy")
    if values:
        edit_json(copy / file, **values)
    else:
        (copy / file).write_text((copy / file).read_text().replace(".Normalize", ".Dense"))
    with pytest.raises(StartError, match=cause):
        async with serving(copy):
            pass
