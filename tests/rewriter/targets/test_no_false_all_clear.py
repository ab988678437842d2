"""Whatever we expect to parse, TensorRT-RTX builds. ALL_CLEAR=all runs every case, where CI runs a seeded sample."""

import os
import random

import numpy as np
import onnx
import pytest
from helpers import model as model_of
from onnx_cases import frozen, onnx_cases
from random_graphs import random_model
from rtx_differences import is_rtx_alone

from rewriter import InputError, rewrite
from rewriter.execute.build import build
from rewriter.frontend.load import load
from rewriter.targets.tensorrt_rules import RULES

pytest.importorskip("tensorrt_rtx")

IS_LONG = os.environ.get("ALL_CLEAR") == "all"
GRAPHS, CASES, BATCHES = (1000, None, 16) if IS_LONG else (20, 120, 2)
NEWEST = {"target": "tensorrt", "trt_version": "11.1"}  # the nearest to RTX, so the original is judged by it too
OLDER = [{"target": "tensorrt", "trt_version": version} for version in ("10.3", "8.5")]


def false_all_clears(model, targets):
    """The builder's errors on the model and on its rewrites, where nothing was said to be refused."""
    cleared = {}
    for options in (NEWEST, *targets):
        try:
            report = rewrite(model, verify=False, **options)
        except InputError:  # no all-clear was given
            continue
        if options is NEWEST and not report.before.refused_layers:
            cleared[model.graph.SerializeToString()] = "as it is", model
        is_unknown = any(layer.verdict == "unknown" for layer in report.after.nodes)
        if not (report.after.unparsed_layers or is_unknown):
            cleared.setdefault(report.model.graph.SerializeToString(), (str(options), report.model))
    results = ((label, each, build(load(each))) for label, each in cleared.values())
    return [
        f"{label}: {result.summary}"
        for label, each, result in results
        if not (result.built or is_rtx_alone(each, result.summary))
    ]


def test_a_missing_rule_is_noticed(monkeypatch):
    source = model_of("(float[7] x) => (float[7] y) { y = Softmax(x) }")
    assert not false_all_clears(source, OLDER)
    monkeypatch.delitem(RULES, "Softmax")
    assert "as it is" in false_all_clears(source, OLDER)[0]


@pytest.mark.parametrize(
    ("operand", "step"),
    [
        *(("float[7]", f"{op}(x)") for op in ("ArgMax", "ArgMin<keepdims=0>", "Hardmax")),
        *(("float", f"{op}(x)") for op in ("ReduceSum", "ReduceMax", "ReduceL2")),
        ("float[2,5,6]", "LRN<size=3>(x)"),
        ("int32[1,1,4,4]", "Resize(x, , scales)"),
        ("int32[4,4]", 'Einsum<equation="ij,jk">(x, x)'),
    ],
)
def test_a_rank_or_type_that_onnxs_cases_lack(operand, step):
    source = model_of(f"({operand} x) => (y) {{ y = {step} }}", scales=np.float32([1, 1, 2, 2]))
    assert not false_all_clears(onnx.shape_inference.infer_shapes(source), OLDER)


@pytest.mark.parametrize("seed", range(GRAPHS))
def test_a_random_graph(seed):
    errors = false_all_clears(random_model(seed), [*OLDER, {"target": "dla-orin"}])
    assert not errors, "\n".join(errors)


@pytest.mark.parametrize("batch", range(BATCHES))
def test_onnxs_own_cases(batch):
    """In batches, since collecting the cases is too slow to do on import."""
    names = sorted(onnx_cases())
    chosen = random.Random(0).sample(names, CASES or len(names))[batch::BATCHES]
    found = {name: false_all_clears(frozen(onnx_cases()[name]), OLDER) for name in chosen}
    lines = [f"{name} {error}" for name, errors in found.items() for error in errors]
    assert not lines, "\n".join(lines)
