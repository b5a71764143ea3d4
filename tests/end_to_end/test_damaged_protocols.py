"""Whatever is done to a valid body of any protocol, the reply is an answer or the caller's mistake."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.mutations import CASES, mutated
from tests.support.pictures import data_url, noise, turn, user
from tests.support.protocols import BATCH, MESSAGES, RESPONSES, TRANSCRIPTIONS, image_block, input_image
from tests.support.sounds import melody, recording
from tests.support.thinker import CITY, WEATHER

WORDS = [
    "text",
    "image",
    "function",
    "tool",
    "assistant",
    "required",
    "json_object",
    "reasoning",
    "<think>",
    "",
]
scalars = st.none() | st.booleans() | st.sampled_from([0, -1, 0.5, 2**70, *WORDS])
keys = st.sampled_from(["type", "role", "content", "name", "text", "$ref"])
values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner), max_leaves=4
)

DOT, FORM = noise(0, 8, 8), {"type": "json_schema", "schema": CITY}
BODIES = {
    BATCH: {
        "messages": [[user("a")], [user(DOT), {"role": "assistant", "reasoning": "b"}]],
        "tools": [{"type": "function", "function": WEATHER | {"strict": True}}],
        "tool_choice": "auto",
        "chat_template_kwargs": {"a": [1]},
        "structured_outputs": {"choice": ["a"]},
    },
    RESPONSES: {
        "instructions": "a",
        "input": [
            user(input_image(DOT, detail="low")),
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "b"}]},
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": "c"},
        ],
        "tools": [{"type": "function", "name": "f"}],
        "tool_choice": {"type": "function", "name": "f"},
        "reasoning": {"effort": "low"},
        "text": {"format": FORM},
    },
    MESSAGES: {
        "system": [{"type": "text", "text": "a"}],
        "messages": [
            user(image_block(DOT, uuid="a")),
            turn(
                "assistant",
                {"type": "thinking", "thinking": "b"},
                {"type": "tool_use", "id": "1", "name": "f"},
            ),
            user(
                {"type": "tool_result", "tool_use_id": "1", "is_error": True, "content": [image_block(DOT)]}
            ),
        ],
        "tools": [{"name": "f", "input_schema": {}}],
        "tool_choice": {"type": "any"},
        "thinking": {"type": "enabled", "budget_tokens": 5},
        "output_config": {"format": FORM},
        "stop_sequences": ["a"],
    },
    TRANSCRIPTIONS: {
        "file_url": data_url(recording(melody(0.1))),
        "uuid": "a",
        "language": "en",
        "prompt": "<|0.00|>",
        "response_format": "vtt",
        "timestamp_granularities": ["segment"],
        "mm_processor_kwargs": {"audio_kwargs": {"truncation": True}},
    },
}


@pytest.mark.parametrize("route", BODIES)
async def test_the_body_is_valid_before_the_damage(server, whisper, route):
    http = (whisper if route == TRANSCRIPTIONS else server).http
    assert (await http.post(route, json=BODIES[route] | {"max_tokens": 2})).status_code == 200


@pytest.mark.parametrize("route", BODIES)
@settings(max_examples=CASES // 3)
@given(data=st.data())
async def test_a_damaged_body_gets_no_server_error(server, whisper, route, data):
    body = data.draw(mutated(BODIES[route] | {"stream": route != TRANSCRIPTIONS}, values))
    http = (whisper if route == TRANSCRIPTIONS else server).http
    reply = await http.post(route, content=json.dumps(body).replace("{", '{"max_tokens": 2, ', 1))
    assert reply.status_code in (200, 400, 404), reply.text
    assert not any(kind in reply.text for kind in ('"server_error"', '"api_error"'))
