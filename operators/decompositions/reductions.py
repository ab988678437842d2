"""Reductions that are exact in sums, maxima and products."""

from collections.abc import Iterator

import numpy as np

from operators.base import Builder, Case, Decomposition, Input, Node, Tensor, ints, require
from operators.base.terms import real, reduced_axes


class ReduceMin(Decomposition):
    """-max(-x)"""

    def generate(self) -> Iterator[Case]:
        yield Case([(1, 4, 9, 5)], axes=[2, 3])
        yield Case([(3, 4, 5), ints(-2)], keepdims=0).at_opset(18)
        yield Case([(3, 4)])

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        return -b.max(-real(node.inputs[0]), reduced_axes(node), node["keepdims"])


class SumOfMagnitudes(Decomposition):
    """sum(abs(x)) or sum(x * x)"""

    ops = ("ReduceL1", "ReduceSumSquare")

    def generate(self) -> Iterator[Case]:
        for op in self.ops:
            yield Case([(1, 4, 9, 5)], axes=[1]).of(op)
            yield Case([(3, 4, 5), ints(0, -1)], keepdims=0).of(op).at_opset(18)

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        x = real(node.inputs[0])
        return b.sum(b.op("Abs", x) if node.op == "ReduceL1" else x * x, reduced_axes(node), node["keepdims"])


class ReduceProd(Decomposition):
    """first half * second half, until one value is left"""

    def generate(self) -> Iterator[Case]:
        yield Case([(1, 7, 3, 5)], axes=[1])
        yield Case([(3, 2, 2)], keepdims=0)
        yield Case([Input((3, 2), np.int64)]).declined("int64")

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        x, axes = real(node.inputs[0]), reduced_axes(node)
        require(x.size, "its input is empty")
        for axis in axes:
            odd_ones = []
            while (length := x.length(axis)) > 1:
                half = length // 2
                if length % 2:
                    odd_ones.append(b.slice(x, axis, length - 1, length))
                x = b.slice(x, axis, 0, half) * b.slice(x, axis, half, 2 * half)
            for factor in odd_ones:
                x = x * factor
        return x if node["keepdims"] else b.squeeze(x, *axes)
