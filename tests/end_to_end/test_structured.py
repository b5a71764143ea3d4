"""Constrained decoding. Random weights know no JSON, so only the constraint can make these answers."""

import asyncio
import json
import re
from typing import Literal

import jsonschema
import pydantic
import pytest

from foveal import LLM, SamplingParams, StructuredOutputsParams
from tests.support.pictures import noise, user
from tests.support.protocols import COMPLETIONS, ask, image_block, input_image
from tests.support.servers import serving

SCHEMA = {
    "type": "object",
    "properties": {
        "colour": {"enum": ["red", "grün", "<image>"]},
        "count": {"type": "integer", "minimum": -3, "maximum": 120},
        "code": {"type": "string", "pattern": "^[A-Z]{2}-\\d{3}$"},
        "caption": {"type": "string", "maxLength": 12},
        "boxes": {"type": "array", "items": {"$ref": "#/$defs/box"}, "minItems": 1, "maxItems": 2},
    },
    "required": ["colour", "count", "code", "caption", "boxes"],
    "additionalProperties": False,
    "$defs": {
        "box": {"anyOf": [{"type": "null"}, {"type": "boolean"}, {"type": "string", "format": "date"}]}
    },
}
ABOUT_A_PICTURE = [user(noise(60), "describe this image")]


class Sight(pydantic.BaseModel):
    colour: Literal["red", "blue"]
    is_round: bool


def in_the_form(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}


async def texts(server, max_tokens=1000, temperature=1, **fields):
    reply = await server.chat(ABOUT_A_PICTURE, max_tokens, temperature, seed=0, **fields)
    assert {choice.finish_reason for choice in reply.choices} == {"stop"}
    return [choice.message.content for choice in reply.choices]


async def test_a_hundred_sampled_answers_about_an_image_satisfy_their_schema(server):
    answers = await texts(server, n=100, **in_the_form(SCHEMA))
    assert len(set(answers)) == 100
    for answer in answers:
        jsonschema.validate(json.loads(answer), SCHEMA)


async def test_a_constraint_that_forbids_nothing_likely_leaves_the_model_s_own_tokens(server, oracle):
    letters = dict.fromkeys(oracle.tokenizer.convert_tokens_to_ids(list("abcdefgh")), 100)
    for temperature in (0, 1):
        free, held = [
            await server.chat(
                ABOUT_A_PICTURE, 20, temperature, seed=1, logit_bias=letters, logprobs=True, **extra
            )
            for extra in ({}, {"structured_outputs": {"regex": "[a-z]*"}})
        ]
        assert free.choices[0].token_ids == held.choices[0].token_ids


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0},
        {"top_k": 1},
        {"top_p": 0.01},
        {"min_p": 1},
        {"min_tokens": 50},
        {"ignore_eos": True},
        {"logit_bias": {1: 100}},
        {"logit_bias": {1: -100}},
    ],
    ids=str,
)
async def test_a_constraint_holds_under_every_sampling_field(server, fields):
    assert set(await texts(server, n=4, structured_outputs={"choice": ["yes", "no"]}, **fields)) <= {
        "yes",
        "no",
    }


async def test_choices_and_patterns_stay_text_in_the_grammar(server):
    choices = [
        'a" | "b',
        "\\",
        "x\nstart: TEXT",
        "<end_of_utterance>",
        "/",
        "\x7f\x00",
        "日本😀",
        " ",
        "%json {}",
    ]
    for choice in choices:
        assert await texts(server, structured_outputs={"choice": [choice]}) == [choice]
    assert set(
        await texts(server, n=8, structured_outputs={"choice": [f"item {n}" for n in range(5000)]})
    ) <= {f"item {n}" for n in range(5000)}
    for pattern in [r"^\d{2}/\d{2}$", "a/ | /b\n", r"(é|ü){3}\\", r"\w{4}", ""]:
        for text in await texts(server, n=4, structured_outputs={"regex": pattern}):
            assert re.fullmatch(pattern, text, re.ASCII)


async def test_json_object_gives_an_object_and_a_raw_prompt_takes_a_constraint(server, oracle):
    hurry = dict.fromkeys(oracle.tokenizer.convert_tokens_to_ids(list('"}]')), 6)
    for form in ({"response_format": {"type": "json_object"}}, {"structured_outputs": {"json_object": True}}):
        assert {
            type(json.loads(text)) for text in await texts(server, 3000, n=4, logit_bias=hurry, **form)
        } == {dict}
    reply = await ask(server, COMPLETIONS, max_tokens=1000, structured_outputs={"json": json.dumps(SCHEMA)})
    jsonschema.validate(json.loads(reply.json()["choices"][0]["text"]), SCHEMA)


async def test_the_parse_helpers_of_both_sdks_get_their_model(server):
    chat = await server.strict.chat.completions.parse(
        model="model", messages=ABOUT_A_PICTURE, response_format=Sight
    )
    asked = {
        "model": "model",
        "input": [{"role": "user", "content": [input_image(noise(60))]}],
        "text_format": Sight,
    }
    response = await server.strict.responses.parse(**asked)
    async with server.strict.responses.stream(**asked) as stream:
        streamed = await stream.get_final_response()
    message = await server.anthropic.messages.parse(
        model="model", max_tokens=1000, messages=[user(image_block(noise(60)))], output_format=Sight
    )
    parsed = (
        chat.choices[0].message.parsed,
        response.output_parsed,
        streamed.output_parsed,
        message.parsed_output,
    )
    assert [type(answer) for answer in parsed] == [Sight] * 4


