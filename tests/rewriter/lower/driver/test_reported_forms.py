"""Forms that real boards and real users have reported, for the DLA targets."""

import numpy as np
import pytest
from helpers import model
from model_helpers import assert_same_numbers, normal, ops, run
from random_graphs import random_model

from rewriter import check, rewrite

HEADS = """(float[2,16,1,1] x) => (y) { a = Conv(x, u)  s = Sigmoid(a)  b = Conv(x, v)  y = Concat<axis=1>(s, b) }"""


def whole_on_dla(source, **options):
    report = rewrite(source, **options)
    assert report.verification.status == "passed" and not report.after.gpu_layers
    return report


def between_convs(spelling, opset=17):
    """Returns a model in which these nodes make `a` of `c`."""
    numbers = {"zero": np.float32(0), "one": np.float32(1), "tenth": np.float32(0.1), "shape": [1, 4, 5, 6]}
    text = f"(float[1,4,5,6] x) => (y) {{ c = Conv(x, w)  {spelling}  y = Conv(a, w) }}"
    return model(text, opset, w=(4, 4, 1, 1), slope=normal(4, 1, 1) / 5, **numbers)


@pytest.mark.parametrize(("version", "fails"), [("8.6", False), ("10.3", True), ("10.7", False)])
def test_a_concat_of_single_values_fails_on_some_releases(version, fails):
    source = model(HEADS, u=(1, 16, 1, 1), v=(2, 16, 1, 1))
    assert check(source, trt_version=version).passed != fails
    report = whole_on_dla(source, trt_version=version)
    assert ("Concat" in ops(report.model), report.after.edge_layers) == (not fails, 0)


def test_such_a_concat_is_pinned_if_it_stays_since_tensorrt_would_not_fall_back():
    report = rewrite(model(HEADS, u=(1, 16, 1, 1), v=(2, 16, 1, 1)), skip=["Concat"])
    assert "--layerDeviceTypes=Concat_3:GPU" in report.trtexec


def test_a_conv_reads_the_parts_of_a_wide_concat_of_1x1_maps():
    text = HEADS.replace("y = Concat<axis=1>(s, b)", "c = Concat<axis=1>(s, b)  y = Conv(c, w)")
    report = whole_on_dla(model(text, u=(300, 16, 1, 1), v=(200, 16, 1, 1), w=(8, 500, 1, 1)))
    assert (report.before.doubtful, report.after.doubtful) == (1, 0)
    assert report.after.macs == report.before.macs


@pytest.mark.parametrize(("steps", "concats"), [(3, 0), (20, 19)])
def test_only_a_short_recurrence_avoids_its_concats(steps, concats):
    text = f"(float[{steps},1,8] x) => (y) {{ , y = GRU<hidden_size=16, linear_before_reset=1>(x, w, r) }}"
    report = whole_on_dla(model(text.replace("{ ,", '{ "",'), w=(1, 48, 8), r=(1, 48, 16)))
    assert [layer.tier for layer in report.after.nodes if layer.op == "Concat"] == ["C"] * concats


def test_xavier_may_take_a_split_and_a_transpose_but_gets_none_from_us():
    text = """(float[1,8,4,6] x) => (y) {
        r = Relu(x)  a, b = Split<axis=1>(r)  m = Mul(a, b)  t = Transpose<perm=[0,1,3,2]>(m)  y = Conv(t, w) }"""
    report = whole_on_dla(model(text, w=(4, 4, 3, 3)), target="dla-xavier")
    assert [layer.op for layer in report.before.nodes if layer.tier == "C"] == ["Split", "Transpose"]
    assert [layer.op for layer in report.after.nodes if layer.tier == "C"] == ["Transpose"]


