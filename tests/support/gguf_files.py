"""Tiny checkpoints as GGUF files, by the conventions of llama.cpp's converter.

The tensors' names come from the `gguf` package. Beside the files lies `original/`: the same model for
transformers, with the values that the package reads back.
"""

import itertools
import json
import re

import gguf
import numpy as np
import torch
import transformers as hf

from tests.support.checkpoints import DECODER, STRING_TEMPLATE, randomize, tiny_tokenizer
from tests.support.families import KINDS, centre_norms, gemma4, model_class, scale_logits, tiles
from tests.support.gguf_blocks import ROUNDED, Type, quantised
from tests.support.gguf_headers import ARCHITECTURES, decoder_values, tower_values, vocabulary_values

TEXT = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 8, "num_key_value_heads": 2}
_TOWER_PARTS = re.compile("visual|vision|audio|connector|projector")


def text_model(model_type="llama", **settings):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = STRING_TEMPLATE
    config = hf.AutoConfig.for_model(model_type, **DECODER | TEXT | settings, vocab_size=len(tokenizer))
    model = randomize(hf.AutoModelForCausalLM.from_config(config), exact_in_bf16=True)
    if config.tie_word_embeddings:  # as a head, the embeddings make logits five times as large
        scale_logits(model, 0.25)
    return model, tokenizer


def family_model(name):
    """A family's tiny model, at widths that can be quantised, with only settings that a file can state."""
    config, processor = tiles.idefics3(tile=56, longest=112) if name == "idefics3" else KINDS[name].make()
    values = config.to_dict()
    text, vision = values["text_config"], values["vision_config"]
    text |= TEXT | {
        key: 32 for key in ("moe_intermediate_size", "shared_expert_intermediate_size") if text.get(key)
    }
    vision |= {"hidden_size": 32, "intermediate_size": 64} | (
        {"out_hidden_size": 64} if "qwen" in name else {}
    )
    if name == "qwen2_vl":
        vision |= {"embed_dim": 32, "hidden_size": 64}
    elif name == "gemma3":
        text |= {"query_pre_attn_scalar": text["head_dim"]}
    elif name.startswith("gemma4"):
        vision |= {"head_dim": 16}
    config = type(config).from_dict(values)
    model = randomize(model_class(config)(config), exact_in_bf16=True)
    if name.startswith("gemma4"):
        gemma4.condition(model)
    elif name.startswith(("qwen3_5", "gemma3")):
        centre_norms(model)
    return model, processor


def save_gguf(folder, model, processor, kinds=ROUNDED, name="tiny-Q4_0", parts=1, change=lambda *_: None):
    """Returns the decoder's first file. Matrices take `kinds` by turns, and `change` may edit each header."""
    folder.mkdir(exist_ok=True, parents=True)
    config, turns = model.config, itertools.cycle(kinds)
    architecture, tensors = ARCHITECTURES[config.model_type], ({}, {})
    for ours, values in model.state_dict().items():
        if ours == "lm_head.weight" and values.data_ptr() == model.get_input_embeddings().weight.data_ptr():
            continue
        is_tower = bool(_TOWER_PARTS.search(ours))
        names = gguf.get_tensor_name_map(_arch("clip" if is_tower else architecture), 32)
        for short, places in _converted(config, ours, torch.arange(values.numel()).view(values.shape)):
            theirs = _OWN_NAMES.get(re.sub(r"\d+", "{}", short), "").format(*re.findall(r"\d+", short))
            theirs = theirs or names.get_name(short, _ENDS) or names.get_name(short + ".weight", _ENDS)
            assert theirs, short
            stored = _folded(config, ours, values.flatten()[places]).numpy()
            kind = "F32"
            if stored.ndim > 1 and not re.search("gate_inp|conv|patch|position|mm.input", theirs):
                kind = next(turns)
                kind = kind if stored.shape[-1] % gguf.GGML_QUANT_SIZES[Type[kind]][0] == 0 else "BF16"
                stored = quantised(kind, stored, len(tensors[0]))
                values.view(-1)[places] = torch.from_numpy(gguf.dequantize(stored, Type[kind]))
            tensors[is_tower][theirs] = stored, Type[kind]
    model.save_pretrained(folder / "original")
    processor.save_pretrained(folder / "original")

    values, divisors = decoder_values(model)
    if divisors is not None:
        tensors[0]["rope_freqs.weight"] = divisors, Type.F32
    tokenizer = getattr(processor, "tokenizer", processor)
    values |= vocabulary_values(
        json.loads(tokenizer.backend_tokenizer.to_str()), tokenizer, processor.chat_template
    )
    change(values, tensors[0])
    if tensors[1]:
        change(tower := tower_values(config, processor), tensors[1])
        write(folder / f"mmproj-{name.partition('-')[0]}-F16.gguf", "clip", tower, tensors[1])
    return write(folder / f"{name}.gguf", architecture, values, tensors[0], parts)


