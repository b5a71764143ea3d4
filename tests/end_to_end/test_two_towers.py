"""CLIP, SigLIP and SigLIP 2 through a real server, against transformers on the same weights."""

import asyncio

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from foveal.errors import StartError
from foveal.models.checkpoint import load_checkpoint
from foveal.models.download import find_model
from tests.support.adapters import modules, save_adapter, with_adapter
from tests.support.documents import book, drawn, file_part
from tests.support.embedders import TowersOracle, assert_close, embedded, error_of, save_two_towers
from tests.support.pictures import image, noise, shape, user
from tests.support.servers import serving

SIGLIP, SIGLIP2 = "google/siglip-base-patch16-224", "google/siglip2-base-patch16-224"
TEXTS = ["A quick, brown fox!", "a dog", "the lazy  dog/fox"]
PICTURES = [noise(1, 150, 70), noise(2, 33, 90), noise(3, 32, 32)]


def inputs(*given):
    return [each if isinstance(each, str) else {"content": user(each)["content"]} for each in given]


@pytest.fixture(scope="module", params=["clip", "siglip", "siglip2"])
async def towers(request, tmp_path_factory):
    folder = save_two_towers(tmp_path_factory.mktemp(request.param), request.param)
    oracle = TowersOracle(folder)
    adapter = save_adapter(oracle.model, tmp_path_factory.mktemp("adapter"), 1)
    async with serving(folder, max_num_batched_tokens=30, lora_modules=modules(tuned=adapter)) as server:
        yield server, {"model": oracle, "tuned": with_adapter(oracle, adapter)}
        await server.audit()


async def test_texts_and_pictures_are_equal_alone_together_and_with_an_adapter(towers):
    server, oracles = towers
    batches = [embedded(server, model=name, input=inputs(*TEXTS, *PICTURES)) for name in oracles]
    for (name, oracle), (together, _) in zip(oracles.items(), await asyncio.gather(*batches), strict=True):
        expected = [*map(oracle.text, TEXTS), *map(oracle.image, PICTURES)]
        assert_close(together, expected)
        for one, vector in zip(inputs(*TEXTS, *PICTURES), expected, strict=True):
            alone, reuse = await embedded(server, model=name, input=one)
            assert_close(alone[0], vector)
            assert not reuse["encoded_tokens"]
    assert (together[0] - oracles["model"].text(TEXTS[0])).abs().max() > 0.01


async def test_uuids_pages_and_ranking_work_as_on_any_model(towers):
    server, oracle, data = towers[0], towers[1]["model"], book("one", "two")
    await embedded(server, messages=[user(image(picture := noise(4), uuid="u"))])
    vectors, _ = await embedded(
        server,
        input=inputs(image(None, uuid="u"), file_part(data, mm_processor_kwargs={"pages": "2", "dpi": 72})),
    )
    assert_close(vectors, [oracle.image(picture), oracle.image(drawn(data, 1))])
    reply = await server.http.post("/v1/rerank", json={"query": TEXTS[1], "documents": inputs(*PICTURES)})
    scores = torch.stack([*map(oracle.image, PICTURES)]) @ oracle.text(TEXTS[1])
    assert_close(
        [result["relevance_score"] for result in reply.json()["results"]], scores.sort(descending=True).values
    )


async def test_a_long_text_is_refused_unless_it_may_be_cut(towers):
    server, oracle, text = towers[0], towers[1]["model"], "the quick brown fox " * 200
    assert "truncate_prompt_tokens" in (await error_of(server, "/v1/embeddings", input=text[:110]))[1]
    vectors, _ = await embedded(server, input=text, truncate_prompt_tokens=-1)
    assert_close(vectors[0], oracle.text(text, truncation=True))


async def test_an_input_is_one_text_or_one_picture(towers):
    for parts, cause in [
        (("a", PICTURES[0]), "one text or one image"),
        (PICTURES[:2], "one text or one image"),
        ((file_part(book("one", "two")),), "has 2 pages"),
    ]:
        assert cause in (await error_of(towers[0], "/v1/embeddings", messages=[user(*parts)]))[1]
    assert "/v1/embeddings" in (await error_of(towers[0], "/v1/chat/completions", messages=[user("a")]))[1]


async def test_naflex_takes_a_budget_and_other_paths_are_refused(tmp_path):
    oracle = TowersOracle(folder := save_two_towers(tmp_path, "siglip2", exact_in_bf16=False))
    async with serving(folder) as server:
        for options, patches in (({"max_num_patches": 50}, 50), ({"max_pixels": 6 * 64}, 6)):
            vectors, _ = await embedded(
                server, input=inputs(PICTURES[0], "a dog"), mm_processor_kwargs=options
            )
            assert_close(vectors, [oracle.image(PICTURES[0], max_num_patches=patches), oracle.text("a dog")])
    for flags, cause in (
        ({"runner": "generate"}, "only gives vectors"),
        ({"model_impl": "transformers"}, "tuned path"),
    ):
        with pytest.raises(StartError, match=cause):
            async with serving(folder, **flags):
                pass


@pytest.mark.long
@pytest.mark.parametrize("name", [SIGLIP, SIGLIP2])
async def test_real_weights_find_a_picture_by_a_sentence_as_transformers_does(name):
    oracle = TowersOracle(folder := find_model(name))
    texts = ["a red circle", "a blue square", "A green circle, on white."]
    pictures = [shape("red"), shape("blue", "rectangle"), shape("green")]
    async with serving(folder) as server:
        vectors, _ = await embedded(server, input=inputs(*texts, *pictures))
    assert_close(vectors, [*map(oracle.text, texts), *map(oracle.image, pictures)])
    assert (vectors[:3] @ vectors[3:].T).argmax(1).tolist() == [0, 1, 2]


@pytest.mark.long
def test_siglips_tokenizer_equals_the_one_that_transformers_runs_through_sentencepiece():
    folder = find_model(SIGLIP)
    ours, theirs = load_checkpoint(folder).tokenizer, TowersOracle(folder).processor.tokenizer
    words = "a", "Photo", "of", "dogs", "Größe", "naïve", "港口", "🙂", "\uff21\uff22", "½", "ΟΔΟΣ", "2024"
    pieces = st.sampled_from([*words, *" \t\n\xa0,.!?/<>-_'\u2019—…", "  ", " ", " "])

    @settings(max_examples=3000)
    @given(st.lists(pieces, max_size=8).map("".join))
    @example("the word ooooooh")  # two splits are equally likely
    @example("a</s>b <unk> c</s>")
    def check(text):
        assert ours.encode(text, True) == theirs(text)["input_ids"]

    check()
