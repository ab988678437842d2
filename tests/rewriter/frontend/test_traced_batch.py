"""A batch that is declared open, while the model's constants hold the size that the exporter traced."""

import numpy as np
import pytest
from helpers import model
from model_helpers import assert_same_numbers, normal

from rewriter import InputError, rewrite

PARSER = {"target": "tensorrt"}

QUERIES = """(float[batch,12,6] x, float[batch,6] extra) => (float[batch,12,6] y) {
    m = ReduceMax<axes=[1], keepdims=0>(x)  s = Add(m, extra)  r = Reshape(s, rows)
    q = Tile(queries, copies)  a = Add(q, r)  f = Reshape(x, flat)
    h = MatMul(f, w)  g = Reshape(h, whole)  y = Add(a, g) }"""


def traced_at(batch):
    sizes = {"rows": [batch, 1, 6], "copies": [batch, 1, 1], "flat": [12 * batch, 6], "whole": [batch, 12, 6]}
    return model(QUERIES, queries=(1, 12, 6), w=(6, 6), **sizes)


def test_the_command_has_the_batch_that_the_constants_hold():
    report = rewrite(source := traced_at(5), **PARSER)
    assert "x:5x12x6" in report.trtexec and "extra:5x6" in report.trtexec
    assert report.model.graph.input == source.graph.input and report.verification.status == "passed"
    assert rewrite(source).model.graph.input[0].type.tensor_type.shape.dim[0].dim_value == 5


@pytest.mark.parametrize("target", ["tensorrt", "dla-orin"])
@pytest.mark.parametrize(("traced", "wanted"), [(5, 1), (5, 2), (1, 3)])
def test_input_shape_changes_a_traced_batch(traced, wanted, target):
    result = rewrite(traced_at(traced), target=target, input_shapes={"x": (wanted, 12, 6)}).model
    assert_same_numbers(traced_at(wanted), result, x=normal(wanted, 12, 6), extra=normal(wanted, 6))


def test_a_traced_batch_is_followed_through_the_heads_of_an_attention():
    def attention(batch):
        text = """(float[batch,5,6] x) => (float[5,batch,6] y) {
            t = Transpose<perm=[1,0,2]>(x)  h = Reshape(t, heads)  p = Softmax(h)
            r = Reshape(p, rows)  m = MatMul(r, w)  y = Reshape(m, whole) }"""
        return model(text, heads=[5, 2 * batch, 3], rows=[5 * batch, 6], whole=[5, batch, 6], w=(6, 6))

    result = rewrite(attention(4), input_shapes={"x": (3, 5, 6)}, **PARSER).model
    assert_same_numbers(attention(3), result, x=normal(3, 5, 6))


def test_a_length_that_need_only_be_a_multiple_is_not_taken_for_a_traced_batch():
    source = model("(float[samples] x) => (float[frames,160] y) { y = Reshape(x, frames) }", frames=[-1, 160])
    with pytest.raises(InputError, match="does not take these shapes"):
        rewrite(source, input_shapes={"x": (100,)}, **PARSER)


@pytest.mark.parametrize("wanted", [1, 7])
@pytest.mark.parametrize(
    "state",
    ["h = Identity(zeros)", "n = Shape<start=1, end=2>(x)  s = Concat<axis=0>(one, n, six)  h = Expand(zeros, s)"],
)
def test_a_batch_that_only_the_first_state_holds(state, wanted):
    def recurrent(batch):
        text = f"(float[5,batch,4] x) => (float[5,1,batch,6] y) {{ {state}  y = GRU<hidden_size=6>(x, w, r, , , h) }}"
        return model(text, w=(1, 18, 4), r=(1, 18, 6), zeros=np.zeros((1, batch, 6), np.float32), one=[1], six=[6])

    assert "x:5x3x4" in rewrite(recurrent(3), **PARSER).trtexec
    result = rewrite(recurrent(3), input_shapes={"x": (5, wanted, 4)}, **PARSER).model
    assert_same_numbers(recurrent(wanted), result, x=normal(5, wanted, 4))


def test_a_batch_that_is_split_into_its_samples_is_found_and_cannot_change():
    source = model("(float[batch,4] x) => (float[1,4] y) { a, b, c = Split(x, ones)  y = Sum(a, b, c) }", ones=[1] * 3)
    assert "x:3x4" in rewrite(source, **PARSER).trtexec
    with pytest.raises(InputError, match="--input-shape"):
        rewrite(source, input_shapes={"x": (6, 4)}, **PARSER)


@pytest.mark.parametrize(("op", "shape"), [("Add", (3, 5, 2)), ("MatMul", (3, 2, 2)), ("GridSample", (4, 4, 2))])
def test_a_constant_with_one_copy_for_each_sample(op, shape):
    def copies(batch):
        text = f"(float[batch,3,5,2] x) => (float[batch,3,H,W] y) {{ y = {op}(x, c) }}"
        return model(text, c=np.stack([np.sin(np.arange(np.prod(shape), dtype=np.float32)).reshape(shape)] * batch))

    result = rewrite(copies(4), input_shapes={"x": (6, 3, 5, 2)}, **PARSER).model
    assert_same_numbers(copies(6), result, x=normal(6, 3, 5, 2))


@pytest.mark.parametrize("given", [{}, {"texts": (7, 6)}])
def test_another_inputs_open_first_axis_is_not_the_batch(given):
    def similarity(batch):
        text = """(float[batch,2,3] x, float[classes,6] texts) => (float[batch,classes] y) {
            f = Reshape(x, flat)  y = Gemm<transB=1>(f, texts) }"""
        return model(text, flat=[batch, 6])

    report = rewrite(similarity(4), input_shapes=given, **PARSER)
    assert "x:4x2x3" in report.trtexec and "texts:4x6" not in report.trtexec
    result = rewrite(similarity(4), input_shapes={"x": (2, 2, 3), **given}, **PARSER).model
    assert_same_numbers(similarity(2), result, x=normal(2, 2, 3), texts=normal(7, 6))
