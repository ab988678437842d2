"""Element-wise arithmetic that is exact in sums and products."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from onnx import TensorProto

from operators.base import Builder, Case, Decomposition, Input, Node, Tensor, floats, require, weights
from operators.base.terms import finite, pairwise, real, scaled, wide

LARGEST_POWER = 16


def single_exponent(node: Node) -> float | None:
    """The exponent of a Pow, if it is one constant for all elements."""
    exponent = node.inputs[1]
    if not exponent.is_constant or len(values := np.unique(exponent.array)) != 1:
        return None
    return float(values[0])


def whole_power(x: Tensor, exponent: int) -> Tensor:
    require(exponent <= LARGEST_POWER, f"exponent {exponent} is above {LARGEST_POWER}")
    if exponent == 1:
        return x
    root = whole_power(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


class Neg(Decomposition):
    """x * -1"""

    def generate(self) -> Iterator[Case]:
        yield Case([(1, 8, 5, 5)])
        yield Case([Input((2, 7), np.float16)])
        yield Case([Input((2, 7), np.int32)]).declined("int32")

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        return -real(node.inputs[0])


class DivByConstant(Decomposition):
    """x * (1 / c)"""

    ops = ("Div",)

    def matches(self, node: Node) -> bool:
        return super().matches(node) and node.inputs[1].is_constant

    def generate(self) -> Iterator[Case]:
        yield Case([(1, 3, 5, 5), np.float32(255)])
        yield Case([(2, 5, 3), floats(0.5, -3, 7)])
        yield Case([Input((1, 3, 4, 4), np.float16, (100, 60000)), np.float16(60000)])
        yield Case([(2, 3), floats(1, 0, 2)]).declined("zero")
        yield Case([Input((2, 3), np.int32), np.int32(2)]).declined("int32")

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        x, divisor = real(node.inputs[0]), wide(node.inputs[1])
        require(divisor.all(), "it divides by zero")
        return scaled(x, 1 / divisor)


class WholePower(Decomposition):
    """x * x * ..., by repeated squaring"""

    ops = ("Pow",)

    def matches(self, node: Node) -> bool:
        exponent = single_exponent(node)
        return super().matches(node) and (exponent is None or (exponent >= 0 and exponent.is_integer()))

    def generate(self) -> Iterator[Case]:
        for exponent in (0, 1, 2, 3, LARGEST_POWER):
            yield Case([Input((1, 4, 3, 3), range=(-1.5, 1.5)), np.float32(exponent)])
        yield Case([(3,), np.full((2, 1), 2, np.int64)])
        yield Case([(2, 3), np.array([1, 4, 0])])
        yield Case([(2, 3), np.float32(LARGEST_POWER + 1)]).declined("above 16")
        yield Case([Input((2, 3), range=(1, 2)), (2, 3)]).declined("run time")

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        x, exponents = real(node.inputs[0]), wide(node.inputs[1])
        require(np.all((exponents >= 0) & (exponents % 1 == 0)), "its exponents differ and are not all whole")
        if (exponent := single_exponent(node)) is not None and exponent > 0:
            return b.expand(whole_power(x, int(exponent)), node.outputs[0].dims)
        # One factor for each count: x where the exponent reaches it, else 1, so that no unused power overflows.
        largest = int(exponents.max(initial=1))
        require(largest <= LARGEST_POWER, f"exponent {largest} is above {LARGEST_POWER}")
        factors = [finite(x) * (exponents > count) + (exponents <= count) for count in range(largest)]
        return pairwise(Tensor.__mul__, factors)


class Variadic(Decomposition):
    """Sum, Mean, Max or Min of any number of operands, two at a time"""

    ops = ("Sum", "Mean", "Max", "Min")

    def matches(self, node: Node) -> bool:
        return super().matches(node) and (node.is_op("Sum", "Mean") or len(node.inputs) != 2)

    def generate(self) -> Iterator[Case]:
        for op in self.ops:
            yield Case([(1, 4, 3, 3), (4, 1, 1), (1, 4, 3, 3)]).of(op)
        yield Case([(2, 5), weights(5)]).of("Mean")
        yield Case([(2, 5)]).of("Mean")

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        operands = [real(x) for x in node.inputs]
        if node.op == "Mean":  # scaled first, since the sum may not fit FP16
            operands = [scaled(x, 1 / len(operands)) for x in operands]
        return pairwise(partial(b.op, node.op if node.is_op("Max", "Min") else "Add"), operands)


class Dropout(Decomposition):
    """x, outside training"""

    def generate(self) -> Iterator[Case]:
        yield Case([(1, 4, 3, 3)])
        yield Case([(2, 5), np.float32(0.3), np.bool_(False)]).giving(2)
        yield Case([(2, 5), np.float32(0), np.bool_(True)])
        yield Case([(2, 5), np.float32(0.3), np.bool_(True)], seed=1).declined("training")

    def reconstruct(self, node: Node, b: Builder) -> list[Tensor | None]:
        x = node.inputs[0]
        require(not node.get("training_mode") or node.get("ratio", 0.5) == 0, "in training mode it is random")
        return [x, b.constant(np.ones(x.dims, np.bool_)) if len(node.writes) > 1 else None]


class IdleCast(Decomposition):
    """x, where the type stays the same"""

    ops = ("Cast", "CastLike")

    def matches(self, node: Node) -> bool:
        return super().matches(node) and node.inputs[0].dtype == node.outputs[0].dtype != TensorProto.UNDEFINED

    def generate(self) -> Iterator[Case]:
        yield Case.graph("(float[2,5] x) => (float[2,5] y) { a = Tanh(x) c = Cast<to=1>(a) y = Relu(c) }")
        yield Case([(2, 5), (1,)]).of("CastLike")

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        return node.inputs[0]


class CastLike(Decomposition):
    """Cast(x), to the second operand's type"""

    def generate(self) -> Iterator[Case]:
        yield Case([Input((2, 5), np.bool_), floats(1)])

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        x, like = node.inputs
        require(like.numpy_dtype.kind in "fiub" and like.numpy_dtype.isbuiltin == 1, f"it casts to {like.numpy_dtype}")
        return b.cast(x, like.dtype)
