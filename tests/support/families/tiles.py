"""The families that resize or tile an image, and those that hear."""

from functools import partial

import transformers as hf

from tests.support.checkpoints import PARTS_TEMPLATE, tiny_tokenizer
from tests.support.families.parts import (
    GENERIC,
    HALF_TUNED,
    HALVES,
    IMAGENET,
    TOWER,
    TUNED,
    WINDOW,
    Kind,
    decoder,
    ids,
    square,
    template,
    tokenizer_with,
)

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


def lfm2_vl():
    places = [f"<|img_row_{row}_col_{column}|>" for row in range(1, 11) for column in range(1, 11)]
    tokenizer = tokenizer_with(
        *places,
        adds_bos=True,
        image_token="<image>",
        image_start_token="<|image_start|>",
        image_end_token="<|image_end|>",
        image_thumbnail="<|img_thumbnail|>",
    )
    layers = ["conv", "conv", "full_attention", "conv", "full_attention"]
    # As published, the feed-forward width is not the stated one: 100 becomes 80.
    widths = {"intermediate_size": 100, "block_multiple_of": 16}
    config = hf.Lfm2VlConfig(
        vision_config=TOWER | {"model_type": "siglip2_vision_model", "vision_use_head": False},
        text_config=decoder(tokenizer, "lfm2", layer_types=layers, num_hidden_layers=len(layers), **widths),
        projector_hidden_size=40,
        **ids(tokenizer, image="<image>"),
    )
    chat = template("<image>", start="{{ bos_token }}")
    return config, hf.Lfm2VlProcessor(hf.Lfm2VlImageProcessor(), tokenizer, chat_template=chat)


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


FAMILIES = {
    "llava": Kind(llava, TUNED),
    "llava_onevision": Kind(llava_onevision, TUNED, {"num_frames": 32}),
    "internvl": Kind(internvl, TUNED, {"num_frames": 32}, {"max_patches": 2}),
    "gemma3": Kind(gemma3, TUNED),
    "idefics3": Kind(idefics3, TUNED, small={"size": {"longest_edge": 728}}),
    "smolvlm": Kind(smolvlm, TUNED, {}, {"size": {"longest_edge": 1024}}),
    "lfm2_vl": Kind(lfm2_vl, TUNED, small={"max_tiles": 2}),
}
OTHERS = {
    "llava_next": Kind(partial(llava, "LlavaNext", "LlavaNext"), GENERIC),
    "mistral3": Kind(mistral3, GENERIC),
}
SOUND = {"qwen2_audio": Kind(qwen2_audio, HALF_TUNED)}
