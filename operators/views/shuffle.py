"""Reorders a stored tensor with Reshapes and Transposes: of rank 4 on DLA, of any rank at its boundary."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import TypeAlias

from operators.base import Decline, Shape, Tensor, require
from operators.base.builder import integers
from operators.ir.decline import require_same_batch
from operators.views.layers import Layers
from operators.views.layout import Digit, N

_HIGHEST_RANK = 8  # of any tensor in TensorRT
_LAYERS_PER_BREAK = 2.5  # more than a step costs, so that the search follows any step that mends a break
_LONGEST_SEARCH = 300  # orders tried; a dozen axes are sorted in a small part of that

Order: TypeAlias = tuple[int, ...]
Step: TypeAlias = tuple[Shape, Order]  # reshape C, H and W to these sizes, then permute them


def shuffle(layers: Layers, x: Tensor, axes: list[list[Digit]]) -> Tensor:
    """On DLA, the rank-4 tensor whose axes are these digits of `x`."""
    batch = x.dims[N]
    require_same_batch(_merged(axes[N]) == ([Digit(batch, x.size // batch)] if batch > 1 else []))
    require(layers.limits.shuffle, "its data would have to change axes, and this DLA has no Shuffle")
    digits = [digit for axis in axes[1:] for digit in axis]
    sizes = tuple(digit.size for digit in digits)
    shape = _shape(axes)
    for dims, perm in _route(sizes, _stored_order(digits), x.dims[1:], shape[1:], layers.limits.axis):
        x = layers.transpose(layers.reshape(x, (batch, *dims)), (N, *(axis + 1 for axis in perm)))
    return layers.reshape(x, shape)


@lru_cache(maxsize=256)
def _route(sizes: Shape, start: Order, dims: Shape, wanted: Shape, limit: int) -> tuple[Step, ...]:
    """Few layers that sort the digits, with no axis above the limit on the way: a best-first search."""
    queue: list[tuple[float, int, Order, Shape, tuple[Step, ...]]] = [(0, 0, start, dims, ())]
    best = {(start, dims): 0}
    for _ in range(_LONGEST_SEARCH):
        if not queue:
            break
        _, cost, order, dims, steps = heapq.heappop(queue)
        if not _breaks(order):
            return steps
        for groups, cut in _cuts(sizes, order, limit):
            for perm in itertools.permutations(range(3)):
                after, shape = tuple(digit for k in perm for digit in groups[k]), tuple(cut[k] for k in perm)
                total = cost + 1 + (cut != dims)
                if after != order and total < best.get((after, shape), math.inf):
                    best[after, shape] = total
                    ahead = _LAYERS_PER_BREAK * _breaks(after) or shape != wanted
                    heapq.heappush(queue, (total + ahead, total, after, shape, (*steps, (cut, perm))))
    raise Decline(f"reordering it needs an axis above {limit}")


def _breaks(order: Order) -> int:
    """How far an order is from sorted: the places where a digit is not followed by its successor."""
    return sum(second != first + 1 for first, second in itertools.pairwise((-1, *order, len(order))))


def _cuts(sizes: Shape, order: Order, limit: int) -> Iterator[tuple[tuple[Order, ...], Shape]]:
    for first, second in itertools.combinations_with_replacement(range(len(order) + 1), 2):
        groups = order[:first], order[first:second], order[second:]
        dims = tuple(math.prod(sizes[digit] for digit in group) for group in groups)
        if max(dims) <= limit:
            yield groups, dims


def shuffle_freely(layers: Layers, x: Tensor, axes: list[list[Digit]], batch: int | None = None) -> Tensor:
    """At the boundary, the tensor of any rank whose axes are these digits of `x`, in at most three layers.

    `batch` is that of the loadable on either side.
    """
    shape, axes = _shape(axes), [_merged(axis) for axis in axes]
    digits = _merged([digit for axis in axes for digit in axis])
    if len(digits) > 1:
        own = [Digit(size, math.prod(x.dims[k + 1 :])) for k, size in enumerate(x.dims)]
        if all(len(axis) <= 1 for axis in axes):  # the Transpose can end in the wanted shape
            digits = [axis[0] if axis else Digit(1, 0) for axis in axes]
        elif all(digit in own for axis in axes for digit in axis):  # or start from the stored one
            digits = [digit for axis in axes for digit in axis] + [Digit(1, 0)] * x.dims.count(1)
        if len(digits) == 4 and batch not in (None, digits[N].size) and _stored_order(digits, like=x.dims)[N] == N:
            digits = [Digit(1, 0), *digits]  # or DLA would take the Transpose, as a loadable of another batch size
        require(len(digits) <= _HIGHEST_RANK, f"reordering it needs rank {len(digits)}, above {_HIGHEST_RANK}")
        order = _stored_order(digits, like=x.dims)
        x = _reshape_freely(layers, x, tuple(digits[k].size for k in order))
        x = layers.boundary("Transpose", x, perm=[order.index(k) for k in range(len(order))])
    return _reshape_freely(layers, x, shape)


def _reshape_freely(layers: Layers, x: Tensor, shape: Shape) -> Tensor:
    return x if x.dims == shape else layers.boundary("Reshape", x, integers(shape))


def _stored_order(digits: Sequence[Digit], like: Shape = ()) -> Order:
    """The digits' positions from the outermost stored to the innermost. Those of size 1 go where `like` has them."""
    order = sorted((k for k, digit in enumerate(digits) if digit.size > 1), key=lambda k: -digits[k].stride)
    units = [k for k, digit in enumerate(digits) if digit.size == 1]
    places = [k for k, size in enumerate(like) if size == 1] if len(like) == len(digits) else []
    for place, unit in zip(places if len(places) == len(units) else units, units, strict=True):
        order.insert(place, unit)
    return tuple(order)


def _merged(digits: Sequence[Digit]) -> list[Digit]:
    merged: list[Digit] = []
    for size, stride in digits:
        outer = merged.pop().size if merged and merged[-1].stride == size * stride else 1
        merged.append(Digit(outer * size, stride))
    return merged


def _shape(axes: list[list[Digit]]) -> Shape:
    return tuple(math.prod(digit.size for digit in axis) for axis in axes)
