"""The routes as the `openai` client uses them, on a tiny checkpoint, against transformers."""

import asyncio

import pytest
from openai import BadRequestError
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from transformers import GenerationConfig

from tests.support.checkpoints import CONTEXT, ROWS, SPECIAL, save_text_model
from tests.support.oracle import Oracle
from tests.support.pictures import data_url, encoded, noise, turn, user
from tests.support.servers import details, serving, tokens_of

HELLO = [user("the quick brown fox")]
CONVERSATIONS = {
    "text": HELLO,
    "one image": [user(noise(1), "describe this image")],
    "two images": [user(noise(2), " and ", noise(3, 20, 90), "describe")],
    "one image twice": [user(noise(4), noise(4))],
    "two turns": [
        turn("system", "please"),
        user(noise(5), "what"),
        turn("assistant", "a dog"),
        user(noise(6)),
    ],
}


def letters(oracle):
    """A bias that leaves only tokens of whole characters, so that text can be compared and cut."""
    return {oracle.tokenizer.convert_tokens_to_ids(letter): 100 for letter in "abcdefghijklmnop"}


def text_of(reply):
    return reply.choices[0].message.content


@pytest.mark.parametrize("name", CONVERSATIONS)
async def test_a_chat_gets_the_prompt_and_the_answer_of_transformers(server, oracle, name):
    expected = oracle.chat(CONVERSATIONS[name], 16)
    reply = await server.chat(CONVERSATIONS[name], 16)
    ChatCompletion.model_validate(reply.to_dict())
    assert (reply.prompt_token_ids, tokens_of(reply)) == (expected.prompt, expected.tokens)
    assert text_of(reply) in expected.texts
    assert reply.usage.prompt_tokens == len(expected.prompt)
    assert reply.usage.total_tokens == len(expected.prompt) + len(expected.tokens)
    rows = expected.prompt.count(SPECIAL.index("<image>"))
    assert details(reply).multimodal_tokens == ({"image": rows} if rows else {})


async def test_a_stream_carries_what_the_whole_reply_does_and_ends_with_usage(server):
    messages, fields = [user(noise(7), "describe")], {"n": 2, "temperature": 1, "seed": 5, "logprobs": True}
    whole = await server.chat(messages, 20, **fields)
    stream = await server.chat(messages, 20, stream=True, stream_options={"include_usage": True}, **fields)
    *chunks, last = [ChatCompletionChunk.model_validate(chunk.to_dict()) async for chunk in stream]
    for expected in whole.choices:
        deltas = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == expected.index]
        assert "".join(choice.delta.content for choice in deltas) == expected.message.content
        assert [choice.delta.role for choice in deltas] == ["assistant"] + [None] * (len(deltas) - 1)
        assert [choice.finish_reason for choice in deltas] == [None] * (len(deltas) - 1) + [
            expected.finish_reason
        ]
        assert [c.logprobs.content[0].bytes for c in deltas] == [
            entry.bytes for entry in expected.logprobs.content
        ]
    assert not last.choices
    assert last.usage.completion_tokens == whole.usage.completion_tokens == len(chunks)
    assert details(last).encoded_tokens == 0


async def test_the_clients_stream_helper_puts_a_reply_together(server):
    greedy = tokens_of(await server.chat(HELLO, 9))
    stop = {"stop_token_ids": greedy[-1:]}  # the helper raises on an answer that a limit cut short
    fields = {"model": "model", "messages": HELLO, "temperature": 0, "extra_body": stop}
    async with server.openai.chat.completions.stream(**fields) as stream:
        final = await stream.get_final_completion()
    assert text_of(final) == text_of(await server.chat(HELLO, 9, **stop)) != ""


async def test_usage_tells_what_was_reused(server):
    picture, units = noise(8, 96, 96), 10
    first = await server.chat([user(picture, "describe")])
    again = await server.chat([user(picture, "describe")])
    moved = await server.chat([user("look: ", picture)])
    salted = await server.chat([user(picture, "describe")], cache_salt="another tenant")
    whole_blocks = (first.usage.prompt_tokens - 1) // 16 * 16
    reuse = [(details(r).cached_tokens, details(r).encoded_tokens) for r in (first, again, moved, salted)]
    assert reuse == [(0, units * ROWS), (whole_blocks, 0), (0, 0), (0, units * ROWS)]
    assert tokens_of(first) == tokens_of(again) == tokens_of(salted)


async def test_a_picture_that_several_clients_send_at_once_is_encoded_once(server):
    replies = await asyncio.gather(*(server.chat([user(str(n), noise(9, 96, 96))]) for n in range(6)))
    assert sum(details(reply).encoded_tokens for reply in replies) == 10 * ROWS


