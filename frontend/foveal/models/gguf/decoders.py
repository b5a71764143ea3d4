"""transformers' configuration of a decoder, from a GGUF header."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from foveal.errors import StartError
from foveal.models.gguf.header import Header

Config = dict[str, Any]

FREQUENCIES = "rope_freqs.weight"  # each rotary frequency's divisor
_SLIDING, _FULL = "sliding_attention", "full_attention"


def decoder_config(model: Header) -> Config:
    """Build the decoder's configuration. Its `model_type` is that of the decoder without a tower."""
    width, heads = model.get(".embedding_length"), model.get(".attention.head_count")
    config = {
        "model_type": architecture_of(model).decoder,
        "vocab_size": model.shape("token_embd.weight")[0],
        "hidden_size": width,
        "intermediate_size": model.get(".feed_forward_length", 0),
        "num_hidden_layers": layer_count(model),
        "num_attention_heads": heads,
        "num_key_value_heads": model.get(".attention.head_count_kv", heads),
        "head_dim": model.get(".attention.key_length", width // heads),
        "max_position_embeddings": model.get(".context_length"),
        "rms_norm_eps": decimal(model.get(".attention.layer_norm_rms_epsilon")),
        "rope_parameters": _rope(model),
        "tie_word_embeddings": "output.weight" not in model.tensors,
        **{f"{end}_token_id": model.get(f"tokenizer.ggml.{end}_token_id", None) for end in ("bos", "eos")},
        "pad_token_id": None,
    }
    if model.get(".attention.causal", True) is False or model.get(".pooling_type", 0):
        raise StartError(f"{model.path} is an embedding model, which generates no text")
    return config | architecture_of(model).settings(model, config)


def layer_count(model: Header) -> int:
    """Layers that predict further tokens come last, and are not read."""
    return int(model.get(".block_count") - model.get(".nextn_predict_layers", 0))


def decimal(value: float) -> float:
    """The shortest number that float32 stores as this one."""
    return float(str(np.float32(value)))


def _rope(model: Header) -> Config:
    rope = {"rope_type": "default", "rope_theta": decimal(model.get(".rope.freq_base", 1e4))}
    if sections := model.get(".rope.dimension_sections", None):
        rope["mrope_section"] = sections[:3]
    if (kind := model.get(".rope.scaling.type", "none")) == "none":
        return rope
    rope |= {"rope_type": kind, "factor": decimal(model.get(".rope.scaling.factor", 1))}
    if kind == "yarn":
        rope["original_max_position_embeddings"] = model.get(".rope.scaling.original_context_length")
        names = {"attn_factor": "attention_factor"}
        names |= {name: name for name in ("beta_fast", "beta_slow", "truncate")}
        stated = {ours: model.get(f".rope.scaling.yarn_{name}", None) for name, ours in names.items()}
        rope |= {name: value for name, value in stated.items() if value is not None}
    return rope


def _divisors(model: Header) -> Any:
    tensor = model.tensors[FREQUENCIES]
    return np.fromfile(tensor.file, np.float32, tensor.size // 4, offset=tensor.offset)


def _llama(model: Header, config: Config) -> Config:
    """Llama 3.1's scaling is kept only as divisors. All of its models differ in the factor alone."""
    if model.get(".expert_count", 0):
        raise StartError(f"{model.path} is a Llama with experts, as Mixtral is, which cannot run here")
    biases = {
        "attention_bias": "blk.0.attn_q.bias" in model.tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in model.tensors,
    }
    if FREQUENCIES not in model.tensors:
        return biases
    stated, rope, context = _divisors(model), config["rope_parameters"], 8192
    factor = decimal(stated.max())
    turns = context / (2 * math.pi * rope["rope_theta"] ** (np.arange(len(stated)) / len(stated)))
    smooth = np.clip((turns - 1) / 3, 0, 1)
    if not np.allclose(stated, 1 / ((1 - smooth) / factor + smooth), 1e-4):
        raise StartError(f"{model.path} scales its rotary positions in a way other than Llama 3.1's")
    scaling = {"rope_type": "llama3", "factor": factor, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    return biases | {"rope_parameters": rope | scaling | {"original_max_position_embeddings": context}}


def _qwen(model: Header, config: Config) -> Config:
    if not (count := model.get(".expert_count", 0)):
        return {}
    shared = model.get(".expert_shared_feed_forward_length", 0)
    return {
        "num_experts": count,
        "num_experts_per_tok": model.get(".expert_used_count"),
        "moe_intermediate_size": model.get(".expert_feed_forward_length"),
        "norm_topk_prob": True,
    } | ({"shared_expert_intermediate_size": shared} if shared else {})


def _qwen3_5(model: Header, config: Config) -> Config:
    values, rotary_dim = model.get(".ssm.time_step_rank"), model.get(".rope.dimension_count")
    recurs = (f"blk.{index}.ssm_a" in model.tensors for index in range(config["num_hidden_layers"]))
    return _qwen(model, config) | {
        "layer_types": ["linear_attention" if each else _FULL for each in recurs],
        "linear_conv_kernel_dim": model.get(".ssm.conv_kernel"),
        "linear_key_head_dim": model.get(".ssm.state_size"),
        "linear_num_key_heads": model.get(".ssm.group_count"),
        "linear_num_value_heads": values,
        "linear_value_head_dim": model.get(".ssm.inner_size") // values,
        "rope_parameters": config["rope_parameters"]
        | {"partial_rotary_factor": rotary_dim / config["head_dim"]},
    }


def _windows(model: Header, config: Config, rope: Config) -> Config:
    """The settings of a model with sliding windows. `rope` is that of its full-attention layers."""
    window = model.get(".attention.sliding_window", 0)
    pattern = model.get(".attention.sliding_window_pattern", 6)
    if isinstance(pattern, int):
        pattern = [window and (index + 1) % pattern for index in range(config["num_hidden_layers"])]
    sliding_rope = {"rope_type": "default", "rope_theta": decimal(model.get(".rope.freq_base_swa", 1e4))}
    return {
        "sliding_window": window or config["max_position_embeddings"],
        "layer_types": [_SLIDING if slides else _FULL for slides in pattern],
        "rope_parameters": {_SLIDING: sliding_rope, _FULL: rope},
        "final_logit_softcapping": model.get(".final_logit_softcapping", None),
        "pad_token_id": model.get("tokenizer.ggml.padding_token_id", 0),
    }


def _gemma3(model: Header, config: Config) -> Config:
    """No file states the attention's scale. Only that of 27B, with its 62 layers, is not the head's size."""
    is_largest = config["num_hidden_layers"] == 62
    scalar = config["hidden_size"] // config["num_attention_heads"] if is_largest else config["head_dim"]
    return _windows(model, config, config["rope_parameters"]) | {"query_pre_attn_scalar": scalar}


def _gemma4(model: Header, config: Config) -> Config:
    model.shape(FREQUENCIES)  # raises if the file lacks the tensor
    rotary_share = float(np.mean(_divisors(model) == 1))
    rope = config["rope_parameters"] | {"rope_type": "proportional", "partial_rotary_factor": rotary_share}
    windows, layers = _windows(model, config, rope), config["num_hidden_layers"]
    sliding, full = map(windows["layer_types"].index, (_SLIDING, _FULL))
    mlp_widths, heads = (
        value if isinstance(value := config[name], list) else [value] * layers
        for name in ("intermediate_size", "num_key_value_heads")
    )
    per_layer_width = model.get(".embedding_length_per_layer_input", 0)
    experts = model.get(".expert_count", 0)
    shares_keys = f"blk.{full}.attn_v.weight" not in model.tensors
    return windows | {
        "intermediate_size": mlp_widths[0],
        "use_double_wide_mlp": mlp_widths[-1] > mlp_widths[0],
        "head_dim": model.get(".attention.key_length_swa"),
        "global_head_dim": config["head_dim"],
        "num_key_value_heads": heads[sliding],
        "num_global_key_value_heads": heads[full] if shares_keys else None,
        "attention_k_eq_v": shares_keys,
        "num_kv_shared_layers": model.get(".attention.shared_kv_layers", 0),
        "hidden_size_per_layer_input": per_layer_width,
        "vocab_size_per_layer_input": config["vocab_size"],
        # No file states it. The small models, which have inputs for each layer, are causal in a picture too.
        "use_bidirectional_attention": None if per_layer_width else "vision",
        "enable_moe_block": bool(experts),
        "num_experts": experts or None,
        "top_k_experts": model.get(".expert_used_count", None),
        "moe_intermediate_size": model.get(".expert_feed_forward_length", None),
    }


class Architecture(NamedTuple):
    decoder: str  # its `model_type`; empty if it is no model without its tower
    settings: Callable[[Header, Config], Config]
    towers: dict[str, str]  # from the type of an mmproj file that fits it, to the `model_type` of the two


ARCHITECTURES = {
    "gemma3": Architecture("gemma3_text", _gemma3, {"gemma3": "gemma3"}),
    "gemma4": Architecture("gemma4_text", _gemma4, {"gemma4v": "gemma4"}),
    "llama": Architecture("llama", _llama, {"idefics3": "idefics3"}),
    "qwen2": Architecture("qwen2", _qwen, {}),
    "qwen2vl": Architecture("", _qwen, {"qwen2vl_merger": "qwen2_vl", "qwen2.5vl_merger": "qwen2_5_vl"}),
    "qwen3": Architecture("qwen3", _qwen, {}),
    "qwen35": Architecture("qwen3_5_text", _qwen3_5, {"qwen3vl_merger": "qwen3_5"}),
    "qwen35moe": Architecture("qwen3_5_moe_text", _qwen3_5, {"qwen3vl_merger": "qwen3_5_moe"}),
    "qwen3moe": Architecture("qwen3_moe", _qwen, {}),
    "qwen3vl": Architecture("", _qwen, {"qwen3vl_merger": "qwen3_vl"}),
    "qwen3vlmoe": Architecture("", _qwen, {"qwen3vl_merger": "qwen3_vl_moe"}),
}


def architecture_of(model: Header) -> Architecture:
    if model.architecture == "clip":
        raise StartError(
            f"{model.path} is an mmproj file; give the model's own, and this one is found beside it"
        )
    return known_architecture(model.architecture, model.path)


def known_architecture(name: str, place: str) -> Architecture:
    if name not in ARCHITECTURES:
        raise StartError(
            f"{place} has the architecture {name}, which is not served from GGUF; take one of "
            f"{', '.join(ARCHITECTURES)}, or the model's safetensors checkpoint"
        )
    return ARCHITECTURES[name]
