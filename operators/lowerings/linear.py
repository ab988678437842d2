"""Matrix products."""

import math
from collections.abc import Iterator

import numpy as np

from operators.base import Case, Input, Limits, Node, require, weights
from operators.base.terms import SPELLED_OUT, real
from operators.ir.fp16 import FP16_BYTES
from operators.lowerings.lowering import Lowering
from operators.views import moves
from operators.views.elementwise import combine
from operators.views.frame import frame_for
from operators.views.layers import Layers
from operators.views.layout import C, H, W
from operators.views.linear import linear
from operators.views.planes import joined
from operators.views.reduce import reduce
from operators.views.value import Value, View

_WIDEST_ROW = 512  # the weights grow with its square
_FLATTENED = (
    """(float[2,6,5,4] x, float[120,7] w) => (float[2,7] y) { r = Relu(x)  f = Flatten(r)  y = MatMul(f, w) }"""
)


class MatMulByConstant(Lowering):
    """A 1x1 Conv, with the summed axis on C"""

    ops = ("MatMul",)

    def matches(self, node: Node) -> bool:
        return super().matches(node) and any(x.is_constant for x in node.inputs)

    def generate(self) -> Iterator[Case]:
        yield Case([(2, 7, 6), weights(6, 5)])
        yield Case([weights(5, 7), (2, 7, 6)])
        yield Case([(6,), weights(3, 6, 5)])
        yield Case([(1, 7, 6), weights(6)])
        yield Case([weights(7), (1, 7, 6)])
        yield Case([(2, 3, 7, 6), weights(3, 6, 5)])
        yield Case([(1, 3, 1, 7, 6), weights(2, 1, 4, 6, 5)])
        yield Case([(1, 9000), weights(9000, 3) / 50])
        yield Case([(1, 3), weights(3, 9000) * 50])
        yield Case.graph(_FLATTENED.replace("5,4", "50,40").replace("120", "12000"), (2, 6, 50, 40), weights(12000, 7))
        yield Case.graph(_FLATTENED, (2, 6, 5, 4), weights(120, 7))

    def reconstruct(self, node: Node, layers: Layers) -> Value:
        on_the_left = node.inputs[0].is_constant
        tensor, constant = node.inputs[::-1] if on_the_left else node.inputs
        x, matrix = layers.value(tensor), constant.array
        require(node.outputs[0].size, "a tensor is empty")
        if node.origin and not matrix.all():  # zeros that the model itself did not multiply by
            layers.require_finite()
        if matrix.ndim == 1:
            matrix = matrix[:, None]
        elif on_the_left:
            matrix = matrix.swapaxes(-1, -2)
        if len(x.shape) == 1:
            x = moves.reshape(layers, x, (*x.shape, 1) if on_the_left else (1, *x.shape))
        batch = np.broadcast_shapes(x.shape[:-2], matrix.shape[:-2])
        x = moves.expand(layers, x, (*batch, *x.shape[-2:]))
        axis = len(batch) + (not on_the_left)
        matrix = matrix.reshape((1,) * (len(x.shape) - matrix.ndim) + matrix.shape)
        varying = [k for k, size in enumerate(matrix.shape[:-2]) if size > 1]
        if not varying:
            return moves.reshape(
                layers, linear(layers, x, axis, matrix.reshape(matrix.shape[-2:])), node.outputs[0].dims
            )
        order = [*varying, *(k for k in range(len(x.shape)) if k not in varying)]
        x = moves.transpose(x, order)
        sizes = x.shape[: len(varying)]
        x = moves.reshape(layers, x, (math.prod(sizes), *x.shape[len(varying) :]))
        y = linear(layers, x, axis - len(varying) + 1, matrix.reshape(-1, *matrix.shape[-2:]), batch_axis=0)
        y = moves.transpose(moves.reshape(layers, y, (*sizes, *y.shape[1:])), np.argsort(order).tolist())
        return moves.reshape(layers, y, node.outputs[0].dims)


