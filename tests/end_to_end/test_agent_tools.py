"""The tools of coding agents: custom ones, namespaces, hosted ones, and those that are loaded later."""

import pytest

from tests.support.protocols import CHAT, MESSAGES, RESPONSES, prompt_tokens
from tests.support.servers import record_choices, serving
from tests.support.thinker import save_reciter

ASK = [{"role": "user", "content": "fix it"}]
PATCH = '+a\n-"b"'
SCRIPT = [
    *(
        "\n",
        "<tool_call>",
        '\n{"name": "pa',
        'tch", "arguments": {"input": "+a\\',
        'n-\\"b\\""}}\n',
        "</tool_call>",
    ),
    *("\n<tool_", 'call>\n{"name": "notes__read", "argu', 'ments": {}}\n</tool_call>'),
]
CUSTOM = {"name": "patch", "description": "Edit files"}
NOTES = {
    "type": "namespace",
    "name": "notes",
    "description": "Notes",
    "tools": [{"type": "function", "name": "read"}],
}


@pytest.fixture(scope="module")
async def agent(tmp_path_factory):
    async with serving(save_reciter(tmp_path_factory.mktemp("agent"), SCRIPT)) as running:
        yield running
        await running.audit()


@pytest.fixture
def prompts(agent, monkeypatch):
    return record_choices(agent, monkeypatch, lambda choice: choice.prompt.text)


async def test_a_response_calls_them_in_their_own_shapes_and_takes_those_back(agent, prompts):
    tools = [{"type": "custom", **CUSTOM}, {"type": "web_search"}, NOTES]
    client, body = agent.openai.responses, {"model": "model", "temperature": 0, "tools": tools}
    whole = await agent.strict.responses.create(**body | {"tools": tools[:2]}, input=ASK)
    assert whole.warnings == ["tools[1] was left out, since this server has no 'web_search' tool"]
    assert ([tool.type for tool in whole.tools], whole.output[0].input) == (["custom", "web_search"], PATCH)
    async with client.stream(**body, input=ASK) as stream:
        deltas = [
            event.delta async for event in stream if event.type == "response.custom_tool_call_input.delta"
        ]
        streamed = await stream.get_final_response()
    assert "".join(deltas) == PATCH
    assert "Edit files" in prompts[-1]
    assert "web_search" not in prompts[-1]
    patch, read = streamed.output
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "patch", PATCH)
    assert (read.type, read.namespace, read.name, read.arguments) == ("function_call", "notes", "read", "{}")
    results = [
        {"type": f"{call.type}_output", "call_id": call.call_id, "output": "done"} for call in (patch, read)
    ]
    await client.create(**body, input=[*ASK, patch, read, *results], max_output_tokens=1)
    await client.create(**body, previous_response_id=streamed.id, input=results, max_output_tokens=1)
    assert prompts[-1] == prompts[-2]
    assert all(
        text in prompts[-1] for text in ('{"input": "+a\\n-\\"b\\""}', '"name": "notes__read", "arg', "done")
    )


async def test_a_chat_calls_a_custom_tool_and_takes_the_call_back(agent, prompts):
    custom = CUSTOM | {
        "format": {"type": "grammar", "grammar": {"syntax": "lark", "definition": "start: LINE+"}}
    }
    tools = [{"type": "custom", "custom": custom}, {"type": "function", "function": {"name": "notes__read"}}]
    client, body = agent.strict.chat.completions, {"model": "model", "temperature": 0, "tools": tools}
    whole = await client.create(**body, messages=ASK)
    patch, read = whole.choices[0].message.tool_calls
    assert (patch.type, patch.custom.name, patch.custom.input, read.type) == (
        "custom",
        "patch",
        PATCH,
        "function",
    )
    assert "start: LINE+" in prompts[-1]
    assert whole.warnings == ["tools[0].custom.format is shown to the model, but is not enforced"]
    stream = await agent.openai.chat.completions.create(**body, messages=ASK, stream=True)
    first, second, *_ = [
        call.to_dict() async for chunk in stream for call in chunk.choices[0].delta.tool_calls or ()
    ]
    assert (first["index"], first["custom"], second["index"]) == (0, {"name": "patch", "input": PATCH}, 1)
    await client.create(**body, messages=[*ASK, whole.choices[0].message], max_tokens=1)
    assert '{"input": "+a\\n-\\"b\\""}' in prompts[-1]


async def test_a_custom_call_that_is_cut_off_has_its_text_so_far(agent):
    body = {"input": ASK, "temperature": 0, "tools": [{"type": "custom", **CUSTOM}], "stop": '\\"b'}
    (call,) = (await agent.http.post(RESPONSES, json=body)).json()["output"]
    assert (call["input"], call["status"]) == ("+a\n-", "incomplete")


async def test_a_misspelt_type_of_tool_is_still_refused(agent):
    reply = await agent.post(ASK, CHAT, tools=[{"type": "fnuction", "function": {"name": "f"}}])
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "tools[0].type")


def tool(name, **fields):
    return {"name": name, "input_schema": {"type": "object"}} | fields


async def test_anthropic_s_tools_are_offered_as_its_blocks_change_them(agent, prompts):
    tools = [
        tool("find"),
        tool("clock", defer_loading=True),
        {"type": "web_search_20250305", "name": "web_search"},
    ]
    plain = await agent.post(ASK, MESSAGES, tools=tools)
    assert plain.json()["warnings"] == [
        "tools[2] was left out, since this server has no 'web_search_20250305' tool"
    ]

    async def changed(kind, **change):
        system = {"role": "system", "content": [{"type": kind, "tool": change}]}
        return await agent.post([*ASK, system], MESSAGES, tools=tools)

    assert prompt_tokens(
        await changed("tool_addition", type="tool_reference", name="clock")
    ) == prompt_tokens(plain)
    assert '"clock"' in prompts[-1]
    await changed("tool_addition", type="tool_definition", definition=tool("abacus"))
    assert '"abacus"' in prompts[-1]
    await changed("tool_removal", type="tool_reference", name="clock")
    assert '"clock"' not in prompts[-1]
    found = {
        "type": "tool_result",
        "tool_use_id": "1",
        "content": [{"type": "tool_reference", "tool_name": "clock"}],
    }
    use = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "find"}]}
    await agent.post([*ASK, use, {"role": "user", "content": [found]}], MESSAGES, tools=tools)
    assert prompts[-1].count("clock") == 2
