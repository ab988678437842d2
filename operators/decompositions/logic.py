"""Booleans as the floats 0 and 1."""

from collections.abc import Iterator

import numpy as np
from onnx import TensorProto

from operators.base import Builder, Case, Decomposition, Input, Node, Shape, Tensor, floats
from operators.base.terms import SPELLED_OUT, finite, is_filled_with, real


def mask(*shape: int) -> Input:
    return Input(shape, np.bool_)


def as_bool(b: Builder, x: Tensor) -> Tensor:
    """The Cast of a float that is known to be 0 or 1. Unlike any other Cast to bool, it computes nothing."""
    if x.is_constant:
        return b.cast(x, TensorProto.BOOL)
    result = b.op("Cast", x, to=TensorProto.BOOL, domain=SPELLED_OUT)
    result.dtype, result.shape = TensorProto.BOOL, x.shape
    return result


def select(b: Builder, keep: Tensor, kept: Tensor, other: Tensor, shape: Shape) -> Tensor:
    """`kept` where `keep` is 1 and `other` where it is 0. One product is always 0, so nothing is rounded."""
    if is_filled_with(other, 0):
        return b.expand(keep * finite(kept), shape)
    dropped = (1 - keep) * finite(other)
    return b.expand(dropped if is_filled_with(kept, 0) else keep * finite(kept) + dropped, shape)


class Logic(Decomposition):
    """And is a * b, Or is max(a, b), Xor is abs(a - b), and Not is 1 - a"""

    ops = ("And", "Or", "Xor", "Not", "Equal")

    def matches(self, node: Node) -> bool:
        return super().matches(node) and node.inputs[0].dtype == TensorProto.BOOL

    def generate(self) -> Iterator[Case]:
        for op in ("And", "Or", "Xor", "Equal"):
            yield Case([mask(1, 4, 3, 5), mask(1, 4, 3, 5)]).of(op)
            yield Case([mask(3, 1, 5), mask(4, 5)]).of(op)
        yield Case([mask(4, 3), np.array([True, False, True])]).of("Xor")
        yield Case([mask(2, 3, 5)]).of("Not")

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        x, *others = (b.cast(operand, TensorProto.FLOAT) for operand in node.inputs)
        if node.op == "And":
            x = x * others[0]
        elif node.op == "Or":
            x = b.op("Max", x, others[0])
        elif others:
            x = b.op("Abs", x - others[0])
        return as_bool(b, 1 - x if node.is_op("Not", "Equal") else x)


class Where(Decomposition):
    """c * a + (1 - c) * b"""

    def generate(self) -> Iterator[Case]:
        yield Case([mask(1, 4, 3, 5), (1, 4, 3, 5), (1, 4, 3, 5)])
        yield Case([mask(3, 1), (5,), floats(-100)])
        yield Case([mask(3, 1), np.zeros((3, 5), np.float32), (3, 1)])
        yield Case([np.array([True, False, True]), Input((2, 3), np.float16), Input((2, 3), np.float16)])
        yield Case([mask(2, 3), (2, 3), floats(-np.inf)]).declined("infinite")
        yield Case.graph("""(bool[1,2,3,4] m, float[1,2,3,4] x) => (float[1,2,3,4] y) {
            e = Exp(x)  y = Where(m, e, x) }""").declined("infinite")
        yield Case([mask(2, 3), Input((2, 3), np.int64), Input((2, 3), np.int64)]).declined("int64")

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        condition, kept, other = node.inputs
        dtype = TensorProto.FLOAT if kept.dtype == TensorProto.BOOL else real(kept).dtype
        keep, chosen, other = (b.cast(operand, dtype) for operand in (condition, kept, other))
        result = select(b, keep, chosen, other, node.outputs[0].dims)
        return as_bool(b, result) if kept.dtype == TensorProto.BOOL else result
