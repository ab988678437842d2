"""Division, roots and logarithms, which hold only on a range that the graph proves or real inputs show."""

from collections.abc import Iterator

import numpy as np

from operators.base import Approximation, Builder, Case, Decomposition, Input, Node, Tensor, ints, require
from operators.base.terms import MIXED, finite, real, reduced_axes
from operators.decompositions import powers
from operators.decompositions.arithmetic import single_exponent, whole_power
from operators.decompositions.logic import select
from operators.decompositions.smooth import polynomial
from operators.ir import bounds
from operators.ir.decline import RangeDecline
from operators.ir.fp16 import FP16_MAX

LONGEST_LOG_SOFTMAX = 1 << 16

_ROOT_SHORTFALL = 7e-6  # the most by which a root is too small, below the first knot


def span(x: Tensor, least: float) -> tuple[float, float]:
    """The magnitudes to build a form for. Observed ranges do not narrow it, since other inputs may exceed them."""
    low, high = bounds.proven(x)
    return max(low, -high, least), max(min(max(high, -low), powers.LARGEST_OPERAND), least)


def inverse(b: Builder, x: Tensor) -> Tensor:
    require(bounds.is_clear_of_zero(real(x)), "its divisor is not known to stay clear of 0", RangeDecline)
    low, high = span(x, bounds.SMALLEST_DIVISOR)
    if bounds.of(x).observed:  # other inputs may have the other sign
        sign = b.clip(b.clip(x, 0, 1) * (1 / bounds.SMALLEST_DIVISOR), 0, 1) * 2 - 1
        return powers.reciprocal(b, b.op("Abs", x), low, high) * sign
    return powers.reciprocal(b, x, low, high) if bounds.of(x).low > 0 else -powers.reciprocal(b, -x, low, high)


def inverse_root(b: Builder, x: Tensor) -> Tensor:
    require(bounds.of(real(x)).low >= 0, "its operand is not known to be 0 or more", RangeDecline)
    return powers.rsqrt(b, finite(x), *span(x, powers.SMALLEST_RADICAND))


def _root_error(node: Node) -> float:
    return _ROOT_SHORTFALL if bounds.of(node.inputs[0]).low < powers.SMALLEST_RADICAND else 0.0


def _positive(op: str, *, floor: float = 0.01) -> Case:
    """A graph that proves the range of `p`."""
    return Case.graph(f"""(float[1,4,3,3] x) => (float[1,4,3,3] y) <float floor = {{{floor}}}, float half = {{0.5}}>
        {{ a = Abs(x)  p = Add(a, floor)  y = {op} }}""")


class Reciprocal(Decomposition):
    """y = chords of 1 / x between powers of two, then twice y = y * (2 - x * y); Div(a, x) is a * y"""

    ops = ("Reciprocal", "Div")
    approximation = Approximation(f"abs(x) >= 2^-15, {bounds.SHOWN}", 1.3e-5, 2e-3, "relative")

    def matches(self, node: Node) -> bool:
        return super().matches(node) and not node.inputs[-1].is_constant

    def generate(self) -> Iterator[Case]:
        yield _positive("Reciprocal(p)")
        yield _positive("Div(x, p)", floor=1e-4)
        yield Case([(2, 5, 3), Input((2, 5, 1), range=(-300, -0.5))]).of("Div").using(load_inputs=True)
        yield Case([Input((2, 5), np.float16, (0.01, 50))]).using(load_inputs=True)
        yield Case([(2, 5), Input((2, 5), range=(1, 2))]).of("Div").declined("--load-inputs")
        yield Case([(2, 5)]).using(load_inputs=True).declined("clear of 0")
        yield _positive("Div(x, p)", floor=1e-9).declined("clear of 0")

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        y = inverse(b, node.inputs[-1])
        return node.inputs[0] * y if node.op == "Div" else y


class Sqrt(Decomposition):
    """x * y, with y = chords of 1 / sqrt(x) between powers of two, corrected by a series in 1 - x * y * y"""

    approximation = Approximation(
        "x = 0 or x >= 2^-28; never negative, by proof or in the samples", 1e-5, 2e-3, "relative"
    )

    def generate(self) -> Iterator[Case]:
        yield _positive("Sqrt(p)", floor=0.0)
        yield Case([Input((2, 5), np.float16, (0, 3000))]).using(load_inputs=True)
        yield Case([Input((2, 5), range=(0, 9))]).declined("--load-inputs")

    def error_near_zero(self, node: Node) -> float:
        return _root_error(node)

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        return node.inputs[0] * inverse_root(b, node.inputs[0])


