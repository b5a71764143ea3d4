"""InternVL's tower: a class row, a learned scale after each branch, a pixel shuffle and an MLP."""

from foveal_engine.layers import HeadNorm, Heads, Scale
from foveal_engine.layers.activation import ACTIVATIONS
from foveal_engine.layers.base import Branch
from foveal_engine.models.base import ModelConfig
from foveal_engine.models.encoders.encoder import TunedEncoder
from foveal_engine.models.encoders.parts import (
    Concatenate,
    EncoderLayer,
    attention,
    equal_heads,
    find_projector,
)
from foveal_engine.models.encoders.patches import Patching
from foveal_engine.models.encoders.positions import LearnedPositions
from foveal_engine.models.feed_forward import mlp
from foveal_engine.models.weights import Weights

_PATCHES = "embeddings.patch_embeddings.projection"
_QK_EPS, _PROJECTOR_EPS = 1e-6, 1e-5


def fits(config: ModelConfig) -> bool:
    vision = config.vision_config
    return bool(
        {vision.hidden_act, config.projector_hidden_act} <= ACTIVATIONS.keys()
        and (config.vision_feature_layer, config.vision_feature_select_strategy) == (-1, "default")
        and vision.use_absolute_position_embeddings
        and len({*vision.image_size}) == len({*vision.patch_size}) == 1
    )


def load(weights: Weights, config: ModelConfig) -> TunedEncoder:
    vision, tower = config.vision_config, weights.holding(f"{_PATCHES}.weight")
    projector = find_projector(weights)
    patch, merge = vision.patch_size[0], round(1 / config.downsample_ratio)
    (table,) = tower["embeddings.position_embeddings"]
    return TunedEncoder(
        weights,
        config,
        Patching(patch, merge),
        embedding=[tower.linear(_PATCHES)],
        positions=LearnedPositions(table[1:], vision.image_size[0] // patch),
        class_row=tower.floats("embeddings.cls_token").flatten() + table[0],
        layers=[_layer(tower.under(f"encoder.layer.{i}"), vision) for i in range(vision.num_hidden_layers)],
        merger=[
            *([] if vision.use_mean_pooling else [tower.layer_norm("layernorm", vision.layer_norm_eps)]),
            Concatenate(merge**2),
            projector.layer_norm("layer_norm", _PROJECTOR_EPS),
            *mlp(projector, "linear_1", config.projector_hidden_act, "linear_2"),
        ],
    )


def _layer(tensors: Weights, vision: ModelConfig) -> EncoderLayer:
    width = vision.hidden_size
    norm = tensors.rms_norm if vision.norm_type == "rms_norm" else tensors.layer_norm
    qk_norm: Branch = []
    if vision.use_qk_norm:  # over all heads together
        query, key = (tensors.rms_norm(f"attention.{part}_norm", _QK_EPS) for part in "qk")
        qk_norm = [HeadNorm(Heads(1, 1, width), query, key)]
    mix: Branch = [
        norm("layernorm_before", vision.layer_norm_eps),
        tensors.linear("attention.q_proj", "attention.k_proj", "attention.v_proj"),
        *qk_norm,
        attention(equal_heads(width, vision.num_attention_heads)),
        tensors.linear("attention.projection_layer"),
        Scale(tensors["lambda_1"], "lambda_1"),
    ]
    feed_forward: Branch = [
        norm("layernorm_after", vision.layer_norm_eps),
        *mlp(tensors, "mlp.fc1", vision.hidden_act, "mlp.fc2"),
        Scale(tensors["lambda_2"], "lambda_2"),
    ]
    return EncoderLayer(tensors, width, [mix, feed_forward])
