"""Resize in any static form, as a constant linear map of each axis."""

from collections.abc import Iterator

import numpy as np

from operators.base import Array, Case, Input, Node, floats, ints
from operators.decompositions.resampling import axis_matrices
from operators.ir.window import Window, along
from operators.lowerings.lowering import Lowering
from operators.views import moves, stored
from operators.views.convolve import convolve
from operators.views.frame import frame_for
from operators.views.kernel import Kernel
from operators.views.layers import Layers
from operators.views.layout import C
from operators.views.linear import linear
from operators.views.sliding import spatial_homes
from operators.views.value import Value

_ROUNDING = 1e-4  # runtimes work out coordinates in float32, which the weights show on long axes


class Resize(Lowering):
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
        yield Case([(1, 3, 4, 5), None, Input((4,), values=floats(1, 1, 2, 2))]).declined("not static")

    def reconstruct(self, node: Node, layers: Layers) -> Value:
        x = layers.value(node.inputs[0])
        matrices = axis_matrices(node)
        for axis in sorted(matrices, key=lambda axis: len(matrices[axis]) / node.inputs[0].dims[axis]):
            x = _resampled(layers, x, axis, matrices[axis])
        return x


def _resampled(layers: Layers, x: Value, axis: int, matrix: Array) -> Value:
    outputs, inputs = matrix.shape
    if (np.count_nonzero(matrix, axis=1) == 1).all() and np.allclose(matrix.sum(1), 1, rtol=0, atol=1e-6):
        return moves.pick(layers, x, {axis: matrix.argmax(1)})
    scale, stride = outputs // inputs, inputs // outputs
    interpolates = outputs == scale * inputs and np.allclose(matrix, _half_pixel(inputs, scale), rtol=0, atol=_ROUNDING)
    averages = inputs == stride * outputs and np.array_equal(matrix, np.kron(np.eye(outputs), matrix[0, :stride]))
    if not (interpolates or averages) or outputs + 2 * scale > layers.limits.axis:
        layers.require_finite()
        return linear(layers, x, axis, matrix.T)
    if scale > layers.limits.resize_linear:
        # Linear interpolation is nearest, averaged over one input's width, with the edges repeated.
        x = moves.pick(layers, x, {axis: np.pad(np.arange(inputs), 1, "edge")})
        x = moves.pick(layers, x, {axis: np.repeat(np.arange(inputs + 2), scale)})
    view = moves.whole(layers, x)
    home = spatial_homes(view, [axis])[axis]
    frame = frame_for(layers, view, {axis: home}, [home])
    y, channels = moves.store(layers, view, frame)
    if averages:
        layers.require_finite()
        y = convolve(layers, y, Kernel.depthwise(y.dims[C], matrix[0, :stride], along(home, Window(stride, stride))))
    elif scale <= layers.limits.resize_linear:
        y = stored.resize(layers, y, home, scale, "linear")
    else:
        taps = np.convolve(np.full(scale, 1 / scale), [1] if scale % 2 else [0.5, 0.5])
        window = Window(len(taps)).padded(len(taps) // 2 - scale, len(taps) // 2 - scale)
        y = convolve(layers, y, Kernel.depthwise(y.dims[C], taps, along(home, window)))
    return frame.with_axis(axis, outputs).view(y, channels)


def _half_pixel(inputs: int, scale: int) -> Array:
    """The matrix of DLA's own linear Resize."""
    centres = np.clip((np.arange(inputs * scale) + 0.5) / scale - 0.5, 0, inputs - 1)
    return np.asarray(np.maximum(1 - np.abs(np.subtract.outer(centres, np.arange(inputs))), 0))
