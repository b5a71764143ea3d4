"""What llama.cpp's converter states about a model. A key that begins with a dot follows the architecture."""

import gguf
import numpy as np
import torch

ARCHITECTURES = {
    **dict.fromkeys(("llama", "idefics3", "smolvlm"), "llama"),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl"), "qwen2vl"),
    **{name: name.replace("_", "") for name in ("qwen2", "qwen3", "qwen3_moe", "qwen3_vl", "qwen3_vl_moe")},
    **{name: name.replace("_", "") for name in ("qwen3_5", "qwen3_5_moe", "gemma3", "gemma4")},
}
_PROJECTORS = {"qwen2_vl": "qwen2vl_merger", "qwen2_5_vl": "qwen2.5vl_merger", "gemma3": "gemma3"}
_PROJECTORS |= {"idefics3": "idefics3", "smolvlm": "idefics3", "gemma4": "gemma4v"}
_PLAIN = {
    ".block_count": "num_hidden_layers",
    ".context_length": "max_position_embeddings",
    ".embedding_length": "hidden_size",
    ".feed_forward_length": "intermediate_size",
    ".attention.head_count": "num_attention_heads",
    ".attention.head_count_kv": "num_key_value_heads",
    ".attention.key_length": "head_dim",
    ".attention.layer_norm_rms_epsilon": "rms_norm_eps",
    ".attention.sliding_window": "sliding_window",
    ".attention.shared_kv_layers": "num_kv_shared_layers",
    ".embedding_length_per_layer_input": "hidden_size_per_layer_input",
    ".final_logit_softcapping": "final_logit_softcapping",
    ".expert_feed_forward_length": "moe_intermediate_size",
    ".expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    ".ssm.conv_kernel": "linear_conv_kernel_dim",
    ".ssm.state_size": "linear_key_head_dim",
    ".ssm.group_count": "linear_num_key_heads",
    ".ssm.time_step_rank": "linear_num_value_heads",
}


def decoder_values(model):
    """The header's values, and the divisors of the rotary frequencies if the file has them."""
    config = model.config
    text, divisors = config.get_text_config().to_dict(), None
    rope = text["rope_parameters"].get("full_attention", text["rope_parameters"])
    values = {key: text.get(name) for key, name in _PLAIN.items()} | {
        ".expert_count": text.get("num_experts") or text.get("num_local_experts"),
        ".expert_used_count": text.get("num_experts_per_tok") or text.get("top_k_experts"),
        ".rope.freq_base": float(rope["rope_theta"]),
        ".rope.dimension_sections": [*rope["mrope_section"], 0] if "mrope_section" in rope else None,
        ".n_deepstack_layers": len(
            getattr(getattr(config, "vision_config", 0), "deepstack_visual_indexes", ())
        ),
    }
    if rope["rope_type"] in ("linear", "yarn"):
        values |= {".rope.scaling.type": rope["rope_type"], ".rope.scaling.factor": rope["factor"]}
        values[".rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    if rope["rope_type"] == "llama3":
        plain = 1 / rope["rope_theta"] ** (torch.arange(0, text["head_dim"], 2) / text["head_dim"])
        divisors = (plain / model.model.rotary_emb.inv_freq).numpy()
    if "qwen3_5" in config.model_type:
        values[".ssm.inner_size"] = text["linear_value_head_dim"] * text["linear_num_value_heads"]
        values[".rope.dimension_count"] = int(text["head_dim"] * rope["partial_rotary_factor"])
    if "gemma" in config.model_type:
        values[".attention.sliding_window_pattern"] = [
            kind == "sliding_attention" for kind in text["layer_types"]
        ]
    if config.model_type == "gemma4":
        layers = model.model.language_model.layers
        size = layers[text["layer_types"].index("full_attention")].self_attn.head_dim
        values |= {
            ".attention.key_length": size,
            ".attention.key_length_swa": text["head_dim"],
            ".attention.head_count_kv": [8 // layer.self_attn.num_key_value_groups for layer in layers],
            ".feed_forward_length": [layer.mlp.up_proj.out_features for layer in layers],
        }
        divisors = np.where(np.arange(size // 2) < size // 2 * rope["partial_rotary_factor"], 1, 1e30).astype(
            "f"
        )
    return values, divisors


def vocabulary_values(backend, tokenizer, template):
    added = {token["id"]: token["special"] for token in backend["added_tokens"]}
    kinds = {True: gguf.TokenType.CONTROL, False: gguf.TokenType.USER_DEFINED, None: gguf.TokenType.NORMAL}
    values = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": tokenizer.convert_ids_to_tokens(list(range(len(tokenizer)))),
        "token_type": [int(kinds[added.get(number)]) for number in range(len(tokenizer))],
        "merges": [" ".join(pair) for pair in backend["model"]["merges"]],
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "padding_token_id": tokenizer.pad_token_id,
        "add_bos_token": bool(tokenizer("").input_ids),
    }
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()} | {
        "tokenizer.chat_template": template
    }


def tower_values(config, processor):
    vision, images = config.vision_config.to_dict(), processor.image_processor
    layers = vision.get("depth") or vision["num_hidden_layers"]
    deep, full = vision.get("deepstack_visual_indexes"), vision.get("fullatt_block_indexes")
    values = {
        ".projector_type": _PROJECTORS.get(config.model_type, "qwen3vl_merger"),
        ".vision.projection_dim": config.text_config.hidden_size,
        ".vision.image_size": vision.get("image_size"),
        ".vision.patch_size": vision["patch_size"],
        ".vision.embedding_length": vision.get("embed_dim") or vision["hidden_size"],
        ".vision.block_count": layers,
        ".vision.attention.head_count": vision.get("num_heads") or vision["num_attention_heads"],
        ".vision.attention.layer_norm_epsilon": 1e-6,
        ".vision.image_mean": [float(value) for value in images.image_mean],
        ".vision.image_std": [float(value) for value in images.image_std],
        ".vision.is_deepstack_layers": deep and [index in deep for index in range(layers)],
        ".vision.n_wa_pattern": full and full[0] + 1,
    }
    if hasattr(config, "scale_factor"):
        values[".vision.projector.scale_factor"] = config.scale_factor
        values[".vision.preproc_image_size"] = images.size["longest_edge"]
    if audio := getattr(config, "audio_config", None):
        values |= {
            ".has_audio_encoder": True,
            ".audio.embedding_length": audio.hidden_size,
            ".audio.block_count": audio.num_hidden_layers,
            ".audio.attention.head_count": audio.num_attention_heads,
        }
    return values
