"""Activations that are one function above a threshold and another below it, where the two meet."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from operators.base import Builder, Case, Decomposition, Input, Node, Tensor, require, weights
from operators.base.terms import SPELLED_OUT, wide
from operators.ir import bounds

_LARGEST_AT_THRESHOLD = 16  # it is subtracted again, and FP16 rounds a larger value by over 1% of a result near 1
_ROUNDINGS = 4  # of the threshold or of the result, by which the branches may miss each other


@dataclass(frozen=True)
class Branch:
    """Element-wise nodes that compute `result` from `operand` and constants."""

    operand: Tensor
    steps: tuple[Node, ...]
    result: Tensor


def _between_layers(body: str, **constants: np.ndarray) -> Case:
    declared = "".join(f", float{list(values.shape) or ''} {name}" for name, values in constants.items())
    text = f"(float[1,4,3,5] i{declared}) => (float[1,4,3,5] y) {{ x = LeakyRelu<alpha=2.0>(i)  {body} }}"
    return Case.graph(text, Input((1, 4, 3, 5), range=(-5, 5)), *constants.values())


class Threshold(Decomposition):
    """Where(x > t, f(x), g(x)) is f(max(x, t)) + g(min(x, t)) - f(t), if f(t) = g(t)"""

    domains = (SPELLED_OUT,)

    def generate(self) -> Iterator[Case]:
        zero, one, three, sixth = (np.array(value, np.float32) for value in (0, 1, 3, 1 / 6))
        yield _between_layers("p = Less(x, t)  y = Where(p, t, x)", t=zero)
        yield _between_layers("p = Less(t, x)  y = Where(p, t, x)", t=weights(4, 1, 1))
        sloped = "n = Less(x, t)  p = Not(n)  u = Mul(x, a)  d = Div(x, c)  y = Where(p, u, d)"
        yield _between_layers(sloped, t=zero, a=weights(4, 1, 5), c=three)
        swish = """n = Neg(t)  s = Add(x, t)  q = Mul(x, s)  h = Mul(q, c)
            low = LessOrEqual(x, n)  inner = Where(low, z, h)  high = GreaterOrEqual(x, t)  y = Where(high, x, inner)"""
        yield _between_layers(swish, t=three, c=sixth, z=zero)
        yield _between_layers("p = Greater(x, t)  y = Where(p, x, z)", t=one, z=zero).declined("jumps")

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        return self._joined(b, node, *node.inputs)

    def _joined(self, b: Builder, node: Node, x: Tensor, threshold: Tensor) -> Tensor:
        above, below = node["above"], node["below"]
        rounding = _ROUNDINGS * float(np.finfo(x.numpy_dtype).eps)
        high, low, near_high, near_low = (
            wide(self._applied(b, branch, at))
            for at in (threshold, threshold * (1 + rounding))
            for branch in (above, below)
        )
        require(
            all(np.isfinite(each).all() for each in (high, low, near_high, near_low)), "it has a pole at its threshold"
        )
        allowed = rounding * np.abs(high) + np.abs(near_high - high) + np.abs(near_low - low)
        require((np.abs(high - low) <= allowed).all(), "it jumps at its threshold, and DLA cannot compare")
        upper, lower = (self._applied(b, f, b.op(op, x, threshold)) for f, op in ((above, "Max"), (below, "Min")))
        if above.result.is_constant or below.result.is_constant:
            return lower if above.result.is_constant else upper
        require(np.abs(high).max() <= _LARGEST_AT_THRESHOLD, "its value at the threshold is too large for FP16")
        if not high.any():
            return upper + lower
        # Subtracting f(t) and adding it again rounds small values away, so it is done to a branch that has none.
        shifted, intact = (lower, upper) if bounds.is_clear_of_zero(lower) else (upper, lower)
        return shifted - high + intact

    def _applied(self, b: Builder, branch: Branch, x: Tensor) -> Tensor:
        """Returns the branch's result for another operand. For a constant, that is a constant."""
        values = {branch.operand: x}
        for step in branch.steps:
            operands = [values.get(operand, operand) for operand in step.inputs]
            if step.op == self.name:
                values[step.outputs[0]] = self._joined(b, step, *operands)
            else:
                values[step.outputs[0]] = b.op(step.op, *operands, opset=step.opset, **step.attrs)
        return values.get(branch.result, branch.result)
