"""What every decoder on the tuned path does around its layers: embed tokens, and give logits."""

from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from foveal_engine.kernels.attention import AttentionBackend
from foveal_engine.kernels.kv_cache import KVShape, KVSpec
from foveal_engine.kernels.specs import OperatorSpec
from foveal_engine.layers import Attention, Convolve, DeltaRule, Experts, Linear, Norm
from foveal_engine.layers.base import Branch, ForwardContext, Layer, Operator
from foveal_engine.layers.joins import Side
from foveal_engine.layers.linear import Product
from foveal_engine.layers.table import Table
from foveal_engine.models.base import NO_EXTRAS, Extras, ModelConfig, heads_of
from foveal_engine.models.weights import Weights

LayerOf = Callable[[Weights, int], Sequence[Branch]]
NormOf = Callable[[Weights, str], Norm]


class TunedDecoder:
    """`layer` gives the branches of the layer with some index, from that layer's tensors.

    `norm` gives the last norm. The layers' operators say what the cache must keep.
    """

    def __init__(
        self,
        weights: Weights,
        config: ModelConfig,
        layer: LayerOf,
        norm: NormOf,
        embedding_scale: float = 1,
    ) -> None:
        text, body = config.get_text_config(), weights.holding("embed_tokens.weight")
        self._dtype, self._embedding_scale = weights.builder.dtype, embedding_scale
        self._table, self._head = _tables(weights, body, config)
        self._norm = norm(body, "norm")
        self._build(text, [body.under(f"layers.{index}") for index in range(text.num_hidden_layers)], layer)

    def _build(self, text: ModelConfig, layers: Sequence[Weights], layer: LayerOf) -> None:
        self._layers: list[Layer] = []
        # The last layer that writes to the cache is built in two parts. After its mixer, only the rows that
        # give logits need to go on.
        self._last_caching = len(layers) - getattr(text, "num_kv_shared_layers", 0) - 1
        self.flops_per_token = 0.0
        self.operator_specs: set[OperatorSpec] = set()  # at which a device's kernels are checked
        specs: list[KVSpec] = []
        states: list[int] = []
        for index, tensors in enumerate(layers):
            branches, scale = layer(tensors, index), self._layer_scale(tensors)
            if index == self._last_caching:
                self._last_mixer = tensors.layer(text.hidden_size, branches[:1], is_counted=False)
            rest = branches[1:] if index == self._last_caching else branches
            self._layers.append(tensors.layer(text.hidden_size, rest, scale))
            for operator in _operators(branches):
                self.flops_per_token += _flops(operator)
                if isinstance(operator, Convolve | DeltaRule | Experts):
                    self.operator_specs.add(operator.spec)
                if isinstance(operator, Attention) and not operator.shared:
                    specs.append(
                        KVSpec(operator.heads.kv, operator.heads.size, operator.window, operator.causal)
                    )
                elif isinstance(operator, Convolve | DeltaRule):
                    states.append(operator.state.size)
        self.kv_shape = KVShape(tuple(specs), tuple(states))

    def embed(self, tokens: Tensor) -> Tensor:
        hidden = self._table(tokens, self._dtype)
        return hidden if self._embedding_scale == 1 else hidden.mul_(self._embedding_scale)

    def forward(self, hidden: Tensor, attention: AttentionBackend, extras: Extras = NO_EXTRAS) -> Tensor:
        positions = attention.positions if extras.axes is None else extras.axes
        context = ForwardContext(attention, positions, media=extras.media, adapters=extras.adapters)
        inputs, deep = self._layer_inputs(hidden, extras.tokens, context), extras.deep
        for index, layer in enumerate(self._layers):
            if index == self._last_caching:
                self._last_mixer(hidden, context)
                if wanted := extras.wanted:
                    if not len(rows := wanted.rows):
                        return hidden[:0]
                    hidden, deep = hidden[rows], [part[rows] for part in deep]
                    inputs = None if inputs is None else inputs.index_select(1, rows)
                    media = None if extras.media is None else extras.media[rows]
                    context = ForwardContext(wanted.attention(), positions[..., rows], media=media)
                    context.adapters = extras.adapters and extras.adapters.of_rows(rows.tolist())
            if inputs is not None:
                context.layer_input = inputs[index]
            layer(hidden, context)
            if index < len(deep):
                hidden += deep[index]
        return hidden

    def normalized(self, hidden: Tensor) -> Tensor:
        return self._norm(hidden)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(self._norm(hidden))

    def _layer_inputs(self, hidden: Tensor, tokens: Tensor | None, context: ForwardContext) -> Tensor | None:
        """What each layer takes besides the hidden state, as `[layers, rows, width]`."""
        return None

    def _layer_scale(self, tensors: Weights) -> float:
        """The factor of the hidden state after a layer."""
        return 1


def turned_size(text: ModelConfig) -> int:
    """How many values of a head its rotary positions turn."""
    return int(heads_of(text).size * text.rope_parameters.get("partial_rotary_factor", 1))


def _operators(branches: Sequence[Branch]) -> Iterator[Operator]:
    for branch in branches:
        for operator in branch:
            yield from _operators([operator.branch]) if isinstance(operator, Side) else [operator]


def _flops(operator: Operator) -> float:
    if isinstance(operator, Experts):
        routed = (_flops(operator.up) + _flops(operator.down)) * operator.top / len(operator.scales)
        return routed + sum(map(_flops, operator.shared or ()))
    return 2 * operator.weight.shape.numel() if isinstance(operator, Linear) else 0


def _tables(weights: Weights, body: Weights, config: ModelConfig) -> tuple[Table, Product]:
    """The embedding table and the output head."""
    table, outer = body.table("embed_tokens"), weights.holding("lm_head.weight")
    tied = any(getattr(part, "tie_word_embeddings", False) for part in (config, config.get_text_config()))
    if tied and "lm_head.weight" not in outer:
        return table, weights.builder.product(Linear(table.weight))
    return table, weights.builder.head(outer.linear("lm_head"))
