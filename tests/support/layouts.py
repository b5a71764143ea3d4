"""Rewrite a saved checkpoint in the layout that transformers used before version 5."""

import json
import re
from contextlib import contextmanager

import safetensors.torch


@contextmanager
def editing(path):
    values = json.loads(path.read_text())
    yield values
    path.write_text(json.dumps(values))


def age(folder):
    template = folder / "chat_template.jinja"
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template.read_text()}))
    template.unlink()
    with editing(folder / "config.json") as config, editing(folder / "processor_config.json") as processor:
        is_qwen2 = config["model_type"] in ("qwen2_vl", "qwen2_5_vl")
        _age_config(config, flat=is_qwen2)
        if config["model_type"] in ("llava", "llava_onevision", "gemma3"):
            _nest_the_tower(folder)
        first = processor.pop("image_processor", None) or processor.pop("feature_extractor")
        if is_qwen2:  # one file for images and video, with the bounds under their own names
            bounds = first.pop("size")
            first |= {"min_pixels": bounds["shortest_edge"], "max_pixels": bounds["longest_edge"]}
            del processor["video_processor"]
        (folder / "preprocessor_config.json").write_text(json.dumps(first))
        if videos := processor.pop("video_processor", None):
            (folder / "video_preprocessor_config.json").write_text(json.dumps(videos))
    return folder


def _age_config(config, flat):
    text = config["text_config"]
    if "rope_theta" in text["rope_parameters"]:
        rope = text.pop("rope_parameters")
        text |= {name: rope.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in rope}
        text["rope_scaling"] = rope if "mrope_section" in rope else None
    if flat:
        text["rope_scaling"] = {"type": "mrope", "mrope_section": text["rope_scaling"]["mrope_section"]}
        config |= {name: value for name, value in config.pop("text_config").items() if name != "model_type"}


def _nest_the_tower(folder):
    """Add the extra level that CLIP's and SigLIP's weight names used to have."""

    def renamed(named):
        return {
            re.sub(r"^vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", n): named[n]
            for n in named
        }

    for shard in folder.glob("*.safetensors"):
        safetensors.torch.save_file(
            renamed(safetensors.torch.load(shard.read_bytes())), shard, {"format": "pt"}
        )
    with editing(folder / "model.safetensors.index.json") as index:
        index["weight_map"] = renamed(index["weight_map"])
