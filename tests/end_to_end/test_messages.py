"""`/v1/messages`, through Anthropic's client."""

import anthropic
import pytest

from tests.support.checkpoints import CONTEXT, TILE
from tests.support.pictures import noise, turn, user
from tests.support.protocols import MESSAGES, image_block

GREEDY = {"model": "model", "max_tokens": 8, "extra_body": {"temperature": 0}}


def total(usage):
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


async def test_a_message_has_the_prompt_and_the_answer_of_transformers_whole_and_streamed(server, oracle):
    expected = oracle.chat([turn("system", "be brief"), user(noise(90), "what?")], 8)
    system = [{"type": "text", "text": "be brief", "cache_control": {"type": "ephemeral"}}]
    body = {"system": system, "messages": [user(image_block(noise(90)), "what?")]}
    whole = await server.anthropic.messages.create(**GREEDY, **body)
    assert [block.text for block in whole.content] in [[text] for text in expected.texts]
    assert (whole.stop_reason, total(whole.usage), whole.usage.output_tokens) == (
        "max_tokens",
        len(expected.prompt),
        8,
    )
    assert "warnings" not in whole.to_dict()
    events = [event async for event in await server.anthropic.messages.create(**GREEDY, **body, stream=True)]
    assert list(dict.fromkeys(event.type for event in events)) == [
        *("message_start", "content_block_start", "content_block_delta", "content_block_stop"),
        *("message_delta", "message_stop"),
    ]
    async with server.anthropic.messages.stream(**GREEDY, **body) as stream:
        assert "".join([text async for text in stream.text_stream]) == whole.content[0].text
        usage = (await stream.get_final_message()).usage
    assert (total(usage), usage.output_tokens, usage.input_tokens <= 16) == (len(expected.prompt), 8, True)


@pytest.mark.parametrize("options", [{}, {"max_pixels": TILE**2}])
async def test_the_count_is_that_of_the_request(server, options):
    body = {"model": "model", "messages": [user(image_block(noise(91)), "what?")], "system": "be brief"}
    body |= {
        "tools": [{"name": "a", "input_schema": {"type": "object"}}],
        "extra_body": {"mm_processor_kwargs": options},
    }
    count = await server.anthropic.messages.count_tokens(**body)
    assert count.input_tokens == total((await server.anthropic.messages.create(**body, max_tokens=1)).usage)


async def test_system_entries_are_accepted_and_a_last_assistant_turn_is_continued(server):
    messages = [user("a"), turn("system", "be brief"), user("b"), turn("assistant", "a lazy")]
    reply = await server.anthropic.messages.create(**GREEDY, messages=messages)
    chat = await server.chat(messages, continue_final_message=True)
    assert (reply.content[0].text, total(reply.usage)) == (
        chat.choices[0].message.content,
        chat.usage.prompt_tokens,
    )


async def test_each_end_has_its_reason_and_half_a_stop_sequence_is_delivered(server):
    async def end(**fields):
        body = (
            GREEDY
            | {"extra_body": {"structured_outputs": {"choice": ["é the dög"]}}, "max_tokens": 30}
            | fields
        )
        async with server.anthropic.messages.stream(messages=[user("a")], **body) as stream:
            message = await stream.get_final_message()
        return message.content[0].text, message.stop_reason, message.stop_sequence

    assert await end(stop_sequences=["dög!"]) == ("é the dög", "end_turn", None)
    assert await end(stop_sequences=["e d"]) == ("é th", "stop_sequence", "e d")
    full = await server.anthropic.messages.create(
        model="model",
        max_tokens=2 * CONTEXT,
        messages=[user("#" * (CONTEXT - 20))],
        extra_body={"ignore_eos": True},
    )
    assert (full.stop_reason, total(full.usage) + full.usage.output_tokens) == (
        "model_context_window_exceeded",
        CONTEXT,
    )


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [turn("tool", "a")]}, "messages[0].role"),
        ({"messages": [user({"type": "hologram"})]}, "messages[0].content[0].type"),
        (
            {"messages": [user({"type": "image", "source": {"type": "base64"}})]},
            "messages[0].content[0].source.data",
        ),
        (
            {"messages": [user({"type": "image", "source": {"type": "base64", "data": "JVBERg=="}})]},
            "messages[0].content[0].source",
        ),
        ({"tools": [{"type": "function", "name": "bash"}]}, "tools[0].type"),
        ({"tool_choice": {"type": "tool", "name": "a"}}, "tool_choice.name"),
        ({"stop_sequences": [""]}, "stop_sequences"),
        ({"model": "another"}, "model"),
    ],
)
async def test_a_mistake_is_named_in_anthropic_s_shape(server, fields, param):
    with pytest.raises(anthropic.APIStatusError) as refusal:
        await server.anthropic.messages.create(**GREEDY | {"messages": [user("a")], "stream": True} | fields)
    error = anthropic.types.ErrorResponse.model_validate(refusal.value.body).error
    assert (refusal.value.status_code, error.type) == (
        (404, "not_found_error") if param == "model" else (400, "invalid_request_error")
    )
    assert error.message.startswith(param)


async def test_a_wrong_method_or_body_gets_anthropic_s_shape_too(server):
    for reply in (
        await server.http.get(MESSAGES),
        await server.http.post(f"{MESSAGES}/count_tokens", content="{"),
    ):
        assert (
            anthropic.types.ErrorResponse.model_validate(reply.json()).error.type == "invalid_request_error"
        )
