"""Each format of tool calls: what its template writes is parsed back, and so is what its grammar allows."""

import json
import random
from functools import cache
from itertools import pairwise

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLTokenizer
from msgspec.structs import replace

from foveal.errors import RequestError
from foveal.inputs.calls import TAGS
from foveal.inputs.conversation import Conversation, Message, Tool, Tools
from foveal.inputs.grammars.chat import ChatGrammar
from foveal.inputs.markup import Markup
from foveal.inputs.template import ChatTemplate
from foveal.inputs.tokenizer import Tokenizer
from foveal.media.item import MediaPart
from foveal_shared.grammars import compile_grammar
from tests.support.call_formats import SPEAKERS, split, verbatim
from tests.support.checkpoints import tiny_tokenizer

each_format = pytest.mark.parametrize("name", SPEAKERS)
ASK = Message("user", ("Look.",))
TEXT, WHOLE = {"type": "string"}, {"type": "integer"}


def of(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


@cache
def template(name):
    return ChatTemplate(SPEAKERS[name].template, {})


def markup(name, schema, thinking="no"):
    call_format = template(name).call_format
    return Markup(thinking, {"f": schema, "f2": {}}, (), call_format, call_format.thought)


def calling(*calls, text="", **extras):
    listed = [
        {"id": str(n), "function": {"name": f, "arguments": given}} for n, (f, given) in enumerate(calls)
    ]
    return Message("assistant", (text,), {"tool_calls": listed, **extras})


def written(name, *calls, **variables):
    """The calls as the format's template writes them."""
    chat = Conversation((ASK, calling(*calls)), False, variables=variables)
    text, call_format = template(name).render(chat, verbatim), template(name).call_format
    return text[text.index(call_format.opening) : text.rindex(call_format.closing)] + call_format.closing


def calls_in(name, schema, text):
    """Parse a text that has nothing but calls, a character at a time."""
    pieces = split(markup(name, schema), *text, "")
    assert [kind for kind, _ in pieces] == ["call", "arguments"] * (len(pieces) // 2), pieces
    return [
        (tool, json.loads(given)) for (_, tool), (_, given) in zip(pieces[::2], pieces[1::2], strict=True)
    ]


awkward = st.sampled_from([*"\"'\\\n<>{}[](),:= é🙂", "5", "true", "None", "\\n", "</", "\x01"])
strings = st.lists(awkward, max_size=5).map("".join)
scalars = (
    strings | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.booleans() | st.none()
)
keys = st.text("abé_-", min_size=1, max_size=3)
values = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(keys, inner), max_leaves=5)
TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}


@each_format
@given(arguments=st.dictionaries(keys, values, max_size=3), gap=st.sampled_from(["", "\n"]))
def test_what_a_template_writes_is_read_back_with_the_types_of_the_schema(name, arguments, gap):
    schema = of(**{key: {"type": TYPES.get(type(value), "null")} for key, value in arguments.items()})
    calls = [("f", arguments), ("f2", {})]
    found = calls_in(name, schema, written(name, *calls, gap=gap))
    assert json.dumps(found, sort_keys=True) == json.dumps(calls, sort_keys=True)  # it tells 1 from true


@each_format
@given(data=st.data(), cuts=st.lists(st.integers(0, 200), max_size=12))
def test_any_cutting_of_a_damaged_answer_is_parsed_alike(name, data, cuts):
    both = markup(name, of(a=TEXT, b={"type": "array"}, c={"type": ["string", "null"]}), "possible")
    calls = written(name, ("f", {"a": "x\\u00e9", "b": [1, {"k": "y"}], "c": None}), ("f2", {}))
    text = f"{both.thought.start}\nhm{both.thought.closing}So {calls} done"
    for _ in range(data.draw(st.integers(0, 3))):
        start, length = data.draw(st.integers(0, len(text))), data.draw(st.integers(0, 12))
        text = text[:start] + data.draw(awkward | st.sampled_from(both.tags)) + text[start + length :]
    pieces = [text[start:end] for start, end in pairwise([0, *sorted(cuts), None])]
    assert split(both, text) == split(both, *pieces) == split(both, *text, "")


