"""What the search chooses, and what the gate says when it cannot."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from chains import assert_chain_agrees
from helpers import model
from model_helpers import ops

from rewriter import CheckError, check, rewrite
from rewriter.execute import runners
from rewriter.execute.samples import evenly
from rewriter.search import checks, refit

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def weights(*shape):
    return normal(*shape) / np.float32(np.sqrt(np.prod(shape[1:])))


BODY = "  ".join(f"c{k} = Conv<pads=[1,1,1,1]>(t{k}, w{k})  t{k + 1} = Relu(c{k})" for k in range(4))
CONVS = model(f"(float[1,64,16,16] t0) => (t4) {{ {BODY} }}", **{f"w{k}": weights(64, 64, 3, 3) for k in range(4)})
FEEDS = [{"t0": normal(1, 64, 16, 16).cumsum(1) / 8} for _ in range(20)]


@pytest.fixture(scope="module")
def int8():
    return rewrite(CONVS, int8=True, load_inputs=FEEDS)


def test_a_conflict_is_named_with_the_nearest_figures(int8, tmp_path):
    ms, error = int8.after.ms, int8.int8.emulation.error
    limits = {"max_ms": ms.int8, "max_error": error / 10, "strict": True}
    with pytest.raises(CheckError) as raised:
        rewrite(CONVS, tmp_path / "out.onnx", load_inputs=FEEDS, reports=tmp_path / "r.xml", **limits)
    (said,) = raised.value.report.failures.values()
    assert all(word in said for word in ("--max-ms", "--max-error", "--strict", f"{ms.fp16:.3g} ms", f"{error:.3g}"))
    assert [path.name for path in tmp_path.iterdir()] == ["r.xml"] and said in (tmp_path / "r.xml").read_text()
    assert check(CONVS, load_inputs=FEEDS, **limits).failures == {"time": said}


@pytest.mark.parametrize("split", [False, True])
def test_without_strict_the_gpu_takes_what_does_not_fit(int8, split):
    ms, error = int8.after.ms.int8 + 0.07 * (not split), 0.85 * int8.int8.emulation.error
    report = rewrite(CONVS, load_inputs=FEEDS, max_ms=ms, max_error=error, split=split)
    assert report.after.ms.int8 <= ms and report.int8.emulation.error <= error and report.after.dla_share > 0.45


def test_a_split_that_no_time_suits_names_its_smallest_core():
    one = rewrite(CONVS, outputs=["t1"]).after.ms.fp16
    with pytest.raises(CheckError, match=f"conflicts with --split: the best is an estimated {one:.3g} ms"):
        rewrite(CONVS, split=True, max_ms=0.99 * one)
    assert rewrite(CONVS, split=True, max_ms=1.05 * one).after.dla_share == pytest.approx(0.25, abs=0.01)


def test_a_time_that_needs_pins_fails_where_trtexec_has_none(int8):
    options = {"max_ms": 0.8 * int8.after.ms.fp16, "jetpack": "5.1"}
    with pytest.raises(CheckError, match="cannot pin layers: add --split"):
        rewrite(CONVS, **options)
    assert rewrite(CONVS, split=True, **options).after.ms.fp16 <= options["max_ms"]


def test_plain_fp16_is_said_first_and_has_an_empty_cache(cli, int8):
    onnx.save(CONVS, "in.onnx")
    np.save("x.npy", np.concatenate([feed["t0"] for feed in FEEDS]))
    run = cli("in.onnx", "out.onnx", "--max-error", "0.002", "--load-inputs", "x.npy", "--report", "r.json")
    report = json.loads(Path("r.json").read_text())
    assert run.out.startswith("The result is plain FP16 despite --int8") and "--int8" not in report["trtexec"]
    assert Path("out.cache").read_text().splitlines() == ["TRT-100300-EntropyCalibration2"]
    assert report["after"]["ms"]["int8"] == int8.after.ms.fp16
    assert onnx.load("out.onnx").graph == rewrite(CONVS).model.graph


def test_int8_is_dropped_where_fp16_is_quicker():
    """In FP16 the two halves are written in place. In INT8, 16 channels are half an atom and must be copied."""
    text = "(float[1,16,64,64] x) => (y) { a = Relu(x)  b = Tanh(x)  y = Concat<axis=1>(a, b) }"
    report = rewrite(model(text), int8=True, load_inputs={"x": normal(1, 16, 64, 64)})
    assert not report.int8.scales and "no quicker" in report.int8.fp16[0].reason


def test_layers_that_stay_in_fp16_get_fp16s_layout():
    text = "(float[1,197,96] x) => (y) { [a] a = MatMul(x, w)  r = Relu(a)  [b] b = MatMul(r, w)  y = MatMul(b, v) }"
    source = model(text, w=weights(96, 96), v=weights(96, 96))
    report = rewrite(source, keep_fp16="a", load_inputs={"x": normal(2, 197, 96)})
    assert report.int8.scales and report.after.ms.int8 < rewrite(source).after.ms.fp16


def test_tuning_that_makes_it_worse_is_not_written(monkeypatch, int8):
    solve = refit.Fit.solve
    monkeypatch.setattr(refit.Fit, "solve", lambda self, rounded: tuple(-each for each in solve(self, rounded)))
    report = rewrite(CONVS, tune=True, load_inputs=FEEDS, verify=False)
    assert not report.int8.tuned and "--tune did not lower the error" in report.notices[0]
    assert "onnx-rewrite.tuned" not in str(report.model.metadata_props)


@pytest.mark.parametrize("options", [{"int8": True}, {"tune": True}], ids=str)
def test_the_held_out_samples_choose_nothing(options):
    others = [FEEDS[0] if index in evenly(20, 4) else feed for index, feed in enumerate(FEEDS)]
    a, b = (rewrite(CONVS, load_inputs=feeds, **options) for feeds in (FEEDS, others))
    assert (a.model, a.int8.scales) == (b.model, b.int8.scales) and a.int8.emulation.error != b.int8.emulation.error


def test_the_held_out_samples_veto_a_winner_that_misses_on_them(int8):
    louder = [{"t0": 3 * feed["t0"]} if index in evenly(20, 4) else feed for index, feed in enumerate(FEEDS)]
    limit = 1.5 * int8.int8.emulation.error
    assert rewrite(CONVS, int8=True, load_inputs=louder).int8.emulation.error > limit
    assert rewrite(CONVS, max_error=limit, load_inputs=louder).int8.emulation.error <= limit


def test_a_device_gets_the_tuned_model(monkeypatch):
    start, seen = runners._start, []

    def on_the_cpu(file, backend, engine):
        if backend == "dla":
            seen.append((file.proto, engine.cache))
        return start(file, "ort-cpu" if backend == "dla" else backend, engine)

    monkeypatch.setattr(runners, "_start", on_the_cpu)
    monkeypatch.setattr(checks, "require_backends", lambda names: None)
    report = rewrite(CONVS, tune=True, load_inputs=FEEDS, backends="dla")
    assert report.int8.tuned and seen == [(report.model, report.int8.text)]
    assert {output.backend for output in report.verification.outputs} == {"ort-cpu", "dla"}


ATTENTION = """c = Conv<pads=[1,1,1,1]>(x, w)  p = MaxPool<kernel_shape=[4,4], strides=[4,4]>(c)  f = Reshape(p, s)
    t = Transpose<perm=[0,2,1]>(f)  a = MatMul(t, f)  b = Softmax(a)  o = MatMul(b, t)  n = LayerNormalization(o, g)
    m = MatMul(n, v)  y = Sin(m)"""


@pytest.mark.parametrize("options", [{}, {"tune": True}, {"jetpack": "5.1"}], ids=str)
def test_a_tail_is_the_models_own_and_built_in_fp16(options):
    constants = {"w": weights(32, 32, 3, 3), "v": weights(32, 32), "g": (32,), "s": [1, 32, 16]}
    source = model(f"(float[1,32,16,16] x) => (float[1,16,32] y) {{ {ATTENTION} }}", **constants)
    feeds = [{"x": normal(1, 32, 16, 16)} for _ in range(4)]
    report = rewrite(source, split=True, load_inputs=feeds, **options)
    tail = report.split.tail
    assert "--fp16" in tail.trtexec
    if "jetpack" in options:  # which has no LayerNormalization, and whose squares must not overflow
        assert "Conv" not in ops(tail.model) and ":fp32" in tail.trtexec
    else:
        assert list(tail.model.graph.node) == list(source.graph.node)[2:]
        assert {each.raw_data for each in tail.model.graph.initializer} < {x.raw_data for x in source.graph.initializer}
    assert_chain_agrees(source, report, feeds[0], atol=0.2 if "tune" in options else 1e-4)


def test_strict_fails_if_the_parser_refuses_a_tail():
    source = model("(float[1,8,8,8] x) => (float[N] y) { c = Conv(x, w)  [once] y = Unique(c) }", w=(8, 8, 1, 1))
    assert rewrite(source, split=True).split.tail
    with pytest.raises(CheckError, match="not expected to parse once in the tail"):
        rewrite(source, split=True, strict=True)


def test_a_conv_with_a_scale_folded_in_is_not_free():
    layer = "c{0} = Conv<pads=[1,1,1,1]>(t{0}, w)  m{0} = Mul(c{0}, gain)  t{1} = Relu(m{0})"
    body = "  ".join(layer.format(k, k + 1) for k in range(4))
    source = model(f"(float[1,64,32,32] t0) => (t4) {{ {body} }}", gain=(64, 1, 1), w=(64, 64, 3, 3))
    report = rewrite(source, max_ms=0.75 * rewrite(source).after.ms.fp16)
    assert [layer.op for layer in report.after.nodes if layer.device == "dla"].count("Conv") == 2


def test_a_split_takes_another_core_if_only_that_one_is_in_time():
    text = """(float[1,64,16,16] x) => (y) {
        a = Conv<pads=[3,3,3,3]>(x, large)  b = Atan(a)  [small] y = Conv<pads=[1,1,1,1]>(b, w) }"""
    source = model(text, large=(64, 64, 7, 7), w=(64, 64, 3, 3))
    report = rewrite(source, split=True, max_ms=0.7 * rewrite(source, split=True).after.ms.fp16)
    assert [layer.name for layer in report.after.nodes] == ["small"]


@pytest.mark.parametrize("share", [0.6, 0.75, 0.9])
def test_a_part_for_deepstream_starts_at_the_input(share, tmp_path):
    text = f"(float[1,3,16,16] x) => (t4) {{ t0 = Conv(x, stem)  {BODY} }}"
    source = model(text, stem=(64, 3, 1, 1), **{f"w{k}": (64, 64, 3, 3) for k in range(4)})
    options = {
        "max_ms": share * rewrite(source).after.ms.fp16,
        "deepstream": tmp_path / "c.txt",
        "split": True,
        "std": 1,
    }
    assert list(rewrite(source, tmp_path / "out.onnx", **options).split.parts) == ["tail"]


@pytest.mark.parametrize("options", [{}, {"int8": True}, {"split": True}], ids=str)
def test_a_state_at_batch_2_before_attention(options):
    shape = "float[2,16,6,6]"
    text = f"""({shape} x, {shape} state) => (y, {shape} next) {{
        m = Add(x, state)  c = Conv<pads=[1,1,1,1]>(m, w)  next = Tanh(c)  r = Reshape(c, s)
        t = Transpose<perm=[0,2,1]>(r)  q = MatMul(t, v)  a = MatMul(q, r)  z = Softmax(a)  y = MatMul(z, t) }}"""
    source = model(text, w=(16, 16, 3, 3), v=(16, 16), s=[2, 16, 36])
    feed = {"x": normal(2, 16, 6, 6), "state": normal(2, 16, 6, 6)}
    assert len(rewrite(source, states={"next": "state"}, load_inputs=feed, **options).dla_io.states) == 1


def test_a_near_miss_passes_if_the_held_out_samples_do():
    feeds = [FEEDS[0] if index in evenly(20, 4) else feed for index, feed in enumerate(FEEDS)]
    feeds[1] = {"t0": FEEDS[1]["t0"] / 9}
    free = rewrite(CONVS, int8=True, load_inputs=feeds)
    limits = {"max_ms": free.after.ms.int8, "max_error": 1.001 * free.int8.emulation.error}
    assert rewrite(CONVS, load_inputs=feeds, **limits).after.dla_share == 1


def test_the_given_cache_is_not_written_over(cli, int8):
    onnx.save(CONVS, "in.onnx")
    Path("out.cache").write_text(int8.int8.text)
    assert (cli("in.onnx", "out.onnx", "--calib", "out.cache").code, Path("out.cache").read_text()) == (
        2,
        int8.int8.text,
    )
