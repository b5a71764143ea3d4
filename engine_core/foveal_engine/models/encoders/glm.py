"""GLM's towers. GLM-4.1V's has learned positions, and GLM-OCR's has a norm for each head instead."""

from foveal_engine.layers import Activation, HeadNorm, Linear, Rotate
from foveal_engine.layers.activation import ACTIVATIONS
from foveal_engine.layers.base import Branch, Operator
from foveal_engine.layers.rotary import PatchRotary
from foveal_engine.layers.weight import FloatWeight
from foveal_engine.models.base import ModelConfig
from foveal_engine.models.encoders.encoder import TunedEncoder
from foveal_engine.models.encoders.parts import Concatenate, EncoderLayer, attention, equal_heads
from foveal_engine.models.encoders.patches import Patching
from foveal_engine.models.encoders.positions import LearnedPositions
from foveal_engine.models.feed_forward import gated_mlp
from foveal_engine.models.weights import Weights

_PATCHES = "patch_embed.proj"
_MERGER_EPS = 1e-5


def fits(config: ModelConfig) -> bool:
    return config.vision_config.hidden_act in ACTIVATIONS


def load(weights: Weights, config: ModelConfig, is_ocr: bool = False) -> TunedEncoder:
    vision, tower = config.vision_config, weights.holding(f"{_PATCHES}.weight")
    heads, eps = equal_heads(vision.hidden_size, vision.num_heads), vision.rms_norm_eps
    rotate = Rotate(heads, PatchRotary(vision, heads.size, weights.placement.device))

    def layer(tensors: Weights) -> EncoderLayer:
        head_norms = [tensors.rms_norm(f"attn.{part}_norm", eps) for part in "qk" if is_ocr]
        mix: Branch = [
            tensors.rms_norm("norm1", eps),
            tensors.linear("attn.qkv"),
            *([HeadNorm(heads, *head_norms)] if head_norms else []),
            rotate,
            attention(heads),
            tensors.linear("attn.proj"),
        ]
        mlp = gated_mlp(tensors.under("mlp"), vision.hidden_act)
        return EncoderLayer(tensors, vision.hidden_size, [mix, [tensors.rms_norm("norm2", eps), *mlp]])

    embedding: list[Operator] = [tower.linear(_PATCHES)]
    positions = None
    if not is_ocr:
        embedding.append(tower.rms_norm("post_conv_layernorm", eps))
        side = vision.image_size // vision.patch_size
        positions = LearnedPositions(tower["embeddings.position_embedding.weight"], side, "bicubic")
    # A convolution over a cell is a linear map over its patches, once the channels come last.
    downsample = FloatWeight(tower.stored("downsample.weight").movedim(1, -1).flatten(1))
    return TunedEncoder(
        weights,
        config,
        Patching(vision.patch_size, vision.spatial_merge_size, vision.temporal_patch_size),
        embedding=embedding,
        positions=positions,
        layers=[layer(tower.under(f"blocks.{index}")) for index in range(vision.depth)],
        merger=[
            tower.rms_norm("post_layernorm", eps),
            Concatenate(vision.spatial_merge_size**2),
            Linear(downsample, tower["downsample.bias"], "downsample"),
            tower.linear("merger.proj"),
            tower.layer_norm("merger.post_projection_norm", _MERGER_EPS),
            Activation("gelu"),
            *gated_mlp(tower.under("merger"), vision.hidden_act),
        ],
    )