@each_format
@pytest.mark.parametrize("kind", ["string", ["string", "null"]], ids=str)
def test_a_string_is_sent_as_it_comes_and_no_piece_of_a_tag_is(name, kind):
    text, both = written(name, ("f", {"a": "Once upon a time"})), markup(name, of(a={"type": kind}))
    assert split(both, text[: text.index(" a time")], cut_off=True)[1] == ("arguments", '{"a": "Once upon')
    for end in range(len(text)):
        pieces = dict(split(both, text[:end], cut_off=True))
        assert "text" not in pieces
        assert '{"a": "Once upon a time"}'.startswith(pieces.get("arguments", ""))


@each_format
def test_a_call_of_an_unknown_tool_stays_text(name):
    text = f"Well {written(name, ('g', {'a': 1}))} then"
    assert split(markup(name, {}), *text) == [("text", text)]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (TEXT, "5", "5"),
        (TEXT, "null", "null"),
        (WHOLE, " 5 ", 5),
        (WHOLE, "five", "five"),
        ({"type": "boolean"}, "True", True),
        ({"anyOf": [TEXT, {"type": "null"}]}, "None", None),
        ({"anyOf": [TEXT, {"type": "null"}]}, "5", "5"),
        ({"type": ["string", "integer"]}, "5.5", "5.5"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"$ref": "#/$defs/code"}, "007", "007"),
        ({"$ref": "#/$defs/code"}, "7", "7"),
        ({"type": "array"}, '["</arg_value></parameter>"]', ["</arg_value></parameter>"]),
        ({}, '{"b": 1}', {"b": 1}),
        ({}, "[section]", "[section]"),
        ({"$ref": "#/properties/a"}, "5", 5),
        ({"type": 5, "anyOf": 5}, "5", 5),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["qwen", "glm"])
def test_the_schema_says_what_a_value_between_tags_is(name, schema, text, value):
    root = of(a=schema) | {"$defs": {"code": TEXT}}
    assert calls_in(name, root, written(name, ("f", {"a": text}))) == [("f", {"a": value})]


@pytest.mark.parametrize(
    ("name", "body", "arguments"),
    [
        ("qwen", "<function=f><parameter=s>x</parameter>", {"s": "x"}),
        ("qwen", '{"name": "f", "arguments": {"s": "x"}}', {"s": "x"}),
        ("lfm", """[f(s="say "hi" now", t=(1, 'a',))]""", {"s": 'say "hi" now', "t": [1, "a"]}),
        ("lfm", r"[f(s='\ud83d\ude42\x41\d\ud83d')]", {"s": "🙂A\\d\ufffd"}),
        ("lfm", '[f(s=5, n="5")]', {"s": "5", "n": 5}),
        ("gemma", 'call:f{ <|"|>s<|"|>: "x", n: <|"|>5<|"|> }', {"s": "x", "n": 5}),
    ],
)
def test_a_call_that_strays_from_its_template_is_still_read(name, body, arguments):
    call_format = template(name).call_format
    for closing in (call_format.closing, ""):
        assert calls_in(name, of(s=TEXT, n=WHOLE), call_format.opening + body + closing) == [("f", arguments)]


def test_nesting_without_end_leaves_the_arguments_unfinished():
    call, (_, arguments), _ = split(markup("lfm", {}), "<|tool_call_start|>[f(a=" + "[" * 5000)
    assert (call, arguments) == (("call", "f"), '{"a": ' + "[" * 100)


