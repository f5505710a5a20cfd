"""GGUF's types of quantised weights, which come in blocks that hold their own scales."""

from typing import NamedTuple

import gguf
import mlx.core as mx
import numpy as np

from .reference import Matrix


class BlockType(NamedTuple):
    bits: int  # of a weight's code
    packed_bits: float  # that a weight takes on the CPU kernels, with its share of the scales


FLOATS = {"F16": mx.float16, "BF16": mx.bfloat16, "F32": mx.float32}
BLOCKS = {
    "Q2_K": BlockType(2, 3.125),
    "Q3_K": BlockType(3, 4.125),
    "Q4_K": BlockType(4, 4.625),
    "Q5_K": BlockType(5, 5.625),
    "Q6_K": BlockType(6, 7.125),
    "Q4_0": BlockType(4, 5),
    "Q4_1": BlockType(4, 5),
    "Q5_0": BlockType(5, 6),
    "Q5_1": BlockType(5, 6),
    "Q8_0": BlockType(8, 9),
    "IQ4_NL": BlockType(4, 9),
    "IQ4_XS": BlockType(4, 8.625),
    "MXFP4": BlockType(4, 4.25),
}


def block_matrix(blocks: mx.array, kind: int, inputs: int, dtype: mx.Dtype) -> Matrix:
    """Make a matrix from a row of bytes for each output. `kind` is the number of their type."""
    values = gguf.dequantize(np.asarray(blocks), gguf.GGMLQuantizationType(kind))
    mx.eval(weight := mx.array(values).astype(dtype))
    return Matrix(weight)


def number_of(kind: str) -> int:
    return int(gguf.GGMLQuantizationType[kind])