@pytest.mark.parametrize(
    "parts",
    [
        f"{', '.join(f'p{k}' for k in range(70))} = Split<axis=1>(r, sizes)",
        "p0 = Slice(r, zero, end, one, two)  p1 = Slice(r, one, end, one, two)",
    ],
)
def test_cuts_and_a_concat_that_only_reorder_channels_go_into_the_weights(parts):
    names = ", ".join(f"p{k}" for k in reversed(range(70 if "Split" in parts else 2)))
    text = f"(float[1,140,3,3] x) => (y) {{ r = Relu(x)  {parts}  c = Concat<axis=1>({names})  y = Conv(c, w) }}"
    source = model(text, w=(4, 140, 3, 3), sizes=[2] * 70, zero=[0], one=[1], two=[2], end=[999])
    assert ops(whole_on_dla(source).model) == ["Relu", "Conv"]


def reversing(shape, axis, parts, tail, **constants):
    """Returns a model that cuts `r` into equal parts, and joins them backwards as `c`."""
    names = [f"p{k}" for k in range(parts)]
    body = f"{', '.join(names)} = Split<axis={axis}>(r)  c = Concat<axis={axis}>({', '.join(names[::-1])})"
    return model(f"(float[{shape}] x) => (y) {{ r = Relu(x)  {body}  {tail} }}", **constants)


def test_so_do_channels_on_the_last_axis():
    result = whole_on_dla(reversing("1,7,512", -1, 256, "y = MatMul(c, w)", w=(512, 4))).model
    assert [op for op in ops(result) if op not in ("Reshape", "Transpose")] == ["Relu", "Conv"]


def test_a_reordering_that_no_weights_take_is_not_made_slower():
    report = whole_on_dla(reversing("1,256,20,20", 1, 32, "y = Add(c, r)"))
    assert report.after.ms.fp16 <= report.before.ms.fp16


@pytest.mark.parametrize(
    ("spelling", "layers"),
    [
        ("p = Greater(c, zero)  n = Mul(slope, c)  a = Where(p, c, n)", ["BatchNormalization", "Max"]),
        ("p = LessOrEqual(c, zero)  n = Mul(c, tenth)  a = Where(p, n, c)", ["LeakyRelu"]),
        ("p = Less(zero, c)  a = Where(p, c, zero)", ["Relu"]),
        ("p = Greater(c, zero)  e = Exp(c)  n = Sub(e, one)  a = Where(p, c, n)", None),
        ("p = Greater(c, zero)  m = Min(c, zero)  e = Exp(m)  n = Sub(e, one)  a = Where(p, c, n)", None),
        ("p = Greater(c, zero)  n = Elu<alpha=0.5>(c)  u = Add(c, c)  a = Where(p, u, n)", None),
        ("p = Greater(c, zero)  n = Mul(c, slope)  i = Where(p, c, n)  q = Less(c, one)  a = Where(q, i, one)", None),
        ("i = Identity(c)  p = Less(i, zero)  e = Expand(p, shape)  a = Where(e, zero, c)", ["Relu"]),
        ("p = Greater(c, zero)  m = Cast<to=1>(p)  a = Mul(m, c)", ["Relu"]),
        ("s = Tanh(c)  p = Greater(c, s)  a = Where(p, c, s)", ["Tanh", "Max"]),
        ("s = Tanh(c)  p = Less(c, s)  q = Not(p)  a = Where(q, s, c)", ["Tanh", "Min"]),
    ],
)
def test_an_activation_that_is_spelled_with_a_comparison(spelling, layers):
    report = whole_on_dla(between_convs(spelling))
    assert layers in (None, ops(report.model)[1:-1])


def test_a_branch_is_read_at_its_own_opset():
    whole_on_dla(between_convs("p = Greater(c, zero)  n = Clip<min=-0.5, max=0.25>(c)  a = Where(p, c, n)", opset=9))


def test_a_branch_that_falls_to_zero_keeps_its_small_values():
    text = """(float[1,1,1,3] x) => (y) {
        c = LeakyRelu(x)  p = Greater(c, zero)  n = Neg(c)  e = Exp(n)  s = Sub(one, c)  y = Where(p, e, s) }"""
    result = whole_on_dla(model(text, zero=np.float32(0), one=np.float32(1))).model
    x = np.array([[[[5, 8, 9.5]]]], np.float32)
    np.testing.assert_allclose(run(result, x=x)[0], np.exp(-x), rtol=1e-4)


