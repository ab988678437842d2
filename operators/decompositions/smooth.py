"""Smooth activations at any scale.

Each is a fitted polynomial of a variable that cannot leave [0, 1], set in a form that is right in both tails.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from operators.base import Approximation, Builder, Case, Decomposition, Input, Node, Tensor, require
from operators.base.terms import MIXED, real, scaled
from operators.decompositions import fitted, powers
from operators.ir.fp16 import FP16_MAX


def polynomial(t: Tensor, coefficients: Sequence[float], limit: float = 1) -> Tensor:
    """p(t / limit) by Horner's rule, highest power first."""
    total = t * (coefficients[0] / limit) + coefficients[1]
    for coefficient in coefficients[2:]:
        total = scaled(total * t, 1 / limit) + coefficient
    return total


def _size(b: Builder, x: Tensor, limit: float) -> Tensor:
    return b.clip(b.op("Abs", x), 0, limit)


def _cases(**attrs: float | str) -> Iterator[Case]:
    yield Case([Input((1, 8, 5, 5), range=(-8, 8))], **attrs)
    yield Case([Input((2, 7, 3), range=(-500, 500))], **attrs)
    yield Case([Input((3, 7), np.float16)], **attrs)


class Gelu(Decomposition):
    """x * sigmoid(x * p(tanh(x * x / 32)))"""

    approximation = Approximation("any x", 1.3e-5, 1.5e-3, MIXED, magnifiable=True)

    def generate(self) -> Iterator[Case]:
        yield from _cases()
        yield from _cases(approximate="tanh")
        yield Case([(2, 7)]).using(exact=True).declined("--exact")

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        x = real(node.inputs[0])
        # A square that overflows only saturates the Clip or the Tanh.
        square = x * (1 / fitted.GELU_WIDTH) * x
        if node.get("approximate") == "tanh":  # (1 + tanh(u)) / 2 is sigmoid(2 u)
            slope = math.sqrt(8 / math.pi)
            return x * b.sigmoid(x * (b.clip(square, 0, 1) * (0.044715 * slope * fitted.GELU_WIDTH) + slope))
        return x * b.sigmoid(x * polynomial(b.tanh(square), fitted.GELU))


class Erf(Decomposition):
    """tanh(x * p(min(abs(x), 4)))"""

    approximation = Approximation("any x", 5e-6, 1e-3, magnifiable=True)

    def generate(self) -> Iterator[Case]:
        yield from _cases()

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        x = real(node.inputs[0])
        return b.tanh(x * polynomial(_size(b, x, fitted.ERF_RANGE), fitted.ERF, fitted.ERF_RANGE))


class Mish(Decomposition):
    """x * s * p(s), with s = sigmoid(x - 3 / 8)"""

    approximation = Approximation("any x", 1.5e-5, 2e-3, MIXED, magnifiable=True)

    def generate(self) -> Iterator[Case]:
        yield from _cases()

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        x = real(node.inputs[0])
        s = b.sigmoid(x - fitted.MISH_CENTRE)
        return x * (s * polynomial(s, fitted.MISH))


class Softplus(Decomposition):
    """relu(x) + s * p(s), with s = sigmoid(-abs(x))"""

    approximation = Approximation("any x", 1e-5, 1.5e-3, MIXED)

    def generate(self) -> Iterator[Case]:
        yield from _cases()

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        x = real(node.inputs[0])
        s = b.sigmoid(-b.op("Abs", x))
        return b.relu(x) + s * polynomial(s, fitted.SOFTPLUS)


class Elu(Decomposition):
    """relu(x) + alpha * t * p(t), with t = tanh(relu(-x) / 2); Selu and Celu scale it"""

    ops = ("Elu", "Selu", "Celu")
    approximation = Approximation("any x", 3e-5, 3e-3, MIXED, magnifiable=True)

    def generate(self) -> Iterator[Case]:
        yield from _cases()
        yield Case([(2, 7)], alpha=-0.3)
        yield Case([(2, 7)]).of("Selu")
        yield Case([(2, 7)], alpha=2.0, gamma=0.5).of("Selu")
        yield Case([(2, 7)], alpha=2.0).of("Celu")
        yield Case([(2, 7)], alpha=-1.0).of("Celu").declined("without bound")

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        x, alpha, gamma = real(node.inputs[0]), node["alpha"], node.get("gamma", 1)
        width = alpha if node.op == "Celu" else 1
        require(width > 0, f"with alpha {alpha:g} it grows without bound")
        t = b.tanh(b.relu(scaled(x, -0.5 / width)))
        return scaled(b.relu(x), gamma) + t * polynomial(t, [alpha * gamma * value for value in fitted.EXPM1])


class Softsign(Decomposition):
    """x * Reciprocal(1 + abs(x))"""

    approximation = Approximation("any x", 1.3e-5, 2e-3, magnifiable=True)

    def generate(self) -> Iterator[Case]:
        yield from _cases()

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        x, unit = real(node.inputs[0]), 1 / 8  # keeps the reciprocal of the largest x among FP16's normal numbers
        return x * powers.reciprocal(b, b.op("Abs", x) * unit + unit, unit, (FP16_MAX + 1) * unit) * unit