async def test_a_constrained_stream_outlives_the_engine_and_preemption(tiny_vision):
    schema = {
        "type": "array",
        "items": SCHEMA | {"$defs": {}},
        "minItems": 3,
        "maxItems": 3,
        "$defs": SCHEMA["$defs"],
    }
    async with serving(tiny_vision, kv_cache_mb=0.4) as server:
        expected, pieces = await texts(server, n=4, **in_the_form(schema)), [""] * 4
        assert (await server.stats()).preemptions
        async for chunk in await server.chat(
            ABOUT_A_PICTURE, 1000, 1, True, seed=0, n=4, **in_the_form(schema)
        ):
            pieces[chunk.choices[0].index] += chunk.choices[0].delta.content
            if len(pieces[0]) > 20 and not server.pipeline.backend.interrupted:
                await server.kill_the_engine()
        assert (pieces, server.pipeline.backend.restarts) == (expected, 1)
        for text in pieces:
            jsonschema.validate(json.loads(text), schema)


def strictly(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema, "strict": True}}}


SLOW = "".join(rf"(?i:[\p{{Any}}--{n}])" for n in range(20000))
CHAIN = {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(15000)}  # it overflows the stack
SCHEMA_PARAM = "response_format.json_schema.schema"
MISTAKES = {
    "type": (in_the_form({"type": "colour"}), SCHEMA_PARAM, "colour"),
    "keyword": (
        strictly({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}),
        SCHEMA_PARAM,
        "uniqueItems",
    ),
    "overlap": (strictly({"oneOf": [{"type": "number"}, {"type": "integer"}]}), SCHEMA_PARAM, "oneOf"),
    "unknown format": (strictly({"type": "string", "format": "colour"}), SCHEMA_PARAM, "format"),
    "impossible": (in_the_form({"type": "integer", "minimum": 2, "maximum": 1}), SCHEMA_PARAM, "minimum"),
    "endless": (in_the_form({"$ref": "#"}), SCHEMA_PARAM, "no text satisfies it"),
    "dangling": (in_the_form({"$ref": "#/$defs/a"}), SCHEMA_PARAM, "cannot be compiled"),
    "slow": (in_the_form({"type": "string", "pattern": SLOW}), SCHEMA_PARAM, "too complex"),
    "deep": (in_the_form({"$ref": "#/$defs/0", "$defs": CHAIN | {"15000": {}}}), SCHEMA_PARAM, "too complex"),
    "long": (in_the_form({"const": "a" * 2**20}), SCHEMA_PARAM, "above the limit"),
    "none": ({"response_format": {"type": "json_schema"}}, "response_format", "no schema"),
    "format": ({"response_format": {"type": "yaml"}}, "response_format.type", "yaml"),
    "pattern": ({"structured_outputs": {"regex": "(?=a)b"}}, "structured_outputs.regex", "look-around"),
    "no choice": ({"structured_outputs": {"choice": []}}, "structured_outputs.choice", "empty"),
    "text": ({"structured_outputs": {"json": "{"}}, "structured_outputs.json", "not a JSON object"),
    "two": ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs", "exactly one"),
    "both": ({"structured_outputs": {"regex": "a"}} | in_the_form({}), "structured_outputs", "together"),
    "grammar": (
        {"structured_outputs": {"grammar": 'root ::= "a"'}},
        "structured_outputs.grammar",
        "not supported",
    ),
}


@pytest.mark.parametrize("name", MISTAKES)
async def test_a_constraint_that_cannot_be_compiled_is_a_400_and_holds_up_nobody(server, name):
    fields, param, cause = MISTAKES[name]
    refusal, others = await asyncio.gather(
        server.post([user("a")], stream=True, **fields), texts(server, structured_outputs={"choice": ["a"]})
    )
    error = refusal.json()["error"]
    assert (refusal.status_code, error["param"], cause in error["message"], others) == (
        400,
        param,
        True,
        ["a"],
    ), error


async def test_a_grammar_that_runs_into_a_dead_end_fails_alone_as_the_caller_s_mistake(server):
    schema = {
        "type": "array",
        "prefixItems": [{"const": 1}, {"$ref": "#/$defs/a"}],
        "minItems": 2,
        "$defs": {"a": {"$ref": "#/$defs/a"}},
    }
    refusal = await server.post([user("a")], max_tokens=100, **in_the_form(schema))
    assert refusal.status_code == 400
    assert refusal.json()["error"]["message"].startswith(f"{SCHEMA_PARAM} cannot be followed")


def test_llm_takes_a_constraint_a_tool_and_a_template(tiny_vision):
    with LLM(tiny_vision, chat_template="{{ word }}{{ messages[0].content }}") as llm:
        params = SamplingParams(max_tokens=1000, structured_outputs=StructuredOutputsParams(json=SCHEMA))
        (output,) = llm.chat([user("a")], params, chat_template_kwargs={"word": "say "})
        jsonschema.validate(json.loads(output.outputs[0].text), SCHEMA)
        assert output.prompt == "say a"
        tools = [{"type": "function", "function": {"name": "wave"}}]
        (output,) = llm.chat([user("a")], SamplingParams(max_tokens=200), tools=tools, tool_choice=tools[0])
        assert (
            "".join(output.outputs[0].text.split()) == '<tool_call>{"name":"wave","arguments":{}}</tool_call>'
        )
