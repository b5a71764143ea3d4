"""Random LoRA adapters, saved by PEFT, and PEFT's answers with them."""

import copy
import re

import peft
import torch

from foveal_shared.config import LoraModule

# Mixtures of experts, sound and the output head take no adapter.
NOT_ADAPTED = r"experts?\.|audio|lm_head|\.head\.attention"
DECODER = r"(language_model|text_model|^model)\.(model\.|encoder\.)?layers\.|per_layer|^text_"


def linear_modules(model, only="", without=NOT_ADAPTED):
    linear = (name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear))
    return [name for name in linear if re.search(only, name) and not re.search(without, name)]


def save_adapter(model, folder, seed, targets=None, strength=0.3, **settings):
    """By default it changes every linear map, by enough to change a greedy answer."""
    torch.manual_seed(seed)
    settings = {"r": 4, "lora_alpha": 6, "target_modules": targets or linear_modules(model)} | settings
    adapted = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**settings))
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=strength * weight.shape[1] ** -0.5)
        elif "magnitude" in name:
            weight.data *= 1 + 0.1 * torch.randn_like(weight)
    adapted.save_pretrained(folder)
    return folder


def with_adapter(oracle, folder):
    """An oracle whose model PEFT has given the adapter."""
    adapted = copy.copy(oracle)
    adapted.model = peft.PeftModel.from_pretrained(copy.deepcopy(oracle.model), folder).eval()
    return adapted


def modules(**folders):
    return tuple(LoraModule(name, str(folder)) for name, folder in folders.items())