class HalfOrNegativePower(Decomposition):
    """a whole power of Sqrt(x), of Reciprocal(x), or of both"""

    ops = ("Pow",)
    approximation = Approximation("as for Sqrt and Reciprocal", 3e-5, 3e-3, "relative")

    def matches(self, node: Node) -> bool:
        exponent = single_exponent(node)
        return super().matches(node) and exponent is not None and (exponent < 0 or not exponent.is_integer())

    def generate(self) -> Iterator[Case]:
        yield _positive("Pow(p, half)")
        for exponent in (-2, -0.5, 1.5):
            yield Case([Input((2, 5), range=(0.1, 9)), np.float32(exponent)]).using(load_inputs=True)
        yield Case([Input((2, 5), range=(0.1, 9)), np.float32(0.3)]).declined("multiple of 1/2")

    def error_near_zero(self, node: Node) -> float:
        return _root_error(node) if single_exponent(node) == 0.5 else 0.0

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        x, exponent = real(node.inputs[0]), float(node.inputs[1].array.flat[0])
        require((2 * exponent).is_integer(), f"exponent {exponent:g} is not a multiple of 1/2")
        if exponent < 0 and not exponent.is_integer() and bounds.of(x).low >= powers.SMALLEST_RADICAND:
            root = inverse_root(b, x)
            if bounds.proven(x)[1] > FP16_MAX:
                root = root * (1 - powers.is_infinite(b, x))
            x, exponent = root, -2 * exponent
        elif not exponent.is_integer():
            x, exponent = b.op("Sqrt", x), 2 * exponent
        x = b.op("Reciprocal", x) if exponent < 0 else x
        return b.expand(whole_power(x, int(abs(exponent))), node.outputs[0].dims)


class Log(Decomposition):
    """c + the sum of tanh(x * r^k) * log(r) over k"""

    approximation = Approximation(f"x >= 2^-15, {bounds.SHOWN}", 2e-5, 1.5e-2, magnifiable=True)

    def generate(self) -> Iterator[Case]:
        yield _positive("Log(p)")
        yield Case([Input((2, 5), range=(0.001, 9000))]).using(load_inputs=True)
        yield Case([Input((2, 5), range=(1, 2))]).declined("--load-inputs")

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        x = real(node.inputs[0])
        require(bounds.is_clear_of_zero(x) and bounds.of(x).low > 0, "it is not known to stay above 0", RangeDecline)
        return powers.log(b, x, *span(x, bounds.SMALLEST_DIVISOR))


class LogSoftmax(Decomposition):
    """x - max(x) + log(max(softmax(x))), where the largest of n shares lies between 1 / n and 1"""

    ops = ("LogSoftmax", "ReduceLogSumExp")
    approximation = Approximation("any x", 5e-5, 6e-3, MIXED)

    def generate(self) -> Iterator[Case]:
        yield Case([(5, 1, 37)], axis=2)
        yield Case([Input((1, 6, 3, 3), range=(-200, 200))], axis=1)
        yield Case([Input((2, 1000), np.float16)])
        yield Case([(3, 4, 5), ints(0, 2)], keepdims=0).of("ReduceLogSumExp").at_opset(18)
        yield Case.graph("(float[2,5] x) => (float[2,5] y) { e = Exp(x)  y = LogSoftmax(e) }").declined("infinite")

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        x = finite(real(node.inputs[0]))
        if node.op == "LogSoftmax":
            return x - b.max(x, [node.axis()]) + self._log_of_largest_share(b, x, node.axis())
        axes = reduced_axes(node)
        kept = [axis for axis in range(x.rank) if axis not in axes]
        rows = b.reshape(b.transpose(x, kept + axes), [*map(x.length, kept), int(np.prod([*map(x.length, axes)]))])
        total = b.max(rows, [len(kept)]) - self._log_of_largest_share(b, rows, len(kept))
        return b.reshape(total, node.outputs[0].dims)

    def _log_of_largest_share(self, b: Builder, x: Tensor, axis: int) -> Tensor:
        length = x.length(axis)
        require(0 < length <= LONGEST_LOG_SOFTMAX, f"its axis of {length} is not within 1 to {LONGEST_LOG_SOFTMAX}")
        shares = b.op("Softmax", x, axis=axis)
        largest = b.max(shares, [axis])
        # A share near 1 has lost its distance from 1, which the sum of the small shares still holds.
        rest = b.sum(shares * b.clip(shares * -4 + 2, 0, 1), [axis])
        near_one = b.clip(largest * 64 - 62, 0, 1)
        series = rest * polynomial(rest, (-1 / 3, -1 / 2, -1))
        return select(b, near_one, series, powers.log(b, largest, 1 / length, 1), largest.dims)