# Each schema has arguments that satisfy it, and some that break it.
TREE = of(["n"], n={"type": "integer", "minimum": 0, "maximum": 9}, under={"$ref": "#/$defs/tree"})
SCHEMAS = {
    "no arguments": ({"additionalProperties": False}, {}, [{"a": 1}]),
    "optional ones": (
        of(["B"], c=TEXT, B=WHOLE, a={"type": "boolean"}, ab={"type": "number"}),
        {"c": "x <y>\n", "B": -1, "ab": 0.5},
        [{"c": "x"}, {"B": 1.5}, {"B": 1, "a": 2}],
    ),
    "strings": (
        of(
            "abcd",
            a=TEXT | {"minLength": 2, "maxLength": 3},
            b=TEXT | {"pattern": r"^\d-[a/]$"},
            c=TEXT | {"format": "date"},
            d={"enum": ["5", "None", 6, None]},
        ),
        good := {"a": "é🙂", "b": "1-/", "c": "2024-02-28", "d": "5"},
        [good | {"a": "abcd"}, good | {"b": "1-b"}, good | {"c": "2024-04-31"}, good | {"d": 7}],
    ),
    "unions": (
        of(
            "abc",
            a={"type": ["string", "null"]},
            b={"anyOf": [TEXT | {"maxLength": 2}, WHOLE | {"minimum": 10, "maximum": 99}]},
            c={"anyOf": [TEXT, {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}]},
        ),
        {"a": None, "b": 10, "c": [True]},
        [{"a": None, "b": 100, "c": "x"}],
    ),
    "nested": (
        of(["a", "b"], a={"type": "array", "items": TEXT, "minItems": 1}, b={"$ref": "#/$defs/tree"})
        | {"$defs": {"tree": TREE}},
        {"a": ["x", "y"], "b": {"n": 1, "under": {"n": 2}}},
        [{"a": [], "b": {"n": 1}}, {"a": ["x"], "b": {"n": 1, "under": {"n": 10}}}],
    ),
    "other keys": (
        of(["a"], a={"const": "x"}) | {"additionalProperties": WHOLE},
        {"a": "x", "ab": 1, "c": 2},
        [{"a": "x", "b": "y"}],
    ),
    "anything": ({}, {"a": "[x", "b": [1, {"c": None}], "c": False}, []),
}
# No format but JSON's can say these.
ONLY_JSON = {
    "a count of keys": of(["a"], a=WHOLE) | {"maxProperties": 1},
    "a key with a space": of(["a b"], **{"a b": WHOLE}),
}


@cache
def vocabulary(name, with_tags):
    """A tokenizer with the format's tags as tokens or without, and some long tokens that cross a tag."""
    tiny = tiny_tokenizer()
    tiny.add_tokens(["\n</", ">\n", '",', "5\n", "</parameter", "/arg_value>", '|"|>', "None", "true"])
    tiny.add_tokens(["\n</parameter>\n", "z</arg_value>", 'z<|"|>'])
    if with_tags:
        tiny.add_tokens(SPEAKERS[name].plain)
        tiny.add_tokens(SPEAKERS[name].special, special_tokens=True)
    tokenizer = Tokenizer(tiny.backend_tokenizer)
    return tokenizer, LLTokenizer(tokenizer.as_json(), None, [tiny.eos_token_id])


def grammar_for(name, schema, with_tags=True, choice="required", parallel=True, thinking="no"):
    tokenizer, indexed = vocabulary(name, with_tags)
    tools = Tools(
        (Tool({"name": "f", "parameters": schema}, "f"), Tool({"name": "f2"}, "f2")), choice, parallel
    )
    chat, grammars = Conversation((ASK,), tools=tools), ChatGrammar(tokenizer.added_tokens, True)
    for part in grammars.parts(chat, markup(name, schema)):
        compile_grammar(LLTokenizer("byte"), part.lark)
    grammar = grammars.of(chat, markup(name, schema, thinking), None)
    return tokenizer, compile_grammar(indexed, grammar.lark), grammar


def allows(tokenizer, matcher, text):
    matcher, tokens = matcher.deep_copy(), tokenizer.encode(text)
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


@each_format
@pytest.mark.parametrize("with_tags", [True, False], ids=["tokens", "text"])
@pytest.mark.parametrize("case", SCHEMAS)
def test_a_grammar_allows_what_the_template_writes_only_if_it_satisfies_the_schema(name, with_tags, case):
    schema, valid, invalid = SCHEMAS[case]
    tokenizer, matcher, _ = grammar_for(name, schema, with_tags)
    for gap in ("", "\n"):
        assert allows(tokenizer, matcher, written(name, ("f", valid), ("f2", {}), gap=gap, json_lists=True))
    for arguments in invalid:
        assert not allows(tokenizer, matcher, written(name, ("f", arguments), json_lists=True)), arguments


