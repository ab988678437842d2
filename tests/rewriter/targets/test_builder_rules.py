"""Models that look fine to the parser's operator table, and that TensorRT does not build or computes wrongly."""

import numpy as np
import pytest
from helpers import model
from model_helpers import assert_same_numbers, normal, ops, run

from rewriter import check, rewrite
from rewriter.execute.build import build
from rewriter.frontend.load import load

PARSER = {"target": "tensorrt"}


def reasons(report):
    return " ".join(layer.reason for layer in report.before.nodes)


def assert_builds(result):
    pytest.importorskip("tensorrt_rtx")
    assert (outcome := build(load(result))).built, outcome.summary


def test_a_loop_whose_shapes_depend_on_the_step_is_unrolled():
    text = """(float[12,4] x) => (float[3,4] y) {
        y = Loop(n, yes) <body = b (int64 i, bool go) => (bool on, float[4] s) {
            on = Identity(go)  at = Unsqueeze(i, zero)  stop = Add(at, one)
            rows = Slice(x, zero, stop, zero)  p = Softmax<axis=0>(rows)  s = ReduceMax<axes=[0], keepdims=0>(p) }> }"""
    report = rewrite(model(text, n=3, yes=True, zero=[0], one=[1]), **PARSER)
    assert "depends on the step" in reasons(report)
    assert "Loop" not in ops(report.model)
    assert_builds(report.model)


@pytest.mark.parametrize(
    "cut",
    [
        """late = Greater(i, n)  s = If(late) <then_branch = p () => (float[4] u) { u = Gather(x, i) },
        else_branch = q () => (float[4] v) { r = Slice(x, zero, stop, zero)  v = ReduceSum<keepdims=0>(r, zero) }>""",
        """row = Gather(x, i)  s = Loop(n, yes, row) <body = c (int64 j, bool g, float[4] u) => (bool h, float[4] v) {
        h = Identity(g)  r = Slice(x, zero, stop, zero)  t = ReduceSum<keepdims=0>(r, zero)  v = Add(u, t) }>""",
    ],
)
def test_so_is_one_with_such_a_shape_in_a_branch_or_an_inner_loop(cut):
    text = f"""(float[12,4] x) => (float[3,4] y) {{
        y = Loop(n, yes) <body = b (int64 i, bool go) => (bool on, float[4] s) {{
            on = Identity(go)  at = Unsqueeze(i, zero)  stop = Add(at, one)  {cut} }}> }}"""
    report = rewrite(model(text, n=3, yes=True, zero=[0], one=[1]), **PARSER)
    assert "depends on the step" in reasons(report)
    assert_builds(report.model)


@pytest.mark.parametrize(
    ("step", "changes"),
    [
        ("w = Concat<axis=0>(old, x)  new = Tanh(w)", True),
        ("new = Slice(old, one, far)", True),
        (
            """late = Greater(i, n)  new = If(late) <then_branch = p () => (float[U] u) { u = Identity(old) },
            else_branch = q () => (float[V] v) { v = Concat<axis=0>(old, x) }>""",
            True,
        ),
        ("w = Concat<axis=0>(old, x)  new = Slice(w, nine, far)", False),
    ],
)
def test_a_carried_value_that_changes_its_shape(step, changes):
    text = f"""(float[9] x) => (float[L] y) {{ y = Loop(n, yes, x) <
        body = b (int64 i, bool go, float[A] old) => (bool on, float[B] new) {{ on = Identity(go)  {step} }}> }}"""
    report = rewrite(model(text, n=3, yes=True, one=[1], nine=[9], far=[99]), **PARSER)
    assert ("changes its shape" in reasons(report)) == changes
    assert_builds(report.model)


def test_an_if_that_decides_a_shape_within_another_branch():
    text = """(float[N,4] x, bool d) => (float[A,B] y) {
        n = Shape<end=1>(x)  c = Greater(n, one)
        r = If(c) <then_branch = p () => (int64[2] a) { a = Concat<axis=0>(one, n) },
                   else_branch = q () => (int64[2] b) { b = Concat<axis=0>(n, one) }>
        y = If(d) <then_branch = s () => (float[A,B] u) { u = Tile(x, r) },
                   else_branch = t () => (float[A,B] v) { w = Neg(x)  v = Tile(w, r) }> }"""
    report = rewrite(model(text, one=[1]), **PARSER)
    assert "which If may not" in reasons(report)
    assert_builds(report.model)


