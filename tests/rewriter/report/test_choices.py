"""The choices that `check` weighs, and its advice."""

import json
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from boards import convs
from helpers import model
from model_helpers import normal

from rewriter import check, rewrite
from rewriter.search import forecast

BLOCK = """n{k} = LayerNormalization(t{k}, gain)  q{k} = MatMul(n{k}, w)  k{k} = Transpose<perm=[0,2,1]>(n{k})
    s{k} = MatMul(q{k}, k{k})  p{k} = Softmax(s{k})  o{k} = MatMul(p{k}, n{k})  r{k} = Add(t{k}, o{k})
    u{k} = MatMul(r{k}, w)  t{next} = Add(r{k}, u{k})"""


def blocks(count):
    return "  ".join(BLOCK.format(k=k, next=k + 1) for k in range(count))


def transformer():
    return model(f"(float[1,200,64] t0) => (t4) {{ {blocks(4)} }}", w=(64, 64), gain=(64,))


def backbone_and_transformer():
    backbone = "  ".join(f"c{k + 1} = Conv<pads=[1,1,1,1]>(c{k}, v)" for k in range(8))
    tokens = "e = MaxPool<kernel_shape=[4,4], strides=[4,4]>(c8)  f = Reshape(e, to)  t0 = Transpose<perm=[0,2,1]>(f)"
    text = f"(float[1,64,64,64] c0) => (t4) {{ {backbone}  {tokens}  {blocks(4)} }}"
    return model(text, v=(64, 64, 3, 3), to=[1, 64, 256], w=(64, 64), gain=(64,))


def recommended(report):
    (choice,) = (each for each in report.choices if each.recommended)
    return choice


def test_a_quantised_model_is_weighed_without_its_qdq_nodes(cli):
    rewrite(convs(3), "in.onnx", target="tensorrt", qdq=True, load_inputs={"t0": normal(1, 64, 48, 48)})
    best = recommended(check("in.onnx"))
    assert (best.options, best.gpu_layers, best.loadables) == (("--int8",), 0, 1)
    assert cli(*shlex.split(cli("check", "in.onnx").out.splitlines()[-1])[1:]).code == 0
    assert Path("in.rewritten.cache").exists()


def test_a_backbone_before_attention_is_split():
    report = check(backbone_and_transformer())
    assert [each.name for each in report.choices] == ["as it is", "rewritten", "--split", "--all-dla", "GPU"]
    _, rewritten, split, all_dla, gpu = report.choices
    assert recommended(report) is split and split.loadables == 1 < rewritten.loadables and all_dla.dla_share == 1
    assert gpu.latency == report.gpu_ms and rewritten.gpu_ms == report.after.gpu_ms
    assert split.freed_ms.fp16 == pytest.approx(report.gpu_ms.fp16 - split.gpu_ms.fp16)
    waits = [each.busy_latency.fp16 - each.latency.fp16 for each in (split, rewritten)]
    assert 1.7 < waits[0] < waits[1] / 2


def test_only_an_engine_with_gpu_layers_waits_for_the_gpu():
    clean, mixed = (check(convs(2, last)).choices[1] for last in ("Relu", "Tan"))
    assert clean.busy_latency == clean.latency and mixed.busy_latency.fp16 > mixed.latency.fp16 + 1


@pytest.mark.parametrize("options", [(), ("--module", "orin-nx", "-v"), ("--target=dla-xavier", "--dla-core", "1")])
def test_where_dla_is_not_worth_it_the_command_is_for_the_gpu(cli, options):
    onnx.save(transformer(), "in.onnx")
    *_, advice, command = cli("check", *options, "in.onnx").out.splitlines()
    assert advice.startswith("DLA is not worth it")
    run = cli(*shlex.split(command)[1:])
    assert run.code == 0 and "--useDLACore" not in run.out and ("TensorRT 8.5" in run.out) == ("xavier" in str(options))


def test_options_that_ask_for_dla_get_their_command_and_a_caution(cli):
    onnx.save(transformer(), "in.onnx")
    *_, advice, command = cli("check", "in.onnx", "--all-dla").out.splitlines()
    assert "hardly worth it" in advice and command.split()[1:] == ["in.onnx", "in.rewritten.onnx", "--all-dla"]


def test_int8_is_in_the_command_only_if_it_could_run(cli):
    onnx.save(convs(), "in.onnx")
    np.savez("samples.npz", t0=normal(2, 64, 48, 48))
    *_, advice, command = cli("check", "in.onnx").out.splitlines()
    assert "add --int8 --load-inputs" in advice and "--int8" not in command
    assert cli("check", "in.onnx", "--load-inputs", "samples.npz").out.endswith("samples.npz --int8\n")


def test_a_model_that_needs_no_rewrite_gets_its_build_command(cli):
    onnx.save(convs(side=8), "in.onnx")
    *_, advice, command = cli("check", "in.onnx").out.splitlines()
    assert advice.startswith("Build it as it is") and command.startswith("  trtexec --onnx=in.onnx")
    source = convs(side=8)
    source.graph.input[0].type.tensor_type.shape.dim[2].dim_param = "height"
    assert check(source, input_shapes={"t0": (1, 64, 8, 8)}).trtexec is None  # only the rewrite has that shape


def test_the_other_choices_are_neither_calibrated_nor_run(monkeypatch):
    problems, search = [], forecast.search
    monkeypatch.setattr(forecast, "search", lambda problem, **how: problems.append(problem) or search(problem, **how))
    check(convs(2, "Tan", side=8), int8=True, load_inputs={"t0": normal(2, 64, 8, 8)})
    assert problems and not any(each.job.int8 or each.samples.all for each in problems)


def test_a_long_list_is_behind_verbose(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    onnx.save(backbone_and_transformer(), "in.onnx")
    brief, full = (cli("check", "in.onnx", *flags, "--report", "r.json").out for flags in ((), ("--verbose",)))
    assert len(brief.splitlines()) <= 24 and "--verbose" in brief and "by LayerNorm" not in brief
    assert "by LayerNorm" in full and brief.splitlines()[-1] == full.splitlines()[-1]
    assert json.loads(Path("r.json").read_text())["advice"] in brief


def test_the_gpu_alone_is_priced_with_what_the_parser_needs():
    text = "(float[1,16000,1] x) => (y) { y = STFT(x, step, window) }"
    spectrogram = model(text, step=np.array(160), window=(400,))
    legal = rewrite(spectrogram, target="tensorrt").model
    assert check(spectrogram).gpu_ms.fp16 == pytest.approx(check(legal).gpu_ms.fp16)
