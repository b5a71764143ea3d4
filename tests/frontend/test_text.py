"""Text on its way in (tokenizer, template) and on its way out (detokenizer, stop strings)."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foveal.inputs.conversation import Conversation, Message
from foveal.inputs.template import ChatTemplate
from foveal.inputs.tokenizer import Tokenizer
from foveal.media.resolver import OptionResolver
from foveal.outputs.text import Detokenizer, StopStrings
from foveal.server.openai.messages import ChatFields, read_chat
from foveal.server.reading.fields import Reader
from tests.support.call_formats import verbatim
from tests.support.checkpoints import PARTS_TEMPLATE, STRING_TEMPLATE, sentencepiece_style, tiny_tokenizer


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def tokenizer(request):
    return Tokenizer(
        tiny_tokenizer().backend_tokenizer if request.param == "byte-level" else sentencepiece_style()
    )


texts = st.lists(
    st.sampled_from(
        ["<image>", "<end_of_utterance>", "<ima", "ge>", "<", "a", " ", "\n", "é", "日本", "🙂", "\ufffd"]
    )
)
texts = texts.map("".join)


@given(first=texts, second=texts)
def test_what_a_user_types_never_becomes_a_special_token_and_is_never_altered(tokenizer, first, second):
    end = tokenizer.special_token("<end_of_utterance>")
    tokens = tokenizer.encode(f"b{tokenizer.escape(first)}{tokenizer.escape(second)}<end_of_utterance>c")
    assert [token for token in tokens if token in tokenizer.special_tokens] == [end]
    assert tokenizer.decode(tokens, skip_special_tokens=True) == f"b{first}{second}c"


@pytest.mark.parametrize("add_special_tokens", [False, True])
def test_escaping_harmless_text_leaves_its_tokens_as_they_are(tokenizer, add_special_tokens):
    escaped = tokenizer.escape("a b <")
    assert escaped != "a b <"
    expected = tokenizer.encode("a<image>a b <<end_of_utterance> c", add_special_tokens)
    assert tokenizer.encode(f"a<image>{escaped}<end_of_utterance> c", add_special_tokens) == expected


@given(text=texts)
def test_a_stream_has_the_whole_text_and_never_a_broken_character(tokenizer, text):
    prompt = tokenizer.encode("ab")
    tokens = tokenizer.encode("ab" + tokenizer.escape(text))[len(prompt) :]
    detokenizer = Detokenizer(tokenizer, prompt, tokenizer.special_tokens)
    assert "".join(map(detokenizer.push, tokens)) == text
    assert b"".join(map(tokenizer.token_bytes, tokens)) == text.encode()


def test_a_character_that_the_token_limit_cuts_is_left_out(tokenizer):
    detokenizer = Detokenizer(tokenizer, [], tokenizer.special_tokens)
    assert "".join(map(detokenizer.push, tokenizer.encode("b🙂")[:-1])) == "b"


def test_a_stray_byte_spoils_neither_the_character_before_it_nor_the_text_after_it(tokenizer):
    prompt = tokenizer.encode("b")
    first, *_ = tokens = tokenizer.encode("b日a")[len(prompt) :]
    detokenizer = Detokenizer(tokenizer, prompt, tokenizer.special_tokens)
    assert "".join(map(detokenizer.push, [*tokens[:-1], first, tokens[-1]])) == "日\ufffda"


@given(
    st.lists(st.text("abc", max_size=3), min_size=1),
    st.lists(st.text("abc", min_size=1, max_size=4)),
    st.booleans(),
)
def test_output_ends_at_the_first_stop_string_however_it_is_cut_into_tokens(pieces, stops, include):
    whole = expected = "".join(pieces)
    for end in range(len(whole) + 1):
        if ending := [stop for stop in stops if whole[:end].endswith(stop)]:
            expected = whole[: end if include else end - max(map(len, ending))]
            break
    matcher, shown = StopStrings(stops, include), ""
    for index, piece in enumerate(pieces):
        shown += matcher.push(piece, last=index == len(pieces) - 1)
        if matcher.found:
            break
    assert shown == expected


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (PARTS_TEMPLATE, "<|im_start|>User: one\ntwo<end_of_utterance>\nAssistant:"),
        (STRING_TEMPLATE, "<|im_start|>user\none\ntwo<end_of_utterance><|im_start|>assistant\n"),
        ("{{ bos_token }}{{ messages[0].content }}", "<s>one\ntwo"),
    ],
)
def test_a_template_gets_content_in_the_form_that_it_reads(source, expected):
    conversation = Conversation((Message("user", ("one", "two")),))
    assert ChatTemplate(source, {"bos_token": "<s>"}).render(conversation, verbatim) == expected


@pytest.mark.parametrize(
    ("system", "expected"),
    [
        ("{{ m.content }}", "a<b>c<d>"),
        ("{{ m.content if loop.first }}", "a<b\nc\nd>"),
        ("{{ m.content if m == (messages | selectattr('role', '==', 'system') | list)[-1] }}", "a<b\nc\nd>"),
        ("{{ raise_exception('no') }}", "<a\nb\nc\nd>"),
    ],
    ids=["any", "the first", "the last", "none"],
)
def test_a_system_message_is_never_lost_whichever_a_template_prints(system, expected):
    source = "{% for m in messages %}{% if m.role == 'system' %}SYSTEM{% else %}<{{ m.content }}>{% endif %}"
    template = ChatTemplate(source.replace("SYSTEM", system) + "{% endfor %}", {})
    messages = tuple(
        Message(role, (text,)) for role, text in zip(["system", "user"] * 2, "abcd", strict=True)
    )
    assert template.render(Conversation(messages), verbatim) == expected


def test_a_tool_call_reaches_the_template_and_stays_text():
    tokenizer = Tokenizer(tiny_tokenizer().backend_tokenizer)
    template = ChatTemplate("{{ messages[-1].tool_calls[0].function | tojson }}", {})
    call = {"function": {"name": "look", "arguments": '{"<image>": ["<end_of_utterance>"]}'}}
    chat = ChatFields(messages=[{"role": "assistant", "tool_calls": [call]}])
    conversation = read_chat(Reader(), OptionResolver({}, None, None), chat).content
    tokens = tokenizer.encode(template.render(conversation, tokenizer.escape))
    assert call["function"]["arguments"] in tokenizer.decode(tokens, skip_special_tokens=True)
