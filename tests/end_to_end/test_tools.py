"""Tool calls and reasoning, on each of the three chat protocols."""

import json

import jsonschema
import pytest
import transformers

from foveal.backends.local.stream import Stream
from tests.support.checkpoints import PARTS_TEMPLATE
from tests.support.pictures import image, noise, shape, turn, user
from tests.support.protocols import CHAT, MESSAGES, RESPONSES, image_block, input_image, reuse
from tests.support.servers import serving
from tests.support.thinker import (
    ARGUMENTS,
    CLOCK,
    REMARK,
    THOUGHT,
    TOOLS_TEMPLATE,
    WEATHER,
    save_thinker,
)

ASK = [user("weather?")]


def for_chat(*functions):
    return [{"type": "function", "function": function} for function in functions]


def for_responses(*functions):
    return [{"type": "function", **function} for function in functions]


def for_messages(*functions):
    return [
        {
            "name": function["name"],
            "description": function.get("description"),
            "input_schema": function.get("parameters", {}),
        }
        for function in functions
    ]


def calls_of(message):
    return [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]


@pytest.fixture(scope="module", params=[False, True], ids=["plain tags", "special tags"])
async def thinker(request, tmp_path_factory):
    folder = save_thinker(tmp_path_factory.mktemp("thinker"), request.param)
    async with serving(folder) as running:
        running.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        yield running
        await running.audit()


async def complete(server, messages=ASK, **fields):
    """The reply, which the stream helper must put together too."""
    body = {"model": "model", "messages": messages, "seed": 0, "max_tokens": 500} | fields
    whole = await server.strict.chat.completions.create(**body)
    async with server.strict.chat.completions.stream(**body) as stream:
        [event async for event in stream]
        streamed = stream.current_completion_snapshot

    def gist(reply):
        return [
            (
                answer.message.content or "",
                getattr(answer.message, "reasoning", None),
                calls_of(answer.message),
                answer.finish_reason,
            )
            for answer in reply.choices
        ]

    assert gist(whole) == gist(streamed)
    return whole


async def test_a_chat_gets_the_thought_the_text_and_the_call_apart_and_can_send_them_back(thinker):
    tools, ids = for_chat(WEATHER, CLOCK), {"return_token_ids": True}
    (choice,) = (await complete(thinker, tools=tools)).choices
    message = choice.message
    assert (message.reasoning, message.reasoning_content, message.content) == (THOUGHT, THOUGHT, REMARK)
    assert (calls_of(message), choice.finish_reason) == ([("get_weather", ARGUMENTS)], "tool_calls")
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "rain"}
    later = await complete(thinker, [*ASK, message, result], tools=tools, extra_body=ids)
    call = {"function": {"name": "get_weather", "arguments": json.loads(ARGUMENTS)}}
    said = {"role": "assistant", "content": REMARK, "reasoning_content": THOUGHT, "tool_calls": [call]}
    expected = thinker.tokenizer.apply_chat_template([*ASK, said, result], tools, add_generation_prompt=True)
    assert (later.prompt_token_ids, "warnings" in later.to_dict()) == (expected["input_ids"], False)
    assert await thinker.count([*ASK, message.to_dict(), result], tools=tools) == len(later.prompt_token_ids)


async def test_a_response_has_an_item_for_each_and_takes_the_call_s_output(thinker):
    body = {"model": "model", "tools": for_responses(WEATHER)}
    whole = await thinker.strict.responses.create(**body, input="weather?")
    async with thinker.strict.responses.stream(**body, input="weather?") as stream:
        deltas = [
            (event.type.split(".")[1], event.delta) async for event in stream if event.type.endswith(".delta")
        ]
        streamed = await stream.get_final_response()
    for response in (whole, streamed):
        thought, _, call = response.output
        assert (thought.content[0].text, response.output_text, call.name, call.arguments) == (
            THOUGHT,
            REMARK,
            "get_weather",
            ARGUMENTS,
        )
        assert response.usage.output_tokens_details.reasoning_tokens == 4
    kinds = {"reasoning_text": THOUGHT, "output_text": REMARK, "function_call_arguments": ARGUMENTS}
    assert {
        kind: "".join(text for delta_kind, text in deltas if delta_kind == kind) for kind in kinds
    } == kinds
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "rain"}
    resumed = await thinker.strict.responses.create(**body, input=[result], previous_response_id=streamed.id)
    resent = await thinker.strict.responses.create(
        **body, input=[{"role": "user", "content": "weather?"}, *streamed.output, result]
    )
    assert resumed.usage.input_tokens == resent.usage.input_tokens == await count_of_the_round(thinker)
    assert "warnings" not in resent.to_dict()


