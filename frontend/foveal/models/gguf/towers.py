"""A tower's configuration and its processor's settings, from the header of an mmproj file.

What no file states has the value that the family's published checkpoints share.
"""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from foveal.models.gguf.decoders import Config, architecture_of, decimal
from foveal.models.gguf.header import Header
from foveal_shared.weights import GgufTensor

Ids = Mapping[str, int]

GEMMA3_ROW = "<image_soft_token>"


class Tower(NamedTuple):
    config: Config  # all but the decoder's
    processor: Config
    tokens: dict[str, str]  # those that the processor asks the tokenizer for, by their names there


def tower_mismatch(model: Header, tower: Header) -> str | None:
    """Say why an mmproj file does not fit the model, or return `None` if it does."""
    if tower.architecture != "clip":
        return f"it is no mmproj file, but has the architecture {tower.architecture}"
    kind, fitting = _kind(tower), architecture_of(model).towers
    if kind not in fitting:
        takes = " or ".join(fitting) or "none"
        return f"it is a tower of the type {kind}, and {model.architecture} takes {takes}"
    if (given := tower.get(".vision.projection_dim")) != (width := model.get(".embedding_length")):
        return f"it gives rows of {given} values, and the model takes {width}"
    if (given := len(_deep_layers(tower))) != (taken := model.get(".n_deepstack_layers", 0)):
        return f"it feeds {given} further layers, and the model has {taken} such"
    return None


def describe_tower(model: Header, tower: Header, ids: Ids) -> Tower:
    model_type = architecture_of(model).towers[_kind(tower)]
    described = _TOWERS[_kind(tower)](tower, ids)
    if model_type == "idefics3" and "smolvlm2" in f"{model.get('general.name', '')} {model.path}".lower():
        return _smolvlm2(described)
    return described._replace(config=described.config | {"model_type": model_type})


def tower_tensors(tower: Header) -> dict[str, GgufTensor]:
    """The tower's tensors. Some files have the names of an MLP's two matrices exchanged, which is undone."""
    if not _is_exchanged(tower):
        return tower.tensors
    exchange = {"up": "down", "down": "up"}
    return {
        re.sub(r"(?<=ffn_)(up|down)", lambda m: exchange[m[0]], name): t for name, t in tower.tensors.items()
    }


def _is_exchanged(tower: Header) -> bool:
    outputs, inputs = tower.shape("v.blk.0.ffn_down.weight")
    return bool(outputs != inputs == tower.get(".vision.embedding_length"))


def _kind(tower: Header) -> str:
    return str(tower.get(".vision.projector_type", None) or tower.get(".projector_type", "unstated"))


def _deep_layers(tower: Header) -> list[int]:
    return [index for index, is_deep in enumerate(tower.get(".vision.is_deepstack_layers", ())) if is_deep]


def _layers(tower: Header) -> Config:
    return {
        "hidden_size": tower.get(".vision.embedding_length"),
        "intermediate_size": tower.shape("v.blk.0.ffn_down.weight")[not _is_exchanged(tower)],
        "num_hidden_layers": tower.get(".vision.block_count"),
        "num_attention_heads": tower.get(".vision.attention.head_count"),
        "patch_size": tower.get(".vision.patch_size"),
    }


def _siglip(tower: Header) -> Config:
    eps = decimal(tower.get(".vision.attention.layer_norm_epsilon"))
    return _layers(tower) | {"image_size": tower.get(".vision.image_size"), "layer_norm_eps": eps}


def _colours(tower: Header) -> Config:
    return {name: [*map(decimal, tower.get(f".vision.{name}"))] for name in ("image_mean", "image_std")}


