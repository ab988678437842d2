"""Resize in any static form, as a constant linear map of each axis."""

from collections.abc import Callable, Iterator

import numpy as np

from operators.base import Array, Case, Input, Node, Tensor, floats, ints
from operators.decompositions.resampling import Filter, axis_filters
from operators.ir.window import Window, along
from operators.lowerings.lowering import Windowed
from operators.views import moves, stored
from operators.views.convolve import convolve
from operators.views.frame import frame_for
from operators.views.kernel import MOST_BANDS, Kernel
from operators.views.layers import Layers
from operators.views.layout import C, H, W
from operators.views.linear import linear
from operators.views.sliding import spatial_homes, tiled
from operators.views.value import Value, View, pieces, spans

_ROUNDING = 1e-4  # runtimes work out coordinates in float32, which the weights show on long axes
_LARGEST_BLOCK = 1 << 22  # of a matrix that is built whole, before its bands are cut out
_TILE = 2048  # outputs


class Resize(Windowed):
    """Resize by whole scales, smoothed by a depthwise Conv past 4; else a Gather or a 1x1 Conv along each axis"""

    def generate(self) -> Iterator[Case]:
        yield Case([(1, 3, 4, 5), None, None, ints(1, 3, 8, 15)])
        yield Case([(1, 3, 4, 5), None, None, ints(1, 3, 8, 20)], mode="linear")
        yield Case([(1, 2, 3, 2), None, floats(1, 1, 40, 64)])
        yield Case([(1, 3, 4, 5), None, floats(1, 1, 16, 5)], mode="linear")
        yield Case([(1, 3, 1, 1), None, None, ints(1, 3, 37, 37)], mode="linear")
        yield Case([(1, 3, 8, 12), None, floats(1, 1, 0.5, 0.25)], mode="linear")
        yield Case([(1, 3, 4, 5), None, floats(1, 1, 1.5, 0.6)], coordinate_transformation_mode="asymmetric")
        aligned = {"mode": "linear", "coordinate_transformation_mode": "align_corners"}
        yield Case([(2, 3, 4, 5), None, None, ints(2, 3, 9, 7)], **aligned)
        yield Case([(1, 2, 3, 100), None, None, ints(1, 2, 3, 230)], **aligned)
        yield Case([(1, 3, 4, 5), None, floats(1, 1, 2, 2)], mode="cubic")
        yield Case([(1, 3, 10), None, floats(1, 1, 2)], mode="linear")
        yield Case([(1, 2, 9000), None, floats(1, 1, 2)], mode="linear")
        yield Case([(1, 2, 9000), None, floats(1, 1, 0.5)], mode="linear")
        yield Case([(1, 2, 2400), None, floats(1, 1, 1.25)], mode="linear").using(all_dla=True)
        yield Case([(1, 3, 4, 5), None, Input((4,), values=floats(1, 1, 2, 2))]).declined("not static")

    def reconstruct(self, node: Node, layers: Layers) -> Value:
        x = layers.value(node.inputs[0])
        filters = axis_filters(node)
        for axis in sorted(filters, key=lambda axis: len(filters[axis].taps) / filters[axis].inputs):
            x = resampled(layers, x, axis, filters[axis])
        return x


def resampled(layers: Layers, x: Value, axis: int, each: Filter) -> Value:
    outputs, inputs = len(each.taps), each.inputs
    heaviest = each.taps[np.arange(outputs), np.abs(each.weights).argmax(1)]
    picks = ((each.taps == heaviest[:, None]) | (each.weights == 0)).all()
    if picks and np.allclose(each.weights.sum(1), 1, rtol=0, atol=1e-6):
        return moves.pick(layers, x, {axis: heaviest})
    scale, stride = outputs // inputs, inputs // outputs
    if outputs == scale * inputs and _agree(each, _half_pixel(inputs, scale), max(_ROUNDING, inputs * 2.0**-23)):
        if 8 * scale <= layers.limits.axis:
            return _interpolated(layers, x, axis, scale)
    elif inputs == stride * outputs:
        first = each.matrix(range(1))[0, :stride]
        blocks = Filter(inputs, np.arange(inputs).reshape(outputs, stride), np.tile(first, (outputs, 1)))
        if _agree(each, blocks, 1e-12):
            layers.require_finite()
            window = {axis: Window(stride, stride)}
            return tiled(layers, x, window, lambda view, own: smoothed(layers, view, axis, first, own[axis]))
    return by_matrix(layers, x, axis, each)


