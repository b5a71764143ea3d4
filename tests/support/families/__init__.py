"""A tiny random checkpoint of each family, with its real processor at its published settings."""

import torch
import transformers as hf

from tests.support.checkpoints import randomize
from tests.support.families import gemma4, grids, tiles

FAMILIES = grids.FAMILIES | tiles.FAMILIES | gemma4.FAMILIES
OTHERS = tiles.OTHERS | grids.OTHERS
KINDS = FAMILIES | OTHERS | tiles.SOUND
HYBRIDS = ("qwen3_5", "qwen3_5_moe", "lfm2_vl")  # they have recurrent layers
ONLY_TUNED = (*HYBRIDS, *gemma4.FAMILIES)  # the reference path cannot run their decoders
LAST_NORMS = ("norm", "embedding_norm")


def model_class(config):
    is_sound = config.model_type == "qwen2_audio"
    return (
        hf.Qwen2AudioForConditionalGeneration
        if is_sound
        else hf.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    )


def save(folder, config, processor, logit_scale=1, **saving):
    model = randomize(model_class(config)(config), exact_in_bf16=True)
    if config.model_type == "gemma4":
        gemma4.condition(model)
    elif config.model_type.startswith("qwen3_5"):
        centre_norms(model)
    if logit_scale != 1:
        scale_logits(model, logit_scale)
    model.save_pretrained(folder, **saving)
    processor.save_pretrained(folder)
    return folder


def scale_logits(model, factor):
    """Scale the gain of the decoder's last norm, which in some families is one more than its weight."""
    (norm,) = (part for name, part in model.get_decoder().named_children() if name in LAST_NORMS)
    offset = (norm(torch.ones_like(norm.weight)) - norm.weight).round()
    norm.weight.data = ((norm.weight + offset) * factor - offset).bfloat16().float().detach()


def centre_norms(model):
    """Qwen3.5's norms add one to their weight. At a gain of two, float32's rounding tops the tolerance."""
    for module in model.modules():
        if type(module).__name__.endswith("RMSNorm"):
            module.weight.data = (module.weight.data - 1).bfloat16().float()
