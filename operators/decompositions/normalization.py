"""Norms at any scale.

A variance can span more than FP16 holds, so the values are first brought near 1 by a rough factor, which cancels.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from operators.base import (
    Approximation,
    Bounds,
    Builder,
    Case,
    Decomposition,
    Input,
    Node,
    Tensor,
    floats,
    ints,
    require,
    weights,
)
from operators.base.terms import MIXED, SPELLED_OUT, affine, finite, real, reduced_axes, scaled
from operators.decompositions import powers
from operators.ir.fp16 import FP16_MAX

_MOST_SIZED_BY_MEAN = 2048  # among more values, one outlier's square could overflow unless the largest sets the scale
_MOST_VALUES = 1 << 26
_LEAST_DIVISOR = 2.0**-12  # with a lower first knot, Newton's steps would overflow FP16 at 0
_NEGLIGIBLE = 2.0**-27  # far below FP16's smallest value
_SLACK = 4  # the rough factor's square is within this of its aim, with room to spare

_AT_ANY_SCALE = Approximation("any x", 1e-5, 2e-3, MIXED)


def _count(x: Tensor, axes: Sequence[int]) -> int:
    count = math.prod(map(x.length, axes))
    require(0 < count <= _MOST_VALUES, f"it normalises over {count} values, not within 1 to {_MOST_VALUES}")
    return count


def _rough_factor(b: Builder, size: Tensor, floor: float, aim: float) -> Tensor:
    """aim / (size + floor), within a quarter."""
    knots = np.append(0, 2.0 ** np.arange(math.ceil(math.log2(floor)), 18, 2))
    return powers.hinges(b, size, FP16_MAX, knots, 0.8 * aim / (knots + floor))


def _centred(b: Builder, x: Tensor, axes: Sequence[int]) -> tuple[Tensor, float]:
    """gain * (x - mean(x)), and that gain, which makes the weights of centring exact in FP16."""
    count = _count(finite(x), axes)
    gain = count / 2 ** math.ceil(math.log2(count)) if len(axes) == 1 else 1.0
    y = b.ops("Centre", x, outputs=1, domain=SPELLED_OUT, axes=[axis % x.rank for axis in axes], gain=gain)[0]
    y.dtype, y.shape, y.bounds = x.dtype, x.shape, Bounds()
    return y, gain


def _standardised(
    b: Builder, x: Tensor, axes: Sequence[int], epsilon: float, guard: str | None = None
) -> tuple[Tensor, Tensor]:
    """(x - mean(x)) / deviation, and 1 / deviation."""
    centred, gain = _centred(b, real(x), axes)
    z, rough, fine = _inverse_rms(b, centred, axes, epsilon * (gain if guard else gain**2), guard)
    return z * fine, scaled(rough * fine, gain)


def _inverse_rms(
    b: Builder, x: Tensor, axes: Sequence[int], epsilon: float, guard: str | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """x * rough, and two factors, rough and fine, whose product is 1 / sqrt(mean(x * x) + epsilon).

    With a `guard`, Add or Max, epsilon joins after the root.
    """
    count, magnitude = _count(finite(real(x)), axes), b.op("Abs", x)
    require(0 <= epsilon <= FP16_MAX, f"epsilon {epsilon:g} is not within 0 to {FP16_MAX:g}")
    if count <= _MOST_SIZED_BY_MEAN:
        size, aim = b.mean(magnitude, axes), 1 / 16 if count > 1024 else 1 / 8
        low, high = aim**2 / 2 / _SLACK, aim**2 * count * _SLACK
    else:
        size, aim = b.max(magnitude, axes), 2.0 ** round(math.log2(count) / 2 - 6)
        low, high = aim**2 / count / _SLACK, aim**2 * _SLACK
    least = epsilon if guard else math.sqrt(epsilon)
    floor = max(least, max(aim, 1) * 2.0**-15)
    if floor < (gentle := math.sqrt(aim) / 256) <= 16 * least:  # from here up, one bank of hinges does
        floor = gentle
    # Values far below the floor are not brought all the way up, so only epsilon keeps their spread from 0.
    low = max(low * (least / floor) ** 2, powers.SMALLEST_RADICAND)
    rough = _rough_factor(b, size, floor, aim)
    z = x * rough
    spread = b.mean(z * z, axes)
    if least < _NEGLIGIBLE:
        return z, rough, powers.rsqrt(b, spread, low, high)
    margin = scaled(rough, least)
    if guard is None:
        return z, rough, powers.rsqrt(b, spread + margin * margin, low, high)
    divisor = b.op(guard, spread * powers.rsqrt(b, spread, powers.SMALLEST_RADICAND, high), margin)
    return z, rough, powers.reciprocal(b, divisor, max(math.sqrt(low), _LEAST_DIVISOR), 2 * math.sqrt(high))


def unit_rms(b: Builder, x: Tensor, axes: Sequence[int], epsilon: float, guard: str | None = None) -> Tensor:
    """x / sqrt(mean(x * x) + epsilon)"""
    z, _, fine = _inverse_rms(b, x, axes, epsilon, guard)
    return z * fine


def unit_length(b: Builder, x: Tensor, axes: Sequence[int]) -> Tensor:
    """x / sqrt(sum(x * x)), and 0 where all of x is."""
    return scaled(unit_rms(b, x, axes, 0), _count(x, axes) ** -0.5)


def unit_mean(b: Builder, x: Tensor, axes: Sequence[int], epsilon: float, guard: str | None) -> Tensor:
    """x / guard(mean(abs(x)), epsilon), and 0 where all of x is."""
    count, floor = _count(finite(real(x)), axes), max(epsilon, 2.0**-15)
    require(count <= FP16_MAX / 2, f"one of its {count} values may be more times their mean than FP16 holds")
    rough = _rough_factor(b, b.mean(b.op("Abs", x), axes), floor, 1)
    z = x * rough
    size = b.mean(b.op("Abs", z), axes)
    if guard and epsilon >= _NEGLIGIBLE:
        size = b.op(guard, size, scaled(rough, epsilon))
    return z * powers.reciprocal(b, size, max(epsilon / floor / _SLACK, _LEAST_DIVISOR), _SLACK)


def _per_channel(b: Builder, parameter: Tensor, rank: int) -> Tensor:
    return b.reshape(parameter, (parameter.size, *[1] * (rank - 2)))


def _spelled(body: str) -> Case:
    constants = "float two = {2}, float eps = {1e-5}, float[6] w = {1, 2, 3, -1, 0.5, 1}"
    return Case.graph(f"(float[1,4,5,6] x) => (float[1,4,5,6] y) <{constants}> {{ {body} }}")


class LayerNormalization(Decomposition):
    """RMSNormalization(x - mean(x)) * scale + bias"""

    domains = ("", SPELLED_OUT)
    approximation = _AT_ANY_SCALE

    def generate(self) -> Iterator[Case]:
        yield Case([(1, 7, 24), weights(24), weights(24)])
        yield Case([Input((2, 3, 4, 5), range=(-3000, 3000)), weights(4, 5)], axis=2, epsilon=1e-12)
        yield Case([Input((3, 16), range=(-1e-3, 1e-3)), (16,), (16,)], epsilon=1e-6)
        yield Case([(3, 16), weights(16), weights(16)], epsilon=0.1).giving(3)
        yield Case([Input((3, 16), np.float16), weights(16).astype(np.float16)])
        yield _spelled("""m = ReduceMean<axes=[1]>(x)  d = Sub(x, m)  s = Pow(d, two)  v = ReduceMean<axes=[1]>(s)
            e = Add(v, eps)  r = Sqrt(e)  y = Div(d, r)""")
        yield Case([(3, 16), weights(16)]).using(exact=True).declined("--exact")

    def reconstruct(self, node: Node, b: Builder) -> list[Tensor]:
        x, epsilon = real(node.inputs[0]), node["epsilon"]
        axes = node.get("axes") or range(node.axis(), x.rank)
        unit, inverse = _standardised(b, x, axes, epsilon, node.get("guard"))
        results = [affine(scaled(unit, node.get("gain", 1)), node.optional(1), node.optional(2))]
        if len(node.writes) > 1:
            results += [b.cast(statistic, node["stash_type"]) for statistic in (b.mean(x, axes), inverse)]
        return results


class RMSNormalization(Decomposition):
    """z * rsqrt(mean(z * z) + epsilon * r * r) * scale, with z = x * r and r roughly 1 / mean(abs(x))"""

    domains = ("", SPELLED_OUT)
    approximation = _AT_ANY_SCALE

    def generate(self) -> Iterator[Case]:
        yield Case([(1, 7, 24), weights(24)])
        yield Case([Input((2, 3, 4, 5), range=(-900, 900)), weights(4, 5)], axis=-2, epsilon=0.0)
        yield _spelled("""s = Mul(x, x)  v = ReduceMean<axes=[-1]>(s)  e = Add(v, eps)  r = Sqrt(e)  i = Reciprocal(r)
            n = Mul(x, i)  y = Mul(w, n)""")

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        x = node.inputs[0]
        axes = node.get("axes") or range(node.axis(), x.rank)
        unit = scaled(unit_rms(b, x, axes, node["epsilon"], node.get("guard")), node.get("gain", 1))
        return affine(b.cast(unit, node.outputs[0].dtype), node.optional(1), None)


class GroupNormalization(Decomposition):
    """LayerNormalization of each group of channels, or of each channel for InstanceNormalization"""

    ops = ("GroupNormalization", "InstanceNormalization")
    approximation = _AT_ANY_SCALE

    def generate(self) -> Iterator[Case]:
        yield Case([(2, 6, 4, 5), weights(6), weights(6)], num_groups=2).at_opset(21)
        yield Case([(1, 6, 7), weights(6), weights(6)], num_groups=1, epsilon=0.01).at_opset(21)
        for shape in ((2, 3, 4, 5), (1, 3, 9), (1, 3, 64, 48)):
            yield Case([shape, weights(3), weights(3)]).of("InstanceNormalization")

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        x, scale, bias = node.inputs
        batch, channels, *rest = x.dims
        groups = node.get("num_groups", channels)
        grouped = x if groups == channels else b.reshape(x, (batch, groups, channels // groups, *rest))
        axes = range(2, real(grouped).rank)
        unit = b.reshape(_standardised(b, grouped, axes, node["epsilon"])[0], x.dims)
        if scale.size != channels:  # opset 18 has one scale and bias for each group
            scale, bias = (b.take(p, np.arange(channels) // (channels // groups), 0) for p in (scale, bias))
        return affine(unit, _per_channel(b, scale, x.rank), _per_channel(b, bias, x.rank))


class MeanVarianceNormalization(Decomposition):
    """LayerNormalization over the given axes, with epsilon added after the root"""

    approximation = _AT_ANY_SCALE

    def generate(self) -> Iterator[Case]:
        yield Case([(2, 3, 4, 5)])
        yield Case([(1, 3, 4, 5)], axes=[2, 3])

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        x, axes = real(node.inputs[0]), reduced_axes(node)
        return _standardised(b, x, axes, node.get("epsilon", 1e-9), guard="Add")[0]


class LpNormalization(Decomposition):
    """RMSNormalization(x) / sqrt(n), or for p = 1, z * Reciprocal(sum(abs(z)))"""

    domains = ("", SPELLED_OUT)
    approximation = Approximation("any x", 1.3e-5, 2e-3, MIXED)

    def generate(self) -> Iterator[Case]:
        for p in (1, 2):
            yield Case([(2, 16)], p=p)
            yield Case([Input((1, 8, 3, 3), range=(-3000, 3000))], p=p, axis=1)
            yield Case([Input((2, 2), values=floats(0, 0, 3, -4))], p=p)
        yield _spelled("a = Relu(x)  m = ReduceMean<axes=[-1]>(a)  e = Add(m, eps)  y = Div(a, e)")

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        x, axes = node.inputs[0], node.get("axes") or [node.axis()]
        require(node["p"] in (1, 2), f"p is {node['p']}, not 1 or 2")
        if node["p"] == 2:
            return unit_length(b, x, axes)
        unit = unit_mean(b, x, axes, node.get("epsilon", 0), node.get("guard"))
        return affine(scaled(unit, node.get("gain", 1 / _count(x, axes))), node.optional(1), None)


class ReduceL2(Decomposition):
    """sum(x * LpNormalization(x)), in which no term exceeds the result"""

    approximation = Approximation("any x", 1e-5, 2e-3, "relative")

    def generate(self) -> Iterator[Case]:
        yield Case([(1, 8, 3, 3)], axes=[1])
        yield Case([Input((3, 4, 5), range=(-3000, 3000)), ints(0, -1)], keepdims=0).at_opset(18)

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        x, axes = real(node.inputs[0]), reduced_axes(node)
        if not axes:
            return b.op("Abs", x)
        return b.sum(x * unit_length(b, x, axes), axes, node["keepdims"])
