"""Weights in GGUF's tensor types."""

import gguf
import numpy as np

Type = gguf.GGMLQuantizationType
ROUNDED = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"]  # the library can write these
K_QUANTS = ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]
LEVELS = ["IQ4_NL", "IQ4_XS"]
RARE = ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "TQ1_0", "TQ2_0", "MXFP4"]
# Where a block has its float16 factors, if not only at its start.
_FACTORS = {"Q2_K": [80, 82], "Q3_K": [108], "Q6_K": [208], "TQ1_0": [52], "TQ2_0": [64], "MXFP4": []}
_FACTORS |= {"Q4_1": [0, 2], "Q5_1": [0, 2], "Q4_K": [0, 2], "Q5_K": [0, 2], "IQ1_M": []}
_MEAN_CODES = {"Q2_K": 1.5, "Q4_K": 7.5, "Q5_K": 15.5, "Q4_1": -7.5, "Q5_1": -15.5}


def random_blocks(kind, outputs, inputs, deviation=1.0, seed=0):
    """Bytes in which every bit varies, and whose values are centred and have about this deviation."""
    generator, (count, size) = np.random.default_rng(seed), gguf.GGML_QUANT_SIZES[Type[kind]]
    blocks = generator.integers(0, 256, (outputs * inputs // count, size), dtype=np.uint8)
    if kind == "MXFP4":
        blocks[:, 0] = blocks[:, 0] % 4 + 120
    if kind == "IQ1_M":  # its factor's top four bits
        blocks[:, -1] = blocks[:, -1] & 15 | 0x20
    factors = generator.uniform(0.5, 1.5, (len(blocks), 1))

    def fill(scale):
        for at, times in zip(_FACTORS.get(kind, [0]), (1, _MEAN_CODES.get(kind)), strict=False):
            blocks[:, at : at + 2] = (factors * scale * times).astype(np.float16).view(np.uint8)
        return gguf.dequantize(blocks, Type[kind])

    fill(deviation / fill(1).std())
    return blocks.reshape(outputs, -1)


def quantised(kind, values, seed=0):
    """Bytes in this type: the values rounded, or random ones of their size where the library cannot round."""
    if kind in (*ROUNDED, "F32", "F16", "BF16"):
        return gguf.quantize(values, Type[kind])
    blocks = random_blocks(kind, values.size // values.shape[-1], values.shape[-1], values.std(), seed)
    return blocks.reshape(*values.shape[:-1], -1)