def test_an_if_on_a_rank_is_refused_in_the_file_and_gone_from_the_result():
    text = """(float[N,8] x) => (float[N,16] y) {
        shape = Shape(x)  rank = Size(shape)  is_matrix = Greater(rank, one)
        repeats = If(is_matrix) <
            then_branch = yes () => (int64[2] a) { a = Identity(twice) },
            else_branch = no () => (int64[2] b) { b = Identity(thrice) }>
        y = Tile(x, repeats) }"""
    source = model(text, one=1, twice=[1, 2], thrice=[1, 3])
    assert "which If may not" in reasons(report := check(source, **PARSER)) and not report.passed
    assert ops(rewrite(source, **PARSER).model) == ["Tile"]


@pytest.mark.parametrize(("version", "is_refused"), [("10.3", False), ("11.1", True)])
def test_a_slice_with_int32_bounds_gets_its_steps(version, is_refused):
    bounds = {name: np.int32([value]) for name, value in (("a", 1), ("b", 5), ("axes", 1))}
    source = model("(float[4,8] x) => (float[4,4] y) { y = Slice(x, a, b, axes) }", **bounds)
    report = rewrite(source, trt_version=version, **PARSER)
    assert report.before.refused_layers == is_refused
    assert_builds(report.model)


@pytest.mark.parametrize("target", ["tensorrt", "dla-orin"])
def test_a_slope_that_does_not_broadcast_is_read_as_one_for_each_channel(target):
    slope, x = np.float32([0.1, -2, 3]), normal(1, 3, 4, 5)
    source = model("(float[1,3,4,5] x) => (float[1,3,4,5] y) { y = PRelu(x, s) }", opset=9, s=slope)
    assert not check(source, target=target).passed
    report = rewrite(source, target=target)
    np.testing.assert_allclose(run(report.model, x=x)[0], np.where(x > 0, x, x * slope[:, None, None]), rtol=1e-6)
    assert not report.after.refused_layers and "one for each channel" in " ".join(report.notices)


def test_so_is_another_slope_of_that_model_which_broadcasts_by_chance():
    text = "(float[1,3,3,6] x) => (float[1,3,3,3] y) { p = PRelu(x, s)  h = Slice(p, a, b, b)  y = PRelu(h, s) }"
    slope, x = np.float32([0.1, 2, 3]), normal(1, 3, 3, 6)
    result = rewrite(model(text, s=slope, a=[0], b=[3]), **PARSER).model
    np.testing.assert_allclose(run(result, x=x)[0], np.where(x > 0, x, x * slope[:, None, None] ** 2)[..., :3], 1e-6)


@pytest.mark.parametrize(("declared", "shape"), [("N,3,H,W", (3,)), ("1,3,4,5", (1, 3)), ("1,3,4,5", (3, 1))])
def test_so_is_a_slope_beside_an_open_width_or_with_too_few_axes(declared, shape):
    slope, x = np.float32([0.1, -2, 3]), normal(1, 3, 4, 5)
    source = model(f"(float[{declared}] x) => (float[{declared}] y) {{ y = PRelu(x, s) }}", s=slope.reshape(shape))
    result = rewrite(source, **PARSER).model
    np.testing.assert_allclose(run(result, x=x)[0], np.where(x > 0, x, x * slope[:, None, None]), rtol=1e-6)


def test_a_slope_along_the_last_axis_keeps_its_meaning():
    source = model("(float[N,3,H,3] x) => (float[N,3,H,3] y) { y = PRelu(x, s) }", s=(3,))
    assert_same_numbers(source, rewrite(source, **PARSER).model, x=normal(2, 3, 4, 3))


def test_a_slope_of_any_other_length_stays_refused():
    source = model("(float[1,3,4,5] x) => (float[1,3,4,5] y) { y = PRelu(x, s) }", s=(7,))
    assert "does not broadcast" in rewrite(source, verify=False, **PARSER).left[0].reason


@pytest.mark.parametrize("version", ["8.6", "10.3", "11.1"])
def test_no_topk_reads_integers(version):
    source = model("(int64[9] x) => (int64[3] v, int64[3] i) { v, i = TopK(x, k) }", k=[3])
    report = rewrite(source, trt_version=version, **PARSER)
    assert "rounded to float32" in reasons(report) and not report.after.refused_layers
    assert_same_numbers(source, report.model, x=2**40 + np.int64([3, 1, 4, 1, 5, 9, 2, 6, 5]))


@pytest.mark.parametrize(
    ("call", "is_pytorchs"),
    [("nan_to_num", True), ("aten.fft_rfft", True), ("org.pytorch.aten.ATen", True), ("mmdeploy.grid_sampler", False)],
)
def test_an_operator_that_pytorch_left_is_told_from_a_plugin(call, is_pytorchs):
    domains = [call.rpartition(".")[0]] if "." in call else []
    said = reasons(check(model(f"(float[4] x) => (float[4] y) {{ y = {call}(x) }}", domains=domains), **PARSER))
    assert ("PyTorch" in said, "plugin" in said) == (is_pytorchs, not is_pytorchs)


