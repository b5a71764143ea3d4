"""A request sets its resolution, and every count and every cache agrees with it."""

import math

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from foveal.server.openai.messages import ChatFields, read_chat
from foveal.server.reading.fields import Reader
from tests.support.checkpoints import CONTEXT, ROWS, TILE
from tests.support.clips import film, moving, video
from tests.support.pictures import encoded, image, noise, turn, user
from tests.support.servers import details, serving, tokens_of

edges = st.integers(1, 6 * TILE)
targets = st.integers(2, 6 * TILE)  # transformers fails when it resizes to a single pixel
options = st.fixed_dictionaries(
    {},
    optional={
        "size": st.fixed_dictionaries({"longest_edge": targets})
        | st.fixed_dictionaries({"height": targets, "width": targets}),
        "do_image_splitting": st.booleans(),
        "do_resize": st.booleans(),
        "resample": st.integers(0, 3),
        "do_normalize": st.booleans(),
        "do_rescale": st.booleans(),
        "rescale_factor": st.sampled_from([1 / 255, 1 / 128]),
        "image_mean": st.sampled_from([0.25, [0.485, 0.456, 0.406]]),
        "image_std": st.sampled_from([1.0, [0.229, 0.224, 0.225]]),
    },
)


@settings(max_examples=120)
@given(width=edges, height=edges, options=options, scoped=st.booleans(), on_part=st.booleans())
@example(width=1, height=1, options={}, scoped=False, on_part=False)
@example(width=3000, height=8, options={}, scoped=False, on_part=False)
async def test_the_plan_tokenize_usage_and_the_processor_agree(
    shared_server, oracle, width, height, options, scoped, on_part
):
    server, picture = shared_server, noise(0, width, height)
    expected = oracle.chat([user(picture, "what is it?")], 3, ignore_eos=True, **options)
    stated = {"mm_processor_kwargs": {"images_kwargs": options} if scoped else options}
    messages = [user(image(picture, **stated if on_part else {}), "what is it?")]
    fields = {} if on_part else stated

    prompt = read_chat(Reader(), server.pipeline.options, ChatFields(messages=messages, **fields))
    (item,) = (await server.prepare(prompt)).items
    counted = (await server.post(messages, "/tokenize", **fields)).json()
    reply = await server.chat(messages, 3, ignore_eos=True, **fields)
    assert counted["tokens"] == reply.prompt_token_ids == expected.prompt
    assert counted["count"] == reply.usage.prompt_tokens == len(expected.prompt)
    rows = expected.prompt.count(oracle.processor.image_token_id)
    assert sum(item.plan.unit_rows) == details(reply).multimodal_tokens["image"] == rows
    assert tokens_of(reply) == expected.tokens


@settings(max_examples=40)
@given(width=edges, height=edges, cap=st.integers(1, 11 * TILE**2))
async def test_max_pixels_gives_the_largest_layout_within_it_or_else_the_smallest(
    shared_server, oracle, width, height, cap
):
    picture, fitting = noise(0, width, height), TILE
    for edge in (2 * TILE, 3 * TILE):  # up to the model's own
        made = oracle.processor.image_processor(
            [[picture]], size={"longest_edge": edge}, return_row_col_info=True
        )
        fitting = edge if math.prod([made["rows"][0][0], made["cols"][0][0]]) * TILE**2 <= cap else fitting
    expected = oracle.chat([user(picture)], 3, ignore_eos=True, size={"longest_edge": fitting})
    reply = await shared_server.chat(
        [user(picture)], 3, ignore_eos=True, mm_processor_kwargs={"max_pixels": cap}
    )
    assert (reply.prompt_token_ids, tokens_of(reply)) == (expected.prompt, expected.tokens)


async def test_option_sets_never_share_a_wrong_entry(server, tiny_vision):
    """Most of these have the same tokens, and two have the same resized pixels too."""
    sets = [{}, {"resample": 0}, {"image_mean": 0.1}, {"size": {"longest_edge": 80}}]
    sets += [{"do_image_splitting": False}, {"max_pixels": 1}]

    async def answers(running):
        asks = (running.chat([user(noise(31), "and?")], mm_processor_kwargs=s, logprobs=True) for s in sets)
        return [[entry.logprob for entry in (await ask).choices[0].logprobs.content] for ask in asks]

    async with serving(tiny_vision, enable_prefix_caching=False, encoder_cache_mb=0) as fresh:
        sets.reverse()
        expected = (await answers(fresh))[::-1]
        sets.reverse()
    for _ in ("cold", "cached"):
        assert await answers(server) == [pytest.approx(scores, abs=1e-4) for scores in expected]
    assert len({round(scores[0], 3) for scores in expected}) == len(sets)


DEFAULTS = {"size": {"longest_edge": 3 * TILE}, "do_image_splitting": True, "image_std": 0.5, "resample": 1}
SMALL = {"size": {"longest_edge": 2 * TILE}, "resample": 3}


