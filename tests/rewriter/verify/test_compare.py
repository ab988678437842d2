"""`compare` must fail on every real difference, and on nothing else."""

import json
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from helpers import model

from rewriter.errors import InputError
from rewriter.verify.comparison import compare

F32 = np.float32


def unary(body, shape="4,64", source="float", result="float", out=None, **options):
    return model(f"({source}[{shape}] x) => ({result}[{shape if out is None else out}] y) {{ {body} }}", **options)


def one_hot(size, value, dtype=F32):
    return (np.arange(size) == size // 3).astype(dtype) * dtype(value)


def scaled(factor, **options):
    return unary("y = Mul(x, k)", k=F32(factor), **options)


def layer(tail, *, nudge=0.0, **options):
    """A MatMul, whose weights `nudge` moves as another order of additions would, and then `tail`."""
    random = np.random.default_rng(1)
    w = random.standard_normal((64, 64)) / 8
    w[:, 1::2] = w[:, ::2] * (1 + 1e-7) if options.pop("twins", False) else w[:, 1::2]
    w = w * (1 + nudge * random.standard_normal(w.shape))
    return unary(f"h = MatMul(x, w) {tail}", w=w.astype(F32), **options)


DIFFERENT = {
    "abs against identity": (unary("y = Identity(x)"), unary("y = Abs(x)"), "differs in"),
    "a scalar's sign": (unary("y = Identity(x)", "1"), unary("y = Abs(x)", "1"), "differs in"),
    "a sign error on 1e-7": (scaled(1e-7), scaled(-1e-7), "differs in"),
    "one percent": (layer("y = Relu(h)"), layer("r = Relu(h) y = Mul(r, k)", k=F32(1.01)), "differs in"),
    "one element in 100,000": (
        unary("y = Tanh(x)", "100000"),
        unary("t = Tanh(x) y = Add(t, k)", "100000", k=one_hot(100000, 0.01)),
        "1 of 100,000 values: [33333]",
    ),
    "one truth value in 100,000": (
        unary("t = Tanh(x) y = Greater(t, z)", "100000", result="bool", z=F32(0.3)),
        unary("t = Tanh(x) g = Greater(t, z) y = Xor(g, k)", "100000", result="bool", z=F32(0.3),
              k=one_hot(100000, 1, bool)),
        "1 of 100,000",
    ),
    "integers off by 5 in a million": (
        unary("y = Add(x, k)", source="int64", result="int64", k=np.int64(1_000_000)),
        unary("y = Add(x, k)", source="int64", result="int64", k=np.int64(1_000_005)),
        "expected 100000",
    ),
    "integers that float64 cannot tell apart": (
        unary("y = Max(x, k)", source="int64", result="int64", k=np.int64(2**60)),
        unary("y = Max(x, k)", source="int64", result="int64", k=np.int64(2**60 + 1)),
        "differs in",
    ),
    "rounded floats off by 5 in a million": (
        unary("s = Add(x, k) y = Cast<to=7>(s)", result="int64", k=F32(1_000_000)),
        unary("s = Add(x, k) y = Cast<to=7>(s)", result="int64", k=F32(1_000_005)),
        "differs in",
    ),
    "NaN against a number": (unary("y = Sqrt(x)"), unary("a = Abs(x) y = Sqrt(a)"), "expected nan"),
    "a number against NaN": (unary("a = Abs(x) y = Sqrt(a)"), unary("y = Sqrt(x)"), "is nan"),
    "the other infinity": (scaled(np.inf), scaled(-np.inf), "inf"),
    "a threshold's edge": (
        unary("y = Greater(x, k)", result="bool", k=F32(1)),
        unary("y = GreaterOrEqual(x, k)", result="bool", k=F32(1)),
        "differs in",
    ),
    "an error beside a mask": (
        unary("y = Add(x, m)", m=one_hot(64, -1e9)),
        unary("d = Add(x, x) y = Add(d, m)", m=one_hot(64, -1e9)),
        "differs in",
    ),
    "another ranking": (
        layer("y = ArgMax<axis=1>(h)", result="int64", out="4,1"),
        layer("y = ArgMin<axis=1>(h)", result="int64", out="4,1"),
        "differs in",
    ),
    "a renamed output": (scaled(1), model("(float[4,64] x) => (float[4,64] z) { z = Identity(x) }"), "'y' is missing"),
    "a renamed input": (scaled(1), model("(float[4,64] v) => (float[4,64] y) { y = Identity(v) }"), "'x' is missing"),
    "an extra output": (
        scaled(1),
        model("(float[4,64] x) => (float[4,64] y, float[4,64] z) { y = Identity(x) z = Neg(x) }"),
        "'z' is not in the original",
    ),
    "another type": (scaled(1), unary("y = Cast<to=11>(x)", result="double"), "is double, expected float"),
    "another shape": (scaled(1), unary("y = Flatten<axis=0>(x)", out="1,256"), "has shape [1, 256]"),
    "a size baked in": (
        unary("y = ReduceMean<axes=[1]>(x)", "1,T", out="1,1"),
        unary("s = ReduceSum(x) y = Div(s, k)", "1,T", out="1,1", k=F32(32)),
        "differs in",
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", DIFFERENT)
def test_a_difference_fails(name):
    a, b, words = DIFFERENT[name]
    result = compare(a, b)
    assert result.status == "failed"
    assert words in result.summary
    assert compare(a, a).passed


def test_nan_and_infinity_agree_with_themselves():
    assert compare(unary("y = Log(x)"), unary("s = Sqrt(x) h = Log(s) y = Add(h, h)")).passed


def test_an_output_of_only_nan_proves_nothing():
    assert compare(scaled(np.nan), scaled(np.nan)).status == "not verified"


@pytest.mark.parametrize(
    ("tail", "options"),
    [
        ("y = Greater(h, z)", {"result": "bool", "z": F32(0)}),
        ("s = Mul(h, z) y = Floor(s)", {"z": F32(50)}),
        ("v, y = TopK(h, z)", {"result": "int64", "z": np.array([64])}),
        ("q = QuantizeLinear(h, z) y = DequantizeLinear(q, z)", {"z": F32(0.02)}),
    ],
)
def test_near_ties_pass_with_a_warning(tail, options):
    a, b = (layer(tail, shape="8192,64", nudge=nudge, **options) for nudge in (0, 2e-6))
    result = compare(a, b)
    assert result.passed
    assert "rounding alone" in " ".join(result.warnings)
    assert not compare(a, b, atol=1e-6).passed


def test_near_ties_pass_at_the_newest_opsets():
    options = {"shape": "8192,64", "opset": 22, "z": F32(50)}
    assert compare(*(layer("s = Mul(h, z) y = Floor(s)", nudge=nudge, **options) for nudge in (0, 2e-6))).passed


def test_an_output_that_is_all_ties_is_not_verified():
    options = {"result": "int64", "out": "4,1", "twins": True}
    a, b = (
        layer("y = ArgMax<axis=1>(h)", shape="64,64", nudge=nudge, **options | {"out": "64,1"}) for nudge in (0, 2e-6)
    )
    assert compare(a, b).status == "not verified"


def test_float16_weights_may_be_rounded_again():
    w, k = np.random.default_rng(0).standard_normal((64, 64)).astype(np.float16), np.float16(0.37)
    half = {"source": "float16", "result": "float16"}
    a = unary("h = MatMul(x, w) y = Mul(h, k)", w=w, k=k, **half)
    assert compare(a, unary("y = MatMul(x, w)", w=w * k, **half)).passed
    assert not compare(a, unary("y = MatMul(x, w)", w=w * np.float16(0.4), **half)).passed


def test_given_tolerances_replace_the_default():
    a, b = scaled(1), scaled(1.01)
    assert compare(a, b, rtol=0.02).passed
    assert compare(a, b, atol=1).passed
    assert not compare(a, scaled(1.0001), rtol=1e-6).passed
    with pytest.raises(InputError, match="--atol"):
        compare(a, b, atol=float("nan"))


def test_warns_of_an_output_that_ignores_the_inputs():
    assert "was the same for all inputs" in compare(scaled(0), scaled(0)).warnings[0]
    assert not compare(scaled(1), scaled(1)).warnings


def test_names_the_first_tensor_that_diverges():
    a, b = (unary(f"r = Relu(x) t = {op}(r) y = Neg(t)") for op in ("Tanh", "Sigmoid"))
    found = compare(a, b).divergence
    assert (found.tensor, found.node) == ("t", "Tanh_1")


def test_compares_at_the_shapes_that_the_second_model_pins():
    assert compare(scaled(2, shape="N,3,H"), scaled(2, shape="5,3,7")).passed


def test_an_input_with_an_initializer_is_a_constant():
    a = model("(float[4] x, float[4] k) => (float[4] y) { y = Add(x, k) }", k=(4,))
    assert compare(a, unary("y = Add(x, k)", "4", k=(4,))).passed


def test_sequences_go_in_and_out():
    text = "(seq(float[3]) s, float[3] x) => (seq(float[3]) y) {{ n = {}(x) y = SequenceInsert(s, n) }}"
    assert compare(model(text.format("Neg")), model(text.format("Neg"))).passed
    assert "'y[3]' differs" in compare(model(text.format("Neg")), model(text.format("Abs"))).summary


def test_the_newest_opset_still_runs_on_onnx_runtime():
    newest = unary("y = Neg(x)", opset=onnx.defs.onnx_opset_version())
    assert compare(newest, scaled(-1), backends=["ort-cpu"]).passed
    assert not compare(newest, scaled(1)).passed


def test_the_interpreter_stands_in_for_a_missing_kernel():
    a, b = (unary(f"y = {op}(x)", source="bfloat16", result="bfloat16") for op in ("Neg", "Abs"))
    assert "reference interpreter" in compare(a, a).warnings[0]
    assert compare(a, b).status == "failed"


def test_each_backend_gets_a_row():
    result = compare(layer("y = Relu(h)"), layer("y = Relu(h)"), backends=["ort-cpu", "reference", "fp16"])
    errors = {output.backend: output.error for output in result.outputs}
    assert result.passed
    assert errors["ort-cpu"] == 0
    assert errors["reference"] < 1e-4 < errors["fp16"]


def test_an_overflow_fails_on_the_fp16_backend():
    a = unary("p = Mul(x, k) q = Mul(p, k) y = Div(q, k)", k=F32(300))
    assert compare(a, a, backends=["fp16"]).status == "failed"


def test_external_weights_stay_on_disk(tmp_path):
    for name, nudge in (("a", 0), ("b", 0), ("c", 0.1)):
        (tmp_path / name).mkdir()
        onnx.save(
            layer("y = Relu(h)", nudge=nudge), tmp_path / name / "m.onnx", save_as_external_data=True, location="w"
        )
    backends = ["ort-cpu", "reference", "fp16"]
    assert compare(tmp_path / "a/m.onnx", tmp_path / "b/m.onnx", backends=backends).passed
    assert compare(tmp_path / "a/m.onnx", tmp_path / "c/m.onnx").divergence.tensor == "h"


def test_command_exits_and_reports(cli, tmp_path):
    onnx.save(scaled(1), "a.onnx")
    onnx.save(scaled(-1), "b.onnx")
    good = cli("compare", "a.onnx", "a.onnx", "--save-inputs", "inputs.json", "--seed", 3)
    assert (good.code, good.err) == (0, "")
    bad = cli("compare", "a.onnx", "b.onnx", "--load-inputs", "inputs.json", "--report", "r.json", "--report", "r.xml")
    assert bad.code == 1
    assert "The models differ" in bad.out
    assert json.loads((tmp_path / "r.json").read_text())["outputs"][0]["passed"] is False
    assert ElementTree.parse("r.xml").find(".//testcase[@name='y on ort-cpu']/failure") is not None


def test_command_refuses_what_it_cannot_run(cli):
    onnx.save(unary("y = RandomNormalLike(x)"), "a.onnx")
    run = cli("compare", "a.onnx", "a.onnx")
    assert run.code == 2
    assert "is random" in run.err
    assert cli("compare", "a.onnx", "a.onnx", "--input-shape", "z:1").code == 2


def test_nodes_may_share_a_name():
    twins = unary("n = Neg(x) y = Abs(n)")
    twins.graph.node[1].name = twins.graph.node[0].name
    assert compare(twins, unary("y = Abs(x)"), backends=["ort-cpu"]).passed


def test_inputs_that_the_model_refuses_are_bad_input():
    lookup = model("(int64[2] x) => (float[2] y) { y = Gather(table, x) }", table=(5,))
    with pytest.raises(InputError, match="refuses the given inputs"):
        compare(lookup, lookup, load_inputs={"x": np.array([0, 9])})


def test_a_deep_quantised_model_is_not_failed_for_rounding():
    tail = " ".join(
        f"q{i} = QuantizeLinear({f'h{i - 1}' if i else 'h'}, z, zero) d{i} = DequantizeLinear(q{i}, z, zero) "
        f"{f'h{i}' if i < 5 else 'y'} = MatMul(d{i}, m)"
        for i in range(6)
    )
    options = {"shape": "512,64", "z": F32(0.05), "zero": np.int8(0), "m": (64, 64)}
    a, b, wrong = (layer(tail, nudge=nudge, **options) for nudge in (0, 2e-6, 0.5))
    assert compare(a, b).status != "failed"
    assert compare(a, wrong).status == "failed"


@pytest.mark.parametrize(
    "options",
    ["--save-inputs a.onnx", "--load-inputs x.json --report x.json", "--load-inputs x.json --save-inputs x.json"],
)
def test_command_writes_over_none_of_its_inputs(cli, tmp_path, options):
    onnx.save(scaled(1), "a.onnx")
    assert cli("compare", "a.onnx", "a.onnx", "--save-inputs", "x.json").code == 0
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert cli("compare", "a.onnx", "a.onnx", *options.split()).code == 2
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