def _idefics3(tower: Header, ids: Ids) -> Tower:
    vision, scale = _siglip(tower), tower.get(".vision.projector.scale_factor")
    tile = vision["image_size"]
    images = _colours(tower) | {
        "image_processor_type": "Idefics3ImageProcessor",
        "size": {"longest_edge": tower.get(".vision.preproc_image_size", 4 * tile)},
        "max_image_size": {"longest_edge": tile},
    }
    rows = (tile // vision["patch_size"] // scale) ** 2
    processor = {"processor_class": "Idefics3Processor", "image_seq_len": rows, "image_processor": images}
    config = {
        "vision_config": vision,
        "scale_factor": scale,
        "image_token_id": ids["<image>"],
        "pad_token_id": None,
    }
    return Tower(config, processor, {})


def _smolvlm2(first: Tower) -> Tower:
    """The second generation's files differ only in their names. It also reads video."""
    images = first.processor["image_processor"] | {"image_processor_type": "SmolVLMImageProcessor"}
    sampling = {"fps": 1, "max_frames": 64, "video_size": images["max_image_size"]}
    clips = images | {"video_processor_type": "SmolVLMVideoProcessor", "video_sampling": sampling}
    processor = {"processor_class": "SmolVLMProcessor", "image_processor": images, "video_processor": clips}
    return Tower(first.config | {"model_type": "smolvlm"}, first.processor | processor, {})


def _qwen(tower: Header, ids: Ids, name: str, vision: Config, *areas: tuple[int, int]) -> Tower:
    """`areas` bound the pixels of an image, and of a video."""
    layers, merge = _layers(tower), tower.get(".vision.spatial_merge_size", 2)
    sizes = {"depth": layers.pop("num_hidden_layers"), "num_heads": layers.pop("num_attention_heads")}
    sizes |= {"spatial_merge_size": merge, "out_hidden_size": tower.get(".vision.projection_dim")}
    common = _colours(tower) | {"patch_size": layers["patch_size"], "merge_size": merge}
    images, clips = (
        common | {"size": {"shortest_edge": least, "longest_edge": most}} for least, most in areas
    )
    processor = {
        "processor_class": f"{name}Processor",
        "image_processor": images | {"image_processor_type": "Qwen2VLImageProcessor"},
        "video_processor": clips | {"video_processor_type": f"{name.replace('2_5_', '2')}VideoProcessor"},
    }
    tokens = {"image": "<|image_pad|>", "video": "<|video_pad|>"}
    tokens |= {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"}
    config = {f"{role}_token_id": ids[token] for role, token in tokens.items()}
    return Tower({"vision_config": layers | sizes | vision} | config, processor, {})


def _qwen2(tower: Header, ids: Ids) -> Tower:
    width, mlp_width = (_layers(tower)[name] for name in ("hidden_size", "intermediate_size"))
    vision = {
        "embed_dim": width,
        "mlp_ratio": mlp_width // width,
        "hidden_size": tower.get(".vision.projection_dim"),
    }
    return _qwen(tower, ids, "Qwen2VL", vision, *[(3136, 12845056)] * 2)


def _qwen2_5(tower: Header, ids: Ids) -> Tower:
    every = tower.get(".vision.n_wa_pattern")
    vision = {
        "fullatt_block_indexes": [*range(every - 1, tower.get(".vision.block_count"), every)],
        "window_size": tower.get(".vision.window_size", 112),
        "tokens_per_second": 2,
    }
    return _qwen(tower, ids, "Qwen2_5_VL", vision, *[(3136, 12845056)] * 2)


def _qwen3(tower: Header, ids: Ids) -> Tower:
    positions = tower.shape("v.position_embd.weight")[0]
    vision = {"deepstack_visual_indexes": _deep_layers(tower), "num_position_embeddings": positions}
    return _qwen(tower, ids, "Qwen3VL", vision, (65536, 16777216), (4096, 25165824))


def _gemma3(tower: Header, ids: Ids) -> Tower:
    vision: Config = _siglip(tower) | {"model_type": "siglip_vision_model", "vision_use_head": False}
    side = vision["image_size"]
    rows = (side // vision["patch_size"] // tower.get(".vision.projector.scale_factor", 4)) ** 2
    tokens = {"boi": "<start_of_image>", "eoi": "<end_of_image>", "image": GEMMA3_ROW}
    config = {f"{name}_token_index": ids[token] for name, token in tokens.items()}
    images = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": side, "width": side}}
    processor = {"processor_class": "Gemma3Processor", "image_seq_length": rows}
    processor["image_processor"] = _colours(tower) | images
    return Tower({"vision_config": vision, "mm_tokens_per_image": rows} | config, processor, tokens)


def _gemma4(tower: Header, ids: Ids) -> Tower:
    layers = _layers(tower)
    vision = layers | {
        "num_key_value_heads": layers["num_attention_heads"],
        "head_dim": tower.shape("v.blk.0.attn_q_norm.weight")[0],
        "rms_norm_eps": decimal(tower.get(".vision.attention.layer_norm_epsilon")),
        "position_embedding_size": tower.shape("v.position_embd.weight")[1],
        "standardize": "v.std_bias" in tower.tensors,
        "use_clipped_linears": "v.blk.0.attn_q.input_min" in tower.tensors,
    }
    audio = None
    if tower.get(".has_audio_encoder", False):
        audio = {
            "hidden_size": tower.get(".audio.embedding_length"),
            "num_hidden_layers": tower.get(".audio.block_count"),
            "num_attention_heads": tower.get(".audio.attention.head_count"),
            "subsampling_conv_channels": [tower.shape(f"a.conv1d.{index}.weight")[0] for index in range(2)],
            "output_proj_dims": tower.shape("a.pre_encode.out.weight")[0],
            "use_clipped_linears": "a.blk.0.attn_q.input_min" in tower.tensors,
        }
    tokens = {"boi": "<|image>", "image": "<|image|>", "eoi": "<image|>", "video": "<|video|>"}
    tokens |= {"boa": "<|audio>", "audio": "<|audio|>", "eoa": "<audio|>"}
    config = {f"{name}_token_id": ids[token] for name, token in tokens.items()}
    config["eoa_token_index"] = config["eoa_token_id"]
    patches = {"patch_size": layers["patch_size"]}
    processor = {
        "processor_class": "Gemma4Processor",
        "feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"},
        "image_processor": patches | {"image_processor_type": "Gemma4ImageProcessor"},
        "video_processor": patches | {"video_processor_type": "Gemma4VideoProcessor"},
    }
    return Tower({"vision_config": vision, "audio_config": audio} | config, processor, tokens)


_TOWERS: dict[str, Callable[[Header, Ids], Tower]] = {
    "gemma3": _gemma3,
    "gemma4v": _gemma4,
    "idefics3": _idefics3,
    "qwen2vl_merger": _qwen2,
    "qwen2.5vl_merger": _qwen2_5,
    "qwen3vl_merger": _qwen3,
}
