"""A thought and a tool call in each model's own format, through the real SDKs on each chat protocol."""

import json

import pytest
import transformers

from tests.support.call_formats import FORECAST, SPEAKERS
from tests.support.servers import record_choices, serving
from tests.support.thinker import CLOCK, THOUGHT

ASK = [{"role": "user", "content": "weather?"}]
TOOLS = [{"type": "function", "function": FORECAST}]


@pytest.fixture(scope="module", params=SPEAKERS)
async def speaker(request, tmp_path_factory):
    folder = SPEAKERS[request.param].save(tmp_path_factory.mktemp(request.param))
    async with serving(folder) as running:
        running.arguments = {"city": "Bergen"} if request.param == "glm" else {"city": "Bergen", "days": 3}
        call = {"id": "1", "function": {"name": "get_weather", "arguments": running.arguments}}
        thought = {"reasoning_content": THOUGHT, "thinking": THOUGHT}
        said = {"role": "assistant", "content": "", "tool_calls": [call], **thought}
        result = {"role": "tool", "tool_call_id": "1", "content": "rain"}
        running.second_turn = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
            [*ASK, said, result], TOOLS, add_generation_prompt=True
        )["input_ids"]
        yield running
        await running.audit()


@pytest.fixture
def prompts(speaker, monkeypatch):
    """The tokens of each prompt that is run. Only a chat's reply can return them."""
    return record_choices(speaker, monkeypatch, lambda choice: choice.prompt.tokens)


async def test_a_chat_gets_the_thought_and_the_call_and_sends_them_back(speaker, prompts):
    client, body = speaker.strict.chat.completions, {"model": "model", "temperature": 0, "tools": TOOLS}
    whole = await client.create(**body, messages=ASK)
    async with client.stream(**body, messages=ASK) as stream:
        deltas = [event.arguments_delta async for event in stream if event.type.endswith("arguments.delta")]
        streamed = stream.current_completion_snapshot
    assert any(delta.endswith("Ber") for delta in deltas)
    for (choice,) in (whole.choices, streamed.choices):
        (call,) = (message := choice.message).tool_calls
        assert (message.reasoning, message.content or None, choice.finish_reason) == (
            THOUGHT,
            None,
            "tool_calls",
        )
        assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", speaker.arguments)
        result = {"role": "tool", "tool_call_id": call.id, "content": "rain"}
        await client.create(**body, messages=[*ASK, message, result], max_tokens=1)
        assert prompts[-1] == speaker.second_turn


async def test_a_response_gets_them_and_sends_them_back(speaker, prompts):
    client = speaker.strict.responses
    body = {"model": "model", "temperature": 0, "tools": [{"type": "function", **FORECAST}]}
    whole = await client.create(**body, input=ASK)
    async with client.stream(**body, input=ASK) as stream:
        deltas = [event.delta async for event in stream if event.type.endswith("arguments.delta")]
        streamed = await stream.get_final_response()
    assert json.loads("".join(deltas)) == speaker.arguments
    for response in (whole, streamed):
        thought, call = response.output
        assert (thought.content[0].text, call.name) == (THOUGHT, "get_weather")
        assert json.loads(call.arguments) == speaker.arguments
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "rain"}
        await client.create(**body, input=[*ASK, *response.output, result], max_output_tokens=1)
        await client.create(**body, input=[result], previous_response_id=response.id, max_output_tokens=1)
        assert prompts[-2:] == [speaker.second_turn] * 2


def for_messages(**fields):
    tool = {"name": "get_weather", "description": "The weather", "input_schema": FORECAST["parameters"]}
    return {"model": "model", "max_tokens": 50, "tools": [tool], "extra_body": {"temperature": 0}} | fields


async def test_a_message_gets_them_and_sends_them_back(speaker, prompts):
    client = speaker.anthropic.messages
    whole = await client.create(**for_messages(messages=ASK))
    async with client.stream(**for_messages(messages=ASK)) as stream:
        streamed = await stream.get_final_message()
    for message in (whole, streamed):
        thought, call = message.content
        assert (thought.thinking, message.stop_reason) == (THOUGHT, "tool_use")
        assert (call.name, call.input) == ("get_weather", speaker.arguments)
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "rain"}
        turns = [{"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]
        await client.create(**for_messages(messages=[*ASK, *turns], max_tokens=1))
        assert prompts[-1] == speaker.second_turn


async def test_a_choice_or_a_strict_schema_overrides_the_call_and_keeps_the_thought(speaker):
    async def calls(function, **fields):
        reply = await speaker.chat(ASK, 200, tools=[{"type": "function", "function": function}], **fields)
        message = reply.choices[0].message
        assert (message.reasoning, reply.choices[0].finish_reason) == (THOUGHT, "tool_calls")
        return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls]

    schema = {"properties": {"city": {"const": "Oslo"}, "days": {"const": 2}}, "required": ["city", "days"]}
    oslo = FORECAST | {"parameters": schema, "strict": True, "description": " describe" * 500}  # on a thread
    single, named = {"parallel_tool_calls": False}, {"type": "function", "function": CLOCK}
    assert await calls(oslo, **single) == [("get_weather", {"city": "Oslo", "days": 2})]
    assert await calls(CLOCK, tool_choice=named) == [("get_time", {})]
    assert await calls(CLOCK, tool_choice="required", **single) == [("get_time", {})]


async def test_thinking_has_a_switch_and_a_budget(speaker):
    async def thoughts(**thinking):
        fields = for_messages(messages=ASK, thinking=thinking)
        message = await speaker.anthropic.messages.create(**fields)
        return [block.thinking for block in message.content if block.type == "thinking"]

    (begun,) = await thoughts(type="enabled", budget_tokens=1)
    assert begun in ("It", "It is about")
    if "enable_thinking" in speaker.pipeline.checkpoint.template._source:
        assert await thoughts(type="disabled") == []
        reply = await speaker.chat(ASK, 50, reasoning_effort="none", structured_outputs={"choice": ["yes"]})
        assert reply.choices[0].message.to_dict() == {"role": "assistant", "content": "yes"}
