"""Convolutions, pools and Resize of volumes, as 2-D layers on their planes."""

import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from operators.base import Array, Case, Input, Node, floats, ints, require, weights
from operators.decompositions.resampling import axis_filters
from operators.ir.fp16 import FP16_BYTES
from operators.ir.window import Window, windows_of
from operators.lowerings import convolution, pooling
from operators.lowerings.lowering import Windowed
from operators.lowerings.resize import by_matrix, resampled
from operators.views.elementwise import combine
from operators.views.kernel import fits
from operators.views.layers import Layers
from operators.views.layout import C
from operators.views.planes import SPATIAL, Volume, is_planar
from operators.views.sliding import Windows
from operators.views.value import Value, View

_SAME = {"pads": [1] * 6}
_CLIP = (1, 4, 5, 8, 9)  # five frames
_MOST_POINTWISE_PLANES = 128  # with more, one layer on the whole volume is worth the Shuffles that may follow it


class _OfVolumes(Windowed):
    of_volumes = True


def _by_planes(
    volume: Volume,
    reads: Sequence[Sequence[tuple[int, int]]],
    taps: Array,
    bias: Array | None,
    stack_on: int | None,
    layer: Callable[[Value, Array, Array | None], Value],
) -> Value:
    """Each plane of the result, from the pairs of an input plane and a tap in depth that `reads` gives it.

    Where the weights can be joined along `stack_on`, one layer does the sum, and rounds only once.
    """
    layers, by_tap = volume.layers, np.moveaxis(taps, volume.depth, 0)
    held, most = FP16_BYTES * sum(map(len, reads)) * by_tap[0].size >> 20, layers.limits.weight_bytes >> 20
    require(held <= most, f"its planes would hold {held} MiB of weights, above {most}")
    maps = []
    for pairs in reads:
        if not pairs:  # it holds only the bias
            layers.require_finite()
            maps.append(layer(volume.stacked([0]), np.zeros_like(by_tap[0]), bias))
        elif stack_on is not None:
            planes, own = zip(*sorted(pairs), strict=True)
            maps.append(layer(volume.stacked(planes), np.concatenate(by_tap[list(own)], stack_on), bias))
        else:
            terms = (layer(volume.stacked([at]), by_tap[k], None if n else bias) for n, (at, k) in enumerate(pairs))
            maps.append(functools.reduce(lambda a, b: combine(layers, "Add", a, b), terms))
    return volume.of_maps(maps)


def _pairs(planes: Array, counts: Array) -> list[list[tuple[int, int]]]:
    """From a table of the input plane for each output and tap, the entries that count."""
    return [[(row[k], k) for k in np.flatnonzero(own).tolist()] for row, own in zip(planes, counts, strict=True)]


def _can_stack(volume: Volume, groups: int, planes: int, windows: tuple[Window, Window]) -> bool:
    """Whether one layer takes the channels of so many planes."""
    limits, shape = volume.layers.limits, volume.value.shape
    channels = planes * shape[1]
    return groups == 1 and channels <= limits.axis and fits(limits, channels, shape[volume.across[1]], windows)


