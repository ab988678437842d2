import numpy as np
import onnx
import pytest
from helpers import model
from model_helpers import assert_same_numbers, normal, ops, prepared, round_trip, run

from operators.base import Builder, ints
from operators.ir import Tensor
from rewriter.errors import InputError
from rewriter.job.spelling import parse_input_shapes

SPLIT_HEADS = """(float[N,S,8] x) => (float[N,S,2,4] y) {
    shape = Shape(x)
    front = Slice(shape, zero, two)
    width = Slice(shape, two, three)
    head = Div(width, two)
    wanted = Concat<axis=0>(front, two, head)
    y = Reshape(x, wanted)
}"""
NUMBERS = {"zero": ints(0), "two": ints(2), "three": ints(3)}


@pytest.mark.parametrize(
    ("texts", "shapes"),
    [
        (["x:1x3x8x8"], {"x": (1, 3, 8, 8)}),
        (["a:1x2,b:3", "c:[4, 5]"], {"a": (1, 2), "b": (3,), "c": (4, 5)}),
        (["a:[1,2],b:[]"], {"a": (1, 2), "b": ()}),
        (["input:0:1x3,onnx::Add_1:2"], {"input:0": (1, 3), "onnx::Add_1": (2,)}),
        (["'input:0':1x3"], {"input:0": (1, 3)}),
        (["a,b:2x2"], {"a,b": (2, 2)}),
    ],
)
def test_input_shapes_are_read_in_every_spelling(texts, shapes):
    assert parse_input_shapes(texts) == shapes


@pytest.mark.parametrize("text", ["", "x", "1x3", "x:", "x:1x", "x:1xN", "x:-1x3", "x:1,3,8,8", "x:1,x:2", "x:1.5"])
def test_malformed_input_shapes_are_refused(text):
    with pytest.raises(InputError, match="--input-shape"):
        parse_input_shapes([text])


