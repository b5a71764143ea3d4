"""The families that take an image at its own resolution, with rotary positions on three axes."""

from functools import partial

import transformers as hf

from tests.support.families.parts import (
    EXPERTS,
    GENERIC,
    HALF_TUNED,
    HALVES,
    REFERENCE,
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

FAMILIES = {
    "qwen2_vl": Kind(qwen2_vl, HALF_TUNED, {"fps": 2}),
    "qwen2_5_vl": Kind(qwen2_5_vl, HALF_TUNED, {"fps": 2}),
    "qwen3_vl": Kind(qwen3_vl, HALF_TUNED, {}),
    "qwen3_vl_moe": Kind(partial(qwen3_vl, "Qwen3VLMoe", **EXPERTS, num_experts=4), REFERENCE, {}),
    "glm4v": Kind(glm4v, REFERENCE, {}),
}
OTHERS = {
    "glm4v_moe": Kind(partial(glm4v, "Glm4vMoe", **EXPERTS, n_routed_experts=4, head_dim=24), GENERIC),
}
