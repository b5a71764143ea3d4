"""What of a model's tokens reaches the caller: tags, stop strings, cut-off calls, and U+FFFD."""

import pytest

from tests.support.pictures import user
from tests.support.servers import serving
from tests.support.thinker import REMARK, THOUGHT, WEATHER, save_reciter, save_thinker

ASK = [user("Weather?")]
TOOLS = {"tools": [{"type": "function", "function": WEATHER}], "tool_choice": "required"}


@pytest.fixture(scope="module")
async def thinker(tmp_path_factory):
    async with serving(save_thinker(tmp_path_factory.mktemp("thinker"))) as running:
        yield running


async def said(server, tokens=40, **fields):
    return (await server.chat(ASK, tokens, **fields)).choices[0]


async def test_glm_s_answer_comes_without_its_wrappers(tmp_path):
    script = [
        "<think>",
        "Hm.",
        "</think>",
        "<answer>",
        "It is ",
        "<|begin_of_box|>",
        "7!",
        "<|end_of_box|>",
        "</answer>",
    ]
    async with serving(save_reciter(tmp_path, ["\n", *script])) as server:
        message = (await said(server)).message
        assert (message.reasoning, message.content) == ("Hm.", "It is 7!")
        assert (await said(server, skip_special_tokens=False)).message.content == "".join(script[3:])


async def test_by_default_a_document_s_tags_stay_and_markers_go(tmp_path):
    script = [
        "<doctag>",
        "<image>",
        "<page_header>",
        "<|pad|>",
        "Harbour",
        "<row_1_col_2>",
        "<|im_start|>",
        "</doctag>",
    ]
    special = [piece for piece in script if piece != "Harbour"]
    async with serving(save_reciter(tmp_path, ["\n", *script], special)) as server:
        texts = [
            (await said(server, skip_special_tokens=skip)).message.content for skip in (None, True, False)
        ]
    assert texts == ["<doctag><page_header>Harbour</doctag>", "Harbour", "".join(script)]


@pytest.mark.parametrize("opens_thought", [False, True])
async def test_a_stop_string_ends_the_answer_and_not_the_thought(thinker, opens_thought):
    variables = {"chat_template_kwargs": {"opens_thought": opens_thought}}
    choice = await said(thinker, stop=["weather.", "\n"], **variables)
    assert (choice.message.reasoning, choice.message.content, choice.stop_reason) == (THOUGHT, REMARK, "\n")
    choice = await said(thinker, stop=["</think>"], **variables)
    assert (choice.message.content, choice.stop_reason) == ("", "</think>")


async def test_no_stop_string_counts_before_min_tokens(server):
    dot = server.pipeline.checkpoint.tokenizer.encode(".")[0]
    choice = await said(server, 80, min_tokens=50, stop=["."], logit_bias={dot: 100})
    assert (choice.message.content, choice.stop_reason) == ("." * 50, ".")


async def test_a_required_call_that_is_cut_off_anywhere_leaves_no_marker_in_the_text(server):
    assert (await said(server, 70, **TOOLS)).message.tool_calls
    tools = [{"name": WEATHER["name"], "input_schema": WEATHER["parameters"]}]
    for tokens in range(1, 120, 4):
        assert not (await said(server, tokens, **TOOLS)).message.content
        message = await server.anthropic.messages.create(
            model="model",
            messages=ASK,
            max_tokens=tokens,
            tools=tools,
            tool_choice={"type": "any"},
            extra_body={"temperature": 0},
        )
        assert (message.stop_reason, [block.text for block in message.content if block.type == "text"]) in [
            ("max_tokens", []),
            ("max_tokens", [""]),
        ]


async def test_an_answer_that_ends_in_replacement_characters_has_them(server, monkeypatch):
    tokenizer, lengths = server.pipeline.checkpoint.tokenizer, []
    decode = tokenizer.decode
    monkeypatch.setattr(
        tokenizer, "decode", lambda tokens, *more: lengths.append(len(tokens)) or decode(tokens, *more)
    )
    text = "a" + "\ufffd" * 200
    assert (await said(server, 700, structured_outputs={"choice": [text]})).message.content == text
    assert max(lengths) < 10