@pytest.mark.parametrize("opset", [17, 19, 22])
@pytest.mark.parametrize("pool", ["AveragePool<count_include_pad=1,", "AveragePool<", "MaxPool<"])
@pytest.mark.parametrize("options", [{}, {"target": "tensorrt", "trt_version": "8.6"}])
def test_a_window_that_is_longer_than_its_padded_input(pool, opset, options):
    text = f"(float[1,2,6,3] x) => (y) {{ y = {pool} kernel_shape=[2,6], strides=[1,4], pads=[0,1,0,0]>(x) }}"
    report = rewrite(source := model(text, opset), **options)
    assert_same_numbers(source, report.model, x=normal(1, 2, 6, 3))
    assert "longer than its padded input" in reasons(report)
    assert not report.after.refused_layers
    assert_builds(report.model)


def test_a_constant_uint8_output_is_cast_from_floats():
    source = model("(float[4] x) => (float[4] y, uint8[3] colour) { y = Relu(x) }", colour=np.uint8([0, 128, 255]))
    assert "UINT8 constant" in reasons(report := check(source, **PARSER)) and not report.passed
    result = rewrite(source, **PARSER).model
    assert_same_numbers(source, result, x=normal(4))
    assert check(result, **PARSER).passed
    assert rewrite(result, **PARSER).model == result
    assert_builds(result)


@pytest.mark.parametrize("version", ["8.6", "10.3"])
@pytest.mark.parametrize("kind", ["float", "bool"])
def test_an_input_that_decides_a_shape_must_be_an_integer(kind, version):
    text = f"({kind}[1] n, float[9] x) => (float[K] y) {{ stop = Cast<to=7>(n)  y = Slice(x, zero, stop) }}"
    report = rewrite(source := model(text, zero=[0]), trt_version=version, verify=False, **PARSER)
    assert "'n' decides a shape" in report.left[0].reason
    assert_builds(rewrite(source, trt_version=version, set_inputs={"n": [1]}, **PARSER).model)


def test_the_summary_says_that_an_integer_input_which_decides_a_shape_needs_a_range():
    text = "(int64[1] n, float[9] x) => (float[K] y) { y = Slice(x, zero, n) }"
    assert "'n' decide a shape" in " ".join(rewrite(model(text, zero=[0]), **PARSER).notices)
    assert not rewrite(model(text.replace("Slice(x, zero, n)", "Gather(x, n)")), **PARSER).notices


def test_from_tensorrt_10_an_input_of_open_shape_may_decide_one():
    text = "(float[N] x) => (float[K] y) { c = Cast<to=7>(x)  stop = ReduceSum(c)  y = Slice(x, zero, stop) }"
    source = model(text, zero=[0])
    assert check(source, **PARSER).passed
    assert_builds(source)


@pytest.mark.parametrize(("operands", "queries"), [("q, q, v", 8), ("q, k, v", 1)])
def test_an_attention_that_the_builder_fails_on_is_spelled_out(operands, queries):
    text = f"""(float16[1,2,{queries},32] q, float16[1,2,8,32] k, float16[1,2,8,32] v) => (float16[1,2,{queries},32] y)
        {{ y = Attention({operands}) }}"""
    result = rewrite(model(text, 23), trt_version="11.1", **PARSER).model
    assert "Attention" not in ops(result)
    assert_builds(result)


def test_a_model_whose_input_is_also_an_output_builds():
    assert_builds(model("(float[N] x) => (float[N] y, float[N] x) { y = Relu(x) }"))


def test_an_unpooling_window_may_be_longer_than_its_input():
    text = "(float[1,1,1,2] x) => (float[1,1,2,4] y) { y = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(x, at) }"
    report = rewrite(model(text, at=np.array([[[[0, 7]]]])), target="tensorrt", strict=True)
    assert report.verification.status == "passed"


def test_an_lrn_of_rank_3_gets_a_fourth_axis():
    """It is no case of its operator, since older runtimes cannot run the original."""
    flat, tall = (
        model(f"(float[{dims}] x) => (float[{dims}] y) {{ y = LRN<size=3, alpha=2.0>(x) }}")
        for dims in ("2,5,6", "2,5,6,1")
    )
    result, x = rewrite(flat, target="tensorrt", verify=False).model, normal(2, 5, 6)
    assert ops(result) == ["Unsqueeze", "LRN", "Squeeze"]
    np.testing.assert_allclose(run(result, x=x)[0], run(tall, x=x[..., None])[0][..., 0], rtol=1e-6)
