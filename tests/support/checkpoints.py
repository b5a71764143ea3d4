"""Tiny random checkpoints, made with transformers' own classes."""

import json

import tokenizers
import torch
import transformers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from foveal.models.download import find_model

SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
SMOLVLM2_500M = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
DOCLING = "ibm-granite/granite-docling-258M"
WHISPER = "openai/whisper-tiny"

TILE = 32
ROWS = 16
CONTEXT = 4096
MOST_FRAMES = 12
SPECIAL = ["<|im_start|>", "<end_of_utterance>", "<image>", "<fake_token_around_image>", "<global-img>"]
SPECIAL += [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
CORPUS = "User: describe this image, please. Assistant: the quick brown fox jumps over a lazy dog\n\n"

PARTS_TEMPLATE = (
    "<|im_start|>{% for m in messages %}{{ m.role | capitalize }}: {% for p in m.content %}"
    "{{ p.text if p.type == 'text' else '<image>' }}{% endfor %}<end_of_utterance>\n{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt }}"
)
STRING_TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<end_of_utterance>' }}"
    "{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
DECODER = {
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
}
# As published: a full layer after every few sliding ones, with rotary positions of its own.
GEMMA = {
    "model_type": "gemma3_text",
    "head_dim": 16,
    "query_pre_attn_scalar": 20,
    "sliding_window": 32,
    "num_hidden_layers": 9,
    "layer_types": (["sliding_attention"] * 3 + ["full_attention"]) * 2 + ["sliding_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    },
    "tie_word_embeddings": False,
}


def tiny_tokenizer():
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([CORPUS], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<|im_start|>", eos_token="<end_of_utterance>"
    )


def sentencepiece_style():
    """A tokenizer like Llama 2's: a mark for each space and before the first word, with byte fallback."""
    pieces = ["<s>", "<image>", "<end_of_utterance>", "\u2581", *"abc<>", "\u2581a"]
    pieces += [f"<0x{byte:02X}>" for byte in range(256)]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, [("\u2581", "a")], byte_fallback=True))
    backend.add_special_tokens(pieces[:3])
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    steps = [
        decoders.Replace("\u2581", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1, 0),
    ]
    backend.decoder = decoders.Sequence(steps)
    return backend


def randomize(model, exact_in_bf16):
    """Set random weights, large enough that a wrong mask, position, bias or pixel changes the answer."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        values = torch.randn(weight.shape, generator=generator)
        if name.endswith("A_log"):  # a delta net's decay: slow, so that a wrong state shows many tokens later
            values = values * 0.5 - 4
        elif weight.ndim == 1:
            values = values * 0.2 + ("norm" in name and name.endswith("weight"))
        elif ".experts." in name:  # a stack of matrices
            values *= 1.5 * weight.shape[-1] ** -0.5
        elif "embed_tokens" not in name:
            values *= 1.5 * weight[0].numel() ** -0.5
        weight.data = values.bfloat16().float() if exact_in_bf16 else values
    return model


def save_vision_model(
    folder, family="SmolVLM", hidden_act="gelu_pytorch_tanh", patch_size=4, scale_factor=2, **image_options
):
    tokenizer = tiny_tokenizer()
    vision = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 3, "num_attention_heads": 2}
    config = getattr(transformers, f"{family}Config")(
        vision_config=vision | {"image_size": TILE, "patch_size": patch_size, "hidden_act": hidden_act},
        text_config=DECODER | {"model_type": "llama", "vocab_size": len(tokenizer)},
        scale_factor=scale_factor,
        image_token_id=SPECIAL.index("<image>"),
        pad_token_id=None,
        tie_word_embeddings=False,
    )
    model = getattr(transformers, f"{family}ForConditionalGeneration")(config)
    randomize(model, exact_in_bf16=True).save_pretrained(folder)
    rows = (TILE // patch_size // scale_factor) ** 2
    vision_processor(family, rows, **image_options).save_pretrained(folder)
    return folder


def vision_processor(family="SmolVLM", rows=ROWS, **image_options):
    defaults = {"size": {"longest_edge": 3 * TILE}, "max_image_size": {"longest_edge": TILE}}
    images = getattr(transformers, f"{family}ImageProcessor")(**defaults | image_options)
    sampling = {"fps": 1, "max_frames": MOST_FRAMES}
    clips = transformers.SmolVLMVideoProcessor(**defaults, video_sampling=sampling)
    videos = {"video_processor": clips} if family == "SmolVLM" else {}
    return getattr(transformers, f"{family}Processor")(
        images, tiny_tokenizer(), image_seq_len=rows, chat_template=PARTS_TEMPLATE, **videos
    )


def save_text_model(
    folder, model_type="llama", exact_in_bf16=True, shard_size="1GB", padded_to=0, **settings
):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = STRING_TEMPLATE
    config = transformers.AutoConfig.for_model(
        model_type, **DECODER | settings, vocab_size=padded_to or len(tokenizer)
    )
    model = randomize(transformers.AutoModelForCausalLM.from_config(config), exact_in_bf16)
    model.save_pretrained(folder, max_shard_size=shard_size)
    tokenizer.save_pretrained(folder)
    return folder


def with_image_options(model, folder, **options):
    """A real checkpoint with other processor settings. Its files are linked, not copied."""
    for file in find_model(model).iterdir():
        if file.name == "preprocessor_config.json":
            (folder / file.name).write_text(json.dumps(json.loads(file.read_text()) | options))
        else:
            (folder / file.name).symlink_to(file)
    return folder
