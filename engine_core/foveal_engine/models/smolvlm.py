"""SmolVLM's tuned encoder, for both generations: a SigLIP tower, a pixel shuffle and a projection."""

from torch import Tensor

from foveal_engine.kernels.blocks import Block
from foveal_engine.kernels.choice import EncoderLayer
from foveal_engine.models.base import ModelConfig
from foveal_engine.models.inputs import normalize
from foveal_engine.models.weights import Weights
from foveal_shared.messages import Pixels

_TOWER = "model.vision_model"


def fits(config: ModelConfig) -> bool:
    is_smolvlm = config.model_type in ("smolvlm", "idefics3")
    return bool(is_smolvlm and config.vision_config.hidden_act == "gelu_pytorch_tanh")


def _layer(weights: Weights, name: str, vision: ModelConfig) -> EncoderLayer:
    block = Block(
        heads=vision.num_attention_heads,
        kv_heads=vision.num_attention_heads,
        head_size=vision.hidden_size // vision.num_attention_heads,
        attention_norm=weights.layer_norm(f"{name}.layer_norm1", vision.layer_norm_eps),
        qkv=weights.dense(*(f"{name}.self_attn.{part}_proj" for part in "qkv")),
        out=weights.dense(f"{name}.self_attn.out_proj"),
        mlp_norm=weights.layer_norm(f"{name}.layer_norm2", vision.layer_norm_eps),
        up=weights.dense(f"{name}.mlp.fc1"),
        down=weights.dense(f"{name}.mlp.fc2"),
    )
    return weights.make.encoder_layer(name, block)


class SmolVLMEncoder:
    """A stage is one layer. The first also embeds the patches, and the last also projects the rows."""

    stacks = True

    def __init__(self, weights: Weights, config: ModelConfig) -> None:
        vision = config.vision_config
        self.stages: int = vision.num_hidden_layers
        self._placement, self._inner_dtype = weights.placement, weights.make.dtype
        self._patch, self._shuffle = vision.patch_size, config.scale_factor
        self._side = vision.image_size // vision.patch_size
        # The patch convolution's stride is its size, so it is a linear layer over cut-up pixels.
        self._patches = weights.linear(f"{_TOWER}.embeddings.patch_embedding")
        self._positions = weights[f"{_TOWER}.embeddings.position_embedding.weight"]
        self._layers = [_layer(weights, f"{_TOWER}.encoder.layers.{i}", vision) for i in range(self.stages)]
        self._norm = weights.layer_norm(f"{_TOWER}.post_layernorm", vision.layer_norm_eps)
        self._project = weights.linear("model.connector.modality_projection.proj")
        width, patches = vision.hidden_size, self._side**2
        per_patch = 4 * width * (2 * width + vision.intermediate_size + patches) * self.stages
        self.flops_per_row: float = per_patch * self._shuffle**2

    def begin(self, pixels: Pixels) -> Tensor:
        return normalize(pixels, self._placement)

    def run(self, stage: int, value: Tensor) -> Tensor:
        hidden = self._embed(value.to(self._inner_dtype)) if stage == 0 else value
        self._layers[stage](hidden)
        return self._rows(hidden).to(self._placement.dtype) if stage == self.stages - 1 else hidden

    def _embed(self, pixels: Tensor) -> Tensor:
        units, side, patch = len(pixels), self._side, self._patch
        grid = pixels[..., : side * patch, : side * patch].reshape(units, -1, side, patch, side, patch)
        patches = self._patches(grid.permute(0, 2, 4, 1, 3, 5).reshape(units * side * side, -1))
        return patches.view(units, side * side, -1).add_(self._positions)

    def _rows(self, hidden: Tensor) -> Tensor:
        """Each square of neighbouring patches becomes one row."""
        units, side = len(hidden), self._side // self._shuffle
        squares = self._norm(hidden).view(units * side, self._shuffle, side, -1).transpose(1, 2)
        return self._project(squares.reshape(units * side * side, -1)).view(units, side * side, -1)
