"""Exp, Sin and Cos. Each brings x into a short range by exact steps, and is a polynomial there."""

import math
from collections.abc import Iterator

import numpy as np

from operators.base import Approximation, Builder, Case, Decomposition, Input, Node, Tensor, require
from operators.base.terms import finite, real
from operators.decompositions import fitted
from operators.decompositions.smooth import polynomial
from operators.ir import bounds
from operators.ir.bounds import LARGEST_ANGLE, LARGEST_EXPONENT, SHOWN
from operators.ir.decline import RangeDecline
from operators.ir.fp16 import FP16_NORMAL

_PLAIN_SQUARINGS = 2  # small results keep their digits in these, and results near 1 in the others
_EXP_ERROR = 5e-5


def _of_clipped(op: str, low: float, high: float) -> Case:
    """A graph that proves the range."""
    text = f"(float[1,4,6,6] x) => (float[1,4,6,6] y) <float low = {{{low}}}, float high = {{{high}}}>"
    return Case.graph(f"{text} {{ c = Clip(x, low, high)  y = {op}(c) }}", Input((1, 4, 6, 6), range=(low, high)))


class Exp(Decomposition):
    """(1 + u) ^ 16, with u = t * p(t) and t = x / 16; the first two squarings are u = u * (u + 2)"""

    approximation = Approximation(f"exp(x) <= e^{LARGEST_EXPONENT}, {SHOWN}", _EXP_ERROR, 3.5e-2, "relative")

    def generate(self) -> Iterator[Case]:
        yield _of_clipped("Exp", -1.0, 1.0)
        yield _of_clipped("Exp", -100.0, float(LARGEST_EXPONENT))
        yield Case.graph("(float[2,9] x) => (float[2,9] y) { s = Mul(x, x)  n = Neg(s)  y = Exp(n) }")
        yield Case([Input((2, 30, 4), range=(-30, 8))]).using(load_inputs=True)
        yield Case([Input((2, 30), np.float16, (-2, 2))]).using(load_inputs=True)
        yield _of_clipped("Exp", 0.0, 12.0).declined("FP16")
        yield Case([Input((2, 30), range=(9, 10))]).using(load_inputs=True).declined("even by the given inputs")
        yield Case([(2, 5)]).declined("--load-inputs")

    def error_near_zero(self, node: Node) -> float:
        return _EXP_ERROR * FP16_NORMAL if bounds.of(node.outputs[0]).low < FP16_NORMAL else 0.0

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        x = real(node.inputs[0])
        require(bounds.is_in_range(node), "its result is not known to stay within FP16's range", RangeDecline)
        low, high = bounds.proven(x)
        if low < fitted.EXP_FLOOR or high > LARGEST_EXPONENT:  # beyond what was seen it saturates, and stays finite
            x = b.clip(x, fitted.EXP_FLOOR, LARGEST_EXPONENT)
        t = x * 2.0**-fitted.EXP_SQUARINGS
        u = t * polynomial(t, fitted.EXP)
        for _ in range(fitted.EXP_SQUARINGS - _PLAIN_SQUARINGS):
            u = u * (u + 2)
        y = u + 1
        for _ in range(_PLAIN_SQUARINGS):
            y = y * y
        return y


class Sin(Decomposition):
    """t * p(t * t), with t = x mirrored at the crests until it is within pi / 2; Cos(x) is Sin(pi / 2 - abs(x))"""

    ops = ("Sin", "Cos")
    approximation = Approximation(
        f"abs(x) <= {LARGEST_ANGLE}, by proof or in the samples", 2e-5, 6e-2, magnifiable=True
    )

    def generate(self) -> Iterator[Case]:
        for op in self.ops:
            yield _of_clipped(op, -1.5, 1.5)
            yield _of_clipped(op, -float(LARGEST_ANGLE), float(LARGEST_ANGLE))
            yield Case([Input((2, 30, 3), range=(-126, 126))]).of(op).using(load_inputs=True)
        yield Case([Input((2, 30), np.float16, (0, 3))]).using(load_inputs=True)
        yield _of_clipped("Cos", 0.0, 200.0).declined("FP16")
        yield Case([Input((2, 30), range=(100, 200))]).using(load_inputs=True).declined("even by the given inputs")
        yield Case([(2, 5)]).declined("--load-inputs")

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        reason = f"its angle is not known to stay within {LARGEST_ANGLE}, past which FP16 holds too little of it"
        require(bounds.is_in_range(node), reason, RangeDecline)
        t, known = finite(real(node.inputs[0])), bounds.of(node.inputs[0])
        reach = max(-known.low, known.high, LARGEST_ANGLE if known.observed else 0)
        if node.op == "Cos":
            t, reach = math.pi / 2 - b.op("Abs", t), reach - math.pi / 2
        # Each pair of mirrors leaves a third of the range, and does not round what lies between them.
        for power in reversed(range(math.ceil(math.log(max(reach / (math.pi / 2), 1), 3)))):
            twice_the_crest = math.pi * 3**power
            t = b.op("Min", t, twice_the_crest - t)
            t = b.op("Max", t, -twice_the_crest - t)
        return b.clip(t * polynomial(t * t, fitted.SIN), -1, 1)  # later proofs rest on these bounds
