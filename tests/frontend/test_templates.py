"""The renderer against transformers, on templates with the habits of published ones."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foveal.inputs.template import ChatTemplate
from foveal.media.resolver import OptionResolver
from foveal.server.openai.messages import ChatFields, read_chat
from foveal.server.reading.fields import Reader
from tests.support.call_formats import verbatim
from tests.support.checkpoints import PARTS_TEMPLATE, STRING_TEMPLATE, tiny_tokenizer
from tests.support.thinker import TOOLS_TEMPLATE

EITHER = (
    "{% if m.content is string %}{{ m.content | trim }}{% else %}"
    "{% for p in m.content %}{{ p.text | trim if p.type == 'text' else '<image>' }}{% endfor %}{% endif %}"
)
# Like GLM-4.1V's: only a user's content may be a list, and a tool's is dropped.
USER_PARTS = (
    "{% for m in messages if m.role != 'tool' %}[{{ m.role }}]"
    "{% if m.role == 'user' %}" + EITHER + "{% else %}{{ m.content }}{% endif %}{% endfor %}"
    "{{ '[assistant]' if add_generation_prompt }}"
)
# Like Gemma 3's: the first system block opens the first turn, and turns must alternate.
ALTERNATING = (
    "{% set c = messages[0].content %}{% set skip = 1 if messages[0].role == 'system' else 0 %}"
    "{% for m in messages[skip:] %}"
    "{{ raise_exception('alternate') if (m.role == 'user') != (loop.index is odd) }}[{{ m.role }}]"
    "{{ (c if c is string else c[0].text) ~ '|' if skip and loop.first }}" + EITHER + "{% endfor %}"
    "{{ '[assistant]' if add_generation_prompt }}"
)
# Like Qwen3-VL's: a list counts as content before a call, even if its text is empty.
GAP_BEFORE_CALLS = TOOLS_TEMPLATE.replace("<tool_call>\n", "{{ '\\n' if m.content }}<tool_call>\n", 1)
TEMPLATES = [USER_PARTS, ALTERNATING, GAP_BEFORE_CALLS, PARTS_TEMPLATE, STRING_TEMPLATE]
CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": {"at": "it"}}}


def render(source, messages, **fields):
    chat = read_chat(
        Reader(), OptionResolver({}, None, None), ChatFields(messages=messages, **fields)
    ).content
    return ChatTemplate(source, {}).render(chat, verbatim)


def turns(*pairs):
    return [{"role": role, "content": content} for role, content in pairs]


def as_parts(messages):
    return [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]


@pytest.mark.parametrize("source", [USER_PARTS, ALTERNATING, GAP_BEFORE_CALLS], ids=["glm", "gemma", "qwen"])
@pytest.mark.parametrize("continues", [False, True])
def test_several_turns_give_the_prompt_of_transformers_for_string_contents(source, continues):
    messages = turns(("system", "Be brief."), ("user", "One?"), ("assistant", "Two."), ("user", "Three?"))
    messages += turns(("assistant", "Fou")) * continues
    fields = {"continue_final_message": continues, "add_generation_prompt": not continues}
    expected = tiny_tokenizer().apply_chat_template(messages, chat_template=source, tokenize=False, **fields)
    assert render(source, messages, **fields) == render(source, as_parts(messages), **fields) == expected


def test_a_call_and_its_result_give_the_prompt_of_transformers():
    messages = turns(("user", "Look."), ("assistant", ""), ("tool", "Seen."))
    messages[1]["tool_calls"] = [CALL]
    tools = [{"type": "function", "function": {"name": "look"}}]
    expected = tiny_tokenizer().apply_chat_template(
        messages, tools, chat_template=GAP_BEFORE_CALLS, tokenize=False, add_generation_prompt=True
    )
    assert render(GAP_BEFORE_CALLS, messages, tools=tools) == expected


roles = st.sampled_from(["system", "user", "assistant", "caller", "tool"])


@pytest.mark.parametrize("source", TEMPLATES, ids=["glm", "gemma", "qwen", "parts", "strings"])
@given(shape=st.lists(st.tuples(roles, st.integers(1, 3)), min_size=1, max_size=6))
def test_every_text_reaches_the_model_once_in_order_and_apart(source, shape):
    messages, words = [], []
    for role, count in shape:
        texts = [f"w{len(words) + n}w" for n in range(count)]
        messages.append({"role": role, "content": [{"type": "text", "text": text} for text in texts]})
        words += texts
        if role == "caller":
            words.append(name := f"w{len(words)}w")
            messages[-1] |= {"role": "assistant", "tool_calls": [CALL | {"function": {"name": name}}]}
    prompt = render(source, messages)
    assert re.findall(r"w\d+w", prompt) == words
    assert "ww" not in prompt
    assert "'type'" not in prompt
