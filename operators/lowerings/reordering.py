"""Operators that only change how elements are addressed."""

from collections.abc import Iterator

import numpy as np
from onnx import TensorProto

from operators.base import Builder, Case, Decomposition, Input, Node, Tensor, ints, require
from operators.base.terms import SPELLED_OUT
from operators.ir.graph import FLOATS
from operators.ir.kinds import RESHAPES
from operators.lowerings.lowering import Lowering
from operators.views import moves
from operators.views.layers import Layers
from operators.views.value import Pieces, Value, View


class Reshape(Lowering):
    """A change of the layout view; no layer"""

    ops = RESHAPES

    def generate(self) -> Iterator[Case]:
        yield Case([(1, 6, 4, 5), ints(1, 2, 3, -1, 5)])
        yield Case([(1, 2, 6, 4), ints(0, 8, 6)])
        yield Case([(2, 3, 4, 5), ints(6, 20)])
        yield Case([(1, 3, 100, 90), ints(-1)])
        yield Case([(2, 6, 4, 5)], axis=1).of("Flatten")
        yield Case([(1, 6, 1, 5), ints(2)]).of("Squeeze")
        yield Case([(6, 5), ints(0, 3, 4)]).of("Unsqueeze")
        yield Case([(1, 6, 4, 5)]).of("Identity")

    def reconstruct(self, node: Node, layers: Layers) -> Value:
        return moves.reshape(layers, layers.value(node.inputs[0]), node.outputs[0].dims)


class Transpose(Lowering):
    """A change of the layout view; no layer"""

    def generate(self) -> Iterator[Case]:
        yield Case([(1, 2, 3, 4, 5)], perm=[0, 4, 2, 1, 3])
        yield Case([(2, 3, 4, 5)], perm=[1, 0, 3, 2])
        yield Case([(3, 4, 5)])

    def reconstruct(self, node: Node, layers: Layers) -> Value:
        x = node.inputs[0]
        return moves.transpose(layers.value(x), node.get("perm") or range(x.rank)[::-1])


class Expand(Lowering):
    """Repeats in the layout view; a nearest Resize or a Conv of ones where a layer needs them stored"""

    def generate(self) -> Iterator[Case]:
        yield Case([(1, 1, 4, 5), ints(1, 6, 4, 5)])
        yield Case([(1, 3, 1, 1), ints(1, 3, 37, 70)])
        yield Case([(3, 1), ints(2, 1, 6)])
        yield Case([(2, 1, 5), ints(2, 4, 5)])

    def reconstruct(self, node: Node, layers: Layers) -> Value:
        return moves.expand(layers, layers.value(node.inputs[0]), node.outputs[0].dims)


class Tile(Decomposition):
    """Expand along a new axis before each axis"""

    embedded = True

    def generate(self) -> Iterator[Case]:
        yield Case([(1, 3, 4, 5), ints(1, 2, 3, 2)])
        yield Case([(3, 4), ints(2, 5)])

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        x = node.inputs[0]
        pairs = np.stack([np.array(node["repeats"], np.int64), x.dims], 1)
        spaced = b.reshape(x, np.where([True, False], 1, pairs).ravel().tolist())
        return b.reshape(b.expand(spaced, pairs.ravel().tolist()), node.outputs[0].dims)


class BooleanCast(Lowering):
    """A boolean is held as the float 0 or 1 already; no layer"""

    ops = ("Cast",)
    domains = ("", SPELLED_OUT)
    embedded = False

    def matches(self, node: Node) -> bool:
        from_bool = node.inputs[0].dtype == TensorProto.BOOL and node.outputs[0].dtype in FLOATS
        return node.domain == SPELLED_OUT or (not node.domain and from_bool)

    def generate(self) -> Iterator[Case]:
        text = "(bool[1,4,5] a, float[1,4,5] x) => (float[1,4,5] y) { n = Not(a)  f = Cast<to=1>(n)  y = Mul(f, x) }"
        yield Case.graph(text, Input((1, 4, 5), np.bool_), (1, 4, 5))

    def reconstruct(self, node: Node, layers: Layers) -> Value:
        x = layers.value(node.inputs[0])
        return x if node.domain else _held_as(layers, x, node.outputs[0].dtype)


def _held_as(layers: Layers, x: Value, dtype: int) -> Value:
    if isinstance(x, Pieces):
        return Pieces(x.axis, tuple(_held_as(layers, part, dtype) for part in x.parts))
    if x.tensor.dtype == dtype:
        return x
    require(not x.on_dla, "its mask is computed in another float type")
    return View(layers.boundary("Cast", x.tensor, to=dtype), x.layout, on_dla=False)
