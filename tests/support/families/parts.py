"""What the tiny checkpoints of all families are made of."""

from collections.abc import Callable
from dataclasses import dataclass, field

import transformers as hf
from tokenizers import processors
from transformers import image_utils

from tests.support.checkpoints import DECODER, tiny_tokenizer

CONTEXT = 32768
WINDOW = 40  # of Gemma's sliding layers
TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
CLIP = {"image_mean": image_utils.OPENAI_CLIP_MEAN, "image_std": image_utils.OPENAI_CLIP_STD}
HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
IMAGENET = {"image_mean": image_utils.IMAGENET_DEFAULT_MEAN, "image_std": image_utils.IMAGENET_DEFAULT_STD}


def template(image="", video="", audio="", start=""):
    return (
        f"{start}{{% for m in messages %}}<|im_start|>{{{{ m.role }}}}\n{{% for p in m.content %}}"
        f"{{{{ {{'image': {image!r}, 'video': {video!r}, 'audio': {audio!r}}}.get(p.type, p.text) }}}}"
        "{% endfor %}<end_of_utterance>\n{% endfor %}"
        "{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
    )


def tokenizer_with(*special, plain=(), adds_bos=False, **named):
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": [*special, *named.values()]})
    tokenizer.add_tokens(list(plain))
    backend = tokenizer.backend_tokenizer
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing("<|im_start|> $A", None, [("<|im_start|>", 0)])
    ends = {"bos_token": "<|im_start|>", "eos_token": "<end_of_utterance>", "pad_token": "<global-img>"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, extra_special_tokens=named, **ends)


def decoder(tokenizer, model_type=None, **settings):
    text = DECODER | {"vocab_size": len(tokenizer), "max_position_embeddings": CONTEXT} | settings
    return text | ({"model_type": model_type} if model_type else {})


def ids(tokenizer, **tokens):
    return {f"{name}_token_id": tokenizer.convert_tokens_to_ids(token) for name, token in tokens.items()}


def edges(shortest, longest):
    return {"size": {"shortest_edge": shortest, "longest_edge": longest}}


def square(side):
    return {"size": {"height": side, "width": side}}


EXPERTS = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}


@dataclass(frozen=True)
class Kind:
    make: Callable  # gives the configuration and the processor
    path: str  # as the log names it
    # What makes transformers sample a file as Foveal does by default. None for a model without video.
    sampling: dict | None = None
    small: dict = field(default_factory=dict)  # options that keep a test's images cheap


TUNED, HALF_TUNED, REFERENCE = "tuned path", "tuned decoder with transformers' tower", "reference path"
GENERIC = "reference path, generic family"