@pytest.mark.parametrize(
    ("shapes", "said"),
    [
        ({}, r"'x' has the dynamic shape \[N, S, 8\].*--input-shape x:1xSIZEx8"),
        ({"xx": (1, 2, 8)}, "did you mean 'x'"),
        ({"x": (1, 8)}, "has rank 2"),
        ({"x": (1, 2, 9)}, "only dynamic dimensions"),
        ({"x": (1, 0, 8)}, "size 0"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(shapes, said):
    with pytest.raises(InputError, match=said):
        prepared(model(SPLIT_HEADS, **NUMBERS), static=True, **shapes)


def test_a_shape_that_a_node_cannot_take_names_the_node():
    source = model("(float[N,4] x) => (float[1,4] y) { y = Reshape(x, to) }", to=ints(1, 4))
    with pytest.raises(InputError, match="Reshape node 'Reshape_0' does not take these shapes"):
        prepared(source, static=True, x=(2, 4))


def test_an_open_batch_is_pinned_wherever_its_name_stands():
    result = prepared(model("(float[N,4] x, float[2,N,4] h) => (float[2,N,4] y) { y = Add(x, h) }"), static=True)
    assert result.graph.outputs[0].shape == (2, 1, 4)
    assert "chosen: 'x' from [N, 4] to [1, 4]; 'h' from" in result.notices[0]


def test_one_name_for_every_open_axis_does_not_pin_them_all():
    source = model("(float[n,3,n,n] x) => (float[n,3,n,n] y) { y = Relu(x) }")
    with pytest.raises(InputError, match="--input-shape x:1x3xSIZExSIZE"):
        prepared(source, static=True)
    assert round_trip(source) == source


def test_static_shape_arithmetic_folds_away():
    source = model(SPLIT_HEADS, **NUMBERS)
    result = round_trip(source, static=True, x=(3, 5, 8))
    assert ops(result) == ["Reshape"]
    assert [d.dim_value for d in result.graph.output[0].type.tensor_type.shape.dim] == [3, 5, 2, 4]
    assert_same_numbers(source, result, x=normal(3, 5, 8))


def test_only_the_known_part_of_an_open_shape_folds():
    source = model(SPLIT_HEADS, **NUMBERS)
    result = round_trip(source)
    assert ops(result) == ["Shape", "Slice", "Concat", "Reshape"]
    assert (result.graph.input, result.graph.output) == (source.graph.input, source.graph.output)
    source.graph.output[0].type.tensor_type.ClearField("shape")
    assert prepared(source).graph.outputs[0].shape == ("N", "S", 2, 4)
    for shape in [(1, 3, 8), (2, 7, 8)]:
        assert_same_numbers(source, result, x=normal(*shape))


def test_shapes_left_stale_by_an_edit_are_not_folded():
    source = model(
        """(float[N,4] x) => (int64[2] y) <float[1,4] r, float[1,4] t> {
            r = Relu(x)  t = Compress<axis=0>(r, keep)  s = Shape(r)  u = Shape(t)  y = Add(s, u) }""",
        keep=[True, True],
    )
    assert run(round_trip(source), x=normal(3, 4))[0].tolist() == [5, 8]


def test_a_last_window_in_the_padding_is_counted_as_runtimes_count_it():
    pool = "MaxPool<kernel_shape=[2], strides=[2], pads=[1,1], ceil_mode=1>"
    source = model(f"(float[1,1,5] x) => (int64[3] y) {{ p = {pool}(x)  y = Shape(p) }}")
    assert_same_numbers(source, round_trip(source), x=normal(1, 1, 5))


@pytest.mark.parametrize(
    ("body", "constants", "left"),
    [
        ("c = ConstantOfShape(s)  d = ReduceSum(c)", {"s": ints(100_000, 100_000)}, "ConstantOfShape"),
        ("c = Expand(w, s)  d = ReduceSum(c)", {"w": (1,), "s": ints(2048, 2048)}, "Expand"),
        ("d = RandomUniformLike(w)", {"w": (1, 1)}, "RandomUniformLike"),
        ("d = Dropout(w, , yes)", {"w": (1, 1), "yes": True}, "Dropout"),
        ("q = QuantizeLinear(w, s)  d = DequantizeLinear(q, s)", {"w": (1, 1), "s": np.float32(2)}, "QuantizeLinear"),
        ("q = Div(i, j)  d = Cast<to=1>(q)", {"i": ints(1), "j": ints(0)}, "Div"),
        ("d = Gather(w, i)", {"w": (2, 1), "i": ints(5)}, "Gather"),
    ],
)
def test_what_must_not_be_folded_stays(body, constants, left):
    source = model(f"(float[1,1] x) => (float[1,1] y) {{ {body}  y = Add(x, d) }}", **constants)
    assert ops(round_trip(source, static=True))[0] == left


@pytest.mark.parametrize(
    ("node", "opset", "constants"),
    [
        ("Softmax<axis=1>(a)", 11, {"a": (2, 3, 4)}),
        ("Slice(a, s, e, x, t)", 13, {"a": (5,), "s": ints(-9), "e": ints(-20), "x": ints(0), "t": ints(-1)}),
        ("Div(a, b)", 13, {"a": ints(-7, 7, -7), "b": ints(2, -2, -2)}),
        ("Mod(a, b)", 13, {"a": ints(-7, 7), "b": ints(2, -2)}),
        ("Cast<to=6>(a)", 13, {"a": np.float32([-1.7, 2.9])}),
        ('Resize<mode="cubic">(a, , , s)', 13, {"a": (1, 2, 3, 3), "s": ints(1, 2, 5, 4)}),
        ("ReduceMean(a)", 13, {"a": ints(-1, -2)}),
    ],
)
def test_folding_gives_what_the_runtime_gives(node, opset, constants):
    source = model(f"() => (float y) {{ y = {node} }}", opset, **constants)
    source.graph.output[0].ClearField("type")
    np.testing.assert_array_equal(prepared(source).graph.outputs[0].array, run(source)[0], strict=True)


def test_a_large_weight_folds_for_dla_only():
    source = model("(float[1,512] x) => (float[1,512] y) { t = Transpose(w)  y = MatMul(x, t) }", w=(512, 512))
    assert ops(round_trip(source, static=True)) == ["MatMul"]
    assert ops(round_trip(source)) == ["Transpose", "MatMul"]


def test_the_builder_folds_a_weight_of_any_size():
    with Builder("layer") as b:
        assert (b.transpose(Tensor.constant("w", np.zeros((2100, 2100), np.float16)), [1, 0]) * 2).is_constant


def test_a_constant_if_is_inlined_under_its_own_output_names():
    source = model(
        """(float[1,1,4] x) => (float[1,4] y, float[1,1,4] z) {
            n = Shape<start=1, end=2>(x)  is_one = Equal(n, one)
            y, z = If(is_one) <
                then_branch = yes () => (float[1,4] a, float[1,1,4] b) { a = Squeeze(x, one)  b = Identity(x) },
                else_branch = no () => (float[1,4] c, float[1,1,4] d) { c = Flatten(x)  d = Neg(x) }> }""",
        one=ints(1),
    )
    result = round_trip(source)
    assert [(n.op_type, n.output[0]) for n in result.graph.node] == [("Squeeze", "y"), ("Identity", "z")]


def test_a_loop_keeps_only_the_dimensions_that_stay_the_same():
    source = model(
        """(float[1,4] x) => (float[?,4] y, int64[?,2] sizes) {
            y, sizes = Loop(three, , x) <body = step (int64 i, bool go, float[?,?] v) =>
                (bool again, float[?,?] w, int64[2] s) {
                    again = Identity(go)  s = Shape(v)  w = Concat<axis=0>(v, v) }> }""",
        three=np.int64(3),
    )
    assert [y.shape for y in prepared(source).graph.outputs] == [(None, 4), (3, 2)]
    assert run(round_trip(source), x=normal(1, 4))[1].tolist() == [[1, 4], [2, 4], [4, 4]]


def test_a_plugin_keeps_its_declared_shape_with_the_batch_pinned():
    source = model("(float[N,4] x) => (float[N,7] y) <float[N,7] p> { p = Plugin_TRT(x)  y = Relu(p) }")
    assert prepared(source, static=True, x=(2, 4)).graph.outputs[0].shape == (2, 7)


def test_shapes_are_known_after_onnx_runtimes_own_operators():
    text = "(float[2,4] x) => (int64[2] y) { g = com.microsoft.FastGelu(x)  y = Shape(g) }"
    assert prepared(model(text, domains=["com.microsoft"])).graph.outputs[0].array.tolist() == [2, 4]


def test_an_invalid_node_is_named():
    with pytest.raises(InputError, match="Add node 'Add_0' is not valid ONNX"):
        prepared(model("(float[2,3] x) => (float[2,3] y) { y = Add(x, w) }", w=(4,)))


def test_a_node_that_only_tensorrt_may_take_passes_through_with_a_notice():
    result = prepared(model("(float[2,3] x) => (float[6] y) { y = Reshape(x, to) }", to=np.int32([6])))
    assert [node.op for node in result.graph.nodes] == ["Reshape"]
    assert "Reshape node 'Reshape_0' is not valid ONNX" in result.notices[0]


def test_weights_leave_the_inputs_of_an_ir_3_model_with_a_notice():
    source = model("(float[2] x, float[2] w) => (float[2] y) { y = Add(x, w) }", opset=8, w=(2,))
    source.ir_version = 3
    onnx.checker.check_model(source)
    assert "no longer an input: 'w'" in prepared(source).notices[0]
    result = round_trip(source)
    assert ([x.name for x in result.graph.input], result.ir_version) == (["x"], 4)


@pytest.mark.parametrize(("op", "opset"), [("GreaterOrEqual(x, x)", 14), ("MeanVarianceNormalization(x)", 13)])
def test_an_operator_that_has_only_a_function_body_gets_its_shape(op, opset):
    text = f"(float[1,2,3,4] x) => (int64[4] y) {{ z = {op}  y = Shape(z) }}"
    assert prepared(model(text, opset=opset)).graph.outputs[0].array.tolist() == [1, 2, 3, 4]
