"""The command as users meet it: exit codes, what is written, and what is said."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from example import example
from helpers import model

from operators.registry import built_in
from rewriter.cli.options import command_line

IMAGE = "float[1,16,8,8]"


def between_convs(body, **constants):
    text = f"({IMAGE} x) => ({IMAGE} y) {{ a = Conv(x, w)  {body}  y = Conv(b, w) }}"
    return model(text, w=(16, 16, 1, 1), **constants)


def ops(path):
    return [node.op_type for node in onnx.load(path).graph.node]


@pytest.fixture(autouse=True)
def models(tmp_path):
    onnx.save(between_convs("[minus] n = Neg(a)  [act] b = HardSwish(n)"), tmp_path / "in.onnx")
    onnx.save(between_convs("n = Neg(a)  [stays] b = Floor(n)"), tmp_path / "floor.onnx")


@pytest.fixture
def wrong_hard_swish(monkeypatch):
    operator = next(operator for operator in built_in() if operator.name == "HardSwish")
    monkeypatch.setattr(type(operator), "reconstruct", lambda self, node, b: b.relu(node.inputs[0]))


def test_the_example_goes_whole_onto_dla_and_its_summary_fits_one_screen(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    onnx.save(example(), "example.onnx")
    run = cli("example.onnx", "out.onnx", "--strict")
    assert (run.code, run.err) == (0, "")
    assert "expected to run on DLA in 1 loadable." in run.out
    assert "10.3 (assumed" in run.out
    assert "trtexec --onnx=out.onnx" in run.out
    assert sum(len(line) // 80 + 1 for line in run.out.splitlines()) <= 24


def test_options_may_come_first_and_out_may_be_in(cli):
    run = cli("--jetpack", "6.0", "in.onnx", "in.onnx")
    assert run.code == 0
    assert "8.6.2" in run.out
    assert "assumed; see --jetpack" not in run.out
    assert "HardSwish" not in ops("in.onnx")


@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        (["--skip", "Neg"], {"Neg"}),
        (["--skip", "act"], {"HardSwish"}),
        (["--skip", "minus,HardSwish"], {"Neg", "HardSwish"}),
        (["--only", "Neg"], {"HardSwish"}),
        (["--only", "Neg", "--only", "HardSwish"], set()),
    ],
)
def test_only_and_skip_narrow_the_rewrite(cli, flags, kept):
    assert cli("in.onnx", "out.onnx", "--no-verify", *flags).code == 0
    assert set(ops("out.onnx")) & {"Neg", "HardSwish"} == kept


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["in.onnx", "out.onnx", "--only", "hardswsh"], "did you mean 'HardSwish'"),
        (["in.onnx", "out.onnx", "--only", "minus"], "--only"),
        (["in.onnx", "out.onnx", "--skip", "minuss"], "did you mean 'minus'"),
        (["in.onnx", "out.onnx", "--report", "report.txt"], ".json, .html or .xml"),
        (["in.onnx", "out.onnx", "--report", "in.onnx/report.json"], "report.json"),
        (["in.onnx", "out.onnx", "--report", "x.json", "--load-inputs", "x.json"], "another name"),
        (["in.onnx", "out.onnx", "--no-verify", "--backend", "reference"], "only one"),
        (["in.onnx", "out.onnx", "--trt-version", "ten"], "not a version"),
        (["in.onnx", "out.onnx", "--input-shape", "x:1x3"], "x"),
        (["in.onnx", "out.onnx", "--load-inputs", "none.npz"], "none.npz"),
        (["none.onnx", "out.onnx"], "none.onnx"),
        (["chek", "out.onnx"], "Did you mean"),
        (["selftest", "Gemmm"], "did you mean 'Gemm'"),
    ],
)
def test_wrong_usage_is_one_line_and_leaves_out_alone(cli, args, said):
    Path("out.onnx").write_text("precious")
    run = cli(*args)
    assert (run.code, run.out) == (2, "")
    assert said in run.err
    assert len(run.err.splitlines()) == 1
    assert Path("out.onnx").read_text() == "precious"


def test_a_missing_argument_shows_the_usage(cli):
    run = cli("in.onnx")
    assert run.code == 2
    assert "Usage: onnx-rewrite [OPTIONS] IN.onnx OUT.onnx" in run.err


def test_a_mismatch_writes_no_model_and_prints_a_command_that_gets_past_it(cli, wrong_hard_swish):
    run = cli("in.onnx", "my out.onnx", "--report", "report.json")
    assert run.code == 1
    assert not Path("my out.onnx").exists()
    report = json.loads(Path("report.json").read_text())
    assert (report["passed"], report["output"], list(report["failures"])) == (False, None, ["verification"])
    program, *args = shlex.split(run.out.splitlines()[-1])
    assert (program, args[-2:]) == ("onnx-rewrite", ["--skip", "act"])
    assert cli(*args).code == 0
    assert "HardSwish" in ops("my out.onnx")


def test_what_is_left_is_named_and_fails_only_under_strict(cli):
    run = cli("floor.onnx", "out.onnx", "--strict")
    assert run.code == 1
    assert "--strict: 1 layer left on the GPU" in run.out
    assert not Path("out.onnx").exists()
    run = cli("floor.onnx", "out.onnx")
    assert run.code == 0
    assert "1 Floor (stays): DLA has no such layer" in run.out


def test_strict_wants_a_verified_result(cli):
    assert cli("in.onnx", "out.onnx", "--strict", "--no-verify").code == 1
    assert not Path("out.onnx").exists()


def test_check_fails_on_refused_layers_and_passes_on_the_result(cli):
    before = set(Path().iterdir())
    run = cli("check", "in.onnx", "--report", "check.json", "--exact")
    assert run.code == 1
    assert "by HardSwish" in run.out
    assert set(Path().iterdir()) - before == {Path("check.json")}
    assert cli(*shlex.split(run.out.splitlines()[-1])[1:]).code == 0
    assert cli("check", "in.rewritten.onnx").code == 0


def test_edge_layers_do_not_fail_check(cli):
    onnx.save(model(f"({IMAGE} x) => (float[1,1024] y) {{ r = Relu(x)  y = Flatten(r) }}"), "edge.onnx")
    assert cli("check", "edge.onnx").code == 0


def test_approximations_are_listed_and_exact_turns_them_off(cli):
    onnx.save(between_convs("b = Erf(a)"), "erf.onnx")
    assert "Approximate" in cli("erf.onnx", "out.onnx").out
    assert "Erf" not in ops("out.onnx")
    assert "Approximate" not in cli("erf.onnx", "out.onnx", "--exact").out
    assert "Erf" in ops("out.onnx")


def test_real_inputs_give_the_range_that_a_division_needs(cli):
    onnx.save(model(f"({IMAGE} x, {IMAGE} d) => ({IMAGE} y) {{ [ratio] y = Div(x, d) }}"), "div.onnx")
    assert "--load-inputs" in cli("div.onnx", "out.onnx").out
    assert "Div" in ops("out.onnx")
    x, d = np.random.default_rng(0).uniform(1, 4, (2, 1, 16, 8, 8)).astype(np.float32)
    np.savez("real.npz", x=x, d=d)
    run = cli("div.onnx", "out.onnx", "--load-inputs", "real.npz", "--strict")
    assert run.code == 0
    assert "The rewrite of ratio is right for the values" in run.out


def test_a_plugin_is_reported(cli):
    text = f"({IMAGE} x) => ({IMAGE} y) {{ r = Relu(x)  y = trt.plugins.EfficientNMS_TRT(r) }}"
    onnx.save(model(text, domains=["trt.plugins"]), "plugin.onnx")
    run = cli("plugin.onnx", "out.onnx", "--target", "tensorrt")
    assert run.code == 0
    assert "1 EfficientNMS_TRT" in run.out
    assert "plugin" in run.out.partition("1 EfficientNMS_TRT")[2]


@pytest.mark.parametrize("args", [["check", "odd.onnx"], ["odd.onnx", "out.onnx"]])
def test_names_stay_text_on_the_terminal(cli, args):
    odd = onnx.load("floor.onnx")
    odd.graph.node[2].name = "[bold]:smile:\x1b[2J\r"
    onnx.save(odd, "odd.onnx")
    out = cli(*args).out
    assert r"[bold]:smile:\x1b[2J\r" in out
    assert "\x1b" not in out


@pytest.mark.skipif(os.name != "posix", reason="needs bash")
def test_printed_commands_survive_the_shell():
    words = ["a b", "$(false)", "it's", "two\nlines\x1b'"]
    line = command_line(words)
    assert line.isprintable()
    echoed = subprocess.run(["bash", "-c", f"printf '%s\\0' {line}"], capture_output=True, text=True, check=True)
    assert echoed.stdout.split("\0")[1:-1] == words


@pytest.mark.parametrize(("error", "code"), [(ZeroDivisionError("oops"), 2), (KeyboardInterrupt(), 130)])
def test_no_exception_becomes_a_traceback(cli, monkeypatch, error, code):
    def fail(*args, **keywords):
        raise error

    monkeypatch.delenv("ONNX_REWRITE_DEBUG")
    monkeypatch.setattr("rewriter.lower.draft.run", fail)
    run = cli("in.onnx", "out.onnx")
    assert run.code == code
    assert len(run.err.strip().splitlines()) == 1
    assert not Path("out.onnx").exists()


def test_ops_lists_formulas(cli):
    (operator,) = (operator for operator in built_in() if operator.name == "Neg")
    run = cli("ops", "Neg")
    assert operator.formula in run.out
    assert "HardSwish" not in run.out


def test_help_imports_nothing_heavy():
    script = (
        "import atexit, sys; from rewriter.cli import main;"
        "atexit.register(lambda: print({'onnx', 'numpy', 'rich'} & set(sys.modules))); main(['--help'])"
    )
    lines = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "--input-shape" in lines
    assert lines.splitlines()[-1] == "set()"


def test_a_reader_that_leaves_early_does_not_turn_a_written_model_into_a_failure(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-c", "from rewriter.cli import main; main()", "in.onnx", "out.onnx", "--no-verify"]
    done = subprocess.run(command, cwd=tmp_path, stdout=writer, stderr=subprocess.PIPE, check=False)
    os.close(writer)
    assert (done.returncode, done.stderr, (tmp_path / "out.onnx").exists()) == (0, b"", True)


def test_dla_io_leaves_no_edge_layer_and_says_how_to_map(cli):
    onnx.save(example(), "example.onnx")
    run = cli("example.onnx", "out.onnx", "--dla-io", "--strict", "--report", "r.json", "--report", "r.html")
    assert run.code == 0
    assert "--allowGPUFallback" not in run.out
    report = json.loads(Path("r.json").read_text())
    assert (report["after"]["edge_layers"], report["dla_io"]["outputs"][0]["shape"]) == (0, [1, 10, 1, 1])
    assert "outputs['logits'] =" in run.out
    assert "dla_outputs" in Path("r.html").read_text("utf-8")


def test_the_cache_is_written_with_the_model_or_not_at_all(cli):
    np.save("real.npy", np.random.default_rng(0).standard_normal((4, 16, 8, 8), np.float32))
    flags = ["out.onnx", "--int8", "--load-inputs", "real.npy", "--strict", "--report", "r.json", "--report", "r.html"]
    assert cli("floor.onnx", *flags).code == 1
    assert not list(Path().glob("out.*"))
    assert "--calib=out.cache" in cli("in.onnx", *flags).out
    assert sorted(path.name for path in Path().glob("out.*")) == ["out.cache", "out.onnx"]
    assert json.loads(Path("r.json").read_text())["int8"]["scales"]["x"] > 0


def test_a_quantised_model_is_pointed_to_int8(cli):
    body = "q = QuantizeLinear(a, scale, zero)  b = DequantizeLinear(q, scale, zero)"
    onnx.save(between_convs(body, scale=np.float32(0.05), zero=np.int8(0)), "qdq.onnx")
    assert "--int8" in cli("qdq.onnx", "out.onnx", "--no-verify").out.partition("Numbers")[0]


@pytest.mark.parametrize(("name", "left"), [("first", 1), ("first/minus", 1), ("Negate", 2)])
def test_skip_reaches_into_a_local_function(cli, name, left):
    caller = between_convs("[first] n = local.Negate(a)  r = Conv(n, w)  [second] b = local.Negate(r)")
    caller.opset_import.add(domain="local", version=1)
    function = '<domain: "local", opset_import: ["": 17]> Negate (p) => (q) { [minus] q = Neg(p) }'
    caller.functions.append(onnx.parser.parse_function(function))
    onnx.save(caller, "caller.onnx")
    assert cli("caller.onnx", "out.onnx", "--skip", name).code == 0
    assert ops("out.onnx").count("Neg") == left


def test_a_file_of_weights_is_named_so_that_it_is_copied_too(cli):
    onnx.save(example(), "split.onnx", save_as_external_data=True, location="split.bin")
    assert "with out.onnx.data in the same folder:" in cli("split.onnx", "out.onnx").out
    assert Path("out.onnx.data").exists()


def test_a_norm_is_not_said_to_rest_on_the_range_of_its_division(cli):
    body = """m = ReduceMean<axes=[-1]>(a)  d = Sub(a, m)  s = Mul(d, d)  v = ReduceMean<axes=[-1]>(s)
              e = Add(v, epsilon)  r = Sqrt(e)  b = Div(d, r)"""
    onnx.save(between_convs(body, epsilon=np.float32(1e-12)), "norm.onnx")
    np.save("real.npy", np.random.default_rng(0).standard_normal((1, 16, 8, 8), np.float32))
    run = cli("norm.onnx", "out.onnx", "--load-inputs", "real.npy", "--strict")
    assert run.code == 0
    assert "is right for the values" not in run.out


def test_a_layer_that_not_even_the_gpu_takes_is_called_out(cli):
    onnx.save(model(f"({IMAGE} x) => (float[N] y) {{ r = Relu(x)  [once] y = Unique(r) }}"), "unique.onnx")
    assert "not expected to parse once" in cli("unique.onnx", "out.onnx", "--no-verify").out
    assert "not expected to parse" not in cli("floor.onnx", "out.onnx", "--no-verify").out


def test_a_spelled_out_operator_counts_once_under_its_own_name(cli):
    text = """(float[1,8,4,4] x) => (float[1,8,4,4] y) {
        a = Div(x, root)  e = Erf(a)  s = Add(e, one)  p = Mul(x, s)  g = Mul(p, half)  y = Neg(g) }"""
    onnx.save(model(text, root=np.float32(2**0.5), one=np.float32(1), half=np.float32(0.5)), "in.onnx")
    assert re.search(r"Rewritten +1 Gelu, 1 Neg\n", cli("in.onnx", "out.onnx").out)
    assert "as part of Gelu" in cli("check", "in.onnx").out


def test_the_reasons_give_way_until_the_summary_fits_a_screen(cli, monkeypatch):
    text = """(float[1,8,4,4] x, int64[4] i) => (float[1,8,4,4] y) {
        a = Sin(x)  b = Gather<axis=2>(a, i)  c = MatMul(b, a)  d = Div(c, b)  e = Log(d)  f = Neg(e)  y = Sin(f) }"""
    onnx.save(model(text), "in.onnx")
    monkeypatch.setenv("COLUMNS", "60")
    out = cli("in.onnx", "out.onnx", "--dla-io", "--no-verify").out
    assert len(out.splitlines()) <= 24
    assert "says why" in " ".join(out.split())
