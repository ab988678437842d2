"""The matrices of a Resize against ONNX Runtime's own results."""

import itertools

import numpy as np
import onnxruntime
import pytest
from helpers import model

from operators.base import floats, ints
from operators.decompositions.resampling import axis_filters
from operators.ir import ABSENT, Decline, Node, Tensor

COORDINATES = ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "asymmetric", "align_corners")
FILTERS = (
    *({"nearest_mode": mode} for mode in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")),
    *({"mode": mode, "antialias": on, "exclude_outside": on} for mode in ("linear", "cubic") for on in (0, 1)),
)


def resize(shape, scales, sizes, **attrs):
    operands = [ABSENT if values is None else Tensor.constant("c", values) for values in (None, scales, sizes)]
    return Node("Resize", [Tensor("x", 1, shape), *operands], [Tensor("y")], attrs, opset=19)


@pytest.mark.parametrize("coordinates", COORDINATES)
def test_the_matrices_are_what_onnx_runtime_applies(coordinates):
    x = np.random.default_rng(0).standard_normal((1, 2, 10, 6), np.float32)
    for settings, size in itertools.product(FILTERS, [(7, 4), (3, 17), (20, 1), (10, 9)]):
        attrs = settings | {"coordinate_transformation_mode": coordinates}
        text = ", ".join(f"{name}={value!r}".replace("'", '"') for name, value in attrs.items())
        source = model(
            f"(float[1,2,10,6] x) => (float[1,2,H,W] y) {{ y = Resize<{text}>(x, , , s) }}", 19, s=ints(1, 2, *size)
        )
        session = onnxruntime.InferenceSession(source.SerializeToString(), providers=["CPUExecutionProvider"])
        y = x
        for axis, each in axis_filters(resize(x.shape, None, ints(1, 2, *size), **attrs)).items():
            matrix = each.matrix()
            y = np.moveaxis(np.tensordot(matrix, y, (1, axis)), 0, axis)
        np.testing.assert_allclose(y, session.run(None, {"x": x})[0], atol=1e-4, err_msg=f"{attrs} to {size}")


def test_only_the_axes_that_change_have_a_matrix_and_the_others_may_be_open():
    matrices = {
        axis: each.matrix() for axis, each in axis_filters(resize(("N", 3, 4, 5), floats(1, 1, 2, 1), None)).items()
    }
    assert {axis: matrix.shape for axis, matrix in matrices.items()} == {2: (8, 4)}


def test_a_resize_with_two_readings_is_declined():
    with pytest.raises(Decline, match="differently"):
        axis_filters(resize((1, 5), floats(1, 0.5), None, coordinate_transformation_mode="align_corners"))
