"""The layers and the embedding that SigLIP and CLIP share, for the towers that are built on them."""

from foveal_engine.layers import Rotate
from foveal_engine.layers.activation import ACTIVATIONS
from foveal_engine.layers.base import Branch
from foveal_engine.layers.rotary import PatchRotary
from foveal_engine.models.base import ModelConfig
from foveal_engine.models.encoders.parts import EncoderLayer, attention, equal_heads, mlp
from foveal_engine.models.encoders.positions import LearnedPositions
from foveal_engine.models.weights import Weights

PATCHES = "embeddings.patch_embedding"  # a convolution whose stride is its size, and so a linear map
POSITIONS = "embeddings.position_embedding.weight"


def fits(config: ModelConfig) -> bool:
    return config.vision_config.hidden_act in ACTIVATIONS


def find(weights: Weights) -> Weights:
    return weights.holding(f"{PATCHES}.weight")


def positions(tower: Weights, vision: ModelConfig) -> LearnedPositions:
    return LearnedPositions(tower[POSITIONS], vision.image_size // vision.patch_size)


def layers(
    tower: Weights, vision: ModelConfig, count: int | None = None, rotates: bool = False
) -> list[EncoderLayer]:
    """The first `count` layers, or all. They have rotary positions if the tower `rotates`."""
    heads, eps = equal_heads(vision.hidden_size, vision.num_attention_heads), vision.layer_norm_eps
    rotate = [Rotate(heads, PatchRotary(vision, heads.size, tower.placement.device))] if rotates else []

    def layer(tensors: Weights) -> EncoderLayer:
        mix: Branch = [
            tensors.layer_norm("layer_norm1", eps),
            tensors.linear("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            *rotate,
            attention(heads),
            tensors.linear("self_attn.out_proj"),
        ]
        feed_forward = [
            tensors.layer_norm("layer_norm2", eps),
            *mlp(tensors, "mlp.fc1", vision.hidden_act, "mlp.fc2"),
        ]
        return EncoderLayer(tensors, vision.hidden_size, [mix, feed_forward])

    return [
        layer(tower.under(f"encoder.layers.{index}")) for index in range(vision.num_hidden_layers)[:count]
    ]
