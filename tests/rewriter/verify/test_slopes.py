"""Finite differences judge a gradient, whatever the backward rules say."""

import numpy as np
import pytest
from helpers import with_gradient

from operators.gradient.curves import RampGradient
from operators.gradient.windows import ConvGradient
from rewriter import CheckError, compare, extend, rewrite
from rewriter.selftest import run_case


def saliency(side):
    text = f"""(float[1,3,{side},{side}] x) => (float[1,3,{side},{side}] dx) {{
        c = Conv<pads=[1,1,1,1]>(x, w)  r = Relu(c)  p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)  e = Erf(p)
        y = GlobalAveragePool(e)  dx = Gradient<xs=["x"], y="y">(x) }}"""
    return with_gradient(text, w=(4, 3, 3, 3))


def spoil(monkeypatch, rule, change):
    right = rule.backward
    monkeypatch.setattr(rule, "backward", lambda self, node, index, g, b: change(right(self, node, index, g, b), g, b))


@pytest.mark.parametrize(("side", "where"), [(4, r"at \["), (64, "along a random direction")])
@pytest.mark.parametrize(
    ("rule", "change"),
    [
        (RampGradient, lambda result, g, b: g),
        (ConvGradient, lambda result, g, b: result * 1.02),
        (ConvGradient, lambda result, g, b: b.transpose(result, [0, 1, 3, 2])),
        (ConvGradient, lambda result, g, b: result * np.nan),
    ],
)
def test_a_wrong_rule_fails_the_rewrite(monkeypatch, rule, change, side, where):
    spoil(monkeypatch, rule, change)
    with pytest.raises(CheckError, match=f"The gradient is wrong: 'dx'.*{where}"):
        rewrite(saliency(side), target="tensorrt")


def test_a_wrong_rule_fails_its_own_cases(monkeypatch):
    spoil(monkeypatch, ConvGradient, lambda result, g, b: result * 1.001)
    assert "differs by" in run_case(ConvGradient(), next(ConvGradient().generate())).fault


def test_a_flat_picture_whose_pools_all_tie_passes():
    flat = {"x": np.zeros((1, 3, 64, 64), np.float32)}
    assert rewrite(saliency(64), target="tensorrt", load_inputs=flat).verification.passed


def test_a_kink_that_no_input_moves_off_decides_nothing():
    text = """(float[3] x) => (float[3] dw) { r = Relu(w)  y = Mul(r, x)
        dw = Gradient<xs=["w"], zs=["x"], y="y">(w, x) }"""
    result = rewrite(with_gradient(text, w=np.zeros(3, np.float32)), target="tensorrt").verification
    assert result.status == "partial"
    assert "kinks" in result.summary


def test_a_gradient_too_faint_to_measure_is_not_called_right():
    text = """(float[3] x) => (float[3] dx) { s = Mul(x, tiny)  y = Cos(s)  dx = Gradient<xs=["x"], y="y">(x) }"""
    assert rewrite(with_gradient(text, tiny=np.float32(1e-9)), target="tensorrt").verification.status == "partial"


def test_an_overflow_of_float32_in_the_original_is_no_wrong_rule():
    text = """(float[3] x) => (float[3] dx) { s = Softmax(x)  y = Log(s)  dx = Gradient<xs=["x"], y="y">(x) }"""
    feeds = [{"x": np.array(values, np.float32)} for values in ([1, 2, 3], [-200, 1, 2])]
    assert rewrite(with_gradient(text), target="tensorrt", load_inputs=feeds).verification.passed


def test_compare_takes_the_original_as_the_truth(monkeypatch):
    source = saliency(4)
    right = rewrite(source, target="tensorrt", verify=False).model
    with monkeypatch.context() as patch:
        spoil(patch, RampGradient, lambda result, g, b: g)
        wrong = rewrite(source, target="tensorrt", verify=False).model
        assert compare(source, wrong).status == compare(wrong, source).status == "failed"
    assert compare(source, wrong).status == "failed"
    assert compare(source, right).passed
    assert compare(right, source).passed


def test_a_plugin_is_differentiated_by_its_formula_and_judged_by_its_reference():
    def cube(power):
        class Cube(extend.Decomposition):
            domains = ("acme",)

            def reconstruct(self, node, b):
                return b.op("Pow", node.inputs[0], b.constant(power))

            def reference(self, node, x):
                return x**3

        return Cube

    text = '(float[5] x) => (float[5] dx) { y = acme.Cube(x)  dx = Gradient<xs=["x"], y="y">(x) }'
    source = with_gradient(text, domains=["acme"])
    assert rewrite(source, target="tensorrt", operators=[cube(3.0)]).verification.passed
    with pytest.raises(CheckError, match="The gradient is wrong"):
        rewrite(source, target="tensorrt", operators=[cube(2.0)])
