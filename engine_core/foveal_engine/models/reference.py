"""The reference path: transformers' own modules, with Foveal's paged attention plugged in."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_MAPPING, AttentionInterface, AutoModelForCausalLM, AutoModelForImageTextToText

from foveal_engine.kernels.attention import Attention
from foveal_engine.kernels.device import Placement
from foveal_engine.models.base import ModelConfig

_PAGED = "foveal"


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    scaling: float,
    paged_attention: Attention,
    **unused: object,
) -> tuple[Tensor, None]:
    """transformers passes `[1, heads, tokens, head size]`, and hands `paged_attention` down unread."""
    keys_and_values = torch.cat([key[0], value[0]]).transpose(0, 1)
    return paged_attention(module.layer_idx, query[0].transpose(0, 1), keys_and_values, scaling)[None], None


AttentionInterface.register(_PAGED, _attend)


def import_classes(config: ModelConfig) -> None:
    """transformers imports a model's module when its class is first looked up."""
    for part in (config, config.get_text_config()):
        MODEL_MAPPING[type(part)]


class ReferenceModel:
    """Both decoder and encoder. A unit is encoded in one stage, since transformers cannot pause."""

    stages = 1

    def __init__(self, folder: Path, placement: Placement, reads_images: bool) -> None:
        loader: Any = AutoModelForImageTextToText if reads_images else AutoModelForCausalLM
        attention = {"text_config": _PAGED} if reads_images else _PAGED
        model, report = loader.from_pretrained(
            folder,
            dtype=placement.dtype,
            attn_implementation=attention,
            use_safetensors=True,
            output_loading_info=True,
        )
        if report["missing_keys"]:  # transformers would fill them with random values
            raise ValueError(f"the weights in {folder} have no tensor {min(report['missing_keys'])}")
        self._model = model.to(placement.device).eval()

    def embed(self, tokens: Tensor) -> Tensor:
        hidden: Tensor = self._model.get_input_embeddings()(tokens)
        return hidden

    def forward(self, hidden: Tensor, attention: Attention, wanted: Tensor) -> Tensor:
        out = self._model.get_decoder()(
            inputs_embeds=hidden[None],
            position_ids=attention.positions[None],
            use_cache=False,
            paged_attention=attention,
        )
        logits: Tensor = self._model.get_output_embeddings()(out.last_hidden_state[0, wanted])
        return logits

    def run(self, stage: int, value: Tensor) -> Tensor:
        # One by one: among several, transformers drops an image of zeros as padding.
        encode = self._model.get_image_features
        return torch.stack([encode(unit[None, None], return_dict=True).pooler_output[0] for unit in value])
