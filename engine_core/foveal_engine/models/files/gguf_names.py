"""transformers' names for the tensors of a GGUF file. `{}` stands for a layer's number."""


def _under(theirs: str, ours: str, names: dict[str, str]) -> dict[str, str]:
    return {theirs + name: ours + other for name, other in names.items()}


def _projections(theirs: str, ours: str, *parts: str) -> dict[str, str]:
    return {theirs.replace("*", part): ours.replace("*", part) for part in parts}


# Tensors that get the same name are its parts, in this order.
_LLAMA = {
    "attn_norm": "input_layernorm",
    **_projections("attn_*", "self_attn.*_proj", "q", "k", "v"),
    **_projections("attn_*_norm", "self_attn.*_norm", "q", "k"),
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    **_projections("ffn_*", "mlp.*_proj", "gate", "up", "down"),
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_exps.weight": "mlp.experts.gate_up_proj",
    "ffn_up_exps.weight": "mlp.experts.gate_up_proj",
    "ffn_gate_up_exps.weight": "mlp.experts.gate_up_proj",
    "ffn_down_exps.weight": "mlp.experts.down_proj",
}
_QWEN3_5 = _LLAMA | {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **_projections("ffn_*_shexp", "mlp.shared_expert.*_proj", "gate", "up", "down"),
}
_GEMMA = {name: other.replace("mlp.experts", "experts") for name, other in _LLAMA.items()} | {
    "ffn_norm": "pre_feedforward_layernorm",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    **_projections("post_ffw_norm*", "post_feedforward_layernorm*", "", "_1", "_2"),
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "layer_output_scale.weight": "layer_scalar",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
_BODY = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm",
}

_SIGLIP = {
    "patch_embd": "embeddings.patch_embedding",
    "position_embd": "embeddings.position_embedding",
    "post_ln": "post_layernorm",
    **_under(
        "blk.{}.",
        "encoder.layers.{}.",
        _projections("attn_*", "self_attn.*_proj", "q", "k", "v", "out")
        | {"ln1": "layer_norm1", "ln2": "layer_norm2", "ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"},
    ),
}


def _qwen_tower(mlp: dict[str, str], others: dict[str, str]) -> dict[str, str]:
    layer = dict.fromkeys(("attn_q", "attn_k", "attn_v"), "attn.qkv") | {"attn_qkv": "attn.qkv"}
    layer |= {"attn_out": "attn.proj", "ln1": "norm1", "ln2": "norm2"} | _under("ffn_", "mlp.", mlp)
    frames = dict.fromkeys(("v.patch_embd.weight", "v.patch_embd.weight.1"), "patch_embed.proj.weight")
    whole = frames | {"v.patch_embd": "patch_embed.proj"} | _under("v.blk.{}.", "blocks.{}.", layer)
    return _under("", "model.visual.", whole | others)


_QWEN2_MERGER = {"v.post_ln": "merger.ln_q", "mm.0": "merger.mlp.0", "mm.2": "merger.mlp.2"}
_QWEN3_TOWER = _qwen_tower(
    {"up": "linear_fc1", "down": "linear_fc2"},
    {"v.position_embd": "pos_embed", "v.post_ln": "merger.norm"}
    | {"mm.0": "merger.linear_fc1", "mm.2": "merger.linear_fc2"}
    | _under(
        "v.deepstack.{}.",
        "deepstack_merger_list.{}.",
        {"norm": "norm", "fc1": "linear_fc1", "fc2": "linear_fc2"},
    ),
)


def _clipped(names: dict[str, str]) -> dict[str, str]:
    """Gemma 4's towers keep a matrix one level below its bounds."""
    return names | {f"{name}.weight": f"{other}.linear.weight" for name, other in names.items()}


