"""Lengths and index ranges that are constants where a shape is static, and computed where it is open."""

from collections.abc import Sequence

import numpy as np

from operators.base import Builder, Tensor
from operators.base.builder import integers


def extent(b: Builder, x: Tensor, axis: int) -> Tensor:
    """The length of one axis, as a vector of one element."""
    if x.shape is not None and isinstance(x.shape[axis], int):
        return b.constant([x.shape[axis]])
    return b.take(b.op("Shape", x), [axis % x.rank], 0)


def extents(b: Builder, x: Tensor) -> list[Tensor]:
    return [extent(b, x, axis) for axis in range(x.rank)]


def product(b: Builder, lengths: Sequence[Tensor]) -> Tensor:
    total = lengths[0] if lengths else b.constant([1])
    for length in lengths[1:]:
        total = total * length
    return total


def vector(b: Builder, lengths: Sequence[Tensor | int]) -> Tensor:
    parts = [length if isinstance(length, Tensor) else b.constant([length]) for length in lengths]
    return b.concat(parts, 0) if parts else b.constant(integers([]))


def shaped(b: Builder, x: Tensor, lengths: Sequence[Tensor | int]) -> Tensor:
    """A Reshape whose result keeps the static lengths that inference would lose among the open ones."""
    y = b.op("Reshape", x, vector(b, lengths))
    if not y.is_static:
        given = [n if not isinstance(n, Tensor) else int(n.array[0]) if n.is_constant else 0 for n in lengths]
        y.shape = tuple(n if n > 0 else old for n, old in zip(given, y.shape or [None] * len(given), strict=True))
    return y


def filled(b: Builder, value: float, lengths: Sequence[Tensor | int], like: Tensor) -> Tensor:
    return b.op("Expand", b.constant(value, like), vector(b, lengths))


def count_to(b: Builder, length: Tensor, trailing: int = 0) -> Tensor:
    """0, 1, ... up to a length, followed by `trailing` axes of length 1."""
    numbers = (
        b.constant(np.arange(length.array[0])) if length.is_constant else b.op("Range", 0, b.squeeze(length, 0), 1)
    )
    return b.unsqueeze(numbers, *range(1, trailing + 1))
