"""Norms, rotary positions, gates and one row's products through the Triton kernels, each in one launch."""

from dataclasses import dataclass

from torch import Tensor

from foveal_engine.kernels.cuda.tiles import side, tiles_for

ACTIVATIONS = ("silu", "gelu_pytorch_tanh")

_CELLS = 1024  # of a tile, unless one row has more


def normalize(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    """Takes `[tokens, width]` or `[tokens, heads, width]`. With a bias it is a layer norm."""
    from foveal_engine.kernels.cuda.programs import rows as programs

    width, heads = x.shape[-1], x.shape[1] if x.ndim == 3 else 1
    if x.stride(-1) != 1 or (heads > 1 and x.stride(1) != width):
        x = x.contiguous()
    out, rows, columns = x.new_empty(x.shape), x.shape[0] * heads, side(width)
    tile_rows = max(_CELLS // columns, 1)
    programs.normalize[tiles_for(rows, tile_rows),](
        *(x, weight, bias, out, rows, x.stride(0), eps),
        HEADS=heads,
        WIDTH=width,
        ROWS=tile_rows,
        COLUMNS=columns,
        num_warps=4 if columns <= 2 * _CELLS else 8,
    )
    return out


@dataclass(frozen=True)
class Turn:
    """An RMS norm on a row's first heads, and then rotary positions on its first `heads`."""

    heads: int
    size: int  # of a head; it is even
    in_pairs: bool
    gains: Tensor | None = None  # float32 `[normed heads, size]`
    eps: float = 0.0

    def __call__(self, x: Tensor, cos: Tensor, sin: Tensor) -> None:
        from foveal_engine.kernels.cuda.programs import rows as programs

        normed, columns = 0 if self.gains is None else self.gains.shape[0], side(self.size // 2)
        tile_rows = max(_CELLS // columns, 1)
        programs.turn[x.shape[0], tiles_for(max(normed, self.heads), tile_rows)](
            *(x, self.gains, cos, sin, x.stride(0), self.eps),
            NORMED_HEADS=normed,
            TURNED_HEADS=self.heads,
            SIZE=self.size,
            TURNED=cos.shape[-1],
            IN_PAIRS=self.in_pairs,
            ROWS=tile_rows,
            COLUMNS=columns,
        )


def gate(x: Tensor, activation: str) -> Tensor:
    from foveal_engine.kernels.cuda.programs import rows as programs

    rows, width = x.shape[0], x.shape[1] // 2
    out = x.new_empty((rows, width))
    programs.gate[rows, tiles_for(width, _CELLS)](
        x.contiguous(), out, WIDTH=width, ACTIVATION=activation, COLUMNS=_CELLS
    )
    return out


def multiply_one(x: Tensor, weight: Tensor, addend: Tensor | None, out: Tensor) -> Tensor:
    """Write a single row's linear map, plus the addend, to `out`. It reads the weight faster than cuBLAS."""
    from foveal_engine.kernels.cuda.programs import rows as programs

    outputs, inputs = weight.shape
    programs.multiply_one[outputs,](
        x.contiguous(), weight, addend, out, INPUTS=inputs, DEPTH=min(side(inputs), _CELLS), num_warps=2
    )
    return out
