"""A right result passes, a wrong one fails, and the summary says what was compared."""

import numpy as np
import pytest
from helpers import model

from operators.decompositions import fitted
from operators.registry import built_in
from rewriter import CheckError, rewrite

X, Y = "float[1,4,16,16] x", "float[1,4,16,16] y"


@pytest.mark.parametrize(
    "body",
    ["e = Elu(x)  y = Sub(e, x)", "far = Sub(x, twelve)  y = Mish(far)", "g = Gelu(x)  r = Relu(x)  y = Sub(g, r)"],
)
def test_a_small_difference_of_large_values_is_judged_by_the_stated_errors(body):
    source = model(f"({X}) => ({Y}) {{ {body} }}", opset=20, twelve=np.float32(12))
    assert rewrite(source).verification.passed


def test_the_stated_error_excuses_no_wrong_formula(monkeypatch):
    monkeypatch.setattr(fitted, "EXPM1", [1.01 * value for value in fitted.EXPM1])
    with pytest.raises(CheckError):
        rewrite(model(f"({X}) => ({Y}) {{ e = Elu(x)  y = Sub(e, x) }}"))


def detector():
    text = """(float[1,4,16,16] x) => (float[1,100] y) { w = Mul(x, six)  s = Elu(w)  t = Mul(s, small)  u = Add(t, one)
        scores = Flatten(u)  boxes = Flatten(x)  best, at = TopK(scores, k)  y = GatherElements<axis=1>(boxes, at) }"""
    return model(text, k=[100], six=np.float32(6), small=np.float32(-0.01), one=np.float32(1))


def test_a_ranking_is_verified_in_two_halves():
    result = rewrite(detector()).verification
    assert result.passed and "order at TopK TopK_6" in result.summary and result.largest_error < 1e-3


def test_a_fault_before_a_ranking_still_fails(monkeypatch):
    operator = next(operator for operator in built_in() if operator.name == "Elu")
    monkeypatch.setattr(type(operator), "reconstruct", lambda self, node, b: b.relu(-node.inputs[0]))
    with pytest.raises(CheckError):
        rewrite(detector())
