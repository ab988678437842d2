"""The user's own operators, and GraphSurgeon graphs."""

from pathlib import Path

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest
from helpers import model
from model_helpers import ops

from rewriter import check, compare, rewrite
from rewriter.extend import Decomposition

MINE = """
from rewriter.extend import Case, Decomposition, require

class Gate(Decomposition):
    "gain * x * sigmoid(x)"
    domains = ("acme",)

    def generate(self):
        yield Case([(1, 4, 5, 5)], gain=2.0)

    def reference(self, node, x):
        import numpy as np
        return node["gain"] * x / (1 + np.exp(-x.astype(np.float64)))

    def reconstruct(self, node, b):
        require(node["gain"] > 0, "its gain is not positive")
        x = node.inputs[0]
        return x * b.sigmoid(x) * node["gain"]
"""


def gated(gain=0.5):
    text = f"""(float[1,4,8,8] x) => (float[1,4,1,1] y) {{
        c = Conv(x, w)  g = acme.Gate<gain={gain}>(c)  h = acme.Gate<gain=2.0>(g)  y = GlobalAveragePool(h) }}"""
    return model(text, domains=["acme"], w=(4, 4, 1, 1))


@pytest.fixture
def mine(cli):
    onnx.save(gated(), "in.onnx")
    Path("mine.py").write_text(MINE)
    return Path("mine.py")


@pytest.mark.parametrize("target", ["dla-orin", "tensorrt"])
def test_a_plugin_is_replaced_and_verified_in_full_and_only_in_that_call(mine, target):
    report = rewrite("in.onnx", target=target, operators=[mine], strict=True)
    assert "Gate" not in ops(report.model) and report.verification.status == "passed"
    assert ops(rewrite("in.onnx", target=target).model).count("Gate") == 2


def test_a_wrong_formula_fails(cli, mine):
    mine.write_text(MINE.replace("x * b.sigmoid(x)", "b.relu(x)"))
    assert cli("in.onnx", "out.onnx", "--operators", mine).code == 1
    assert cli("selftest", "Gate", "--operators", mine).code == 1


def test_a_declined_plugin_stays_with_its_reason_and_the_model_is_still_verified(mine):
    report = rewrite(gated(-1.0), operators=mine)
    assert "its gain is not positive" in [left.declined for left in report.left]
    assert report.verification.passed


def test_without_a_reference_the_result_is_not_called_verified(cli, mine):
    mine.write_text(MINE.replace("def reference", "def unused"))
    assert rewrite("in.onnx", operators=[mine]).verification.status != "passed"
    assert "`reference`" in cli("selftest", "Gate", "--operators", mine).out


def test_check_ops_and_compare_take_the_file(cli, mine):
    assert "by Gate" in cli("check", "in.onnx", "--operators", mine).out
    assert "gain * x * sigmoid(x)" in cli("ops", "Gate", "--operators", mine).out
    assert cli("in.onnx", "out.onnx", "--operators", mine).code == 0
    assert cli("compare", "in.onnx", "out.onnx", "--operators", mine).code == 0


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("import Case", "import Cause", "mine.py, line 2: ImportError"),
        ("class Gate(Decomposition):", "class Gate(Decomposition)", "mine.py, line 4: SyntaxError"),
        ("node.inputs[0]", "node.inputs[3]", "mine.py, line 17: IndexError"),
        ("np.exp", "np.exq", "mine.py, line 13: AttributeError"),
        ("return x * b", "x * b", "mine.py, line 15: Gate.reconstruct must return"),
        ("def reconstruct", "def rebuild", "has no `reconstruct`"),
        ("(Decomposition)", "", "defines no operator"),
    ],
)
def test_a_fault_in_the_file_is_one_line_with_its_place(cli, mine, old, new, said):
    mine.write_text(MINE.replace(old, new))
    for command in (("in.onnx", "out.onnx"), ("selftest", "Gate")):
        run = cli(*command, "--operators", mine)
        assert run.code == 2 and said in run.err and run.err.count("\n") == 1
    assert not Path("out.onnx").exists()


def test_a_class_is_tried_before_ours():
    class HardSwish(Decomposition):
        def reconstruct(self, node, b):
            return node.inputs[0] * b.clip(node.inputs[0] + 3, 0, 6) / 6

    report = rewrite(model("(float[1,4,8,8] x) => (float[1,4,8,8] y) { y = HardSwish(x) }"), operators=[HardSwish])
    assert report.rewrites[0].operators[0] == "HardSwish (yours)"


def test_a_graphsurgeon_graph_in_the_middle_of_surgery_is_taken_and_left_unchanged():
    x, y = (gs.Variable(name, np.float32, (1, 4, 8, 8)) for name in "xy")
    nodes = [gs.Node("HardSwish", inputs=[x], outputs=[y]), gs.Node("Relu", inputs=[x])]
    graph = gs.Graph(nodes, [x], [y], opset=17)
    before = str(graph)
    report = rewrite(graph)
    assert not check(graph).passed and compare(graph, report.graph).passed and check(report.graph).passed
    assert str(graph) == before and len(x.outputs) == 2
    assert report.graph is report.graph and check(graph).graph is None
