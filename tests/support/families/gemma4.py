"""Gemma 4, in the forms of E2B and of 26B-A4B."""

import torch
import transformers as hf

from tests.support.families.parts import (
    TOWER,
    TUNED,
    WINDOW,
    Kind,
    decoder,
    ids,
    template,
    tokenizer_with,
)

TOKENS = {
    "boi": "<|image>",
    "image": "<|image|>",
    "eoi": "<image|>",
    "boa": "<|audio>",
    "audio": "<|audio|>",
    "eoa": "<audio|>",
}
SLIDING, FULL = "sliding_attention", "full_attention"
TEXT = {
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": WINDOW,
    "final_logit_softcapping": 4.0,  # published as 30, which these small logits would never feel
}
VISION = TOWER | {"num_key_value_heads": 2, "head_dim": 8}
AUDIO = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "subsampling_conv_channels": [128, 4],
    "output_proj_dims": 24,
}


def checkpoint(text, vision, audio):
    tokenizer = tokenizer_with("<|video|>", **{f"{name}_token": token for name, token in TOKENS.items()})
    named = ids(tokenizer, **TOKENS, video="<|video|>")
    sizes = {"pad_token_id": tokenizer.pad_token_id, "vocab_size_per_layer_input": len(tokenizer)}
    config = hf.Gemma4Config(
        text_config=decoder(tokenizer, **TEXT, **sizes, **text, num_hidden_layers=len(text["layer_types"])),
        vision_config=VISION | vision,
        audio_config=audio,
        eoa_token_index=named["eoa_token_id"],
        **named,
    )
    chat = template("<|image|>", "<|video|>", "<|audio|>", start="{{ bos_token }}")
    return config, hf.Gemma4Processor(
        hf.Gemma4AudioFeatureExtractor(),
        hf.Gemma4ImageProcessor(),
        tokenizer,
        hf.Gemma4VideoProcessor(),
        chat_template=chat,
    )


def gemma4():
    """The last two layers read the keys and values of the second and the third."""
    text = {
        "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL],
        "num_kv_shared_layers": 2,
        "num_key_value_heads": 1,
        "hidden_size_per_layer_input": 8,
        "use_double_wide_mlp": True,
    }
    return checkpoint(text, {"use_clipped_linears": True}, dict(AUDIO))


def gemma4_moe():
    text = {
        "layer_types": [SLIDING, FULL, SLIDING, FULL],
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "use_bidirectional_attention": "vision",
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 16,
    }
    return checkpoint(text, {"standardize": True}, None)


# By the end of a tensor's name: its mean and its deviation. Without them a bound is infinite, a scale is
# near zero, attention falls on one key, and the tied head repeats the last token.
VALUES = {
    "embed_tokens.weight": (0, 0.2),
    "embed_tokens_per_layer.weight": (0, 0.4),
    "language_model.norm.weight": (0, 1),
    "position_embedding_table": (0, 0.7),
    "k_norm.weight": (0.5, 0.1),
    "router.scale": (7, 1.4),
    "per_expert_scale": (1, 0.3),
    "experts.gate_up_proj": (0, 0.2),
    "experts.down_proj": (0, 0.4),
    "layer_scalar": (0.9, 0.15),
    "std_bias": (0, 2),
    "std_scale": (0.5, 0.1),
    "input_min": (-1.8, 0.2),
    "input_max": (1.8, 0.2),
    "output_min": (-2.4, 0.3),
    "output_max": (2.4, 0.3),
}


def condition(model):
    """Give the scales, bounds and tables values under which each of them changes the answer."""
    generator = torch.Generator().manual_seed(1)
    for name, tensor in model.state_dict().items():
        for end, (mean, deviation) in VALUES.items():
            if name.endswith(end):
                tensor.copy_((torch.randn(tensor.shape, generator=generator) * deviation + mean).bfloat16())


SMALL = {"max_soft_tokens": 70}
FAMILIES = {
    "gemma4": Kind(gemma4, TUNED, {"num_frames": 32}, SMALL),
    "gemma4_moe": Kind(gemma4_moe, TUNED, {"num_frames": 32}, SMALL),
}
