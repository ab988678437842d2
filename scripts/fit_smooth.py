"""Fit the polynomials of the smooth activations, and write them to operators/decompositions/fitted.py."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from operators.decompositions import fitted
from operators.ir import Array
from operators.ir.bounds import LARGEST_EXPONENT
from operators.ir.fp16 import FP16_NORMAL

GELU_WIDTH = 32
ERF_RANGE = 4
MISH_CENTRE = 0.375  # near log(2) / 2, where the polynomial converges fastest, and exact in FP16
EXP_SQUARINGS = 4
EXP_FLOOR = -24  # Exp is far below FP16's smallest value there

erf = np.vectorize(math.erf)


def sigmoid(x: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -x)))


@dataclass
class Problem:
    """Find the p for which form(x, p(variable(x))) is nearest to target(x)."""

    degree: int
    span: tuple[float, float]
    target: Callable[[Array], Array]
    variable: Callable[[Array], Array]
    form: Callable[[Array, Array], Array]
    start: float = 1.0

    def solve(self) -> tuple[Array, float]:
        """Gauss-Newton steps, reweighted by Lawson's rule towards the smallest worst error."""
        x = np.linspace(*self.span, 4001)
        want, powers = self.target(x), np.vander(self.variable(x), self.degree + 1)
        coefficients, emphasis = np.append(np.zeros(self.degree), self.start), np.ones_like(x)
        for step in range(300):
            p = powers @ coefficients
            error = want - self.form(x, p)
            slope = (self.form(x, p + 1e-6) - self.form(x, p - 1e-6)) / 2e-6
            if step > 30:
                emphasis = emphasis * np.abs(error) / np.abs(error).max() + 1e-12
            root = np.sqrt(emphasis / emphasis.max())
            coefficients += np.linalg.lstsq(powers * (slope * root)[:, None], error * root, rcond=None)[0]
        return coefficients, float(np.abs(want - self.form(x, powers @ coefficients)).max())


PROBLEMS = {
    "GELU": Problem(
        degree=2,
        span=(0, 12),
        target=lambda x: x * (1 + erf(x / math.sqrt(2))) / 2,
        variable=lambda x: np.tanh(x * x / GELU_WIDTH),
        form=lambda x, p: x * sigmoid(x * p),
    ),
    "ERF": Problem(
        degree=4,
        span=(0, 2 * ERF_RANGE),
        target=erf,
        variable=lambda x: np.minimum(x / ERF_RANGE, 1),
        form=lambda x, p: np.tanh(x * p),
    ),
    "MISH": Problem(
        degree=6,
        span=(-20, 20),
        target=lambda x: x * np.tanh(np.logaddexp(0, x)),
        variable=lambda x: sigmoid(x - MISH_CENTRE),
        form=lambda x, p: x * sigmoid(x - MISH_CENTRE) * p,
    ),
    "SOFTPLUS": Problem(
        degree=4,
        span=(-20, 0),
        target=lambda x: np.logaddexp(0, x),
        variable=sigmoid,
        form=lambda x, p: sigmoid(x) * p,
    ),
    "EXPM1": Problem(
        degree=5,
        span=(-20, 0),
        target=np.expm1,
        variable=lambda x: np.tanh(-x / 2),
        form=lambda x, p: np.tanh(-x / 2) * p,
    ),
    "EXP": Problem(  # by its relative error, down to FP16's smallest normal number
        degree=5,
        span=(EXP_FLOOR, LARGEST_EXPONENT),
        target=lambda x: np.minimum(np.exp(x) / FP16_NORMAL, 1),
        variable=lambda x: x / 2**EXP_SQUARINGS,
        form=lambda x, p: (1 + x / 2**EXP_SQUARINGS * p) ** 2**EXP_SQUARINGS / np.maximum(np.exp(x), FP16_NORMAL),
    ),
    "SIN": Problem(degree=3, span=(0, math.pi / 2), target=np.sin, variable=np.square, form=lambda x, p: x * p),
}


def source() -> str:
    lines = ['"""Polynomials, highest power first. Written by scripts/fit_smooth.py."""', ""]
    lines += [f"GELU_WIDTH = {GELU_WIDTH}", f"ERF_RANGE = {ERF_RANGE}", f"MISH_CENTRE = {MISH_CENTRE}"]
    lines += [f"EXP_SQUARINGS = {EXP_SQUARINGS}", f"EXP_FLOOR = {EXP_FLOOR}", ""]
    for name, problem in PROBLEMS.items():
        coefficients, error = problem.solve()
        lines.append(f"{name} = ({', '.join(f'{value:.8g}' for value in coefficients)})  # {error:.1e}")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    Path(fitted.__file__).write_text(source())
