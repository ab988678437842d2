"""Numbers, interface and idempotence on random graphs. RANDOM_GRAPHS=5000 makes it a long run."""

import os

import numpy as np
import onnx
import onnxruntime
import pytest
from random_graphs import hard_model, random_model

from rewriter import CheckError, rewrite
from rewriter.execute.runners import open_runner
from rewriter.frontend.load import load

TARGETS = [{}, {"all_dla": True}, {}, {"trt_version": "8.5"}, {"target": "dla-xavier"}]


def outputs(model, feed):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"]).run(None, feed)


@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_GRAPHS", "150"))))
def test_a_random_graph_keeps_its_numbers_and_interface_and_is_rewritten_once(seed):
    model, options = random_model(seed), TARGETS[seed % len(TARGETS)]
    report = rewrite(model, verify=False, **options)
    result = report.model

    onnx.checker.check_model(result, full_check=True)
    assert [*result.graph.input, *result.graph.output] == [*model.graph.input, *model.graph.output]
    rng = np.random.default_rng(seed)
    shapes = {x.name: [dim.dim_value for dim in x.type.tensor_type.shape.dim] for x in model.graph.input}
    feed = {name: rng.standard_normal(shape).astype(np.float32) for name, shape in shapes.items()}
    for want, got in zip(outputs(model, feed), outputs(result, feed), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=2e-5 * max(1, np.abs(want).max()), strict=True)
    assert rewrite(result, verify=False, **options).model == result


@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_GRAPHS", "150"))))
def test_in_fp16_a_random_graph_is_about_as_good_as_its_original(seed):
    source, hard = hard_model(seed)
    rng = np.random.default_rng(seed)
    shapes = {x.name: [dim.dim_value for dim in x.type.tensor_type.shape.dim] for x in source.graph.input}
    feed = {name: rng.standard_normal(shape).astype(np.float32) for name, shape in shapes.items()} | hard
    # The samples have none of the zeros that the model guards against.
    seen = {name: np.where(values == 0, 1, values) for name, values in feed.items()}
    try:
        result = rewrite(source, verify=False, load_inputs=seen, **TARGETS[seed // 5 % len(TARGETS)]).model
    except CheckError:  # right only if FP16 ruins the original too
        want, got = (open_runner(load(source), backend).infer(seen) for backend in (None, "fp16"))
        assert not all(np.std(got[name] - values) <= 0.1 * np.std(values) for name, values in want.items())
        return
    before, after = (open_runner(load(proto), "fp16").infer(feed) for proto in (source, result))
    for name, want in open_runner(load(source)).infer(feed).items():
        size = np.sqrt(np.mean(np.square(want)))  # some outputs are too few values to have a spread
        old, new = (np.sqrt(np.mean(np.square(got[name] - want))) for got in (before, after))
        assert new <= max(3 * old, 5e-3 * max(size, 0.3)) or not np.isfinite(old), name