async def test_a_message_has_a_block_for_each_and_takes_the_tool_s_result(thinker):
    body = {"model": "model", "max_tokens": 100, "tools": for_messages(WEATHER)}
    whole = await thinker.anthropic.messages.create(**body, messages=ASK)
    async with thinker.anthropic.messages.stream(**body, messages=ASK) as stream:
        streamed = await stream.get_final_message()
    for message in (whole, streamed):
        thought, text, call = message.content
        assert (thought.thinking, text.text, call.name, call.input) == (
            THOUGHT,
            REMARK,
            "get_weather",
            json.loads(ARGUMENTS),
        )
        assert message.stop_reason == "tool_use"
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "rain"}
    messages = [*ASK, {"role": "assistant", "content": streamed.content}, user(result)]
    count = await thinker.anthropic.messages.count_tokens(
        model="model", tools=body["tools"], messages=messages
    )
    assert count.to_dict() == {"input_tokens": await count_of_the_round(thinker)}
    async with thinker.anthropic.messages.stream(**body | {"max_tokens": 10}, messages=ASK) as stream:
        cut = await stream.get_final_message()
    assert (cut.stop_reason, cut.content[-1].type) == ("max_tokens", "tool_use")


async def count_of_the_round(thinker):
    call = {"function": {"name": "get_weather", "arguments": ARGUMENTS}}
    said = {"role": "assistant", "content": REMARK, "reasoning": THOUGHT, "tool_calls": [call]}
    return await thinker.count([*ASK, said, turn("tool", "rain")], tools=for_chat(WEATHER))


@pytest.mark.parametrize(
    ("fields", "thought"),
    [
        ({"chat_template_kwargs": {"opens_thought": True}}, THOUGHT),
        ({"chat_template_kwargs": {"enable_thinking": False}}, None),
        ({"reasoning_effort": "none"}, None),
        ({"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": True}}, THOUGHT),
        ({"include_reasoning": False}, None),
    ],
    ids=str,
)
async def test_a_thought_comes_before_the_constraint_whoever_opens_it(thinker, fields, thought):
    typed = [user("what does <think> mean? <think>")]
    for more, content in [
        ({"tools": for_chat(WEATHER)}, REMARK),
        ({"structured_outputs": {"choice": ["yes"]}}, "yes"),
    ]:
        message = (await complete(thinker, typed, extra_body=fields | more)).choices[0].message
        assert (getattr(message, "reasoning", None), message.content.strip()) == (thought, content)


async def test_anthropic_s_thinking_can_be_turned_off_and_keeps_to_its_budget(thinker):
    async def thoughts(**thinking):
        message = await thinker.anthropic.messages.create(
            model="model", max_tokens=100, messages=ASK, tools=for_messages(WEATHER), thinking=thinking
        )
        assert message.stop_reason == "tool_use"
        return [block.thinking for block in message.content if block.type == "thinking"]

    assert await thoughts(type="disabled") == []
    assert await thoughts(type="enabled", budget_tokens=1) == ["It is about"]
    assert await thoughts(type="enabled", budget_tokens=50) == await thoughts(type="adaptive") == [THOUGHT]


async def test_the_choice_and_a_strict_schema_override_what_the_model_would_call(thinker):
    async def calls(*functions, **fields):
        reply = await complete(thinker, tools=for_chat(*functions), **fields)
        assert reply.choices[0].message.reasoning == THOUGHT
        return [(name, json.loads(arguments)) for name, arguments in calls_of(reply.choices[0].message)]

    oslo = WEATHER | {"parameters": WEATHER["parameters"] | {"properties": {"city": {"const": "Oslo"}}}}
    assert await calls(WEATHER, CLOCK, tool_choice=for_chat(CLOCK)[0]) == [("get_time", {})]
    assert await calls(CLOCK, tool_choice="required") == [("get_time", {})]
    assert await calls(oslo) == [("get_weather", {"city": "Zürich"})]
    assert await calls(oslo | {"strict": True}) == [("get_weather", {"city": "Oslo"})]
    assert await calls(WEATHER, tool_choice="none") == await calls(CLOCK) == []


async def test_a_required_or_named_tool_keeps_to_its_schema_on_a_model_that_knows_no_tools(server):
    look, schemas = (
        [user(noise(50), "weather?")],
        {"get_weather": WEATHER["parameters"], "get_time": {"const": {}}},
    )
    reply = await complete(
        server, look, tools=for_chat(WEATHER, CLOCK), tool_choice="required", n=16, max_tokens=3000
    )
    calls = [calls_of(choice.message) for choice in reply.choices]
    assert min(map(len, calls)) == 1 < max(map(len, calls))
    assert {name for answer_calls in calls for name, _ in answer_calls} == set(schemas)
    for name, arguments in (call for answer_calls in calls for call in answer_calls):
        jsonschema.validate(json.loads(arguments), schemas[name])
    assert {(choice.message.content, choice.finish_reason) for choice in reply.choices} == {
        (None, "tool_calls")
    }
    single = await complete(
        server, look, tools=for_chat(WEATHER, CLOCK), tool_choice="required", n=16, parallel_tool_calls=False
    )
    assert {len(choice.message.tool_calls) for choice in single.choices} == {1}

    named = {"type": "function", "name": "get_weather"}
    response = await server.strict.responses.create(
        model="model", input="a", tools=for_responses(CLOCK, WEATHER), tool_choice=named
    )
    message = await server.anthropic.messages.create(
        model="model",
        max_tokens=500,
        messages=ASK,
        tools=for_messages(CLOCK, WEATHER),
        tool_choice=named | {"type": "tool"},
    )
    (item,), (block,) = response.output, message.content
    for arguments in (json.loads(item.arguments), block.input):
        jsonschema.validate(arguments, WEATHER["parameters"])