def _agree(one: Filter, other: Filter, tolerance: float) -> bool:
    """Whether two filters are the same map, by what they make of values with no pattern."""
    probes = np.random.default_rng(0).uniform(-1, 1, (4, one.inputs))
    return all(np.allclose(one.apply(probe), other.apply(probe), rtol=0, atol=2 * tolerance) for probe in probes)


def by_matrix(layers: Layers, x: Value, axis: int, each: Filter) -> Value:
    layers.require_finite()
    outputs = len(each.taps)
    if outputs * each.inputs <= _LARGEST_BLOCK:
        return linear(layers, x, axis, each.matrix().T)
    longest = min(_TILE, max(_TILE * outputs // each.inputs, 1))
    blocks = [(own, each.reads(own)) for own in spans(outputs, longest)]
    layers.budget.reserve(sum(len(own) * len(read) for own, read in blocks) // MOST_BANDS)
    parts = [linear(layers, moves.take(layers, x, axis, read), axis, each.matrix(own, read).T) for own, read in blocks]
    return pieces(axis, parts)


def _interpolated(layers: Layers, x: Value, axis: int, scale: int) -> Value:
    """DLA's own linear Resize, or its equal. A long axis goes in tiles, each with one neighbour on either side."""
    inputs, most = x.shape[axis], layers.limits.axis // scale - 2
    if inputs > most:
        parts = []
        for own in spans(inputs, most - 2):
            read = range(max(own.start - 1, 0), min(own.stop + 1, inputs))
            y = _interpolated(layers, moves.take(layers, x, axis, read), axis, scale)
            parts.append(moves.pick(layers, y, {axis: np.arange(len(own) * scale) + (own.start - read.start) * scale}))
        return pieces(axis, parts)
    if scale > layers.limits.resize_linear:
        # Linear interpolation is nearest, averaged over one input's width, with the edges repeated.
        edged = moves.whole(layers, moves.pick(layers, x, {axis: np.pad(np.arange(inputs), 1, "edge")}))
        taps = np.convolve(np.full(scale, 1 / scale), [1] if scale % 2 else [0.5, 0.5])

        def repeated() -> Value:
            y = moves.pick(layers, edged, {axis: np.repeat(np.arange(inputs + 2), scale)})
            window = Window(len(taps)).padded(len(taps) // 2 - scale, len(taps) // 2 - scale)
            return smoothed(layers, moves.whole(layers, y), axis, taps, window)

        def spread(y: Tensor, home: int) -> Tensor:
            """Both steps as one dense ConvTranspose, which pays for few channels."""
            tent, start = np.convolve(np.ones(scale), taps), scale + (len(taps) - 1) // 2
            layers.budget.reserve_optional(y.dims[C] ** 2 * len(tent))
            kernel = np.expand_dims(np.multiply.outer(np.eye(y.dims[C]), tent), H + W - home)
            y = stored.deconvolve(layers, y, kernel, None, (scale, 1) if home == H else (1, scale))
            return stored.crop(layers, y, home, range(start, start + inputs * scale))

        return layers.cheapest(repeated, lambda: _along(layers, edged, axis, spread))
    return _along(layers, moves.whole(layers, x), axis, lambda y, home: stored.resize(layers, y, home, scale, "linear"))


def smoothed(layers: Layers, view: View, axis: int, taps: Array, window: Window) -> View:
    def convolved(y: Tensor, home: int) -> Tensor:
        return convolve(layers, y, Kernel.depthwise(y.dims[C], taps, along(home, window)))

    return _along(layers, view, axis, convolved)


def _along(layers: Layers, view: View, axis: int, layer: Callable[[Tensor, int], Tensor]) -> View:
    """Runs a layer with the axis alone on H or W."""
    home = spatial_homes(layers, view, [axis])[axis]
    frame = frame_for(layers, view, {axis: home}, [home])
    x, channels = moves.store(layers, view, frame)
    y = layer(x, home)
    return frame.with_axis(axis, y.dims[home]).view(y, channels)


def _half_pixel(inputs: int, scale: int) -> Filter:
    """The filter of DLA's own linear Resize."""
    centres = np.clip((np.arange(inputs * scale) + 0.5) / scale - 0.5, 0, inputs - 1)
    left = centres.astype(np.int64)
    taps = np.stack([left, np.minimum(left + 1, inputs - 1)], 1)
    return Filter(inputs, taps, np.stack([1 - (centres - left), centres - left], 1))
