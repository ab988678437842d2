"""Each of selftest's checks can fail."""

import numpy as np
import onnx
import pytest

from operators.base import Case, Input
from operators.ir import require
from operators.registry import built_in
from rewriter.selftest import run_case
from rewriter.selftest.cases import build_case, embed

SHAPE = (1, 4, 5, 6)


@pytest.fixture
def neg():
    return next(operator for operator in built_in() if operator.name == "Neg")


def test_a_right_operator_passes(neg):
    trial = run_case(neg, Case([SHAPE]))
    assert (trial.fault, trial.error) == ("", pytest.approx(0, abs=1e-6))


def test_wrong_numbers_fail(neg, monkeypatch):
    monkeypatch.setattr(type(neg), "reconstruct", lambda self, node, b: node.inputs[0] * -1.002)
    assert "differs by" in run_case(neg, Case([SHAPE])).fault


def test_a_layer_that_stays_refused_fails(neg, monkeypatch):
    monkeypatch.setattr(type(neg), "reconstruct", lambda self, node, b: require(False, "not today"))
    assert "still refused" in run_case(neg, Case([SHAPE])).fault
    assert not run_case(neg, Case([SHAPE]).declined("not today")).fault
    assert "not declined for" in run_case(neg, Case([SHAPE]).declined("another reason")).fault


def test_a_case_that_should_be_declined_and_is_not_fails(neg):
    assert "not declined for" in run_case(neg, Case([SHAPE]).declined("too large")).fault


def test_a_case_that_another_operator_rewrites_fails(neg):
    assert "instead" in run_case(neg, Case([SHAPE]).of("HardSwish")).fault


def test_a_crash_is_a_fault(neg, monkeypatch):
    monkeypatch.setattr(type(neg), "reconstruct", lambda self, node, b: 1 / 0)
    assert "ZeroDivisionError" in run_case(neg, Case([SHAPE])).fault


def test_inputs_are_signed_or_in_their_range_or_constant(neg):
    model, feed = build_case(neg, Case([SHAPE, Input(SHAPE, range=(2, 3)), np.ones(6, np.float32)]).of("Sum"))
    assert feed["x0"].min() < -1 < 1 < feed["x0"].max()
    assert 2 <= feed["x1"].min() < feed["x1"].max() <= 3
    assert [value.name for value in model.graph.input] == ["x0", "x1"]
    assert [tensor.name for tensor in model.graph.initializer] == ["x2"]


def test_embedding_puts_a_layer_on_each_float_input_and_output(neg):
    model, _ = build_case(neg, Case([Input(SHAPE, bool), SHAPE, SHAPE]).of("Where"))
    embedded = embed(model)
    onnx.checker.check_model(embedded, full_check=True)
    assert [node.op_type for node in embedded.graph.node] == ["LeakyRelu", "LeakyRelu", "Where", "LeakyRelu"]


def test_the_command_prints_a_row_and_saves_the_pairs(cli, tmp_path):
    run = cli("selftest", "Neg", "--save", "pairs")
    assert run.code == 0
    assert any(line.split()[0] == "Neg" and line.endswith("ok") for line in run.out.splitlines())
    original, rewritten = (onnx.load(tmp_path / "pairs" / f"Neg_0{end}.onnx") for end in ("", ".rewritten"))
    assert [node.op_type for node in original.graph.node] == ["Neg"]
    assert "Neg" not in [node.op_type for node in rewritten.graph.node]
    assert list(np.load(tmp_path / "pairs" / "Neg_0.input.npz")) == ["x0"]


def test_the_command_exits_1_on_a_fault(cli, neg, monkeypatch):
    monkeypatch.setattr(type(neg), "reconstruct", lambda self, node, b: node.inputs[0] * 2)
    run = cli("selftest", "Neg")
    assert run.code == 1
    assert "FAILED" in run.out
    assert "differs by" in run.out
