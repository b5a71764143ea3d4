"""SmolVLM's tuned encoder, for both generations: a SigLIP tower, a pixel shuffle and a projection."""

from torch import Tensor
from torch.nn.functional import gelu, scaled_dot_product_attention

from foveal_engine.models.base import ModelConfig
from foveal_engine.models.weights import Weights

_TOWER = "model.vision_model"


def fits(config: ModelConfig) -> bool:
    return bool(config.vision_config.hidden_act == "gelu_pytorch_tanh")


class Tile:
    """The unit: one square of the tower's own size."""

    def __init__(self, config: ModelConfig) -> None:
        vision = config.vision_config
        self._shape = (vision.num_channels, vision.image_size, vision.image_size)
        patches = (vision.image_size // vision.patch_size) ** 2
        self._rows: int = patches // config.scale_factor**2
        width = vision.hidden_size
        per_patch = 4 * width * (2 * width + vision.intermediate_size + patches) * vision.num_hidden_layers
        self.flops_per_row: float = per_patch * patches / self._rows

    def rows_for(self, shape: tuple[int, ...]) -> int:
        if shape != self._shape:
            raise ValueError(f"the encoder takes tiles of shape {self._shape}, not {shape}")
        return self._rows


class VisionLayer:
    def __init__(self, weights: Weights, name: str, vision: ModelConfig) -> None:
        self._heads = vision.num_attention_heads
        self._attention_norm = weights.layer_norm(f"{name}.layer_norm1", vision.layer_norm_eps)
        self._qkv = weights.linear(*(f"{name}.self_attn.{part}_proj" for part in "qkv"))
        self._out = weights.linear(f"{name}.self_attn.out_proj")
        self._mlp_norm = weights.layer_norm(f"{name}.layer_norm2", vision.layer_norm_eps)
        self._up = weights.linear(f"{name}.mlp.fc1")
        self._down = weights.linear(f"{name}.mlp.fc2")

    def update(self, hidden: Tensor) -> None:
        rows = hidden.flatten(0, 1)
        qkv = self._qkv(self._attention_norm(rows)).view(*hidden.shape[:2], 3, self._heads, -1)
        query, keys, values = qkv.permute(2, 0, 3, 1, 4)
        attended = scaled_dot_product_attention(query, keys, values).transpose(1, 2)
        rows += self._out(attended.reshape(len(rows), -1))
        rows += self._down(gelu(self._up(self._mlp_norm(rows)), approximate="tanh"))


class SmolVLMEncoder:
    """A stage is one layer. The first also embeds the patches, and the last also projects the rows."""

    def __init__(self, weights: Weights, config: ModelConfig) -> None:
        vision = config.vision_config
        self.stages: int = vision.num_hidden_layers
        self._patch, self._shuffle = vision.patch_size, config.scale_factor
        self._side = vision.image_size // vision.patch_size
        # The patch convolution's stride is its size, so it is a linear layer over cut-up pixels.
        self._patches = weights.linear(f"{_TOWER}.embeddings.patch_embedding")
        self._positions = weights[f"{_TOWER}.embeddings.position_embedding.weight"]
        self._layers = [
            VisionLayer(weights, f"{_TOWER}.encoder.layers.{i}", vision) for i in range(self.stages)
        ]
        self._norm = weights.layer_norm(f"{_TOWER}.post_layernorm", vision.layer_norm_eps)
        self._project = weights.linear("model.connector.modality_projection.proj")

    def run(self, stage: int, value: Tensor) -> Tensor:
        hidden = self._embed(value) if stage == 0 else value
        self._layers[stage].update(hidden)
        return self._rows(hidden) if stage == self.stages - 1 else hidden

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
