"""DLA is asked about each TensorRT layer, so it must take every layer that the real parser makes of a result."""

import os
import re

import pytest
from helpers import model
from onnx import TensorProto
from random_graphs import random_model

from operators.base import Serves
from operators.registry import built_in
from rewriter import CheckError, check, compare, rewrite
from rewriter.selftest.trial import cases_of, run_case

trt = pytest.importorskip("tensorrt_rtx")

TAKEN = {"CONVOLUTION", "DECONVOLUTION", "POOLING", "ACTIVATION", "SCALE", "ELEMENTWISE", "UNARY", "CONCATENATION"}
TAKEN |= {"SLICE", "SHUFFLE", "SOFTMAX", "RESIZE", "REDUCE", "LRN"}
ON_DLA = [operator for operator in built_in() if Serves.DLA in operator.serves]


def parsed_layers(proto):
    """For each layer: its name, its node's name, and why DLA would refuse it."""
    logger = trt.Logger(trt.Logger.INTERNAL_ERROR)
    builder = trt.Builder(logger)
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, logger)
    assert parser.parse(proto.SerializeToString())
    layers = [network.get_layer(index) for index in range(network.num_layers)]
    constant = set()
    for layer in layers:
        inputs = [x for x in map(layer.get_input, range(layer.num_inputs)) if x]
        outputs = [layer.get_output(index) for index in range(layer.num_outputs)]
        fault = ""
        if layer.type.name in ("CONSTANT", "SHAPE") or all(x.name in constant for x in inputs):
            constant.update(y.name for y in outputs)
            continue
        if layer.type.name not in TAKEN:
            fault = f"a {layer.type.name} layer"
        elif any(x.name in constant for x in inputs):
            fault = "a constant operand"
        elif any(len(x.shape) != 4 or x.dtype.name not in ("FLOAT", "HALF") for x in (*inputs, *outputs)):
            fault = "a tensor that is not of floats at rank 4"
        owner = re.fullmatch(r"\[ONNX Layer: (.*)\]", layer.metadata or "")
        yield layer.name, owner and owner[1], fault


def assert_dla_takes_what_is_predicted(proto, **options):
    """Only a layer with a constant operand may have a helper, and then the command has GPU fallback."""
    report = rewrite(proto, verify=False, **options)
    on_dla = {layer.name for layer in report.after.nodes if layer.device == "dla"}
    faults = {(node, fault) for _, node, fault in parsed_layers(report.model) if fault and node in on_dla}
    assert faults <= {(node, "a constant operand") for node in report.after.constant_layers}
    pinned = set(report.after.pinned)
    assert {layer for layer, node, _ in parsed_layers(report.model) if node in pinned} <= pinned
    return report


@pytest.mark.parametrize("operator", ON_DLA, ids=lambda operator: operator.name)
def test_the_layers_of_every_case(operator):
    for case in cases_of(operator):
        if case.declined_for is None and case.options.get("target") != "tensorrt":
            options = {name: value for name, value in case.options.items() if name != "load_inputs"}
            for pair in run_case(operator, case, catch=False).pairs:
                assert_dla_takes_what_is_predicted(pair.rewritten, **options)


@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_GRAPHS", "150"))))
def test_the_layers_of_a_random_graph(seed):
    report = assert_dla_takes_what_is_predicted(random_model(seed))
    assert not [layer for layer in report.after.nodes if layer.name in report.after.pinned and layer.origin]


def test_the_check_sees_a_slice_with_wide_bounds():
    text = "(float[1,8,6,6] x) => (float[1,4,6,6] y) { r = Relu(x)  s = Slice(r, a, b, c)  y = Tanh(s) }"
    source = model(text, a=[2], b=[6], c=[1])
    assert [fault for _, _, fault in parsed_layers(source) if fault] == ["a constant operand"]
    assert not check(source).passed and check(source, jetpack="6.0").passed
    for jetpack in ("5.1", "6.2"):
        result = assert_dla_takes_what_is_predicted(source, jetpack=jetpack).model
        assert [tensor.data_type for tensor in result.graph.initializer] == [TensorProto.INT32] * 4


@pytest.mark.parametrize("jetpack", ["6.0", "6.2"])
def test_every_layer_of_a_pinned_split_and_sum_is_pinned(jetpack):
    source = model("""(float[1,6,4,4] x) => (float[1,2,4,4] y) {
        t = Tan(x)  a, b, c = Split<axis=1>(t)  s = Sum(a, b, c)  y = Tan(s) }""")
    report = assert_dla_takes_what_is_predicted(source, jetpack=jetpack)
    assert len(report.after.pinned) == 5 and compare(source, report.model).passed
    assert rewrite(report.model, jetpack=jetpack).model == report.model


def test_a_constant_that_stays_keeps_the_fallback_and_fails_strict():
    source = model("(float[1,16,96,96] x) => (float[1,16,96,96] y) { y = Add(x, table) }", table=(1, 16, 96, 96))
    report = rewrite(source, dla_io=True)
    assert "--allowGPUFallback" in report.trtexec and "Constant layer" in " ".join(report.notices)
    assert rewrite(source, strict=True).passed
    with pytest.raises(CheckError, match="Constant"):
        rewrite(source, dla_io=True, strict=True)
