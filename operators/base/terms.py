"""Small pieces of arithmetic that many decompositions share."""

from collections.abc import Callable, Sequence

import numpy as np

from operators.base import Array, Builder, Node, Tensor, require
from operators.ir import bounds
from operators.ir.fp16 import FP16_MAX, FP16_NORMAL
from operators.ir.graph import FLOATS

SPELLED_OUT = "spelled-out"  # the domain of a node that stands for several recognised ones; never written to a model
_LARGEST_PLAIN_SHIFT = 256  # a mean of 8-bit pixels
_LARGEST_CANCELLED_TERM = 16  # FP16 rounds it by under 1% of a result near 1
MIXED = "absolute up to 1, then relative"  # a measure of error


def real(x: Tensor) -> Tensor:
    require(x.dtype in FLOATS, f"it computes in {x.numpy_dtype}, which FP16 would round")
    return x


def finite(x: Tensor) -> Tensor:
    """For a form that multiplies by zero."""
    require(bounds.of(x).finite, "an operand may be infinite in FP16, and 0 * inf is NaN")
    return x


def wide(x: Tensor) -> Array:
    """A constant's values, for arithmetic that must not round or overflow in the model's own type."""
    return x.array.astype(np.float64)


def scale_and_shift(norm: Node) -> tuple[Array, Array]:
    """What a BatchNormalization with constant parameters multiplies each channel by, and then adds."""
    scale, shift, mean, variance = map(wide, norm.inputs[1:])
    scale = scale / np.sqrt(variance + norm["epsilon"])
    return scale, shift - mean * scale


def cancels(shift: Array, scaled_shift: Array) -> bool:
    """Whether FP16 could lose the signal if a shift were made after a scale, and not before it.

    (x - 8192) / 30 is exact in its first step. As x * a + b, both terms are near 273 and are rounded at that size.
    """
    return bool(np.abs(shift).max() > _LARGEST_PLAIN_SHIFT or np.abs(scaled_shift).max() > _LARGEST_CANCELLED_TERM)


def scaled(x: Tensor, factor: Array | float) -> Tensor:
    """x * factor, in two steps where FP16 does not hold the factor in full."""
    size = np.abs(factor)
    if np.max(size, initial=0) > FP16_MAX or 0 < np.max(size, initial=0) < FP16_NORMAL:
        half = 2.0 ** np.round(np.log2(np.max(size)) / 2)
        require(FP16_NORMAL <= half <= FP16_MAX / 2, f"a factor of {np.max(size):.3g} is beyond FP16's range")
        x, factor = x * half, factor / half
    return x if np.ndim(factor) == 0 and factor == 1 else x * factor


def affine(x: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
    """x * scale + shift, without the steps that change nothing. Neither operand may widen x."""
    if scale is not None and not is_filled_with(scale, 1):
        x = x * scale
    return x if shift is None or is_filled_with(shift, 0) else x + shift


def is_filled_with(x: Tensor, value: float) -> bool:
    return x.is_constant and bool(np.all(x.array == value))


def pairwise(combine: Callable[[Tensor, Tensor], Tensor], operands: Sequence[Tensor]) -> Tensor:
    """Combine as a balanced tree, which rounds less than a chain."""
    while len(operands) > 1:
        pairs = [combine(a, c) for a, c in zip(operands[::2], operands[1::2], strict=False)]
        operands = [*pairs, *operands[2 * len(pairs) :]]
    return operands[0]


def reduced_axes(node: Node) -> list[int]:
    """The axes of a Reduce operator, counted from the front."""
    rank, axes = node.inputs[0].rank, np.reshape(node.get("axes", []), -1)
    if axes.size or node.get("noop_with_empty_axes"):
        return sorted({int(axis) % rank for axis in axes})
    return list(range(rank))


def along(b: Builder, x: Tensor, axis: int, matrix: Array | Tensor) -> Tensor:
    """A linear map of one axis, from the rows of `matrix` to its columns."""
    return b.move_axis(b.move_axis(x, axis, -1) @ matrix, -1, axis)
