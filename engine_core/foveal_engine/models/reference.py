"""The reference path: transformers' own modules, with Foveal's paged attention plugged in."""

import contextlib
import copy
import logging
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import MODEL_MAPPING, AttentionInterface

from foveal_engine.kernels.attention import AttentionBackend
from foveal_engine.kernels.device import Placement
from foveal_engine.models.base import NO_EXTRAS, Extras, ModelConfig, Module, Tower, flops_of, kv_shape_of
from foveal_engine.models.files.base import TensorFiles
from foveal_engine.models.files.plain import PlainFiles
from foveal_engine.models.unmapping import copy_out_of_files

logger = logging.getLogger(__name__)

_PAGED = "foveal"
_UNSUPPORTED = {"softcap": "caps its attention scores", "s_aux": "has attention sinks"}


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    paged_attention: AttentionBackend,
    cached_windows: tuple[int | None, ...],
    scaling: float | None = None,
    **others: object,
) -> tuple[Tensor, None]:
    """transformers passes `[1, heads, tokens, head size]`, and hands our two arguments down unread."""
    for name, trait in _UNSUPPORTED.items():
        if others.get(name) is not None:
            raise ValueError(f"its decoder {trait}")
    window = cached_windows[module.layer_idx]
    if (others.get("sliding_window", window) or None) != window:
        raise ValueError("its layers' sliding windows are not those of its configuration")
    keys_and_values, scale = torch.cat([key[0], value[0]]).transpose(0, 1), scaling or query.shape[-1] ** -0.5
    return paged_attention(module.layer_idx, query[0].transpose(0, 1), keys_and_values, scale)[None], None


AttentionInterface.register(_PAGED, _attend)


def import_classes(config: ModelConfig) -> None:
    """Import the model's modules, which transformers does when a class is first looked up."""
    parts: list[ModelConfig] = [config, config.get_text_config(), getattr(config, "vision_config", None)]
    for part in parts:
        with contextlib.suppress(KeyError):
            MODEL_MAPPING[type(part)]


def load_modules(
    folder: Path,
    files: TensorFiles,
    config: ModelConfig,
    tower: Tower | None,
    placement: Placement,
    with_decoder: bool,
    trust_remote_code: bool,
) -> Module:
    """Load transformers' model. Without `with_decoder`, only its tower and connector reach the device."""
    loader = getattr(transformers, tower.loader if tower else "AutoModelForCausalLM")
    config = copy.deepcopy(config)
    if tower and not with_decoder:
        tower.drop_decoder(config)
    tensors = None if isinstance(files, PlainFiles) else _widened(files, config, placement, with_decoder)
    if tensors is not None:  # only the model's own class loads without a folder
        with torch.device("meta"):
            loader = type(loader.from_config(config, trust_remote_code=trust_remote_code))
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # it would list every tensor that is left unread
    transformers.logging.disable_progress_bar()
    try:
        model, report = loader.from_pretrained(
            folder if tensors is None else None,
            state_dict=tensors,
            config=config,
            dtype=placement.dtype,
            use_safetensors=True,
            use_kernels=False,  # they are compiled code from the hub
            output_loading_info=True,
            trust_remote_code=trust_remote_code,
        )
    finally:
        transformers.logging.set_verbosity(verbosity)
    if report["missing_keys"]:  # transformers would fill them with random values
        raise ValueError(f"the weights in {folder} have no tensor {min(report['missing_keys'])}")
    if not with_decoder:
        for table in (model.get_input_embeddings(), model.get_output_embeddings()):
            table.weight = torch.nn.Parameter(table.weight.new_empty(0))
    model = model.to(placement.device).eval().requires_grad_(False)
    copy_out_of_files([*model.parameters(), *model.buffers()])
    return model


def _widened(
    files: TensorFiles, config: ModelConfig, placement: Placement, with_decoder: bool
) -> dict[str, Tensor]:
    """Read, as floats, files that transformers cannot. This removes the quantisation from `config`."""
    for part in (config, config.get_text_config()):
        with contextlib.suppress(AttributeError):
            del part.quantization_config
    if with_decoder and files.is_quantised:
        logger.warning(
            "the reference path widens quantised weights, so they take the memory of the original's"
        )
    table = min((name for name in files.names if name.endswith("embed_tokens.weight")), key=len, default="")
    body, text = table.removesuffix("embed_tokens.weight"), config.get_text_config()
    tensors = {}
    for name in files.names:
        if name == table or name.endswith("lm_head.weight"):
            shape = text.vocab_size, text.hidden_size  # without the decoder, they only need to be there
            tensors[name] = (
                files.matrix(name).floats(placement.dtype)
                if with_decoder
                else torch.empty(shape, dtype=placement.dtype)
            )
        elif with_decoder or not name.startswith((f"{body}layers.", f"{body}embed_tokens_per_layer.")):
            values = files.tensor(name)
            tensors[name] = (
                values.to(placement.dtype) if values.ndim > 1 and values.is_floating_point() else values
            )
    return tensors


class ReferenceDecoder:
    def __init__(self, model: Module) -> None:
        self.kv_shape = kv_shape_of(model.config.get_text_config())
        self.flops_per_token = flops_of(model.config.get_text_config(), self.kv_shape)
        self._layers = model.get_decoder()
        self._table, self._head = model.get_input_embeddings(), model.get_output_embeddings()
        self._layers.config._attn_implementation = _PAGED

    def embed(self, tokens: Tensor) -> Tensor:
        hidden: Tensor = self._table(tokens)
        return hidden

    def forward(self, hidden: Tensor, attention: AttentionBackend, extras: Extras = NO_EXTRAS) -> Tensor:
        positions = attention.positions if extras.axes is None else extras.axes
        return run_layers(
            self._layers,
            hidden,
            positions,
            extras,
            paged_attention=attention,
            cached_windows=self.kv_shape.windows,
        )

    def normalized(self, hidden: Tensor) -> Tensor:
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self._head(hidden)
        return logits


def run_layers(decoder: Module, hidden: Tensor, positions: Tensor, extras: Extras, **more: object) -> Tensor:
    """Call transformers' decoder on one sequence, up to and including its last norm."""
    if extras.deep:  # they are zero where there is text
        everywhere = hidden.new_ones(1, len(hidden), dtype=torch.bool)
        more |= {"visual_pos_masks": everywhere, "deepstack_visual_embeds": extras.deep}
    out = decoder(inputs_embeds=hidden[None], position_ids=positions.unsqueeze(-2), use_cache=False, **more)
    rows: Tensor = out.last_hidden_state[0]
    return rows