def wander(tokenizer, matcher, seed):
    """A random answer that the grammar allows, or None if it runs long. It leans to punctuation and tags."""
    chance, matcher, tokens = random.Random(seed), matcher.deep_copy(), []
    end = tokenizer.special_token("<end_of_utterance>")
    leaning = {*tokenizer.added_tokens.values(), *tokenizer.encode('"]}),:=<>\n5[{')}
    for _ in range(400):
        allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)).tolist()
        assert not matcher.is_error(), (matcher.get_error(), tokenizer.decode(tokens, False))
        if end in allowed:
            return tokenizer.decode(tokens, False)
        likely = [token for token in allowed if token in leaning]
        tokens.append(chance.choice(likely if likely and chance.random() < 0.8 else allowed))
        matcher.consume_token(tokens[-1])
    return None


@each_format
@pytest.mark.parametrize("case", [*SCHEMAS, *ONLY_JSON])
@pytest.mark.parametrize("seeds", [12, pytest.param(100, marks=pytest.mark.long)])
def test_what_a_grammar_allows_is_parsed_to_arguments_that_satisfy_the_schema(name, case, seeds):
    schema = ONLY_JSON.get(case) or SCHEMAS[case][0]
    chosen = Tool({"name": "f", "parameters": schema}, "f")
    both = [grammar_for(name, schema, with_tags, chosen)[:2] for with_tags in (True, False)]
    answers = list(filter(None, (wander(*both[seed % 2], seed) for seed in range(seeds))))
    assert len(answers) >= seeds // 3
    for answer in answers:
        ((tool, arguments),) = calls_in(name, schema, answer)
        jsonschema.validate(arguments, schema, format_checker=jsonschema.FormatChecker())
        assert (tool, '{"name": "f"' in answer) == ("f", case in ONLY_JSON)


@each_format
def test_one_call_at_most_leaves_the_thought_the_text_and_the_arguments_free(name):
    tokenizer, matcher, _ = grammar_for(name, of(a=WHOLE), choice="auto", parallel=False, thinking="possible")
    thought, call = template(name).call_format.thought, ("f", {"b": "{% x", "c": 1.5})
    lead = f"\n{thought.start}\nhm{thought.closing}So "
    assert allows(tokenizer, matcher, lead)
    assert allows(tokenizer, matcher, lead + written(name, call))
    assert not allows(tokenizer, matcher, lead + written(name, call, call))


def test_a_thought_may_hold_a_wrapper_unless_it_would_end_the_answer_before_its_call():
    tokenizer, indexed = vocabulary("glm", True)
    opening, closing = wrappers = tuple(SPEAKERS["glm"].plain)
    wrapped = replace(markup("glm", {}, "open"), wrappers=wrappers, stops=frozenset([closing]))
    chat = Conversation((ASK,), tools=Tools((Tool({"name": "f"}, "f"),), "required"))
    matcher = compile_grammar(indexed, ChatGrammar(tokenizer.added_tokens, True).of(chat, wrapped, None).lark)
    rest = "b</think>" + written("glm", ("f", {}))
    assert allows(tokenizer, matcher, f"a{opening}{rest}")
    assert not allows(tokenizer, matcher, f"a{closing}{rest}")


@each_format
def test_a_remote_worker_is_asked_for_json_between_the_format_s_tags_and_that_is_parsed(name):
    *_, grammar = grammar_for(name, of(a=WHOLE), thinking="open")
    thought, _, calls = json.loads(grammar.form.text)["format"]["elements"]
    tag = calls["tags"][0]
    assert tag["content"]["json_schema"] == of(a=WHOLE)
    text = "hm" + thought["end"] + tag["begin"] + '{"a": 1}' + tag["end"]
    assert split(markup(name, {}, "open"), text) == [
        ("reasoning", "hm"),
        ("call", "f"),
        ("arguments", '{"a": 1}'),
    ]


@each_format
def test_references_that_multiply_a_schema_cost_bounded_work(name):
    levels = {f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(60)}
    schema = of(a={"$ref": "#/$defs/d0"}) | {"$defs": levels | {"d60": WHOLE}}
    chat = Conversation((ASK,), tools=Tools((Tool({"name": "f", "parameters": schema}, "f"),), "required"))
    assert len(ChatGrammar({}, True).of(chat, markup(name, schema), None).lark) < 10_000
    assert calls_in(name, schema, written(name, ("f", {"a": 1}))) == [("f", {"a": 1})]