class Conv3d(_OfVolumes):
    """For each plane, a 2-D Conv of the planes under its window, joined along C; with groups, a sum of one for each"""

    ops = ("Conv",)

    def generate(self) -> Iterator[Case]:
        yield Case([_CLIP, weights(6, 4, 3, 3, 3), weights(6)], **_SAME)
        yield Case(
            [(2, 3, 7, 9, 8), weights(4, 3, 3, 2, 3)], strides=[2, 1, 2], dilations=[2, 2, 1], pads=[2, 1, 0] * 2
        )
        yield Case([_CLIP, weights(4, 1, 3, 3, 3), weights(4)], group=4, auto_pad="SAME_LOWER", strides=[2, 2, 2])
        yield Case([_CLIP, weights(6, 2, 2, 1, 1), weights(6)], group=2, pads=[3, 0, 0, 1, 0, 0])
        yield Case([(1, 2, 9, 8, 3), weights(1, 2, 3, 3, 3)], **_SAME)  # the last axis is the shortest
        yield Case([(1, 3, 4, 5, 6), weights(2, 3, 1, 1, 1), weights(2)])
        yield Case([(1, 3000, 3, 3, 3), weights(2, 3000, 3, 1, 1)])  # too many channels to join
        yield Case([Input(_CLIP, np.float16), weights(2, 4, 1, 3, 3).astype(np.float16)])
        yield Case([(1, 1, 70, 70, 70), weights(1, 1, 5, 1, 1), weights(1)], pads=[2, 0, 0] * 2)
        yield Case([(1, 2, 40, 40, 40), weights(2, 1, 5, 1, 1)], group=2).declined("above the budget of 250")
        yield Case([_CLIP, (2, 4, 3, 3, 3)]).declined("run time")

    def reconstruct(self, node: Node, layers: Layers) -> Value:
        x, (taps, bias), groups = layers.value(node.inputs[0]), convolution.parameters(node), node["group"]
        windows = dict(enumerate(windows_of(node, taps.shape[2:]), 2))
        if convolution.is_pointwise(groups, windows) and not _is_better_in_planes(x):
            return convolution.convolved(layers, x, taps, bias, groups, windows)
        volume = Volume(layers, x)
        window, (rows, columns) = windows[volume.depth], (windows[axis] for axis in volume.across)
        reads = _pairs(*window.positions(x.shape[volume.depth]))

        def layer(maps: Value, own: Array, shift: Array | None) -> Value:
            return convolution.convolved(layers, maps, own, shift, groups, {2: rows, 3: columns})

        stacks = _can_stack(volume, groups, max(map(len, reads)), (rows, columns))
        return _by_planes(volume, reads, taps, bias, 1 if stacks else None, layer)


def _is_better_in_planes(x: Value) -> bool:
    if isinstance(x, View) and not x.on_dla:
        return min(x.shape[2:]) <= _MOST_POINTWISE_PLANES
    return any(is_planar(x, axis) for axis in SPATIAL)


class ConvTranspose3d(_OfVolumes):
    """For each plane, a 2-D ConvTranspose of the planes that reach it, joined along C; with groups, a sum"""

    ops = ("ConvTranspose",)

    def generate(self) -> Iterator[Case]:
        x, doubling = (1, 4, 3, 4, 5), {"strides": [2, 2, 2]}
        yield Case([x, weights(4, 3, 2, 2, 2), weights(3)], **doubling)
        yield Case([(2, *x[1:]), weights(4, 3, 3, 3, 3), weights(3)], output_padding=[1, 1, 1], **doubling, **_SAME)
        yield Case([x, weights(4, 3, 2, 3, 1), weights(6)], group=2, dilations=[3, 2, 1])
        yield Case([x, weights(4, 1, 1, 2, 2), weights(1)], strides=[3, 1, 2], output_padding=[2, 0, 1])
        yield Case([(1, 2, 5, 2, 4), weights(2, 2, 3, 3, 3)], auto_pad="SAME_UPPER", **doubling)
        yield Case([x, weights(4, 2, 3, 3, 3)], output_shape=[6, 8, 10], **doubling)
        yield Case([x, weights(4, 1, 1, 40, 1)], strides=[1, 40, 1]).declined("40")

    def reconstruct(self, node: Node, layers: Layers) -> Value:
        x, (taps, bias), groups = layers.value(node.inputs[0]), convolution.parameters(node), node["group"]
        volume, windows, kept = Volume(layers, x), {}, {}
        for own, axis in enumerate(volume.across, 2):
            window, kept[own] = convolution.spread_of(node, axis)
            taps, windows[own] = convolution.stuffed(layers, taps, axis, window, x.shape[axis], kept[own]), window
        window, wanted = convolution.spread_of(node, volume.depth)
        starts, rest = np.divmod(np.subtract.outer(wanted, np.arange(window.kernel) * window.dilation), window.stride)
        reads = _pairs(starts, (rest == 0) & (starts >= 0) & (starts < x.shape[volume.depth]))

        def layer(maps: Value, own: Array, shift: Array | None) -> Value:
            return convolution.deconvolved(layers, maps, own, shift, groups, windows, kept)

        rows, columns = (Window(taps.shape[axis]) for axis in volume.across)
        stacks = _can_stack(volume, groups, max(map(len, reads)), (rows, columns))
        return _by_planes(volume, reads, taps, bias, 0 if stacks else None, layer)


