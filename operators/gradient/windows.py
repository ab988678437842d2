"""Convolutions and pools."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from operators.base import Builder, Case, Node, Tensor
from operators.gradient.rule import Backward, known_as, only_where, padded, spread
from operators.ir.window import Window, both_sides, windows_of
from operators.tensorrt.extents import extent, extents, filled, shaped, vector
from operators.tensorrt.windows import TO_THE_END


def _transposed(b: Builder, g: Tensor, w: Tensor, windows: Sequence[Window], group: int, like: Tensor) -> Tensor:
    """What a Conv with these windows read, from what it wrote."""
    if any(each.stride > 1 for each in windows):  # some releases refuse strides with dilations
        for axis, each in enumerate(windows, 2):
            w = padded(b, spread(b, w, axis, each.dilation), axis, 0, 1 - each.dilation)
        windows = [replace(each, kernel=each.extent, dilation=1) for each in windows]
    surplus, open_axes = [], []  # what the last window covers past the end
    for axis, each in enumerate(windows, 2):
        if isinstance(steps := (g.shape or ())[axis], int) and isinstance(length := (like.shape or ())[axis], int):
            surplus.append((steps - 1) * each.stride + each.extent - each.before - length)
        else:
            surplus.append(each.after - each.stride + 1)
            open_axes += [axis] * (each.stride > 1)
    cropped = [min(each.before, each.extent - 1) for each in windows]  # more could leave nothing
    pads = [*cropped, *(max(count, 0) for count in surplus)]
    y = b.op("ConvTranspose", g, w, group=group, pads=pads, **_geometry(windows))
    for axis, (each, done, count) in enumerate(zip(windows, cropped, surplus, strict=True), 2):
        y = padded(b, padded(b, y, axis, 0, max(-count, 0)), axis, done - each.before, 0)
    if open_axes:
        y = b.op("Slice", y, [0] * len(open_axes), vector(b, [extent(b, like, axis) for axis in open_axes]), open_axes)
    return known_as(y, like)


def _geometry(windows: Sequence[Window]) -> dict[str, Any]:
    kernel, strides, dilations = zip(*((each.kernel, each.stride, each.dilation) for each in windows), strict=True)
    return {"kernel_shape": list(kernel), "strides": list(strides), "dilations": list(dilations)}


def _taps(b: Builder, x: Tensor, axis: int, window: Window, padding: float = 0) -> list[Tensor]:
    """What each tap of a window sees. Counted from both ends, so that the axis may be open."""
    x, starts = padded(b, x, axis, window.before, window.after, padding), range(0, window.extent, window.dilation)
    if window.kernel == window.stride == 1:
        return [x]
    return [b.slice(x, axis, at, at - starts[-1] or TO_THE_END, window.stride) for at in starts]


def _by_weights(b: Builder, wide: Tensor, narrow: Tensor, windows: Sequence[Window], group: int, w: Tensor) -> Tensor:
    """Each tap's view of the tensor that the windows slide over, times the tensor that has a value for each window."""
    for axis, window in reversed(list(enumerate(windows, 2))):
        wide = b.concat(_taps(b, wide, axis, window), 1)
    batch, taps, (rows, columns) = extent(b, narrow, 0), math.prod(w.dims[2:]), w.dims[:2]
    seen = b.transpose(shaped(b, wide, [batch, taps, group, columns, -1]), [0, 2, 4, 3, 1])
    products = shaped(b, narrow, [batch, group, rows // group, -1]) @ shaped(
        b, seen, [batch, group, -1, columns * taps]
    )
    return b.reshape(b.sum(products, [0]), w.dims)


def _by_bias(b: Builder, g: Tensor) -> Tensor:
    return b.sum(g, [0, *range(2, g.rank)], keepdims=False)


class ConvGradient(Backward):
    """ConvTranspose of g; for the weights, a MatMul of g and what each tap saw"""

    ops = ("Conv",)
    operands = 3

    def generate(self) -> Iterator[Case]:
        yield Case([(2, 2, 6, 5), (3, 2, 3, 2), (3,)], strides=[2, 3], pads=[1, 0, 0, 2])
        yield Case([(1, 4, 7, 4), (6, 2, 2, 2)], group=2, strides=[2, 1], dilations=[3, 2])
        yield Case([(2, 2, 6), (2, 1, 3)], group=2, strides=[2], auto_pad="SAME_LOWER").at_opset(10)
        yield Case([(1, 1, 3, 4, 3), (2, 1, 2, 2, 1)], dilations=[1, 2, 1], pads=[2, 0, 1, 0, 1, 0])
        yield Case([(1, 2, 4, 4), (2, 2, 1, 1)], strides=[2, 2], auto_pad="VALID")
        yield Case([(1, 1, 2, 3), (2, 1, 1, 1)], strides=[3, 2], pads=[1, 2, 0, 0])
        text = """(float[N,1,H,W] x, float[2,1,3,3] w) => (float[N,2,A,B] y) {
            y = Conv<strides=[2,1], pads=[1,1,0,1]>(x, w) }"""
        yield Case.graph(text, (2, 1, 5, 3))

    def backward(self, node: Node, index: int, g: Tensor, b: Builder) -> Tensor:
        if index == 2:
            return _by_bias(b, g)
        x, w = node.inputs[:2]
        windows, group = windows_of(node, w.dims[2:]), node["group"]
        return _by_weights(b, x, g, windows, group, w) if index else _transposed(b, g, w, windows, group, x)


class ConvTransposeGradient(Backward):
    """Conv of g; for the weights, a MatMul of x and the g that each tap wrote to"""

    ops = ("ConvTranspose",)
    operands = 3

    def generate(self) -> Iterator[Case]:
        x, w = (2, 2, 3, 2), (2, 3, 3, 2)
        yield Case([x, w, (3,)], strides=[2, 3], pads=[1, 0, 2, 0], output_padding=[1, 2])
        yield Case([(1, 4, 4), (4, 1, 2)], group=2, dilations=[3])
        yield from (Case([x, w], strides=[2, 1], auto_pad=mode) for mode in ("SAME_UPPER", "SAME_LOWER"))
        yield Case([x, w], strides=[2, 2], output_shape=[6, 5])
        text = """(float[N,1,H,W] x, float[1,2,3,3] w) => (float[N,2,A,B] y) {
            y = ConvTranspose<strides=[2,2], pads=[1,1,1,1], output_padding=[1,0]>(x, w) }"""
        yield Case.graph(text, (2, 1, 3, 2))

    def backward(self, node: Node, index: int, g: Tensor, b: Builder) -> Tensor:
        if index == 2:
            return _by_bias(b, g)
        (x, w), windows, group = node.inputs[:2], self._windows(node), node["group"]
        if index:
            return _by_weights(b, g, x, windows, group, w)
        for axis, each in enumerate(windows, 2):
            g = padded(b, g, axis, 0, min(each.after, 0))
        pads = [*(each.before for each in windows), *(max(each.after, 0) for each in windows)]
        return b.op("Conv", g, w, group=group, pads=pads, **_geometry(windows))

    def _windows(self, node: Node) -> list[Window]:
        """Those of the Conv from its result back to its input."""
        x, w, mode = *node.inputs[:2], node["auto_pad"]
        plain = replace(node, attrs=node.attrs | {"auto_pad": "NOTSET" if mode == "NOTSET" else "VALID"})
        windows, wanted = windows_of(plain, w.dims[2:]), node.get("output_shape")
        for axis, extra in enumerate(node.get("output_padding") or [0] * len(windows)):
            each = windows[axis]
            if wanted or mode.startswith("SAME"):
                full = (x.length(2 + axis) - 1) * each.stride + each.extent
                length = wanted[axis - len(windows)] if wanted else node.outputs[0].length(2 + axis)
                before = both_sides(full + extra - length, mode)[0]
                windows[axis] = each.padded(before, full - length - before)
            else:
                windows[axis] = each.padded(each.before, each.after - extra)
        return windows


def _pool_windows(node: Node) -> list[Window]:
    """With what `ceil_mode` reads past the end as further padding."""
    windows = windows_of(node, node["kernel_shape"])
    for axis, each in enumerate(windows, 2):
        if node.get("ceil_mode") and each.stride > 1:
            covered = (node.outputs[0].length(axis) - 1) * each.stride + each.extent
            windows[axis - 2] = each.padded(each.before, max(covered - each.before - node.inputs[0].length(axis), 0))
    return windows


class AveragePoolGradient(Backward):
    """g over each window's divisor, then a depthwise ConvTranspose of ones"""

    ops = ("AveragePool",)

    def generate(self) -> Iterator[Case]:
        yield Case([(1, 2, 5, 4)], kernel_shape=[2, 2], strides=[2, 2])
        for counted, ceil in itertools.product((0, 1), repeat=2):
            window = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 1, 0]}
            yield Case([(1, 2, 6, 5)], **window, count_include_pad=counted, ceil_mode=ceil)
        yield Case([(2, 1, 7)], kernel_shape=[4], strides=[2], auto_pad="SAME_UPPER").at_opset(7)
        yield Case([(1, 1, 7, 3)], kernel_shape=[2, 2], dilations=[3, 1], strides=[2, 1], pads=[1, 0, 1, 1]).at_opset(
            19
        )
        text = """(float[N,2,H,W] x) => (float[N,2,A,B] y) {
            y = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(x) }"""
        yield Case.graph(text, (2, 2, 4, 3))

    def backward(self, node: Node, index: int, g: Tensor, b: Builder) -> Tensor:
        x, windows, kernel = node.inputs[0], _pool_windows(node), node["kernel_shape"]
        is_uniform = node.get("count_include_pad") and not node.get("ceil_mode")
        if is_uniform or not any(each.before or each.after for each in windows):
            weight = 1 / math.prod(kernel)
        else:
            g, weight = g * b.cast(self._shares(node, windows, b), g.dtype), 1
        w = b.constant(np.full((x.length(1), 1, *kernel), weight), x)
        return _transposed(b, g, w, windows, x.length(1), x)

    def _shares(self, node: Node, windows: Sequence[Window], b: Builder) -> Tensor:
        """One over the number of cells in each window's mean. What `ceil_mode` reads past the padding never counts."""
        counts = filled(b, 1, [1, 1, *extents(b, node.inputs[0])[2:]], b.constant(1.0))
        counts.shape = (1, 1, *(node.inputs[0].shape or ())[2:])
        for axis, (each, own) in enumerate(zip(windows, windows_of(node, node["kernel_shape"]), strict=True), 2):
            before, after = (each.before, min(each.after, own.after)) if node.get("count_include_pad") else (0, 0)
            cells, uncounted = (
                padded(b, counts, axis, before, after, 1),
                each.padded(each.before - before, each.after - after),
            )
            counts = b.op("Sum", *_taps(b, cells, axis, uncounted))
        return 1 / b.op("Max", counts, 1)


