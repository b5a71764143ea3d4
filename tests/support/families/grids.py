"""The families that take an image at its own resolution, with rotary positions on three axes."""

from functools import partial

import transformers as hf

from tests.support.families.parts import (
    EXPERTS,
    GENERIC,
    HALVES,
    TOWER,
    TUNED,
    Kind,
    decoder,
    edges,
    ids,
    template,
    tokenizer_with,
)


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


def qwen3_vl(name="Qwen3VL", deepstack=(0, 1), **text):
    tokenizer = tokenizer_with(*QWEN_TOKENS.values())
    config = getattr(hf, f"{name}Config")(
        text_config=decoder(tokenizer, **{"head_dim": 16, "num_hidden_layers": 3} | mrope(4, 2, 2) | text),
        vision_config=GRID_TOWER | {"deepstack_visual_indexes": [*deepstack], "num_position_embeddings": 36},
        **ids(tokenizer, **QWEN_TOKENS),
    )
    images = hf.Qwen2VLImageProcessor(**edges(65536, 16777216), **HALVES, patch_size=16)
    videos = hf.Qwen3VLVideoProcessor(**edges(4096, 25165824))
    return config, hf.Qwen3VLProcessor(images, tokenizer, videos, chat_template=QWEN_TEMPLATE)


def qwen3_5(name="Qwen3_5", **text):
    return qwen3_vl(
        name,
        deepstack=(),
        head_dim=64,
        num_hidden_layers=5,
        layer_types=["linear_attention"] * 2 + ["full_attention", "linear_attention", "full_attention"],
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=16,
        linear_value_head_dim=32,
        **mrope(3, 3, 2, mrope_interleaved=True, partial_rotary_factor=0.25),
        **text,
    )


def glm4v(name="Glm4v", processor="Glm4v", **text):
    ends = {f"{kind}_{end}": f"<|{word}_of_{kind}|>" for kind in ("image", "video") for end, word in ENDS}
    rows = {"image": "<|image|>", "video": "<|video|>"}
    tokenizer = tokenizer_with(*ends.values(), plain=rows.values())
    usual = {"num_attention_heads": 2} | mrope(2, 2, 2, partial_rotary_factor=0.5)
    config = getattr(hf, f"{name}Config")(
        text_config=decoder(tokenizer, **usual | text),
        vision_config=GRID_TOWER,
        **ids(tokenizer, **ends, **rows),
    )
    images = getattr(hf, f"{processor}ImageProcessor")(**edges(12544, 9633792))
    videos = getattr(hf, f"{processor}VideoProcessor")(**edges(12544, 47040000))
    chat = template(*(f"<|begin_of_{kind}|><|{kind}|><|end_of_{kind}|>" for kind in rows))
    return config, getattr(hf, f"{processor}Processor")(images, tokenizer, videos, chat_template=chat)


def glm_ocr():
    return glm4v(
        "GlmOcr", "Glm46V", num_attention_heads=4, head_dim=16, **mrope(2, 3, 3, partial_rotary_factor=1.0)
    )


def paddleocr_vl():
    ends = {"vision_start": "<|IMAGE_START|>", "vision_end": "<|IMAGE_END|>"}
    row = "<|IMAGE_PLACEHOLDER|>"
    tokenizer = tokenizer_with(*ends.values(), image_token=row)
    config = hf.PaddleOCRVLConfig(
        text_config=decoder(tokenizer, head_dim=16, tie_word_embeddings=False, **mrope(2, 3, 3)),
        vision_config=TOWER | {"image_size": 90},
        tie_word_embeddings=False,
        **ids(tokenizer, image=row, **ends),
    )
    images = hf.PaddleOCRVLImageProcessor(min_pixels=147384, max_pixels=2822400, **HALVES)
    chat = template(row.join(ends.values()))
    return config, hf.PaddleOCRVLProcessor(images, tokenizer, chat_template=chat)


ENDS = [("start", "begin"), ("end", "end")]

FAMILIES = {
    "qwen2_vl": Kind(qwen2_vl, TUNED, {"fps": 2}),
    "qwen2_5_vl": Kind(qwen2_5_vl, TUNED, {"fps": 2}),
    "qwen3_vl": Kind(qwen3_vl, TUNED, {}),
    "qwen3_vl_moe": Kind(partial(qwen3_vl, "Qwen3VLMoe", **EXPERTS, num_experts=4), TUNED, {}),
    "qwen3_5": Kind(qwen3_5, TUNED, {}),
    "qwen3_5_moe": Kind(
        partial(qwen3_5, "Qwen3_5Moe", **EXPERTS, num_experts=4, shared_expert_intermediate_size=24),
        TUNED,
        {},
    ),
    "glm4v": Kind(glm4v, TUNED, {}),
    "glm_ocr": Kind(glm_ocr, TUNED, {}),
    "paddleocr_vl": Kind(paddleocr_vl, TUNED, small=edges(12544, 2822400)),
}
OTHERS = {
    "glm4v_moe": Kind(partial(glm4v, "Glm4vMoe", **EXPERTS, n_routed_experts=4, head_dim=24), GENERIC),
}