class _PoolOfVolumes(_OfVolumes):
    def pooled(self, layers: Layers, x: Value, windows: Windows, kind: str) -> Value:
        volume = Volume(layers, x)
        within = {axis: window for axis, window in windows.items() if axis != volume.depth}
        y = volume.each_part(volume.value, lambda part: pooling.pooled(layers, part, within, kind))
        if (window := windows.get(volume.depth)) is None:
            return y
        if kind == "max":
            return pooling.max_of_taps(layers, y, volume.depth, window)
        positions, inside = window.positions(x.shape[volume.depth])
        counts = window.kernel if kind == "mean" else inside.sum(1, keepdims=True)
        return volume.mixed(y, positions * inside, inside / counts)


class MaxPool3d(_PoolOfVolumes, pooling.MaxPool):
    """A 2-D MaxPool of each plane, then the Max of the planes under each window"""

    ops = ("MaxPool",)

    def generate(self) -> Iterator[Case]:
        yield Case([(1, 2, 4, 5, 6)], kernel_shape=[2, 3, 2], strides=[2, 1, 2])
        yield Case([(2, 3, 5, 8, 8)], kernel_shape=[3, 3, 3], strides=[2, 2, 2], ceil_mode=1, **_SAME)
        yield Case([_CLIP], kernel_shape=[1, 3, 3], pads=[0, 1, 1] * 2)
        yield Case([_CLIP], kernel_shape=[2, 2, 2], dilations=[2, 1, 3])
        yield Case([_CLIP], kernel_shape=[2, 2, 2]).giving(2).declined("indices")


class AveragePool3d(_PoolOfVolumes, pooling.AveragePool):
    """A 2-D AveragePool of each plane, then the mean of the planes under each window"""

    ops = ("AveragePool",)

    def generate(self) -> Iterator[Case]:
        yield Case([(1, 2, 4, 5, 6)], kernel_shape=[2, 3, 2], strides=[2, 1, 2])
        yield Case([_CLIP], kernel_shape=[5, 8, 9])
        for counted in (0, 1):
            halving = {"kernel_shape": [3, 3, 3], "strides": [2, 2, 2], "count_include_pad": counted}
            yield Case([(2, 3, 5, 7, 9)], **halving, **_SAME)
            yield Case([(1, 3, 6, 8, 8)], ceil_mode=1, **halving, **_SAME)


class Resize3d(_OfVolumes):
    """A 2-D Resize of each plane, and in depth a weighted sum of planes"""

    ops = ("Resize",)

    def generate(self) -> Iterator[Case]:
        x = (1, 3, 4, 5, 6)
        for mode in ("nearest", "linear"):
            yield Case([x, None, floats(1, 1, 2, 2, 2)], mode=mode)
            yield Case([(2, 1, 4, 6, 6), None, floats(1, 1, 0.5, 1, 4)], mode=mode)
        aligned = {"mode": "linear", "coordinate_transformation_mode": "align_corners"}
        yield Case([x, None, None, ints(1, 3, 7, 9, 4)], **aligned)
        yield Case([x, None, floats(1, 1, 50, 1, 1)], mode="linear").declined("above the budget of 250")

    def reconstruct(self, node: Node, layers: Layers) -> Value:
        volume, filters = Volume(layers, layers.value(node.inputs[0])), axis_filters(node)
        x, depth = volume.value, volume.depth
        # Planes are dealt with where they are fewest.
        for axis in sorted(filters, key=lambda axis: (axis == depth) * (len(filters[axis].taps) - x.shape[axis])):
            each = filters[axis]
            if axis != depth:
                x = volume.each_part(x, functools.partial(resampled, layers, axis=axis, each=each))
            elif isinstance(x, View) and x.layout.axes_on(C) == {depth} and len(each.taps) <= layers.limits.axis:
                x = by_matrix(layers, x, depth, each)  # a single channel, as at the end of a cost volume
            else:
                x = volume.mixed(x, each.taps, each.weights)
        return x