class Centre(Lowering):
    """The first step of a norm: along C, a 1x1 Conv whose weights FP16 holds exactly; else twice x - mean(x)"""

    domains = (SPELLED_OUT,)

    def generate(self) -> Iterator[Case]:
        for scale, axis in (((24,), 2), ((5, 24), 1)):
            body = f"y = LayerNormalization<axis={axis}>(x, g)"
            text = f"(float[1,5,24] x, float{list(scale)} g) => (float[1,5,24] y) {{ {body} }}"
            yield Case.graph(text, Input((1, 5, 24), range=(9, 11)), weights(*scale))

    def reconstruct(self, node: Node, layers: Layers) -> Value:
        x, axes, gain = joined(layers, layers.value(node.inputs[0])), node["axes"], node["gain"]
        count = x.shape[axes[0]]

        def at_once() -> Value:
            layers.budget.reserve_optional(count * count)
            return linear(layers, x, axes[0], gain * (np.eye(count) - 1 / count))

        def in_steps() -> Value:
            y = x
            # All that the first leaves of a flat row is its rounding error, which the norm would scale up.
            for _ in range(2):
                y = combine(layers, "Sub", y, reduce(layers, y, axes, "mean"))
            return combine(layers, "Mul", y, np.array(gain))

        on_channels = layers.entry.channel_axes.get(x.shape) == axes[0]
        if isinstance(x, View) and x.on_dla:
            on_channels = x.layout.homes(axes[0]) == {C}
        return (
            layers.cheapest(at_once, in_steps)
            if len(axes) == 1 and on_channels and count <= _WIDEST_ROW
            else in_steps()
        )


class MatMulOfActivations(Lowering):
    """Both sides widened to every (row, term, column), multiplied, and summed by a grouped Conv"""

    ops = ("MatMul",)
    costly = True

    def matches(self, node: Node) -> bool:
        return super().matches(node) and not any(x.is_constant for x in node.inputs)

    def generate(self) -> Iterator[Case]:
        for shapes in ([(1, 2, 9, 4), (1, 2, 4, 7)], [(3, 4), (4, 5)], [(2, 1, 3, 4), (5, 4, 2)], [(4,), (2, 4, 3)]):
            yield Case(shapes).using(all_dla=True)
        yield Case([(1, 2, 9, 4), (1, 2, 4, 7)]).using(all_dla=False).declined("--all-dla")
        yield Case([(1, 600, 600), (1, 600, 600)]).using(all_dla=False).declined("MiB")

    def screen(self, node: Node, limits: Limits) -> None:
        products = real(node.outputs[0]).size * node.inputs[0].length(-1)
        needed, limit = 3 * FP16_BYTES * products, limits.tensor_bytes  # two operands and a product
        require(needed <= limit, f"its products need {needed >> 20} MiB, which is above {limit >> 20} MiB")

    def reconstruct(self, node: Node, layers: Layers) -> Value:
        a, b = (layers.value(x) for x in node.inputs)
        a = moves.reshape(layers, a, (*a.shape[:-2], *(a.shape[-2:-1] or [1]), a.shape[-1], 1))
        b = moves.reshape(layers, b, (*b.shape[:-2], 1, *(b.shape[-2:] if len(b.shape) > 1 else (*b.shape, 1))))
        shape = np.broadcast_shapes(a.shape, b.shape)
        row, term, column = range(len(shape) - 3, len(shape))
        a = moves.whole(layers, moves.expand(layers, a, (*shape[:-1], 1)))
        a = _in_line(layers, a, row, term, column, shape[column])
        products = combine(layers, "Mul", a, b)
        return moves.reshape(layers, reduce(layers, products, [term], "sum"), node.outputs[0].dims)


def _in_line(layers: Layers, a: View, row: int, term: int, column: int, columns: int) -> View:
    """The left operand, widened, with the rows, the terms and the columns each on a stored axis of their own."""
    # Terms that lie along W are attention's weights: leaving them there spares transposing the largest tensor.
    along_rows = a.on_dla and a.layout.homes(term) == {W}
    homes = {row: H, term: W, column: C} if along_rows else {row: H, term: C, column: W}
    frame = frame_for(layers, a, homes, sizes={column: columns})
    a = moves.whole(layers, moves.expand(layers, moves.settle(layers, a, frame), (*a.shape[:-1], columns)))
    return moves.settle(layers, a, frame.with_axis(column, columns))
