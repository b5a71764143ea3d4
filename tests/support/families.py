"""A tiny random checkpoint of each family, with its real processor at its published settings."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import transformers as hf
from tokenizers import processors
from transformers import image_utils

from tests.support.checkpoints import DECODER, PARTS_TEMPLATE, randomize, tiny_tokenizer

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


def mrope(*sections, **more):
    return {
        "rope_parameters": {"rope_type": "default", "rope_theta": 30.0, "mrope_section": [*sections], **more}
    }


QWEN_TOKENS = {
    "image": "<|image_pad|>",
    "video": "<|video_pad|>",
    "vision_start": "<|vision_start|>",
    "vision_end": "<|vision_end|>",
}
QWEN_TEMPLATE = template(*(f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video")))
GRID_TOWER = {"depth": 3, "num_heads": 2, "hidden_size": 16, "intermediate_size": 24, "out_hidden_size": 48}


def qwen2_vl(name="Qwen2VL", **vision):
    tokenizer, size = tokenizer_with(*QWEN_TOKENS.values()), edges(3136, 12845056)
    config = getattr(hf, f"{name}Config")(
        text_config=decoder(tokenizer, **mrope(2, 1, 1)),
        vision_config=vision or {"depth": 3, "num_heads": 2, "embed_dim": 16, "hidden_size": 48},
        **ids(tokenizer, **QWEN_TOKENS),
    )
    parts = hf.Qwen2VLImageProcessor(**size), tokenizer, hf.Qwen2VLVideoProcessor(**size)
    return config, getattr(hf, f"{name}Processor")(*parts, chat_template=QWEN_TEMPLATE)


def qwen2_5_vl():
    return qwen2_vl("Qwen2_5_VL", **GRID_TOWER, fullatt_block_indexes=[1], tokens_per_second=2)


def qwen3_vl(name="Qwen3VL", **text):
    tokenizer = tokenizer_with(*QWEN_TOKENS.values())
    config = getattr(hf, f"{name}Config")(
        text_config=decoder(tokenizer, head_dim=16, num_hidden_layers=3, **mrope(4, 2, 2), **text),
        vision_config=GRID_TOWER | {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 36},
        **ids(tokenizer, **QWEN_TOKENS),
    )
    images = hf.Qwen2VLImageProcessor(**edges(65536, 16777216), **HALVES, patch_size=16)
    videos = hf.Qwen3VLVideoProcessor(**edges(4096, 25165824))
    return config, hf.Qwen3VLProcessor(images, tokenizer, videos, chat_template=QWEN_TEMPLATE)


def glm4v(name="Glm4v", **text):
    ends = {f"{kind}_{end}": f"<|{word}_of_{kind}|>" for kind in ("image", "video") for end, word in ENDS}
    rows = {"image": "<|image|>", "video": "<|video|>"}
    tokenizer = tokenizer_with(*ends.values(), plain=rows.values())
    config = getattr(hf, f"{name}Config")(
        text_config=decoder(
            tokenizer, num_attention_heads=2, **mrope(2, 2, 2, partial_rotary_factor=0.5), **text
        ),
        vision_config=GRID_TOWER,
        **ids(tokenizer, **ends, **rows),
    )
    images, videos = (
        hf.Glm4vImageProcessor(**edges(12544, 9633792)),
        hf.Glm4vVideoProcessor(**edges(12544, 47040000)),
    )
    chat = template(*(f"<|begin_of_{kind}|><|{kind}|><|end_of_{kind}|>" for kind in rows))
    return config, hf.Glm4vProcessor(images, tokenizer, videos, chat_template=chat)


ENDS = [("start", "begin"), ("end", "end")]
CLIP_TOWER = TOWER | {"model_type": "clip_vision_model", "image_size": 336, "patch_size": 14}
CLIP_SIZES = {"size": {"shortest_edge": 336}, "crop_size": {"height": 336, "width": 336}}


def llava(name="Llava", images="CLIP"):
    tokenizer = tokenizer_with(adds_bos=True)
    config = getattr(hf, f"{name}Config")(
        vision_config=dict(CLIP_TOWER),
        text_config=decoder(tokenizer, "llama"),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    return config, getattr(hf, f"{name}Processor")(
        getattr(hf, f"{images}ImageProcessor")(**CLIP_SIZES),
        tokenizer,
        patch_size=14,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=template("<image>\n", start="Chat. "),
    )


def siglip(side):
    tower = {
        "model_type": "siglip_vision_model",
        "image_size": side,
        "patch_size": 14,
        "vision_use_head": False,
    }
    return TOWER | tower


def llava_onevision():
    tokenizer = tokenizer_with("<video>")
    config = hf.LlavaOnevisionConfig(
        vision_config=siglip(384),
        text_config=decoder(tokenizer, "qwen2"),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        video_token_index=tokenizer.convert_tokens_to_ids("<video>"),
    )
    return config, hf.LlavaOnevisionProcessor(
        hf.LlavaOnevisionImageProcessor(**HALVES),
        tokenizer,
        hf.LlavaOnevisionVideoProcessor(**HALVES),
        num_image_tokens=729,
        vision_feature_select_strategy="full",
        chat_template=template("<image>\n", "<video>\n"),
    )


def internvl():
    tokenizer = tokenizer_with(
        start_image_token="<img>",
        end_image_token="</img>",
        context_image_token="<IMG_CONTEXT>",
        video_token="<video>",
    )
    config = hf.InternVLConfig(
        vision_config=dict(TOWER),
        text_config=decoder(tokenizer, "qwen2"),
        tie_word_embeddings=False,
        **ids(tokenizer, image="<IMG_CONTEXT>"),
    )
    images, videos = (
        kind(**square(448), **IMAGENET) for kind in (hf.GotOcr2ImageProcessor, hf.InternVLVideoProcessor)
    )
    chat = template("<IMG_CONTEXT>\n", "<video>\n")
    return config, hf.InternVLProcessor(images, tokenizer, videos, chat_template=chat)


def gemma3():
    tokens = {"boi": "<start_of_image>", "eoi": "<end_of_image>", "image": "<image_soft_token>"}
    named = {f"{name}_token": token for name, token in tokens.items()}
    tokenizer = tokenizer_with(plain=["\n\n\n"], adds_bos=True, **named)
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": WINDOW}
    layers["rope_parameters"] = {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    }
    config = hf.Gemma3Config(
        text_config=decoder(tokenizer, head_dim=16, query_pre_attn_scalar=20, **layers),
        vision_config=siglip(896),
        tie_word_embeddings=False,
        **{name.replace("_id", "_index"): token for name, token in ids(tokenizer, **tokens).items()},
    )
    chat = template("<start_of_image>", start="{{ bos_token }}")
    return config, hf.Gemma3Processor(hf.Gemma3ImageProcessor(**square(896)), tokenizer, chat_template=chat)


def idefics3(name="Idefics3", tile=364, longest=1456, scale=2, patch=14, **videos):
    tokenizer = tiny_tokenizer()
    config = getattr(hf, f"{name}Config")(
        vision_config=TOWER | {"image_size": tile, "patch_size": patch},
        text_config=decoder(tokenizer, "llama"),
        scale_factor=scale,
        pad_token_id=None,
        tie_word_embeddings=False,
        **ids(tokenizer, image="<image>"),
    )
    sizes = {"size": {"longest_edge": longest}, "max_image_size": {"longest_edge": tile}}
    images = getattr(hf, f"{name}ImageProcessor")(**sizes)
    rows = (tile // patch // scale) ** 2
    make = getattr(hf, f"{name}Processor")
    return config, make(images, tokenizer, image_seq_len=rows, chat_template=PARTS_TEMPLATE, **videos)


def smolvlm():
    sizes = {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}}
    videos = hf.SmolVLMVideoProcessor(**sizes, video_sampling={"fps": 1, "max_frames": 64})
    return idefics3("SmolVLM", 512, 2048, 4, 16, video_processor=videos)


def qwen2_audio():
    tokenizer = tokenizer_with("<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>", "<|im_end|>")
    config = hf.Qwen2AudioConfig(
        audio_config={
            "d_model": 16,
            "encoder_layers": 2,
            "encoder_attention_heads": 2,
            "encoder_ffn_dim": 24,
        },
        text_config=decoder(tokenizer, "qwen2"),
        audio_token_index=tokenizer.convert_tokens_to_ids("<|AUDIO|>"),
    )
    return config, hf.Qwen2AudioProcessor(hf.WhisperFeatureExtractor(128), tokenizer)


def mistral3():
    tokenizer = tokenizer_with("[IMG]", "[IMG_BREAK]", "[IMG_END]", adds_bos=True)
    config = hf.Mistral3Config(
        vision_config=TOWER | {"model_type": "pixtral", "image_size": 1540, "patch_size": 14, "head_dim": 8},
        text_config=decoder(tokenizer, "mistral", sliding_window=None),
        image_token_index=tokenizer.convert_tokens_to_ids("[IMG]"),
        tie_word_embeddings=False,
    )
    images = hf.PixtralImageProcessor(size={"longest_edge": 1540}, patch_size=14)
    chat = template("[IMG]")
    return config, hf.PixtralProcessor(
        images, tokenizer, patch_size=14, spatial_merge_size=2, chat_template=chat
    )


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
FAMILIES = {
    "qwen2_vl": Kind(qwen2_vl, HALF_TUNED, {"fps": 2}),
    "qwen2_5_vl": Kind(qwen2_5_vl, HALF_TUNED, {"fps": 2}),
    "qwen3_vl": Kind(qwen3_vl, HALF_TUNED, {}),
    "qwen3_vl_moe": Kind(partial(qwen3_vl, "Qwen3VLMoe", **EXPERTS, num_experts=4), REFERENCE, {}),
    "glm4v": Kind(glm4v, REFERENCE, {}),
    "llava": Kind(llava, HALF_TUNED),
    "llava_onevision": Kind(llava_onevision, HALF_TUNED, {"num_frames": 32}),
    "internvl": Kind(internvl, HALF_TUNED, {"num_frames": 32}, {"max_patches": 2}),
    "gemma3": Kind(gemma3, HALF_TUNED),
    "idefics3": Kind(idefics3, TUNED, small={"size": {"longest_edge": 728}}),
    "smolvlm": Kind(smolvlm, TUNED, {}, {"size": {"longest_edge": 1024}}),
}
OTHERS = {
    "llava_next": Kind(partial(llava, "LlavaNext", "LlavaNext"), GENERIC),
    "mistral3": Kind(mistral3, GENERIC),
    "glm4v_moe": Kind(partial(glm4v, "Glm4vMoe", **EXPERTS, n_routed_experts=4, head_dim=24), GENERIC),
}
KINDS = FAMILIES | OTHERS | {"qwen2_audio": Kind(qwen2_audio, HALF_TUNED)}


def model_class(config):
    is_sound = config.model_type == "qwen2_audio"
    return (
        hf.Qwen2AudioForConditionalGeneration
        if is_sound
        else hf.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    )


def save(folder, config, processor, **saving):
    randomize(model_class(config)(config), exact_in_bf16=True).save_pretrained(folder, **saving)
    processor.save_pretrained(folder)
    return folder
