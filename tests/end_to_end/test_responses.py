"""`/v1/responses`, through OpenAI's client."""

import anthropic
import openai
import pytest

from tests.support.checkpoints import ROWS, TILE
from tests.support.pictures import encoded, noise, turn, user
from tests.support.protocols import RESPONSES, input_image
from tests.support.servers import serving

GREEDY = {"model": "model", "temperature": 0, "max_output_tokens": 8}


def asking(*parts):
    content = [{"type": "input_text", "text": part} if isinstance(part, str) else part for part in parts]
    return [{"role": "user", "content": content}]


def reuse_of(response):
    return response.usage.prompt_tokens_details


async def test_a_response_has_the_prompt_and_the_answer_of_transformers_whole_and_streamed(server, oracle):
    expected = oracle.chat([turn("system", "be brief"), user(noise(80), "what?")], 8)
    body = GREEDY | {
        "instructions": "be brief",
        "input": asking(input_image(noise(80)), "what?"),
        "metadata": {"a": "b"},
    }
    whole = await server.strict.responses.create(**body)
    assert whole.output_text in expected.texts
    assert (whole.usage.input_tokens, whole.usage.output_tokens) == (len(expected.prompt), 8)
    assert (whole.status, whole.incomplete_details.reason, whole.metadata) == (
        "incomplete",
        "max_output_tokens",
        {"a": "b"},
    )
    events = [event async for event in await server.strict.responses.create(**body, stream=True)]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert list(dict.fromkeys(event.type.removeprefix("response.") for event in events)) == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done", "incomplete"),
    ]
    assert (
        "".join(getattr(event, "delta", "") for event in events)
        == events[-1].response.output_text
        == whole.output_text
    )


async def test_an_empty_answer_is_a_message_and_the_stream_helper_completes(server, oracle):
    ends = {"logit_bias": {oracle.tokenizer.eos_token_id: 100}}
    async with server.strict.responses.stream(model="model", input="a", extra_body=ends) as stream:
        response = await stream.get_final_response()
    assert (response.status, [item.type for item in response.output], response.output_text) == (
        "completed",
        ["message"],
        "",
    )


async def test_a_conversation_goes_on_without_its_instructions_and_with_the_picture_that_it_had(server, site):
    part = {"type": "input_image", "image_url": site.url("/picture", encoded(noise(81))), "uuid": "goes on"}
    create = server.strict.responses.create
    first = await create(**GREEDY, instructions="be brief", input=asking(part, "what?"))
    site.pages["/picture"] = encoded(noise(82))
    await create(**GREEDY, input=asking(input_image(noise(83), uuid="goes on")))
    second = await create(**GREEDY, input="why?", previous_response_id=first.id)
    third = await create(**GREEDY, input="how?", previous_response_id=second.id)
    history = [user(noise(81), "what?"), turn("assistant", first.output_text), user("why?")]
    history += [turn("assistant", second.output_text), user("how?")]
    chat = await server.chat(history)
    assert (third.output_text, third.usage.input_tokens) == (
        chat.choices[0].message.content,
        chat.usage.prompt_tokens,
    )
    assert (reuse_of(second)["encoded_tokens"], third.previous_response_id) == (0, second.id)
    resent = await create(
        **GREEDY, input=[*asking(input_image(noise(81)), "what?"), *first.output, *asking("why?")]
    )
    assert (resent.output_text, "warnings" in resent.to_dict()) == (second.output_text, False)


async def test_an_earlier_picture_keeps_its_resolution_until_a_request_states_another(server):
    small, large = ({"mm_processor_kwargs": {"max_pixels": pixels}} for pixels in (TILE**2, 10**6))
    parts = input_image(noise(84)), input_image(noise(85), **small)
    first = await server.strict.responses.create(**GREEDY, input=asking(*parts), extra_body=small)
    rows = []
    for options in (None, large):
        later = await server.strict.responses.create(
            **GREEDY, input="a", previous_response_id=first.id, extra_body=options
        )
        rows.append(reuse_of(later)["multimodal_tokens"]["image"] // ROWS)
    assert rows == [2, 11]


async def test_a_stored_response_can_be_read_and_deleted(server):
    responses = server.strict.responses
    kept, unkept = [await responses.create(**GREEDY, input="a", store=store) for store in (True, False)]
    assert await responses.retrieve(kept.id) == kept
    await responses.delete(kept.id)
    for gone in (kept, unkept):
        with pytest.raises(openai.NotFoundError, match=gone.id) as refusal:
            await responses.create(**GREEDY, input="a", previous_response_id=gone.id)
        assert refusal.value.param == "previous_response_id"


async def test_the_memory_is_bounded_and_one_key_cannot_push_out_another_s(tiny_vision):
    async with serving(tiny_vision, response_cache_mb=0.1, api_key=("none", "modest")) as server:
        greedy, modest = server.strict.responses, server.strict.with_options(api_key="modest").responses
        kept = await modest.create(**GREEDY, input="a")
        many = [
            await greedy.create(**GREEDY, input=asking(input_image(noise(n, 100, 100)))) for n in range(4)
        ]
        assert [await modest.retrieve(kept.id), await greedy.retrieve(many[-1].id)] == [kept, many[-1]]
        with pytest.raises(openai.NotFoundError):
            await greedy.retrieve(many[0].id)
        assert (await greedy.create(**GREEDY, input=asking(input_image(noise(0, 200, 200))))).store is False


async def test_a_stream_that_fails_ends_with_an_error_event(tiny_vision):
    async with serving(tiny_vision) as server:
        long = {"model": "model", "stream": True, "extra_body": {"ignore_eos": True}}
        responses = await server.strict.responses.create(input="a", **long)
        messages = await server.anthropic.messages.create(messages=[user("a")], max_tokens=4000, **long)
        server.pipeline.backend.stop("closing time")
        with pytest.raises(openai.APIError, match="closing time"):
            [event async for event in responses]
        with pytest.raises(anthropic.APIStatusError, match=r"closing time.*overloaded_error"):
            [event async for event in messages]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": []}, "input"),
        ({"input": [{"type": "hologram", "id": "a"}]}, "input[0].type"),
        ({"input": asking({"type": "input_file", "file_id": "a"})}, "input[0].content[0].file_id"),
        ({"input": asking({"type": "input_image", "file_id": "a"})}, "input[0].content[0].file_id"),
        ({"input": [{"type": "function_call_output", "output": "a"}]}, "input[0].call_id"),
        ({"tools": [{"type": "hologram"}]}, "tools[0].type"),
        ({"max_output_tokens": -1}, "max_output_tokens"),
        ({"background": True}, "background"),
        ({"n": 2}, "n"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "colour"}}}}, "text.format.schema"),
    ],
)
async def test_a_mistake_is_named(server, fields, param):
    reply = await server.http.post(RESPONSES, json={"input": "a", "stream": True} | fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