@pytest.mark.parametrize(
    "spellings",
    [
        [
            None,
            {},
            DEFAULTS,
            {"images_kwargs": DEFAULTS},
            {"max_pixels": 10**8},
            {"merge_kernel_size": [2, 2]},
        ],
        [SMALL, dict(reversed(SMALL.items())), {"images_kwargs": SMALL}, {"max_pixels": 4096, "resample": 3}],
    ],
    ids=["the defaults", "others"],
)
async def test_spellings_of_the_same_options_hit_the_same_entry(server, spellings):
    messages, keys, reuse = [user(noise(32), "and?")], set(), []
    for stated in spellings:
        prompt = read_chat(
            Reader(), server.pipeline.options, ChatFields(messages=messages, mm_processor_kwargs=stated)
        )
        keys.add((await server.prepare(prompt)).items[0].key)
        reuse.append(details(await server.chat(messages, mm_processor_kwargs=stated)))
    assert len(keys) == 1
    assert [(r.encoded_tokens > 0, r.cached_tokens > 0) for r in reuse[1:]] == [(False, True)] * len(
        reuse[1:]
    )
    assert reuse[0].encoded_tokens > 0


@pytest.mark.parametrize(
    ("stated", "tiles", "frames"),
    [
        ({}, 10, 4),
        ({"videos_kwargs": {"fps": 2}}, 10, 8),
        ({"videos_kwargs": {"num_frames": 2, "size": {"longest_edge": TILE}}}, 10, 2),
        ({"images_kwargs": {"max_pixels": 4096, "fps": 2}}, 5, 4),
        ({"max_pixels": 4096, "fps": 2}, 5, 8),
        ({"max_pixels": 1, "images_kwargs": {"size": {"longest_edge": 2 * TILE}}}, 5, 4),
    ],
    ids=str,
)
async def test_a_scoped_key_moves_only_its_own_modality(server, stated, tiles, frames):
    reply = await server.chat([user(noise(0), video(film(moving(40))))], 1, mm_processor_kwargs=stated)
    assert details(reply).multimodal_tokens == {"image": tiles * ROWS, "video": frames * ROWS}


async def test_an_image_option_leaves_a_video_s_pixels_alone_and_the_reverse(server):
    messages = [user(noise(33), video([noise(34), noise(35)]))]
    await server.chat(messages, 1)
    for scope, units in (("images_kwargs", 10), ("videos_kwargs", 2)):
        reply = await server.chat(messages, 1, mm_processor_kwargs={scope: {"resample": 2}})
        assert details(reply).encoded_tokens == units * ROWS


async def test_a_resolution_on_one_part_applies_to_that_part_alone(server):
    reply = await server.chat([user(image(noise(0), mm_processor_kwargs={"max_pixels": 1}), noise(0))], 1)
    assert details(reply).multimodal_tokens == {"image": (1 + 10) * ROWS}


async def test_a_request_s_max_pixels_beats_the_server_s_size(tiny_vision):
    async with serving(tiny_vision, mm_processor_kwargs={"size": {"longest_edge": TILE}}) as server:
        replies = [
            await server.chat([user(noise(0))], 1, mm_processor_kwargs=s) for s in ({}, {"max_pixels": 4096})
        ]
    assert [details(reply).multimodal_tokens["image"] for reply in replies] == [ROWS, 5 * ROWS]


@pytest.mark.parametrize("detail", [None, "auto", "high"])
async def test_any_detail_but_low_is_the_default(server, detail):
    part = image(noise(0), uuid=None, mm_processor_kwargs=None)
    part["image_url"]["detail"] = detail
    assert await server.count([user(part)], media_io_kwargs=None) == await server.count([user(noise(0))])


async def test_an_unknown_option_is_named_in_warnings(server):
    part = image(noise(0), mm_processor_kwargs={"fps": 1})
    for route in ("/v1/chat/completions", "/tokenize"):
        reply = await server.post([user(part)], route, mm_processor_kwargs={"min_pixels": 4})
        assert reply.json()["warnings"] == [
            "unknown field 'mm_processor_kwargs.min_pixels' was ignored",
            "unknown field 'messages[0].content[0].mm_processor_kwargs.fps' was ignored",
        ]


async def test_tokenize_reads_only_headers_and_counts_what_is_too_long_to_run(server):
    generated = (await server.stats()).generated_tokens
    assert await server.count([user(encoded(noise(0))[:60])]) == await server.count([user(noise(0))])
    assert await server.count([user(*[noise(0)] * 30)]) > CONTEXT
    assert (await server.stats()).generated_tokens == generated


async def test_tokenize_and_detokenize_undo_each_other(server, oracle):
    text = "<|im_start|>the quick <video> é"
    counted = (await server.http.post("/tokenize", json={"prompt": text, "return_token_strs": True})).json()
    ids = oracle.tokenizer.encode(text)
    pieces = oracle.tokenizer.convert_ids_to_tokens(ids)
    assert counted == {"count": len(ids), "max_model_len": CONTEXT, "tokens": ids, "token_strs": pieces}
    assert (await server.http.post("/detokenize", json={"tokens": ids})).json() == {"prompt": text}


@pytest.mark.parametrize(
    ("route", "body", "status", "param"),
    [
        ("/tokenize", {}, 400, "messages"),
        ("/tokenize", {"prompt": "a", "messages": []}, 400, "prompt"),
        ("/tokenize", {"messages": [turn("user", "a")], "tools": [{}]}, 400, "tools[0].function"),
        ("/tokenize", {"prompt": "a", "model": "gpt"}, 404, "model"),
        ("/detokenize", {"tokens": [-1]}, 400, "tokens"),
        ("/detokenize", {"tokens": ["a"]}, 400, "tokens[0]"),
    ],
    ids=str,
)
async def test_a_mistake_in_a_count_is_named(server, route, body, status, param):
    response = await server.http.post(route, json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (status, param)