def fuse(values, tensors):
    """A `change` that joins tensors as the converter does: Qwen3.5's by default, others with `--fuse-qkv`."""
    joins = {
        "attn_qkv_gate": ["attn_qkv", "attn_gate"],
        "ssm_beta_alpha": ["ssm_beta", "ssm_alpha"],
        "attn_qkv": ["attn_q", "attn_k", "attn_v"],
    }
    for (joined, parts), layer, end in itertools.product(joins.items(), range(32), ("weight", "bias")):
        names = [f"blk.{layer}.{part}.{end}" for part in parts]
        if tensors.keys() >= set(names):
            arrays, (kind, *_) = zip(*map(tensors.pop, names), strict=True)
            tensors[f"blk.{layer}.{joined}.{end}"] = np.concatenate(arrays), kind


def write(path, architecture, values, tensors, parts=1):
    most = -(-len(tensors) // parts) if parts > 1 else 0
    writer = gguf.GGUFWriter(path, values.pop("general.architecture", architecture), split_max_tensors=most)
    for key, value in values.items():
        if value not in (None, []):
            writer.add_key_value(
                architecture + key if key.startswith(".") else key, value, gguf.GGUFValueType.get_type(value)
            )
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


_ENDS = (".weight", ".bias", ".input_min", ".input_max", ".output_min", ".output_max")
_OWN_NAMES = {
    "model.layers.{}.router.scale": "blk.{}.ffn_gate_inp.scale",
    "model.layers.{}.router.per_expert_scale": "blk.{}.ffn_down_exps.scale",
    "model.layers.{}.linear_attn.A_log": "blk.{}.ssm_a",
    "model.vision_tower.std_bias": "v.std_bias",
    "model.vision_tower.std_scale": "v.std_scale",
    "frame {}": "v.patch_embd.weight.{}",
    **{f"visual.merger.norm.{end}": f"v.post_ln.{end}" for end in ("weight", "bias")},
    **{f"merger {{}}.{end}": f"mm.{{}}.{end}" for end in ("weight", "bias")},
    **{f"deep {{}}.norm.{end}": f"v.deepstack.{{}}.norm.{end}" for end in ("weight", "bias")},
    **{f"deep {{}}.linear_fc{{}}.{end}": f"v.deepstack.{{}}.fc{{}}.{end}" for end in ("weight", "bias")},
}


def _arch(name):
    return next(arch for arch, known in gguf.MODEL_ARCH_NAMES.items() if known == name)


def _converted(config, name, places):
    """The converter's names for a tensor's parts, and the places in the tensor that fill each."""
    text, kind = config.get_text_config(), config.model_type
    name = re.sub(r"language_model\.|text_model\.|^model\.(?=visual|multi_modal)", "", name)
    places = torch.atleast_1d(places)
    if text.model_type == "llama" and re.match(r"model.layers.\d+.self_attn.[qk]_proj", name):
        places = places.unflatten(0, (-1, 2, text.head_dim // 2)).transpose(1, 2).flatten(0, 2)
    if "linear_attn" in name and ".norm" not in name:
        keys, axis = text.linear_num_key_heads, int("out_proj" in name)
        skipped = 2 * keys * text.linear_key_head_dim * ("qkv" in name or "conv1d" in name)
        first, values = places.tensor_split([skipped], axis)
        values = values.unflatten(axis, (keys, text.linear_num_value_heads // keys, -1)).transpose(
            axis, axis + 1
        )
        places = torch.cat([first, values.flatten(axis, axis + 2)], axis)
    if "conv1d" in name or "shared_expert_gate" in name:
        places = places.squeeze()
    if name.endswith("mlp.experts.gate_up_proj"):
        return zip(
            (name.replace("gate_up", part) + ".weight" for part in ("gate", "up")),
            places.chunk(2, 1),
            strict=True,
        )
    if kind.startswith("qwen2") and ".qkv." in name:
        return zip((name.replace("qkv", part) for part in "qkv"), places.chunk(3), strict=True)
    if name == "visual.patch_embed.proj.weight":
        return zip((name, "frame 1"), places.unbind(2), strict=True)
    if name.endswith("input_proj.weight"):
        places = places.unflatten(1, (16, 16, 3)).movedim(3, 1)
    if deep := re.match(r"visual.deepstack_merger_list.(\d+)(.*)", name):
        name = f"deep {config.vision_config.deepstack_visual_indexes[int(deep[1])]}{deep[2]}"
    for old, new in (
        ("dt_bias", "dt_proj.bias"),
        ("visual.merger.linear_fc1", "merger 0"),
        ("visual.merger.linear_fc2", "merger 2"),
        ("projection_weight", "projection.weight"),
        (".linear.", "."),
        ("model.audio_tower", "conformer"),
        ("model.vision_tower.encoder", "vision_model.model") if kind == "gemma4" else ("", ""),
        ("model.vision_tower", "vision_tower.vision_model") if kind == "gemma3" else ("", ""),
    ):
        name = name.replace(old, new)
    return [(name + ".weight" * name.endswith(("layer_scalar", "_table", "dim_scale", "_proj")), places)]


def _folded(config, name, values):
    if name.endswith("A_log"):
        return -values.exp()
    if name.endswith("per_dim_scale"):
        return torch.nn.functional.softplus(values)
    adds_one = config.model_type.startswith(("gemma3", "qwen3_5")) and name.endswith("norm.weight")
    return values + 1 if adds_one and not re.search("visual|vision_tower|linear_attn", name) else values