class MaxPoolGradient(Backward):
    """g for the first largest tap of each window, put in its place by a ConvTranspose; an axis at a time"""

    ops = ("MaxPool",)

    def generate(self) -> Iterator[Case]:
        yield Case([(1, 2, 6, 5)], kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1])
        yield Case([(2, 1, 5, 6)], kernel_shape=[2, 3], strides=[2, 2], ceil_mode=1).giving(2)
        yield Case([(1, 1, 4, 4)], kernel_shape=[1, 2], strides=[2, 3], pads=[0, 0, 0, 1], ceil_mode=1).at_opset(22)
        yield Case([(1, 2, 9)], kernel_shape=[3], strides=[2], dilations=[2], pads=[1, 2])
        yield Case([(1, 1, 3, 4, 3)], kernel_shape=[2, 1, 2], auto_pad="SAME_LOWER").at_opset(8)
        text = "(float[N,2,H,W] x) => (float[N,2,A,B] y) { y = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x) }"
        yield Case.graph(text, (2, 2, 4, 3))

    def backward(self, node: Node, index: int, g: Tensor, b: Builder) -> Tensor:
        x, windows, stages = node.inputs[0], _pool_windows(node), []
        for axis, window in reversed(list(enumerate(windows, 2))):  # so that the first is the one that `Indices` gives
            best, *later = _taps(b, x, axis, window, -math.inf)
            wins = []
            for tap in later:
                wins.append(b.op("Greater", tap, best))
                best = b.op("Max", best, tap)
            stages.append((axis, window, x, wins))
            x = best
        for axis, window, x, wins in reversed(stages):
            parts = []
            for won in reversed(wins):
                parts.append(only_where(b, won, g))
                g = known_as(b.op("Where", won, 0, g), g)
            g = g if window == Window() else self._placed(b, [g, *reversed(parts)], axis, window, x)
        return g

    def _placed(self, b: Builder, parts: Sequence[Tensor], axis: int, window: Window, like: Tensor) -> Tensor:
        windows = [window if each == axis else Window() for each in range(2, like.rank)]
        channels, (batch, _, *lengths) = like.length(1), extents(b, parts[0])
        stacked = b.concat([b.unsqueeze(part, 2) for part in parts], 2)
        one_hot = np.tile(np.eye(len(parts)), (channels, 1)).reshape(-1, 1, *(each.kernel for each in windows))
        g = shaped(b, stacked, [batch, channels * len(parts), *lengths])
        return _transposed(b, g, b.constant(one_hot, like), windows, channels, like)
