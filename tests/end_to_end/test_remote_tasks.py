"""Embeddings, scores and adapters on `--backend`: carried where a protocol has them, and else a 400."""

import grpc
import pytest

from tests.support.adapters import modules
from tests.support.embedders import assert_close, embedded, error_of, save_embedder, save_reranker, unit
from tests.support.payloads import fronting
from tests.support.pictures import noise, user
from tests.support.workers import STAND_INS, vector_of

each_kind = pytest.mark.parametrize("kind", STAND_INS)
TUNED = modules(tuned="on/the/worker", other="elsewhere")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("embedder")


@pytest.fixture(scope="module")
def reference(tiny, folder):
    return save_embedder(tiny("qwen3_vl"), folder)


@each_kind
async def test_a_worker_embeds_the_ids_of_sentence_transformers_and_no_media(kind, reference, folder):
    texts = ["a fox", "a lazy dog"]
    ids = [reference.preprocess([text], prompt="Find it.")["input_ids"][0].tolist() for text in texts]
    async with fronting(folder, kind, lora_modules=TUNED) as (server, worker):
        vectors, _ = await embedded(server, input=texts, instruction="Find it.", dimensions=3)
        assert sorted(map(worker.ids, worker.requests)) == sorted(ids)
        assert_close(vectors, [unit(vector_of(each)[:3]) for each in ids])
        for fields, param in [
            ({"messages": [user(noise(1))]}, "messages[0].content[0].image_url"),
            ({"input": "a", "use_activation": False}, "use_activation"),
            ({"input": "a", "model": "tuned"}, "model"),
        ]:
            assert (await error_of(server, "/v1/embeddings", **fields))[0] == param
        assert len(worker.requests) == 2


async def test_a_worker_without_embeddings_is_a_400_and_a_bad_vector_a_500(reference, folder):
    async with fronting(folder, "vllm") as (server, worker):
        worker.embed = lambda ids: [1.0, float("nan")]
        reply = await server.http.post("/v1/embeddings", json={"input": "a"})
        assert (reply.status_code, "not finite" in reply.text) == (500, True)
        worker.before = lambda request, context: context.abort(grpc.StatusCode.UNIMPLEMENTED, "too old")
        assert "gives no embeddings" in (await error_of(server, "/v1/embeddings", input="b"))[1]


@each_kind
async def test_no_protocol_has_a_rerankers_score(kind, tiny, tmp_path):
    save_reranker(tiny("qwen3_vl"), tmp_path)
    async with fronting(tmp_path, kind) as (server, worker):
        assert "reranker's score" in (await error_of(server, "/v1/rerank", query="a", documents=["b"]))[1]
        assert not worker.requests


@pytest.mark.parametrize("kind", ["vllm", "trtllm"])
async def test_an_adapter_is_refused_where_no_field_can_name_it(kind, tiny_vision):
    async with fronting(tiny_vision, kind, lora_modules=TUNED) as (server, worker):
        param, message = await error_of(server, "/v1/completions", prompt="a", model="tuned")
        assert (param, "LoRA" in message, worker.requests) == ("model", True, [])


async def test_an_adapter_goes_to_the_sglang_that_has_it_under_that_workers_id(tiny_vision):
    async with fronting(tiny_vision, "vllm", "sglang", lora_modules=TUNED) as (server, vllm, sglang):
        sglang.adapters = {"tuned": "f00d"}
        for _ in range(3):
            await server.chat([user("a")], 2, model="tuned")
        assert ([request.lora_id for request in sglang.requests], vllm.requests) == (["f00d"] * 3, [])
    async with fronting(tiny_vision, "sglang", lora_modules=TUNED) as (server, _):
        assert "--lora-paths" in (await error_of(server, "/v1/completions", prompt="a", model="other"))[1]
