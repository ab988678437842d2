"""What the standard says of Gradient, against slopes worked out by hand. Each rule has its own cases."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import with_gradient
from model_helpers import normal, ops, run

from rewriter import InputError, check, rewrite

X, Z = normal(2, 3), normal(4, 3)[2:]


def expanded(source, **options):
    report = rewrite(source, **{"target": "tensorrt", "strict": True} | options)
    assert "Finite differences confirm" in report.verification.summary
    assert "Gradient" not in ops(report.model)
    onnx.checker.check_model(report.model, full_check=True)
    return report.model


def assert_gives(result, feed, *expected):
    for got, want in zip(run(result, **feed), expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("name", ["add", "add_and_mul"])
def test_the_standards_own_cases(name):
    folder = Path(onnx.__file__).parent / f"backend/test/data/simple/test_gradient_of_{name}"
    source = onnx.load(folder / "model.onnx")
    a, b, *expected = (
        onnx.numpy_helper.to_array(onnx.load_tensor(path)) for path in sorted(folder.glob("test_data_set_0/*.pb"))
    )
    assert_gives(expanded(source), {"a": a, "b": b}, *expected)


def test_y_need_not_be_an_output_nor_come_first():
    source = with_gradient("""(float[2,3] x, float[2,3] z) => (float[2,3] dx) {
        dx = Gradient<xs=["x"], zs=["z"], y="y">(x, z)  s = Sin(x)  y = Mul(s, z) }""")
    assert_gives(expanded(source), {"x": X, "z": Z}, np.cos(X) * Z)


def test_a_skipped_output_needs_no_rule_and_an_unused_variable_gets_zeros():
    text = """(float[2,3] x, float[2,3] z, float[N] idle) => (float[2,3] dz, float[N] di) {
        q = QuantizeLinear(x, s, zero)  r = DequantizeLinear(q, s, zero)  y = Mul(r, z)
        "", dz, di = Gradient<xs=["x", "z", "idle"], y="y">(x, z, idle) }"""
    result = expanded(with_gradient(text, s=np.float32(1), zero=np.int8(0)))
    assert_gives(result, {"x": X, "z": Z, "idle": normal(5)}, X.round(), np.zeros(5))


def test_by_an_intermediate_tensor_and_through_a_fixed_one():
    source = with_gradient("""(float[2,3] x) => (float[2,3] dh, float[2,3] dx) { h = Exp(x)  y = Mul(h, x)
        dh = Gradient<xs=["h"], zs=["x"], y="y">(h, x)  dx = Gradient<xs=["x"], zs=["h"], y="y">(x, h) }""")
    assert_gives(expanded(source), {"x": X}, X, np.exp(X))


def test_one_result_of_a_node_may_be_fixed():
    source = with_gradient(
        """(float[N,3] x) => (float[N,3] dx) { a, b = Split<axis=1>(x, parts)  y = Mul(a, b)
        dx = Gradient<xs=["x"], zs=["b"], y="y">(x, b) }""",
        parts=[2, 1],
    )
    assert_gives(expanded(source), {"x": X}, X[:, 2:] * [1, 1, 0])


@pytest.mark.parametrize("target", ["tensorrt", "dla-orin"])
def test_by_a_weight_that_would_be_folded(target):
    text = """(float[2,3] x) => (float[4,3] dw) { e = Mul(w, w)  t = Transpose(e)  y = MatMul(x, t)
        dw = Gradient<xs=["w"], zs=["x"], y="y">(w, x) }"""
    result = expanded(with_gradient(text, w=normal(4, 3)), target=target, strict=False)
    assert_gives(result, {"x": X}, 2 * normal(4, 3) * X.sum(0))


def test_at_other_values_and_shapes_than_the_named_tensors_have():
    source = with_gradient("""(float[2,3] x, float[2,3] z, float[5,3] p) => (float[2,3] y, float[5,3] a, float[5,3] b) {
        shape = Shape(x)  n = Size(x)  count = Cast<to=1>(n)  r = Reshape(z, shape)  s = Sin(x)  m = Mul(s, r)
        y = Div(m, count)  a, b = Gradient<xs=["x", "z"], y="y">(p, p) }""")
    p = normal(5, 3)
    assert_gives(expanded(source), {"x": X, "z": Z, "p": p}, np.sin(X) * Z / 6, np.cos(p) * p / 15, np.sin(p) / 15)


def test_a_second_derivative_by_a_weight():
    text = """(float[2,3] x) => (float[2,3] ddx, float[3] ddw) { m = Mul(x, w)  y = Sin(m)
        dx = Gradient<xs=["x"], zs=["w"], y="y">(x, w)  ddx, ddw = Gradient<xs=["x", "w"], y="dx">(x, w) }"""
    w = normal(3)
    by_weight = (np.cos(X * w) - X * w * np.sin(X * w)).sum(0)
    assert_gives(expanded(with_gradient(text, w=w)), {"x": X}, -w * w * np.sin(X * w), by_weight)


def test_steps_of_refinement_reuse_one_function():
    source = with_gradient("""(float[2,3] x) => (float[2,3] x2) { y = Cos(x)
        g0 = Gradient<xs=["x"], y="y">(x)  x1 = Sub(x, g0)  g1 = Gradient<xs=["x"], y="y">(x1)  x2 = Sub(x1, g1) }""")
    assert_gives(expanded(source), {"x": X}, X + np.sin(X) + np.sin(X + np.sin(X)))


def test_inside_a_loop_it_is_expanded_but_not_called_verified():
    text = """(float[2,3] x) => (float[2,3] last) { y = Cos(x)
        last = Loop(steps, go, x) <body = step (int64 i, bool c, float[2,3] at) => (bool again, float[2,3] next) {
            again = Identity(c)  g = Gradient<xs=["x"], y="y">(at)  next = Sub(at, g) }> }"""
    report = rewrite(with_gradient(text, steps=2, go=True), target="tensorrt")
    assert (report.verification.status, report.left) == ("partial", ())
    assert_gives(report.model, {"x": X}, X + np.sin(X) + np.sin(X + np.sin(X)))


def test_through_a_function_of_the_model():
    text = '(float[2,3] x) => (float[2,3] dx) { y = own.Wave(x)  dx = Gradient<xs=["x"], y="y">(x) }'
    source = with_gradient(text, domains=["own"])
    wave = '<domain: "own", opset_import: ["": 17]> Wave (a) => (b) { s = Sin(a)  b = Exp(s) }'
    source.functions.append(onnx.parser.parse_function(wave))
    assert_gives(expanded(source), {"x": X}, np.exp(np.sin(X)) * np.cos(X))


def test_a_pools_tie_goes_to_the_element_that_its_indices_name():
    source = with_gradient("""(float[1,1,6,7] x) => (float[1,1,6,7] dx, int64[1,1,3,4] at) {
        y, at = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(x)  dx = Gradient<xs=["x"], y="y">(x) }""")
    dx, at = run(expanded(source), x=(normal(1, 1, 6, 7) > 0.5).astype(np.float32))
    np.testing.assert_array_equal(dx.ravel(), np.bincount(at.ravel(), minlength=42))


def test_a_gradient_that_is_switched_off_is_not_nan():
    text = '(float[2,3] x) => (float[2,3] dx) { r = Relu(x)  y = Sqrt(r)  dx = Gradient<xs=["x"], y="y">(x) }'
    assert_gives(expanded(with_gradient(text)), {"x": X}, (X > 0) * 0.5 / np.sqrt(np.abs(X)))


@pytest.mark.parametrize("target", ["tensorrt", "dla-orin"])
@pytest.mark.parametrize(
    ("step", "reason"),
    [
        ("y = acme.Warp(t)", "Warp has no backward rule"),
        ("q = QuantizeLinear(t, s, z)  y = DequantizeLinear(q, s, z)", "DequantizeLinear of quantised values"),
    ],
)
def test_an_operator_without_a_rule_is_declined_by_name(step, reason, target):
    text = f'(float[2,3] x) => (float[2,3] dx) {{ t = Tanh(x)  {step}  dx = Gradient<xs=["x"], y="y">(x) }}'
    source = with_gradient(text, domains=["acme"], s=np.float32(0.1), z=np.int8(0))
    report = rewrite(source, target=target)
    assert any(reason in left.reason for left in report.left if "Gradient" in left.ops)
    assert list(report.model.graph.node) == list(source.graph.node)
    assert not report.verification.passed


def test_one_that_stays_keeps_its_weights_as_they_are():
    text = """(float[2,3] x) => (float[3] dw) { m = Mul(x, w)  y = acme.Warp(m)
        dw = Gradient<xs=["w"], zs=["x"], y="y">(w, x) }"""
    source = with_gradient(text, domains=["acme"], w=(3,))
    assert rewrite(source, target="tensorrt").model.graph == source.graph


def test_it_is_an_error_where_keeping_it_would_lose_a_weight():
    text = """(float[2,3] x) => (float[3] dw) { e = Exp(w)  y = acme.Warp(x, e)
        dw = Gradient<xs=["w"], zs=["x"], y="y">(w, x) }"""
    with pytest.raises(InputError, match="Warp has no backward rule"):
        rewrite(with_gradient(text, domains=["acme"], w=(3,)), target="tensorrt")


@pytest.mark.parametrize(
    ("call", "fault"),
    [
        ('<xs=["x"], y="missing">(x)', "'missing' is undefined"),
        ('<xs=["x"], y="dx">(x)', "cycle"),
        ('<xs=["x"]>(x)', "lacks `y`"),
        ('<xs=["x"], y="y">(x, x)', "does not have 1 input"),
        ('<xs=["x"], zs=["x"], y="y">(x, x)', "twice"),
    ],
)
def test_a_malformed_one_is_bad_input(call, fault):
    with pytest.raises(InputError, match=fault):
        rewrite(with_gradient(f"(float[3] x) => (float[3] dx) {{ y = Sin(x)  dx = Gradient{call} }}"))


def test_check_refuses_the_file_and_foresees_the_rewrite():
    text = (
        '(float[1,4,6,6] x) => (float[1,4,6,6] dx) { c = Conv(x, w)  y = Tanh(c)  dx = Gradient<xs=["x"], y="y">(x) }'
    )
    report = check(with_gradient(text, w=(4, 4, 3, 3)))
    assert (report.passed, report.before.unparsed_layers, report.after.gpu_layers) == (False, 1, 0)


@pytest.mark.parametrize("name", ["Gradient", "Gradient_1"])
def test_skip_leaves_a_gradient_and_what_it_differentiates(name):
    text = '(float[2,3] x) => (float[2,3] g) { y = Softplus(x)  g = Gradient<xs=["x"], y="y">(x) }'
    report = rewrite(with_gradient(text), skip=[name], verify=False)
    assert [node.op_type for node in report.model.graph.node] == ["Softplus", "Gradient"]
    assert "left out by --skip" in " ".join(left.reason + left.declined for left in report.left)
    assert not any(left.remedy for left in report.left)
