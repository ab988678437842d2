"""Operators that read or write at indices. An element that is read twice gets the sum of two gradients."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from onnx import TensorProto

from operators.base import Array, Builder, Case, Decline, Input, Node, Tensor, ints, require
from operators.base.case import CaseInput
from operators.gradient.rule import Backward, Composite, padded, zeros
from operators.tensorrt.extents import count_to, extent, extents, filled, product, shaped, vector
from operators.tensorrt.resizing import GatheredGrid
from operators.tensorrt.scatters import ScatterByComparison

_MOST_WASTE = 8  # a table of readers may be so many times the size of the gradient and its result together


def scattered(b: Builder, g: Tensor, axis: int, places: Tensor, length: Tensor, reduction: str = "add") -> Tensor:
    """Zeros of `length` along an axis, with each slice of `g` at its place."""
    if places.is_constant and length.is_constant and places.size:
        count = int(length.array[0])
        at = places.array.astype(np.int64) % count
        if np.all(np.diff(at) == 1):
            return padded(b, g, axis, int(at[0]), count - 1 - int(at[-1]))
        if count * np.bincount(at).max() <= _MOST_WASTE * (count + len(at)):
            readers = _readers(at, count)
            g = padded(b, g, axis, 0, int(readers.max() == len(at)))
            if readers.shape[1] == 1:
                return b.take(g, readers[:, 0], axis)
            return b.sum(b.take(g, readers, axis), [axis + 1], keepdims=False)
    rows = b.move_axis(g, axis, 0)
    blank = filled(b, 0, [length, *extents(b, rows)[1:]], g)
    blank.shape = (int(length.array[0]) if length.is_constant else None, *(rows.shape or ())[1:])
    indices = b.unsqueeze(b.cast(places, TensorProto.INT64), 1)
    return b.move_axis(b.op("ScatterND", blank, indices, rows, reduction=reduction), 0, axis)


def _readers(places: Array, count: int) -> Array:
    """A row for each place, of the positions that name it, filled up with the position past the last."""
    order = np.argsort(places, kind="stable")
    turn = np.arange(len(places)) - np.searchsorted(places[order], places[order])
    table = np.full((count, turn.max() + 1), len(places))
    table[places[order], turn] = order
    return table


class GatherGradient(Backward):
    """A scatter that adds; for constant indices, a Pad, or the sum of a Gather of each element's readers"""

    ops = ("Gather",)

    def generate(self) -> Iterator[Case]:
        yield Case([(5, 2), Input((2, 4), np.int64, (-5, 4))])
        yield Case([(2, 4), np.int64(-2)], axis=1)
        yield Case([(2, 4), ints(2, 0, 3, 1)], axis=1)
        yield Case([(2, 4, 2), ints(3, -1, 0, 3).reshape(2, 2)], axis=-2)
        yield Case([(30,), np.zeros(40, np.int32)])
        text = "(float[N,L] x, int32[M] i) => (float[N,M] y) { y = Gather<axis=1>(x, i) }"
        yield Case.graph(text, (2, 3), Input((5,), np.int32, (-3, 2)))

    def backward(self, node: Node, index: int, g: Tensor, b: Builder) -> Tensor:
        (x, indices), axis = node.inputs, node.axis()
        lengths, count = extents(b, x), product(b, extents(b, indices))
        g = g if indices.rank == 1 else shaped(b, g, [*lengths[:axis], count, *lengths[axis + 1 :]])
        return scattered(b, g, axis, shaped(b, indices, [count]), lengths[axis])


class GatherElementsGradient(Backward):
    """ScatterElements of g into zeros, adding where indices may repeat"""

    ops = ("GatherElements", "TopK")

    def generate(self) -> Iterator[Case]:
        yield Case([(3, 4), Input((2, 6), np.int64, (-4, 3))], axis=-1)
        yield Case([(3, 2), ints(0, 1, 0, -1).reshape(2, 2)])
        yield Case([(5, 2), ints(3)], axis=0, largest=0).of("TopK").giving(2)

    def backward(self, node: Node, index: int, g: Tensor, b: Builder) -> Tensor:
        blank, axis = zeros(b, node.inputs[0]), node.axis()
        if node.op == "TopK":
            return b.op("ScatterElements", blank, node.outputs[1], g, axis=axis)
        scatter = Node("ScatterElements", [blank, node.inputs[1], g], [], {"axis": axis, "reduction": "add"})
        with suppress(Decline):  # TensorRT's own needs a plugin, which not every installation has
            return ScatterByComparison().reconstruct(scatter, b)
        return b.op(scatter.op, *scatter.inputs, **scatter.attrs)


class GatherNDGradient(Backward):
    """ScatterND of g into zeros, adding"""

    ops = ("GatherND",)

    def generate(self) -> Iterator[Case]:
        yield Case([(2, 3, 2), Input((7, 2), np.int64, (-2, 1))])
        yield Case([(2, 3, 2), Input((2, 4, 1), np.int64, (0, 2))], batch_dims=1)

    def backward(self, node: Node, index: int, g: Tensor, b: Builder) -> Tensor:
        x, indices = node.inputs
        column = vector(b, [*extents(b, indices)[:-1], 1])
        samples = [
            b.op("Expand", count_to(b, extent(b, x, axis), indices.rank - 1 - axis), column)
            for axis in range(node.get("batch_dims", 0))
        ]
        places = b.concat([*samples, indices], -1)
        places.shape = (*(indices.shape or ())[:-1], len(samples) + indices.length(-1))
        return b.op("ScatterND", zeros(b, x), places, g, reduction="add")


class ScatterGradient(Backward):
    """g, less what was overwritten; for the updates, g at the indices"""

    ops = ("ScatterND", "ScatterElements", "Scatter")
    operands = 3

    def generate(self) -> Iterator[Case]:
        yield Case([(4, 2), ints(3, -3).reshape(2, 1), (2, 2)])
        yield Case([(4, 2), Input((5, 1), np.int64, (0, 3)), (5, 2)], reduction="add")
        yield Case([(2, 4), ints(3, 0, 1, -1).reshape(2, 2), (2, 2)], axis=1).of("ScatterElements")

    def backward(self, node: Node, index: int, g: Tensor, b: Builder) -> Tensor:
        _, indices, updates = node.inputs
        kind, reduction = "ND" if node.op == "ScatterND" else "Elements", node.get("reduction", "none")
        require(reduction in ("none", "add"), f"reduction={reduction} has no backward rule")
        if index:
            return b.op(f"Gather{kind}", g, indices, axis=node.get("axis"))
        return g if reduction == "add" else b.op(f"Scatter{kind}", g, indices, zeros(b, updates), axis=node.get("axis"))


class GridSampleGradient(Composite):
    """That of a weighted sum of one Gather for each corner of the cell"""

    ops = ("GridSample",)

    def generate(self) -> Iterator[Case]:
        operands: list[CaseInput] = [(1, 2, 3, 4), Input((1, 2, 3, 2), range=(-1.4, 1.4))]
        yield Case(operands).at_opset(22)
        yield Case(operands, padding_mode="reflection", align_corners=1).at_opset(22)

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        require("cubic" not in node["mode"], "cubic sampling has no backward rule")
        return GatheredGrid().reconstruct(node, b)