async def test_the_stream_helper_gathers_choices_whose_first_tokens_come_out_of_order(server, monkeypatch):
    """That happens by chance where their grammars are compiled on several threads."""
    submit = Stream._submit

    def last_first(stream):
        stream._unfinished = dict(sorted(stream._unfinished.items(), reverse=True))
        submit(stream)

    monkeypatch.setattr(Stream, "_submit", last_first)
    assert len((await complete(server, n=4, max_tokens=5)).choices) == 4


async def test_a_template_without_tools_gets_them_as_text_that_stays_text(server, oracle):
    call = {"id": "1", "function": {"name": "get_time", "arguments": '{"a": "<image>"}'}}
    messages = [*ASK, {"role": "assistant", "tool_calls": [call]}, turn("tool", "noon"), user("so?")]
    reply = await server.chat(messages, tools=for_chat(CLOCK | {"description": "<end_of_utterance>"}))
    system, *turns = oracle.tokenizer.decode(reply.prompt_token_ids, skip_special_tokens=True).split(
        "\nUser: "
    )
    assert '{"name": "get_time", "description": "<end_of_utterance>"}' in system
    assert turns == [
        'weather?\nAssistant: <tool_call>\n{"name": "get_time", "arguments": {"a": "<image>"}}\n</tool_call>',
        "<tool_response>\nnoon\n</tool_response>\nso?\nAssistant:",
    ]


def with_a_screenshot(route, picture):
    if route == CHAT:
        call = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "get_time"}}]}
        return {
            "messages": [*ASK, call, turn("tool", image(picture)) | {"tool_call_id": "1"}],
            "tools": for_chat(CLOCK | {"parameters": {}}),
        }
    if route == RESPONSES:
        call = {"type": "function_call", "call_id": "1", "name": "get_time", "arguments": "{}"}
        result = {"type": "function_call_output", "call_id": "1", "output": [input_image(picture)]}
        return {"input": [*ASK, call, result], "tools": for_responses(CLOCK | {"parameters": {}})}
    call = {"type": "tool_use", "id": "1", "name": "get_time", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [image_block(picture)]}
    return {"messages": [*ASK, turn("assistant", call), user(result)], "tools": for_messages(CLOCK)}


TEMPLATES = {
    "any role": PARTS_TEMPLATE,
    "tools": TOOLS_TEMPLATE,
    "tools with text results": TOOLS_TEMPLATE.replace("else '<image>'", "else '<image>' if m.role == 'user'"),
    "alternating turns": (
        "{% for m in messages %}{{ raise_exception('a') if m.role != loop.cycle('user', 'assistant') }}"
        "{% endfor %}" + PARTS_TEMPLATE
    ),
}


@pytest.mark.parametrize("template", TEMPLATES)
async def test_the_model_sees_an_image_inside_a_tool_result_on_each_protocol(tiny_vision, template):
    async def answer(route, picture, **fields):
        body = with_a_screenshot(route, picture) | {"max_tokens": 30, "seed": 0, "ignore_eos": True} | fields
        reply = await server.http.post(route, json=body)
        assert reuse(reply)["multimodal_tokens"]["image"]
        body = reply.json()
        return (
            body["choices"][0]["message"]["content"]
            if route == CHAT
            else body.get("output", [body])[0]["content"][0]["text"]
        )

    async with serving(tiny_vision, chat_template=TEMPLATES[template]) as server:
        for fields in ({}, {"tools": None}):
            first, second = [
                {await answer(route, shape(colour), **fields) for route in (CHAT, RESPONSES, MESSAGES)}
                for colour in ("black", "yellow")
            ]
            assert (len(first), len(second), first != second) == (1, 1, True)
        among = [user("a"), turn("system", "b"), turn("assistant", "c"), user("d")]
        assert (await server.post(among, MESSAGES, system="e")).status_code == 200


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [{"type": "hologram"}]}, "tools[0].type"),
        ({"tools": for_chat({})}, "tools[0].function.name"),
        ({"tools": for_chat(CLOCK, CLOCK)}, "tools"),
        (
            {"tools": for_chat(CLOCK | {"parameters": {"type": "string"}})},
            "tools[0].function.parameters.type",
        ),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": for_chat(CLOCK), "tool_choice": "any"}, "tool_choice"),
        ({"tools": for_chat(CLOCK), "tool_choice": for_chat({"name": "a"})[0]}, "tool_choice.function.name"),
        (
            {"tools": for_chat(WEATHER, CLOCK | {"parameters": {"$ref": "#/a"}}), "tool_choice": "required"},
            "tools[1].function.parameters",
        ),
    ],
)
async def test_a_mistake_is_named(server, fields, param):
    reply = await server.post(ASK, stream=True, **fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