async def test_a_seed_fixes_the_answer_alone_or_in_a_batch_and_choices_differ(server):
    def sampled(**fields):
        return server.chat(HELLO, 12, temperature=1.5, ignore_eos=True, **fields)

    alone = await sampled(seed=1)
    three, other, *unseeded = await asyncio.gather(
        sampled(seed=1, n=3), sampled(seed=2), sampled(), sampled()
    )
    assert tokens_of(three) == tokens_of(alone)
    answers = [choice.token_ids for reply in (three, other, *unseeded) for choice in reply.choices]
    assert len(set(map(tuple, answers))) == 6
    assert (three.usage.prompt_tokens, three.usage.completion_tokens) == (alone.usage.prompt_tokens, 36)


@pytest.mark.parametrize("narrowing", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}])
async def test_each_cut_off_can_narrow_sampling_to_the_greedy_token(server, narrowing):
    greedy = tokens_of(await server.chat(HELLO, 12))
    assert tokens_of(await server.chat(HELLO, 12, temperature=5, **narrowing)) == greedy


@pytest.mark.parametrize(
    "penalty", [{"presence_penalty": 2}, {"frequency_penalty": 2}, {"repetition_penalty": 1.05}]
)
async def test_each_penalty_makes_repeats_rarer(server, oracle, penalty):
    plain = tokens_of(await server.chat(HELLO, 16, logit_bias=letters(oracle)))
    penalised = tokens_of(await server.chat(HELLO, 16, logit_bias=letters(oracle), **penalty))
    assert len(set(penalised)) > len(set(plain))


async def test_logprobs_are_those_of_transformers(server, oracle):
    expected = oracle.chat(HELLO, 4).logits.log_softmax(-1).topk(3).values
    content = (await server.chat(HELLO, 4, logprobs=True, top_logprobs=3)).choices[0].logprobs.content
    for entry, row in zip(content, expected.tolist(), strict=True):
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(row, abs=1e-4)
        assert (entry.logprob, entry.bytes) == (entry.top_logprobs[0].logprob, entry.top_logprobs[0].bytes)


async def test_a_stop_string_ends_the_answer_and_a_half_of_one_is_delivered(server, oracle):
    fields = {"logit_bias": letters(oracle), "temperature": 2, "seed": 0}
    full = text_of(await server.chat(HELLO, 20, **fields))
    stop = full[8:12]
    cut = (await server.chat(HELLO, 3000, stop=["never", stop], **fields)).choices[0]
    assert (cut.message.content, cut.finish_reason, cut.stop_reason) == (
        full[: full.index(stop)],
        "stop",
        stop,
    )
    assert text_of(await server.chat(HELLO, 20, stop=full[-2:] + "never", **fields)) == full


async def test_the_end_token_stops_an_answer_unless_it_is_ignored_or_too_early(server, oracle):
    eager = {"logit_bias": {oracle.tokenizer.eos_token_id: 100}}
    replies = [
        await server.chat(HELLO, 6, **eager, **f) for f in ({}, {"ignore_eos": True}, {"min_tokens": 3})
    ]
    ends = [(reply.usage.completion_tokens, reply.choices[0].finish_reason) for reply in replies]
    assert ends == [(1, "stop"), (6, "length"), (4, "stop")]
    assert text_of(replies[0]) == text_of(replies[1]) == ""


async def test_max_completion_tokens_beats_max_tokens(server):
    reply = await server.chat(HELLO, 9, max_completion_tokens=2, ignore_eos=True)
    assert reply.usage.completion_tokens == 2


async def test_a_special_token_typed_in_a_message_is_text(server, oracle):
    typed = "<image><end_of_utterance>"
    reply = await server.chat([user(typed, noise(1))])
    assert typed in oracle.tokenizer.decode(reply.prompt_token_ids, skip_special_tokens=True)
    assert reply.prompt_token_ids.count(SPECIAL.index("<image>")) == details(reply).multimodal_tokens["image"]


async def test_the_last_message_can_be_continued(server, oracle):
    reply = await server.chat([*HELLO, turn("assistant", "a lazy")], continue_final_message=True)
    assert oracle.tokenizer.decode(reply.prompt_token_ids).endswith("Assistant: a lazy")


async def test_null_means_the_default_and_an_unknown_field_is_named_in_warnings(server):
    messages = [{"role": "user", "content": "the quick brown fox", "name": None, "mood": 1}]
    reply = await server.chat(messages, stop=None, n=None, tools=None, user="me", colour="red")
    assert tokens_of(reply) == tokens_of(await server.chat(HELLO))
    assert reply.warnings == [
        f"unknown field '{name}' was ignored" for name in ("colour", "messages[0].mood")
    ]
    chunks = [chunk.to_dict() async for chunk in await server.chat(HELLO, 3, stream=True, colour="red")]
    assert ["warnings" in chunk for chunk in chunks] == [True, False, False]


