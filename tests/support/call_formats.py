"""For each format of calls: a template with the published ones' habits, its tokens, and an answer in it."""

from dataclasses import dataclass

from foveal.outputs.parser import OutputParser
from tests.support.thinker import save_reciter

FORECAST = {
    "name": "get_weather",
    "description": "The weather",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
        "required": ["city"],
    },
}

_CONTENT = (
    "{% macro content(m) %}{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ p.text if p.type == 'text' else '<image>' if m.role == 'user' }}{% endfor %}"
    "{% endif %}{% endmacro %}"
)
# Like Qwen3.5's: it needs a user's question, opens the thought, and prints scalars as Python does.
_QWEN = _CONTENT + (
    "{% if not messages | selectattr('role', '==', 'user') | list %}"
    "{{ raise_exception('There is no question.') }}{% endif %}"
    "{% if tools %}<|im_start|>tools {{ tools | tojson }}<|im_end|>{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ '<tool_response>' ~ content(m) ~ '</tool_response>' if m.role == 'tool' else content(m) }}"
    "{% for c in m.tool_calls or [] %}{{ '\n' if not loop.first }}"
    "<tool_call>\n<function={{ c.function.name }}>\n{% for k, v in c.function.arguments | items %}"
    "<parameter={{ k }}>\n{{ v | tojson if v is iterable and v is not string else v }}\n</parameter>\n"
    "{% endfor %}</function>\n</tool_call>{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{{ '<think>\n\n</think>\n\n' if enable_thinking is false else '<think>\n' }}{% endif %}"
)
# Like GLM-4.7's. With `gap`, it has the new lines of GLM-4.6's.
_GLM = _CONTENT + (
    "{% if tools %}<|system|>{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<|{{ 'observation' if m.role == 'tool' else m.role }}|>"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ content(m) }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function.name }}{{ gap }}"
    "{% for k, v in c.function.arguments.items() %}<arg_key>{{ k }}</arg_key>{{ gap }}"
    "<arg_value>{{ v if v is string else v | tojson }}</arg_value>{{ gap }}{% endfor %}"
    "</tool_call>{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{{ '</think>' if enable_thinking is false else '<think>' }}"
    "{% endif %}"
)
# Like Gemma 4's: results stand within the model's turn and before its remark, and no turn opens after them.
_GEMMA = _CONTENT + (
    """{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ '{' }}"""
    "{% for k, x in v | dictsort %}{{ k }}:{{ value(x) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is iterable %}[{% for x in v %}{{ value(x) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson if v is boolean else v }}{% endif %}{% endmacro %}"
    "{% if tools %}<|turn>tools {{ value(tools) }}<turn|>{% endif %}{{ '<|think|>' if enable_thinking }}"
    "{% for m in messages %}{% if m.role != 'tool' %}"
    "<|turn>{{ 'model' if m.role == 'assistant' else m.role }}\n"
    "{% if m.reasoning_content %}<|channel>thought\n{{ m.reasoning_content }}\n<channel|>{% endif %}"
    "{% for c in m.tool_calls or [] %}"
    "<|tool_call>call:{{ c.function.name }}{{ value(c.function.arguments) }}<tool_call|>{% endfor %}"
    "{% for c in m.tool_calls or [] %}{% for r in messages if r.tool_call_id == c.id %}"
    "<|tool_response>{{ value(content(r) | string) }}<tool_response|>{% endfor %}{% endfor %}"
    "{{ content(m) }}{{ '<turn|>' if m.content or not m.tool_calls }}{% endif %}{% endfor %}"
    "{{ '<|turn>model\n' if add_generation_prompt and messages[-1].role != 'tool' }}"
    "{{ '<|channel>thought\n<channel|>' if add_generation_prompt and enable_thinking is false }}"
)
# Like LFM2.5-VL's: it takes a thought as `thinking`, and prints lists as Python does.
_LFM = _CONTENT + (
    "{% if tools %}<|im_start|>system\nList of tools: {{ tools | tojson }}<end_of_utterance>{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.thinking %}<think>{{ m.thinking }}</think>{% endif %}"
    "{% if m.tool_calls %}<|tool_call_start|>[{% for c in m.tool_calls %}{{ c.function.name }}("
    "{% for k, v in c.function.arguments.items() %}"
    "{{ k }}={{ v | tojson if v is string or v is mapping or json_lists and v is iterable else v }}"
    "{{ ', ' if not loop.last }}{% endfor %})"
    "{{ ', ' if not loop.last }}{% endfor %}]<|tool_call_end|>{% endif %}"
    "{{ content(m) }}<end_of_utterance>{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)


@dataclass(frozen=True)
class Speaker:
    template: str
    special: list[str]
    plain: list[str]  # tags that are tokens, but not special ones
    script: list[str]  # the prompt's last token, a thought, a call, and a stop token that is not listed

    def save(self, folder):
        return save_reciter(folder, self.script, self.special, self.special + self.plain, self.template)


SPEAKERS = {
    "qwen": Speaker(
        _QWEN,
        ["<|im_end|>"],
        ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"],
        [
            *("\n", "It is about", " weather.\n", "</think>", "<tool_call>", "\n<function=get_"),
            *("weather>\n<parameter=ci", "ty>\nBer", "gen\n</para", "meter>\n<parameter=days>\n3"),
            *("\n</parameter>\n</function>\n", "</tool_call>", "<|im_end|>", "Too far."),
        ],
    ),
    "glm": Speaker(
        _GLM,
        [
            *("<|system|>", "<|user|>", "<|assistant|>", "<|observation|>", "<think>", "</think>"),
            *("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
        ],
        ["<|begin_of_box|>", "<|end_of_box|>"],
        [
            *("<think>", "It is about", "<|begin_of_box|>", " weather.", "</think>", "<tool_call>"),
            *("get_weather", "<arg_key>", "city", "</arg_key>", "<arg_value>", "Ber", "gen", "</arg_value>"),
            *("</tool_call>", "<|observation|>", "Too far."),
        ],
    ),
    "gemma": Speaker(
        _GEMMA,
        [
            *("<|turn>", "<turn|>", "<|think|>", "<|channel>", "<channel|>", '<|"|>'),
            *("<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>"),
        ],
        [],
        [
            *("\n", "<|channel>", "thought\nIt", " is about weather.\n", "<channel|>", "<|tool_call>"),
            *("call:get_", "weather{city:", '<|"|>', "Ber", "gen", '<|"|>', ",days:3}", "<tool_call|>"),
            *("<|tool_response>", "Too far."),
        ],
    ),
    "lfm": Speaker(
        _LFM,
        ["<|tool_call_start|>", "<|tool_call_end|>"],
        ["<think>", "</think>"],
        [
            *("\n", "<think>", "It is about", " weather.", "</think>", "<|tool_call_start|>", "[get_"),
            *('weather(city="Ber', 'gen", da', "ys=3)]", "<|tool_call_end|>"),
        ],
    ),
}


def verbatim(text, keep_tags=False):
    """In place of a tokenizer's `escape`."""
    return text


def split(markup, *texts, cut_off=False):
    """Parse an answer that comes in these pieces, and join its deltas."""
    parser, merged = OutputParser(markup), []
    for index, text in enumerate(texts, 1):
        for delta in parser.push(text, index == len(texts), cut_off):
            if merged and merged[-1][0] == delta.kind != "call":
                merged[-1] = (delta.kind, merged[-1][1] + delta.text)
            else:
                merged.append((delta.kind, delta.text))
    return merged
