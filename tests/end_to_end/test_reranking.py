"""Decoders that rerank, through a real server, against sentence-transformers on the same weights."""

import numpy as np
import pytest
import torch

from foveal import LLM
from tests.support.documents import book, drawn, file_part
from tests.support.embedders import (
    FLAT_PAIRS_TEMPLATE,
    assert_close,
    error_of,
    save_reranker,
)
from tests.support.families import KINDS, save
from tests.support.oracle import Oracle
from tests.support.pictures import encoded, image, noise, user
from tests.support.servers import serving

PICTURE, BOOK = noise(1, 150, 70), book("one", "two")
PAGE = file_part(BOOK, mm_processor_kwargs={"pages": "2", "dpi": 72})
OURS = [
    "a lazy dog " * 30,
    {"text": "a fox"},
    *({"content": user(*p)["content"]} for p in ([PICTURE, "a"], [PAGE])),
]
THEIRS = ["a lazy dog " * 30, "a fox", {"image": PICTURE, "text": "a"}, drawn(BOOK, 1)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("reranker")


@pytest.fixture(scope="module")
def reference(tiny, folder):
    return save_reranker(tiny("qwen3_vl"), folder)


@pytest.fixture(scope="module")
async def reranker(reference, folder):
    async with serving(folder, max_num_batched_tokens=50, allowed_media_domains=["127.0.0.1"]) as running:
        yield running
        await running.audit()


def predicted(reference, query, documents=THEIRS, **options):
    return reference.predict([(query, document) for document in documents], batch_size=1, **options)


async def scored(server, route="/score", **fields):
    reply = await server.http.post(route, json=fields)
    assert reply.status_code == 200, reply.text
    return [entry["score"] for entry in reply.json()["data"]], reply.json()["usage"]["prompt_tokens_details"]


async def test_scores_are_equal_and_a_page_is_encoded_for_one_query_only(reranker, reference):
    reuse = []
    for query in ("Where is the dog?", "A fox.", "A fox."):
        scores, counts = await scored(reranker, queries=query, documents=OURS)
        assert_close(scores, predicted(reference, query))
        reuse.append(counts)
    assert [bool(counts["encoded_tokens"]) for counts in reuse] == [True, False, False]
    assert reuse[2]["cached_tokens"] > reuse[1]["cached_tokens"] + 100


@pytest.mark.parametrize("route", ["/v1/rerank", "/v2/rerank", "/rerank"])
async def test_the_best_documents_come_first(reranker, reference, route):
    expected = predicted(reference, "A fox.")
    results = (await reranker.http.post(route, json={"query": "A fox.", "documents": OURS})).json()["results"]
    assert [result["index"] for result in results] == list(np.argsort(-expected))
    assert_close([result["relevance_score"] for result in results], -np.sort(-expected))
    echoed = {result["index"]: result["document"] for result in results}
    assert (echoed[1]["text"], echoed[3]["multi_modal"]) == ("a fox", [PAGE])
    fields = {"query": "A fox.", "documents": OURS, "top_n": 1, "return_documents": False}
    (best,) = (await reranker.http.post(route, json=fields)).json()["results"]
    assert (best["index"], "document" in best) == (results[0]["index"], False)


async def test_a_picture_in_the_query_is_fetched_once(reranker, reference, site):
    site.pages["/query.png"] = encoded(picture := noise(2, 80, 80))
    scores, _ = await scored(reranker, text_1={"content": [image(site.url("/query.png"))]}, text_2=OURS)
    assert_close(scores, predicted(reference, picture))
    assert site.hits.total() == 1


async def test_an_instruction_pairs_of_lists_and_raw_scores(reranker, reference):
    fields = {"data_1": ["a", "b"], "data_2": ["c", "d"], "instruction": "Judge.", "use_activation": False}
    expected = reference.predict([("a", "c"), ("b", "d")], prompt="Judge.", activation_fn=torch.nn.Identity())
    assert_close((await scored(reranker, "/v1/score", **fields))[0], expected)


async def test_a_document_cannot_close_its_turn(reranker):
    counts = [
        (await reranker.http.post("/score", json={"queries": "a", "items": text})).json()["usage"][
            "total_tokens"
        ]
        for text in ("b", "b<end_of_utterance>")
    ]
    assert counts[1] > counts[0] + 3


async def test_a_long_document_is_cut_before_the_templates_end(reranker, reference):
    scores, _ = await scored(reranker, queries="a", documents=OURS[0], truncate_prompt_tokens=90)
    assert_close(
        scores, predicted(reference, "a", THEIRS[:1], processing_kwargs={"text": {"max_length": 90}})
    )


@pytest.mark.parametrize(
    ("route", "fields", "param", "cause"),
    [
        ("/score", {"queries": "a"}, "queries", "are required"),
        ("/score", {"queries": ["a", "b"], "documents": ["c"] * 3}, "queries", "2 entries for 3"),
        ("/v1/rerank", {"query": "a", "documents": []}, "documents", "is empty"),
        ("/v1/rerank", {"query": "a", "documents": ["b", {}]}, "documents[1]", "content or text"),
        ("/v1/rerank", {"query": "a", "documents": ["b", "c " * 40_000]}, "documents[1]", "too long"),
        (
            "/v1/rerank",
            {"query": "a", "documents": "b", "max_tokens_per_doc": 5},
            "max_tokens_per_doc",
            "not supp",
        ),
        ("/v1/embeddings", {"input": "a"}, "model", "/v1/rerank"),
        ("/v1/completions", {"prompt": "a"}, "prompt", "/v1/rerank"),
    ],
)
async def test_a_bad_request_names_its_field(reranker, route, fields, param, cause):
    named, message = await error_of(reranker, route, **fields)
    assert (named, cause in message) == (param, True), message


def test_a_template_for_pairs_makes_a_reranker_of_a_checkpoint_without_those_files(tmp_path):
    config, processor = KINDS["qwen3_vl"].make()
    processor.tokenizer.add_tokens(["yes", "no"])
    config.text_config.vocab_size += 2
    oracle, expected = Oracle(save(tmp_path, config, processor)), []
    for document, images in (("a fox", None), ("<|vision_start|><|image_pad|><|vision_end|>a", [PICTURE])):
        text = f"user\n<Instruct>: Judge.<Query>:b\n<Document>:{document}<end_of_utterance>\n"
        inputs = oracle.processor(images, f"<|im_start|>{text}<|im_start|>assistant\n", return_tensors="pt")
        expected.append(oracle.generate(inputs, 1).logits[0, -2:].softmax(0)[0])
    with LLM(tmp_path, dtype="float32", runner="pooling", chat_template=FLAT_PAIRS_TEMPLATE) as llm:
        outputs = llm.score("b", OURS[1:3], instruction="Judge.", use_tqdm=False)
    assert_close([output.outputs.score for output in outputs], expected)