_GEMMA4_VISION = {
    "patch_embd": "patch_embedder.input_proj",
    "position_embd.weight": "patch_embedder.position_embedding_table",
    "std_bias": "std_bias",
    "std_scale": "std_scale",
    **_under(
        "blk.{}.",
        "encoder.layers.{}.",
        _clipped(_projections("attn_*", "self_attn.*_proj", "q", "k", "v") | {"attn_out": "self_attn.o_proj"})
        | _clipped(_projections("ffn_*", "mlp.*_proj", "gate", "up", "down"))
        | _projections("attn_*_norm", "self_attn.*_norm", "q", "k")
        | {"ln1": "input_layernorm", "attn_post_norm": "post_attention_layernorm"}
        | {"ln2": "pre_feedforward_layernorm", "ffn_post_norm": "post_feedforward_layernorm"},
    ),
}
_CONFORMER = {
    **_clipped(_projections("attn_*", "self_attn.*_proj", "q", "k", "v") | {"attn_out": "self_attn.post"}),
    **_clipped({"conv_pw1": "lconv1d.linear_start", "conv_pw2": "lconv1d.linear_end"}),
    **_clipped({"ffn_up": "feed_forward1.ffw_layer_1", "ffn_down": "feed_forward1.ffw_layer_2"}),
    **_clipped({"ffn_up_1": "feed_forward2.ffw_layer_1", "ffn_down_1": "feed_forward2.ffw_layer_2"}),
    "ffn_norm": "feed_forward1.pre_layer_norm",
    "ffn_post_norm": "feed_forward1.post_layer_norm",
    "ffn_norm_1": "feed_forward2.pre_layer_norm",
    "ffn_post_norm_1": "feed_forward2.post_layer_norm",
    "attn_k_rel": "self_attn.relative_k_proj",
    "per_dim_scale.weight": "self_attn.per_dim_scale",
    "attn_pre_norm": "norm_pre_attn",
    "attn_post_norm": "norm_post_attn",
    "ln2": "norm_out",
    "conv_norm": "lconv1d.pre_layer_norm",
    "conv_dw": "lconv1d.depthwise_conv1d",
    "norm_conv": "lconv1d.conv_norm",
}
_GEMMA4_AUDIO = {
    "conv1d.{}": "subsample_conv_projection.layer{}.conv",
    "conv1d.{}.norm": "subsample_conv_projection.layer{}.norm",
    "input_projection": "subsample_conv_projection.input_proj_linear",
    "pre_encode.out": "output_proj",
    **_under("blk.{}.", "layers.{}.", _CONFORMER),
}

_TOWERS = {
    "smolvlm": _under("v.", "model.vision_model.", _SIGLIP)
    | {"mm.model.fc": "model.connector.modality_projection.proj"},
    "qwen2_vl": _qwen_tower({"up": "fc1", "down": "fc2"}, _QWEN2_MERGER),
    "qwen2_5_vl": _qwen_tower(_projections("*", "*_proj", "gate", "up", "down"), _QWEN2_MERGER),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _QWEN3_TOWER),
    "gemma3": _under("v.", "model.vision_tower.", _SIGLIP)
    | {
        "mm.soft_emb_norm": "model.multi_modal_projector.mm_soft_emb_norm",
        "mm.input_projection.weight": "model.multi_modal_projector.mm_input_projection_weight",
    },
    "gemma4": _under("v.", "model.vision_tower.", _GEMMA4_VISION)
    | _under("a.", "model.audio_tower.", _GEMMA4_AUDIO)
    | {
        "mm.input_projection": "model.embed_vision.embedding_projection",
        "mm.a.input_projection": "model.embed_audio.embedding_projection",
    },
}
_TOWERS["idefics3"] = _TOWERS["smolvlm"]


def names_for(model_type: str) -> dict[str, str]:
    """A key is a whole name, or one without its last part, which the tensor then keeps."""
    layer = _QWEN3_5 if "qwen3_5" in model_type else _GEMMA if "gemma" in model_type else _LLAMA
    inner = "text_model." if model_type in ("smolvlm", "idefics3") else "language_model."
    body = "model." + inner * (model_type in _TOWERS)
    each = _under("blk.{}.", body + "layers.{}.", layer)
    return {"output": "lm_head"} | _under("", body, _BODY) | each | _TOWERS.get(model_type, {})
