"""The layers and the embedding that SigLIP and CLIP share, for the towers that are built on them."""

from foveal_engine.layers import Rotate
from foveal_engine.layers.activation import ACTIVATIONS
from foveal_engine.layers.base import Branch
from foveal_engine.layers.rotary import PatchRotary
from foveal_engine.models.base import ModelConfig
from foveal_engine.models.encoders.encoder import TunedEncoder
from foveal_engine.models.encoders.parts import EncoderLayer, attention, equal_heads
from foveal_engine.models.encoders.patches import Patching
from foveal_engine.models.encoders.positions import LearnedPositions
from foveal_engine.models.feed_forward import mlp
from foveal_engine.models.weights import Weights

PATCHES = "embeddings.patch_embedding"  # a convolution whose stride is its size, and so a linear map
POSITIONS = "embeddings.position_embedding.weight"

CLIP = "clip_vision_model"


def fits(config: ModelConfig) -> bool:
    return config.vision_config.hidden_act in ACTIVATIONS


def find(weights: Weights) -> Weights:
    return weights.holding(f"{PATCHES}.weight")


def positions(tower: Weights, vision: ModelConfig) -> LearnedPositions:
    return LearnedPositions(tower[POSITIONS], vision.image_size // vision.patch_size)


def branches(tensors: Weights, config: ModelConfig, mixer: Branch) -> list[Branch]:
    """One layer of a tower for pictures or for text."""
    first, second = (tensors.layer_norm(f"layer_norm{n}", config.layer_norm_eps) for n in (1, 2))
    projection = tensors.linear("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    return [
        [first, projection, *mixer, tensors.linear("self_attn.out_proj")],
        [second, *mlp(tensors, "mlp.fc1", config.hidden_act, "mlp.fc2")],
    ]


def layers(
    tower: Weights, vision: ModelConfig, count: int | None = None, rotates: bool = False
) -> list[EncoderLayer]:
    """The first `count` layers, or all. They have rotary positions if the tower `rotates`."""
    heads = equal_heads(vision.hidden_size, vision.num_attention_heads)
    rotate = [Rotate(heads, PatchRotary(vision, heads.size, tower.placement.device))] if rotates else []

    def layer(tensors: Weights) -> EncoderLayer:
        return EncoderLayer(
            tensors, vision.hidden_size, branches(tensors, vision, [*rotate, attention(heads)])
        )

    return [
        layer(tower.under(f"encoder.layers.{index}")) for index in range(vision.num_hidden_layers)[:count]
    ]


class SquareEncoder(TunedEncoder):
    """The first `count` layers, or all, over a square of one size. CLIP adds a class row and a norm."""

    def __init__(
        self, weights: Weights, config: ModelConfig, count: int | None = None, merger: Branch | None = None
    ) -> None:
        vision, tower = config.vision_config, find(weights)
        table, norm, class_row = tower[POSITIONS], None, None
        if vision.model_type == CLIP:
            norm = tower.layer_norm("pre_layrnorm", vision.layer_norm_eps)  # so spelt in the checkpoints
            class_row, table = norm(tower.floats("embeddings.class_embedding") + table[0]), table[1:]
        super().__init__(
            weights,
            config,
            Patching(vision.patch_size),
            embedding=[tower.linear(PATCHES)],
            positions=LearnedPositions(table, vision.image_size // vision.patch_size),
            norm=norm,
            class_row=class_row,
            layers=layers(tower, vision, count),
            merger=merger,
        )
