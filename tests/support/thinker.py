"""A tiny Qwen3 with hand-set weights. Each token fixes the next, so it thinks and calls a tool unprompted."""

from itertools import pairwise

import torch
import transformers

from tests.support.checkpoints import DECODER, tiny_tokenizer

TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
THOUGHT, REMARK, ARGUMENTS = "It is about weather.", "Let me look.", '{"city": "Zürich"}'
SCRIPT = [
    *("\n", "<think>", "\nIt is about", " weather.\n", "</think>", "\n\nLet me", " look.\n", "<tool_call>"),
    *('\n{"name": "get_', 'weather", "arguments": {"ci', 'ty": "Zü', 'rich"}}\n', "</tool_call>"),
]
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Zürich"]}}, "required": ["city"]}
WEATHER = {
    "name": "get_weather",
    "description": "The weather",
    "parameters": CITY | {"additionalProperties": False},
}
CLOCK = {"name": "get_time"}

# It lists tools, and writes calls, results and thoughts as the Qwen families do.
TOOLS_TEMPLATE = (
    "{% if tools %}<|im_start|>tools\n{% for t in tools %}{{ t | tojson }}\n{% endfor %}{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ p.text if p.type == 'text' else '<image>' }}{% endfor %}{% endif %}"
    "{% for c in m.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n</tool_call>'
    "{% endfor %}<end_of_utterance>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{{ '<think></think>' if enable_thinking is false else '<think>' if opens_thought }}{% endif %}"
)


def save_thinker(folder, special_tags=False):
    return save_reciter(folder, SCRIPT, TAGS if special_tags else (), first=TAGS)


def save_reciter(folder, script, special=(), first=(), template=TOOLS_TEMPLATE):
    """Save a model that answers the script's first token with the rest. `first` get the lowest ids.

    A token may come twice. A repetition penalty then makes the model go on differently the second time.
    """
    tokenizer = tiny_tokenizer()
    for piece in dict.fromkeys([*first, *script[1:]]):
        tokenizer.add_tokens([piece], special_tokens=piece in special)
    tokenizer.chat_template = template
    config = transformers.Qwen3Config(**DECODER, head_dim=8, vocab_size=len(tokenizer) + 5)
    model = transformers.Qwen3ForCausalLM(config).requires_grad_(False)
    for name, weight in model.named_parameters():
        weight.fill_("norm" in name)
    table, head = model.model.embed_tokens.weight, model.lm_head.weight
    tokens = [tokenizer.encode(piece)[0] for piece in script]
    table[:, 0], head[tokenizer.eos_token_id, 0] = 1, 8  # what is not in the script is followed by the end
    for index, (token, following) in enumerate(pairwise(tokens)):
        state = tokens.index(token) + 1
        table[token] = torch.eye(config.hidden_size)[state]
        head[following, state] = 8 if state == index + 1 else 5
    if len(set(tokens)) < len(tokens):
        model.generation_config.repetition_penalty = 2.5
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