def test_an_approximate_branch_stays_where_a_log_would_magnify_its_error():
    spelling = "p = Greater(c, zero)  e = Elu(c)  n = Abs(e)  i = Where(p, c, n)  a = Log(i)"
    assert "Elu" in ops(rewrite(between_convs(spelling), verify=False).model)


def test_a_where_that_may_remove_nan_from_either_operand_stays():
    text = "(float[1,4,5,6] x, float[1,4,5,6] z) => (y) { r = Tanh(x)  p = Less(r, z)  y = Where(p, z, r) }"
    assert "Where" in ops(rewrite(model(text)).model)


def test_a_where_that_may_remove_nan_from_an_input_stays():
    source = model("(float[1,4,5,6] x) => (y) { p = Greater(x, z)  y = Where(p, x, z) }", z=np.float32(0))
    assert ops(rewrite(source).model) == ["Greater", "Where"]


@pytest.mark.parametrize(
    "pool", ["MaxPool<kernel_shape=[1,4]>", "AveragePool<kernel_shape=[1,4]>", "ReduceMax<axes=[3]>"]
)
def test_a_pool_beside_an_axis_that_is_too_long(pool):
    text = f"(float[1,3,9000,4] x) => (y) {{ c = Conv(x, w)  r = Relu(c)  y = {pool}(r) }}"
    assert not whole_on_dla(model(text, w=(2, 3, 1, 1))).after.doubtful


@pytest.mark.parametrize("end", ["m = Mul(r, mask)  y = MaxPool<kernel_shape=[1,4]>(m)", "y = Conv(r, v)"])
def test_pillars_that_are_masked_or_end_in_a_wide_conv_need_no_shuffle(end):
    text = f"(float[1,3,9000,4] x, float[1,1,9000,4] mask) => (y) {{ c = Conv(x, w)  r = Relu(c)  {end} }}"
    assert not whole_on_dla(model(text, w=(2, 3, 1, 1), v=(2, 2, 1, 4))).after.doubtful


def test_quantised_weights_are_not_taken_for_a_trackers_kernel():
    text = "(float[1,8,9,9] x) => (y) { w = DequantizeLinear(q, scale)  y = Conv<group=8>(x, w) }"
    source = model(text, q=(30 * normal(8, 1, 3, 3)).astype(np.int8), scale=np.float32(0.1))
    assert ops(rewrite(source).model) == ["DequantizeLinear", "Conv"]


def test_the_weights_that_the_parser_needs_leave_the_budget_to_dla():
    text = """(float[1,512,1] x) => (y) {
        f = DFT<axis=1>(x)  t = Transpose<perm=[0,2,1]>(f)  c = Conv<pads=[1,1]>(t, w)  r = Relu(c)  y = Conv(r, v) }"""
    report = rewrite(model(text, w=(16, 2, 3), v=(2, 16, 1)))
    assert {layer.device for layer in report.after.nodes if layer.op == "Conv"} == {"dla"}
    assert report.after.dla_share > 0
    assert rewrite(report.model).model == report.model


@pytest.mark.parametrize(
    "pool",
    [
        "AveragePool<kernel_shape=[4], strides=[2], dilations=[2], pads=[1,2], count_include_pad=1>",
        "MaxPool<kernel_shape=[3], strides=[6], dilations=[3]>",
    ],
)
def test_a_dilated_window_that_is_longer_than_its_input_keeps_its_one_result(pool):
    source = model(f"(float[1,2,3] x) => (y) {{ y = {pool}(x) }}", opset=19)
    assert_same_numbers(source, rewrite(source, verify=False).model, x=normal(1, 2, 3))


def test_the_guard_of_an_input_counts_in_every_round():
    result = rewrite(source := random_model(620), verify=False).model
    assert rewrite(result, verify=False).model == result
    assert_same_numbers(source, result, x0=normal(2, 11, 4, 4, 4), x1=normal(5, 1, 4, 4))
