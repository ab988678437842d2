"""Element-wise operators that DLA has, at any rank and with any broadcast."""

from collections.abc import Iterator

import numpy as np

from operators.base import Builder, Case, Decomposition, Input, Node, Tensor, floats, require, weights
from operators.base.terms import cancels, scale_and_shift, wide
from operators.ir import bounds
from operators.ir.fp16 import FP16_MAX, to_fp16
from operators.lowerings.lowering import Lowering
from operators.views.elementwise import combine, each
from operators.views.layers import Layers
from operators.views.value import Value


class Activation(Lowering):
    """The same layer, on whatever rank-4 tensor holds the input"""

    ops = ("Relu", "Sigmoid", "Tanh", "LeakyRelu", "Abs", "Clip")

    def matches(self, node: Node) -> bool:
        if not node.is_op("Clip"):
            return super().matches(node)
        return len(node.reads) == 3 and all(x.is_constant for x in node.inputs[1:]) and not node.inputs[1].array.any()

    def generate(self) -> Iterator[Case]:
        for op in self.ops[:-1]:
            yield Case([(2, 3, 5)]).of(op)
        yield Case([(3, 5), np.float32(0), np.float32(1)]).of("Clip")
        yield Case([(1, 2, 3, 4, 5, 6)])
        yield Case([(1, 2, 8400)])
        yield Case([(1, 8209)])  # a prime
        yield Case([()])
        yield Case([Input((2, 3), np.int32)]).of("Abs").declined("int32")

    def reconstruct(self, node: Node, layers: Layers) -> Value:
        x, limits = layers.value(node.inputs[0]), [bound.array.reshape(()) for bound in node.inputs[1:]]
        return each(layers, x, lambda tensor: layers.add(node.op, tensor, *limits, **node.attrs))


class Arithmetic(Lowering):
    """The same layer, with broadcasts widened; a scalar or per-channel constant is a BatchNormalization"""

    ops = ("Add", "Sub", "Mul", "Max", "Min")

    def matches(self, node: Node) -> bool:
        return super().matches(node) and len(node.inputs) == 2

    def generate(self) -> Iterator[Case]:
        for op in self.ops:
            yield Case([(2, 3, 5), (5,)]).of(op)
            yield Case([weights(5), (2, 3, 5)]).of(op)
        yield Case([(1, 4, 5, 6), (1, 1, 5, 6)]).of("Mul")
        yield Case([(1, 4, 5, 1), (1, 4, 1, 6)]).of("Sub")
        yield Case([(2, 4, 5, 6), (1, 4, 5, 6)])
        yield Case([(1, 4, 5, 6), floats(2.5)]).of("Mul")
        yield Case([(1, 4, 5, 6), weights(5, 6)])
        yield Case([(3, 5), floats(0)]).of("Min")
        yield Case([Input((2, 3, 5), np.float16), weights(3, 1).astype(np.float16)]).of("Sub")
        yield Case([(1, 4, 5, 6), (1, 4, 1, 1)]).of("Mul").using(target="dla-xavier")

    def reconstruct(self, node: Node, layers: Layers) -> Value:
        require(node.outputs[0].size, "a tensor is empty")
        first, second = (x.array if x.is_constant else layers.value(x) for x in node.inputs)
        return combine(layers, node.op, first, second)


class BatchNormalization(Decomposition):
    """x * scale / sqrt(variance + epsilon) + shift, as one Scale of rank 4"""

    def generate(self) -> Iterator[Case]:
        parameters = [weights(4), weights(4) * 2, weights(4) - 1, weights(4) ** 2]
        yield Case([(2, 4), *parameters])
        yield Case([(1, 4, 2, 3, 5), *parameters], epsilon=0.01)

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        require(not node.get("training_mode") and len(node.writes) == 1, "it is in training mode")
        x = node.inputs[0]
        vectors = (*scale_and_shift(node), wide(node.inputs[2]), wide(node.inputs[3]))
        scale, shift, bias, mean = (vector.reshape(-1, *[1] * (x.rank - 2)) for vector in vectors)
        if cancels(np.zeros(1), mean * scale) and np.abs(mean).max() <= FP16_MAX:
            rounded = to_fp16(mean).astype(np.float64)
            x, shift = x - rounded, bias + (rounded - mean) * scale
        return b.op("Add", x * scale, shift)


class PRelu(Decomposition):
    """max(x, slope * x) for slopes up to 1, else relu(x) - slope * relu(-x)"""

    def generate(self) -> Iterator[Case]:
        yield Case([(2, 4, 5), weights(4, 1)])
        yield Case([(1, 4, 5, 6), floats(0.25, 1, -2, 0).reshape(4, 1, 1)])
        yield Case([(1, 2, 5, 6), floats(0.25, 3).reshape(2, 1, 1)])
        yield Case([(2, 4, 5), floats(0.25)])
        yield Case([(1, 4, 3, 5), (4, 1, 1)])

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        x, slope = node.inputs
        if slope.is_constant and len(slopes := np.unique(slope.array)) == 1:
            return b.op("LeakyRelu", x, alpha=slopes.item())
        if slope.is_constant and slope.array.max() <= 1 and bounds.of(x).finite:
            return b.op("Max", x, x * slope)
        return b.relu(x) - b.relu(-x) * slope
