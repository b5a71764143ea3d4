"""What a checkpoint's `config.json` alone says about how it is served, or why it cannot be."""

from collections.abc import Mapping
from typing import Any

from foveal_shared.quantisation import scheme_of

# transformers' modules of these decoders keep more than keys and values, so they have no reference path.
ONLY_TUNED = ("gemma4_text", "lfm2", "qwen3_5_moe_text", "qwen3_5_text")
TEXT_MODELS = tuple(
    sorted((*ONLY_TUNED, "gemma3_text", "glm4", "llama", "mistral", "qwen2", "qwen3", "qwen3_moe"))
)
WHISPER = "whisper"  # the one model with cross-attention
TWO_TOWERS = ("clip", "siglip", "siglip2")  # these give a vector for a text or for a picture, and no tokens
MOST_FLEXIBLE_PATCHES = 4096  # in a picture for SigLIP 2's NaFlex

# These types join any tower to any decoder. Their families know only the usual ones.
_COMPOSITES = ("idefics3", "internvl", "llava", "llava_onevision", "qwen2_audio", "smolvlm")
ELSEWHERE = "or run it on a worker of vLLM's, with --backend"
_PLAIN_TEXT_MODELS = {*TEXT_MODELS} - {"gemma4_text"}  # they neither cap logits nor attend both ways
_PLAIN_LAYERS = {"full_attention", "sliding_attention"}
_RECURRENT_LAYERS = {
    **dict.fromkeys(("lfm2", "lfm2_vl"), "conv"),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_5_text"), "linear_attention"),
}
# Other kinds change their angles as a sequence grows, so a cached prefix would change the answer.
# `dynamic` does that only past the model's context, which no request reaches.
# `mrope` is a name for `default`.
_ROPE_TYPES = ("default", "dynamic", "linear", "llama3", "mrope", "proportional", "yarn")

Config = Mapping[str, Any]


def has_unusual_parts(config: Config) -> bool:
    """Whether a known model type has a decoder or tower that only the generic family can serve."""
    decoder, tower = ((config.get(part) or {}).get("model_type") for part in ("text_config", "vision_config"))
    return config["model_type"] in _COMPOSITES and (decoder not in (None, *TEXT_MODELS) or tower == "pixtral")


def takes_grids(config: Config) -> bool:
    """Whether an image's rows have rotary positions on three axes."""
    return "mrope_section" in (_text_config(config).get("rope_parameters") or {})


def rope_types(config: Config) -> set[str]:
    """The kinds of rotary positions in use. A model may have one for each type of layer."""
    text = _text_config(config)
    rope = text.get("rope_parameters") or text.get("rope_scaling") or {}
    parts = (part for part in (rope, *rope.values()) if isinstance(part, dict))
    return {kind for part in parts if (kind := part.get("rope_type") or part.get("type"))}


def refuse_what_cannot_run(config: Config) -> None:
    """Raise `ValueError` for a quantisation or a kind of layer that the engine lacks."""
    try:
        scheme_of(config)
    except ValueError as error:
        raise ValueError(f"{error}; take such a file or the original one, {ELSEWHERE}") from error
    if setting := _unsupported_setting(config):
        raise ValueError(cannot_serve(config["model_type"], f"it sets {setting}; take another model"))
    if unknown := rope_types(config) - {*_ROPE_TYPES}:
        cause = f"rope_type {min(unknown)} cannot run here; take another model, {ELSEWHERE}"
        raise ValueError(cannot_serve(config["model_type"], cause))
    if layers := _unsupported_layers(config):
        cause = f"its decoder has {min(layers)} layers; take another model, {ELSEWHERE}"
        raise ValueError(cannot_serve(config["model_type"], cause))


def _unsupported_setting(config: Config) -> str | None:
    text = _text_config(config)
    if False in (config.get("is_causal"), text.get("is_causal")):
        return "is_causal to false"
    if text.get("use_bidirectional_attention") == "all":
        return "use_bidirectional_attention"
    if config["model_type"] in _PLAIN_TEXT_MODELS:  # the generic family finds these by its self-check
        return next(filter(config.get, ("final_logit_softcapping", "use_bidirectional_attention")), None)
    return None


def _unsupported_layers(config: Config) -> set[str]:
    text, model_type = _text_config(config), config["model_type"]
    layers = set(text.get("layer_types") or ()) - _PLAIN_LAYERS - {_RECURRENT_LAYERS.get(model_type)}
    if model_type != WHISPER and (config.get("is_encoder_decoder") or text.get("cross_attention_layers")):
        layers.add("cross-attention")
    return layers


def _text_config(config: Config) -> Config:
    return config.get("text_config") or config


def cannot_serve(model_type: str, cause: str) -> str:
    return f"model type {model_type} cannot be served: {cause}"
