import numpy as np
import onnx
import pytest

from rewriter import rewrite
from rewriter.execute.runners import open_runner
from rewriter.frontend.file import ModelFile


def pool(opset, attributes):
    return onnx.parser.parse_model(
        f"""<ir_version: 8, opset_import: ["": {opset}]> g (float[1,1,8,6] x) => (float[1,1,h,w] y) {{
            y = AveragePool<{attributes}, ceil_mode = 1, count_include_pad = 1>(x) }}"""
    )


PADDED = "kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]"


@pytest.mark.parametrize("opset", [10, 17, 19])
@pytest.mark.parametrize(
    ("attributes", "last_row"),  # as PyTorch computes them
    [(PADDED, [1 / 3, 1 / 2, 1 / 2, 1 / 4]), ("kernel_shape = [3, 3], strides = [2, 2]", [1, 1, 1])],
)
def test_an_average_counts_its_padding_and_nothing_beyond(opset, attributes, last_row):
    outputs = open_runner(ModelFile(pool(opset, attributes), None)).infer({"x": np.ones((1, 1, 8, 6), np.float32)})
    np.testing.assert_allclose(outputs["y"][0, 0, -1], last_row, rtol=1e-6)


def test_such_a_pool_goes_to_dla_with_any_runtime():
    assert rewrite(pool(17, PADDED), strict=True).verification.status == "passed"


def test_such_a_pool_of_a_constant_is_folded_rightly():
    source = onnx.parser.parse_model(
        f"""<ir_version: 8, opset_import: ["": 17]> g (float[1,1,5,4] x) => (float[1,1,5,4] y) {{
            p = AveragePool<{PADDED}, ceil_mode = 1, count_include_pad = 1>(ones)  y = Add(x, p) }}"""
    )
    source.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((1, 1, 8, 6), np.float32), "ones"))
    (folded,) = rewrite(source, target="tensorrt", verify=False).model.graph.initializer
    np.testing.assert_allclose(onnx.numpy_helper.to_array(folded)[0, 0, -1], [1 / 3, 1 / 2, 1 / 2, 1 / 4], rtol=1e-6)
