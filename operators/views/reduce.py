"""Sums, means, maxima and pools, from DLA's small windows."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, TypeAlias

import numpy as np

from operators.base import Tensor, require
from operators.ir.decline import require_same_batch
from operators.ir.integers import ceil_div, largest_divisor
from operators.ir.window import Window, along, attributes
from operators.views.convolve import convolve
from operators.views.elementwise import combine
from operators.views.frame import frame_for
from operators.views.kernel import Kernel
from operators.views.layers import Layers
from operators.views.layout import C, H, N, W
from operators.views.linear import linear
from operators.views.moves import reshape, settle, short_enough, store, take, transpose, whole
from operators.views.value import Pieces, Value, View

Kind: TypeAlias = Literal["sum", "mean", "max"]


def reduce(layers: Layers, x: Value, axes: Sequence[int], kind: Kind) -> Value:
    """The reduced axes stay, with size 1."""
    axes = [axis for axis in axes if x.shape[axis] > 1]
    if not axes:
        return x
    x = short_enough(layers, x)
    if isinstance(x, Pieces) and x.axis in axes:
        terms = [reduce(layers, part, axes, kind) for part in x.parts]
        if kind == "mean":
            shares = (np.array(len(span) / x.shape[x.axis]) for span in x.spans)
            terms = [combine(layers, "Mul", term, share) for term, share in zip(terms, shares, strict=True)]
        return functools.reduce(lambda a, b: combine(layers, "Max" if kind == "max" else "Add", a, b), terms)
    if isinstance(x, Pieces):
        return Pieces(x.axis, tuple(reduce(layers, part, axes, kind) for part in x.parts))
    repeats = any(None in x.layout.homes(axis) for axis in axes)
    return _of_view(layers, settle(layers, x) if repeats or not x.on_dla else x, axes, kind)


def _of_view(layers: Layers, x: View, axes: Sequence[int], kind: Kind) -> Value:
    """Gathers the reduced factors of each stored axis into an axis of their own, and reduces those."""
    factors = [(factor, axis in axes) for axis, own in enumerate(x.layout.axes) for factor in own]
    require_same_batch(not any(reduced and factor.home == N for factor, reduced in factors))
    kept = [k for k, (_, reduced) in enumerate(factors) if not reduced]
    groups = [[k for k, (f, reduced) in enumerate(factors) if reduced and f.home == home] for home in (C, H, W)]
    sizes = [factor.size for factor, _ in factors]
    y = transpose(reshape(layers, x, sizes), [*kept, *(k for group in groups for k in group)])
    y = reshape(layers, y, [*(sizes[k] for k in kept), *(math.prod(sizes[k] for k in group) for group in groups)])
    channel, row, column = range(len(kept), len(kept) + 3)
    if groups[1] or groups[2]:
        view = whole(layers, y)
        frame = frame_for(layers, view, {row: H, column: W})
        tensor, channels = store(layers, view, frame)
        tensor = _blocks(layers, tensor, view.shape[row], view.shape[column], kind)
        y = frame.with_axis(row, 1).with_axis(column, 1).view(tensor, channels)
    count = y.shape[channel]
    if kind == "max":
        y = _halving(layers, y, channel)
    elif count > 1:
        y = linear(layers, y, channel, np.full((count, 1), 1 / count if kind == "mean" else 1))
    return reshape(layers, y, [1 if axis in axes else size for axis, size in enumerate(x.shape)])


def _halving(layers: Layers, x: Value, axis: int) -> Value:
    """A maximum does not mind the halves overlapping."""
    while (length := x.shape[axis]) > 1:
        first, second = (take(layers, x, axis, span) for span in (range((length + 1) // 2), range(length // 2, length)))
        x = combine(layers, "Max", first, second)
    return x


def _blocks(layers: Layers, x: Tensor, rows: int, columns: int, kind: Kind) -> Tensor:
    """Reduces blocks of this size, side by side. Means are taken of means, so that no partial sum grows."""
    if kind == "max":
        return max_pool(layers, x, (Window(rows, rows), Window(columns, columns)))
    limit, left = layers.limits.pool_window, [rows, columns]
    while kind == "mean" and max(sizes := [largest_divisor(size, limit) for size in left]) > 1:
        x = layers.add("AveragePool", x, count_include_pad=1, **attributes(*(Window(size, size) for size in sizes)))
        left = [size // done for size, done in zip(left, sizes, strict=True)]
    for axis, size in ((W, left[1]), (H, left[0])):
        while size > 1:
            taps = size if size <= layers.limits.conv_kernel else largest_divisor(size, layers.limits.conv_stride)
            if taps == 1:  # zeros fill up the last block of a whole axis; blocks side by side need one long kernel
                taps = layers.limits.conv_stride if size == x.dims[axis] else size
            rest = ceil_div(size, taps)
            window = Window(taps, taps, after=-size % taps)
            weights = np.full(taps, rest / size if kind == "mean" else 1)
            x, size = convolve(layers, x, Kernel.depthwise(x.dims[C], weights, along(axis, window))), rest
    return x


def max_pool(layers: Layers, x: Tensor, windows: tuple[Window, Window]) -> Tensor:
    """A cascade of small windows, each with its own share of the padding: zeros are not neutral here."""
    while any((window.kernel, window.stride) != (1, 1) for window in windows):
        (rows, more_rows), (columns, more_columns) = (
            _first_of_cascade(layers, window, length) for window, length in zip(windows, x.dims[H:], strict=True)
        )
        x, windows = layers.add("MaxPool", x, **attributes(rows, columns)), (more_rows, more_columns)
    return x


def _first_of_cascade(layers: Layers, window: Window, length: int) -> tuple[Window, Window]:
    """A window that DLA takes, and the one that is left to do."""
    most, kernel, stride = layers.limits.pool_window, window.kernel, window.stride
    if kernel <= most and stride <= layers.limits.pool_stride:
        return window, Window()
    if window.outputs(length) == 1 and kernel - window.before >= length:  # the maximum of all
        first = Window(min(most, length), min(most, length), after=-length % min(most, length))
        return first, Window(first.outputs(length))
    if (step := largest_divisor(math.gcd(kernel, stride, window.before, window.after), most)) > 1:
        return Window(step, step), Window(
            kernel // step, stride // step, 1, window.before // step, window.after // step
        )
    taps = min(kernel, most)
    first = Window(taps, 1, 1, min(window.before, taps - 1), min(window.after, taps - 1))
    rest = Window(kernel - taps + 1, stride, 1, window.before - first.before, window.after - first.after)
    if kernel > 1:
        return first, rest
    step = largest_divisor(stride, layers.limits.pool_stride)
    require(step > 1, f"stride {stride} is above {layers.limits.pool_stride}, and has no smaller factor")
    return Window(stride=step), replace(rest, stride=stride // step)
