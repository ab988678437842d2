"""Element-wise operators of several operands, which broadcast."""

from abc import abstractmethod
from collections.abc import Iterator

import numpy as np

from operators.base import Builder, Case, Input, Node, Tensor, floats
from operators.gradient.rule import Backward, only_where, unbroadcast

_POSITIVE = Input((2, 3), range=(0.5, 2))


class _Broadcasting(Backward):
    operands = None

    @abstractmethod
    def share(self, node: Node, index: int, g: Tensor, b: Builder) -> Tensor:
        """The gradient by an operand, still in the shape of the result."""

    def backward(self, node: Node, index: int, g: Tensor, b: Builder) -> Tensor:
        x = node.inputs[index]
        others = [other for other in node.reads if other is not x]
        return b.cast(unbroadcast(b, self.share(node, index, g, b), x, others), x.dtype)


class SumGradient(_Broadcasting):
    """g, -g or g / n, summed over what was broadcast"""

    ops = ("Add", "Sub", "Sum", "Mean", "Mod")

    def generate(self) -> Iterator[Case]:
        yield Case([(2, 1, 3), (4, 1)])
        yield Case([(), (2, 3)]).of("Sub").at_opset(7)
        yield Case([(3,), (2, 1), (1, 1, 3)]).of("Mean")
        yield Case([(2, 3), _POSITIVE], fmod=1).of("Mod")
        text = "(float[A,3] p, float[B,3] q) => (float[A,3] y) { y = Sum(p, q, p) }"
        yield from (Case.graph(text, (2, 3), (rows, 3)) for rows in (1, 2))

    def share(self, node: Node, index: int, g: Tensor, b: Builder) -> Tensor:
        if node.op == "Mod" and index:
            return g * b.op("Round", (node.outputs[0] - node.inputs[0]) / node.inputs[1])
        return g / len(node.inputs) if node.op == "Mean" else -g if node.op == "Sub" and index else g


class ProductGradient(_Broadcasting):
    """g b and g a; for a quotient, g / b and -g y / b"""

    ops = ("Mul", "Div")

    def generate(self) -> Iterator[Case]:
        yield Case([(2, 1, 3), (4, 1)])
        yield Case([(3,), _POSITIVE]).of("Div")
        yield Case.graph("(float[N,3] x) => (float[N,3] y) { y = Mul(x, x) }")

    def share(self, node: Node, index: int, g: Tensor, b: Builder) -> Tensor:
        if node.op == "Mul":
            return g * node.inputs[1 - index]
        return -(g / node.inputs[1] * node.outputs[0]) if index else g / node.inputs[1]


class PowGradient(_Broadcasting):
    """g p x^(p - 1) and g y log(x)"""

    ops = ("Pow",)

    def generate(self) -> Iterator[Case]:
        yield Case([_POSITIVE, (3,)])
        yield Case([(2, 3), np.float32(2)])
        yield Case([(2, 3), np.int64(3)])
        yield Case([Input((4,), values=floats(0, 0, 0, -2)), floats(0, 1, 2, -1)])

    def share(self, node: Node, index: int, g: Tensor, b: Builder) -> Tensor:
        x, power = node.inputs[0], b.cast(node.inputs[1], node.inputs[0].dtype)
        if index:
            return g * node.outputs[0] * b.op("Log", b.op("Where", b.op("Equal", x, 0), 1, x))
        if power.is_constant and np.all(power.array == 2):
            return g * x * 2
        return g * power * b.op("Pow", x, b.op("Where", b.op("Equal", power, 0), 0, power - 1))  # not 0 * 0^-1


class ExtremeGradient(_Broadcasting):
    """g for the operand that wins, in equal parts at a tie"""

    ops = ("Max", "Min")

    def generate(self) -> Iterator[Case]:
        yield Case([(2, 3), (3,)])
        yield Case([(2, 3), (2, 1), (3,)]).of("Min")
        yield Case([Input((3,), values=floats(1, 2, 3)), Input((3,), values=floats(3, 2, 1))])

    def share(self, node: Node, index: int, g: Tensor, b: Builder) -> Tensor:
        beaten = [b.op("Less" if node.op == "Max" else "Greater", x, node.outputs[0]) for x in node.inputs]
        winners, *rest = (1 - b.cast(each, g.dtype) for each in beaten)
        return b.op("Where", beaten[index], 0, g / sum(rest, winners))


class WhereGradient(_Broadcasting):
    """g for the operand that was chosen"""

    ops = ("Where",)

    def generate(self) -> Iterator[Case]:
        yield Case([Input((4, 1, 3), bool), (2, 3), (1,)])

    def share(self, node: Node, index: int, g: Tensor, b: Builder) -> Tensor:
        return b.op("Where", node.inputs[0], *((g, 0) if index == 1 else (0, g)))


class PReluGradient(_Broadcasting):
    """g or g slope, and g min(x, 0)"""

    ops = ("PRelu",)

    def generate(self) -> Iterator[Case]:
        yield Case([(2, 3, 4), (3, 1)])

    def share(self, node: Node, index: int, g: Tensor, b: Builder) -> Tensor:
        x, slope = node.inputs
        return g * b.op("Min", x, 0) if index else b.op("Where", b.op("Greater", x, 0), g, g * slope)


class ClipGradient(_Broadcasting):
    """g for x between the bounds, else for the bound that holds"""

    ops = ("Clip",)

    def generate(self) -> Iterator[Case]:
        yield Case([(3, 4), np.float32(0), np.float32(1.5)])
        yield Case([(3, 4)], min=-1.0).at_opset(10)
        yield Case([(3, 4), None, ()])
        yield from (Case([(3, 4), Input((), range=(low, 1)), Input((), range=(0, 0.5))]) for low in (-9, 0.9))

    def share(self, node: Node, index: int, g: Tensor, b: Builder) -> Tensor:
        x, low, high = node.inputs[0], node.optional(1) or node.attrs.get("min"), node.optional(2)
        high = high or node.attrs.get("max")
        if index:
            x = x if low is None else b.op("Max", x, low)  # `max` wins where the bounds cross
        if index == 2:
            return only_where(b, b.op("Greater", x, high), g)
        if high is not None:
            g = b.op("Where", b.op("Greater", x, high), 0, g)
        if low is None:
            return g
        below = b.op("Less", node.inputs[0], low)
        return only_where(b, below, g) if index else b.op("Where", below, 0, g)