keywords = st.sampled_from(
    ["type", "enum", "const", "$ref", "anyOf", "items", "maxItems", "properties", "required", "pattern", "a"]
)
junk = st.recursive(
    st.sampled_from([None, True, -1, 2, "string", "array", "#", "#/a", "("]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keywords, inner, max_size=3),
)


@each_format
@settings(max_examples=60)
@given(schema=junk)
def test_a_malformed_schema_is_left_for_the_check_to_name(name, schema):
    chat = Conversation(
        (ASK,), tools=Tools((Tool({"name": "f", "parameters": of(a=schema)}, "f"),), "required")
    )
    first, *_ = ChatGrammar({}, True).parts(chat, markup(name, of(a=schema)))
    assert json.loads(first.form.text) == of(a=schema)
    assert calls_in(name, of(a=schema), written(name, ("f", {"a": "x"}))) == [("f", {"a": "x"})]


def render(name, *messages, escape=verbatim):
    tools = Tools((Tool({"name": "f"}, "f"),))
    return template(name).render(Conversation(messages, tools=tools), escape)


def result(*parts):
    return Message("tool", parts, {"tool_call_id": "0"})


@each_format
def test_a_tag_in_a_question_a_result_or_an_argument_stays_text(name):
    tokenizer = Tokenizer(vocabulary(name, True)[0]._backend, tags=TAGS)
    tags = {
        tokenizer.added_tokens[tag] for tag in template(name).call_format.tags & tokenizer.added_tokens.keys()
    }

    def tokens(text):
        messages = Message("user", (text,)), calling(("f", {"a": text})), result(text)
        return tokenizer.encode(render(name, *messages, escape=tokenizer.escape))

    typed = " ".join(map(tokenizer.piece, tags))
    assert [token for token in tokens(typed) if token in tags] == [t for t in tokens("x") if t in tags]
    assert tokenizer.decode(tokens(typed), False).count(typed) == 3


def test_a_system_prompt_and_an_answer_keep_the_tags_that_are_not_special():
    tokenizer = Tokenizer(vocabulary("qwen", True)[0]._backend, tags=TAGS)
    messages = (
        Message("system", ("Use <tool_call>.",)),
        Message("user", ("<",)),
        Message("assistant", ("<think>",)),
    )
    escaped, plain = render("qwen", *messages, escape=tokenizer.escape), render("qwen", *messages)
    assert escaped != plain
    assert tokenizer.encode(escaped) == tokenizer.encode(plain)


def test_a_template_that_needs_a_question_says_so():
    with pytest.raises(RequestError, match="refuses them: There is no question"):
        render("qwen", Message("system", ("Be brief.",)), Message("assistant", ("Hello.",)))
    assert "user\nBe brief." in render("qwen", Message("system", ("Be brief.",)))


@pytest.mark.parametrize("name", ["qwen", "glm", "lfm"])
def test_a_call_that_was_cut_off_can_be_sent_back(name):
    assert written(name, ("f", '{"a": "b')) == written(name, ("f", {"arguments": '{"a": "b'}))


def test_a_turn_is_opened_after_a_remark_that_the_template_prints_last():
    assert render("gemma", ASK, calling(("f", {})), result("ok")).endswith("<tool_response|>")
    prompt = render("gemma", ASK, calling(("f", {}), text="Wait."), result("ok"))
    assert prompt.endswith("<tool_response|>Wait.<turn|><|turn>model\n")


def test_a_result_whose_image_would_be_dropped_keeps_its_place_and_the_image_follows():
    prompt = render("gemma", ASK, calling(("f", {})), result("ok", MediaPart("image", None, "", None)))
    assert prompt.endswith('<|"|>ok<|"|><tool_response|><|turn>user\n<image><turn|><|turn>model\n')


def test_a_template_that_lists_tools_and_prints_no_calls_gets_them_in_its_model_s_format():
    source = (
        "List of tools: {{ tools | tojson }}{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    )
    messages = ASK, calling(("f", {"a": "x", "b": True})), result("ok")
    prompt = ChatTemplate(source, {}).render(
        Conversation(messages, tools=Tools((Tool({"name": "f"}, ""),))), verbatim
    )
    assert prompt.endswith('<assistant><|tool_call_start|>[f(a="x", b=True)]<|tool_call_end|><tool>ok')
