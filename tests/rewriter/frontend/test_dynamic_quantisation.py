"""Models that ONNX Runtime's quantize_dynamic has written."""

import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import model
from model_helpers import normal, ops, run
from onnxruntime.quantization import QuantType, quantize_dynamic

from rewriter import InputError, rewrite

FLOAT = """(float[1,4,6,6] x) => (float[1,8,5] y) {
    c = Conv<pads=[1,1,1,1]>(x, w, bias)  r = Relu(c)  f = Reshape(r, flat)  m = MatMul(f, v)  y = Add(m, shift) }"""
X = normal(12, 4, 6, 6)


@pytest.fixture(params=["by tensor", "by channel", "optimised"])
def quantised(request, tmp_path):
    onnx.save(model(FLOAT, w=(8, 4, 3, 3), bias=(8,), flat=[1, 8, 36], v=(36, 5), shift=(5,)), tmp_path / "float.onnx")
    path = tmp_path / "dynamic.onnx"
    quantize_dynamic(
        tmp_path / "float.onnx", path, per_channel=request.param == "by channel", weight_type=QuantType.QUInt8
    )
    if request.param == "optimised":
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
        onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
        path = options.optimized_model_filepath
    return onnx.load(path)


def test_int8_takes_its_layers_as_float_ones(quantised):
    report = rewrite(quantised, int8=True, load_inputs={"x": X})
    assert not report.after.gpu_layers and not any("Quantize" in op or "Integer" in op for op in ops(report.model))
    want, got = (run(each, x=X[:1])[0] for each in (quantised, report.model))
    assert np.std(got - want) < 0.03 * np.std(want)


def test_without_int8_dla_is_refused_with_that_remedy(quantised):
    with pytest.raises(InputError, match="add --int8"):
        rewrite(quantised)


def test_for_the_gpu_its_integer_layers_become_exact_float_ones(quantised):
    report = rewrite(quantised, target="tensorrt")
    assert report.verification.status == "passed" and not {"ConvInteger", "MatMulInteger"} & set(ops(report.model))


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(
    ("text", "samples"),
    [
        ("(float[3,1,8] x) => (float[3,1,1,16] y) { y = LSTM<hidden_size=16>(x, w, r) }", normal(12, 3, 1, 8)),
        (
            "(int64[1,6] x) => (float[1,6,4] y) { e = Gather(table, x)  y = MatMul(e, v) }",
            np.arange(72).reshape(12, 1, 6),
        ),
    ],
    ids=["LSTM", "embedding"],
)
def test_int8_takes_the_layers_of_sequence_models_too(text, samples, per_channel, tmp_path):
    onnx.save(model(text, w=(1, 64, 8), r=(1, 64, 16), table=(72, 8), v=(8, 4)), tmp_path / "float.onnx")
    quantize_dynamic(tmp_path / "float.onnx", path := tmp_path / "dynamic.onnx", per_channel=per_channel)
    report = rewrite(path, int8=True, load_inputs=[{"x": x} for x in samples])
    want, got = (run(each, x=samples[0])[0] for each in (str(path), report.model))
    assert np.std(got - want) < 0.03 * np.std(want)