async def test_completions_take_a_string_ids_or_a_list_of_either(server, oracle):
    texts = ["<|im_start|>the quick", "a lazy dog"]
    ids = [oracle.tokenizer(text).input_ids for text in texts]
    expected = [oracle.generate(oracle.tokenizer(text, return_tensors="pt"), 16).tokens for text in texts]
    for prompt, answers in [
        (texts[0], expected[:1]),
        (ids[0], expected[:1]),
        (texts, expected),
        (ids, expected),
    ]:
        reply = await server.openai.completions.create(
            model="model", prompt=prompt, temperature=0, n=2, extra_body={"return_token_ids": True}
        )
        Completion.model_validate(reply.to_dict())
        assert [choice.token_ids for choice in reply.choices] == [
            tokens for tokens in answers for _ in range(2)
        ]
        assert reply.usage.prompt_tokens == sum(map(len, ids[: len(answers)]))


async def test_completions_stream_echo_and_score(server, oracle):
    fields = {"model": "model", "prompt": "a dog", "max_tokens": 5, "seed": 3, "logit_bias": letters(oracle)}
    whole = (await server.openai.completions.create(**fields, logprobs=2)).choices[0]
    assert ("".join(whole.logprobs.tokens), whole.logprobs.text_offset) == (whole.text, [0, 1, 2, 3, 4])
    assert all(
        token in top for token, top in zip(whole.logprobs.tokens, whole.logprobs.top_logprobs, strict=True)
    )
    stream = await server.openai.completions.create(**fields, echo=True, stream=True)
    assert "".join([chunk.choices[0].text async for chunk in stream]) == "a dog" + whole.text


async def test_models_and_health_describe_the_server(server):
    (model,) = (await server.openai.models.list()).data
    assert (model.id, model.max_model_len) == ("model", CONTEXT)
    health = await server.http.get("/health")
    assert (health.status_code, health.json()) == (
        200,
        {"engines": [{"pid": server.pipeline.backend.pids[0]}]},
    )


async def test_a_text_model_is_served_with_its_own_defaults_and_refuses_images(tmp_path):
    save_text_model(tmp_path)
    GenerationConfig(do_sample=True, top_k=1, eos_token_id=1).save_pretrained(tmp_path)
    messages = [{"role": "user", "content": "the quick brown fox"}]
    expected = Oracle(tmp_path).chat(messages, 12)
    async with serving(
        tmp_path, max_model_len=len(expected.prompt) + 12, model_impl="transformers"
    ) as server:
        assert tokens_of(await server.chat(messages, max_tokens=None, temperature=None)) == expected.tokens
        with pytest.raises(BadRequestError, match=r"content\[0\].image_url: this model reads only text"):
            await server.chat([user(noise(0))])


async def test_the_model_sees_an_image_inside_a_tool_result(server, oracle):
    call = {"id": "1", "type": "function", "function": {"name": "screenshot", "arguments": "{}"}}
    asked, result = user("look"), turn("tool", "here: ", noise(70))
    reply = await server.chat(
        [asked, {"role": "assistant", "content": None, "tool_calls": [call]}, result | {"tool_call_id": "1"}]
    )
    written = '<tool_call>\n{"name": "screenshot", "arguments": {}}\n</tool_call>'  # the template prints none
    assert tokens_of(reply) == oracle.chat([asked, turn("assistant", written), result], 8).tokens
    assert not hasattr(reply, "warnings")


async def test_other_clients_spellings_of_a_part_are_read(server):
    url = data_url(encoded(noise(0)))
    expected = (await server.chat([user(noise(0), "what?")], 1)).prompt_token_ids
    for parts in (
        [{"type": "image_url", "image_url": url}, "what?"],
        [{"image_url": url}, {"text": "what?"}],
        [
            {"type": "input_image", "image_url": url, "detail": "auto"},
            {"type": "input_text", "text": "what?"},
        ],
    ):
        assert (await server.chat([{"role": "user", "content": parts}], 1)).prompt_token_ids == expected


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("thinking_token_budget", 5),
        ("repetition_detection", {"max_pattern_size": 4}),
        ("logprob_token_ids", [7]),
        ("watermarking", True),
    ],
)
async def test_vllm_s_own_fields_that_would_change_the_answer_are_refused(server, field, value):
    reply = await server.post([user("a")], **{field: value})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, field)
