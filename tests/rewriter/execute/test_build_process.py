"""--build runs TensorRT in another process."""

import onnx
import pytest
from helpers import model

from rewriter import check, rewrite
from rewriter.execute import build_process

pytest.importorskip("tensorrt_rtx")

SOURCE = model("(float[N,64] x) => (float[N,64] y) { y = MatMul(x, w) }", w=(64, 64))


def test_it_finds_the_external_weights(tmp_path):
    copy = onnx.ModelProto.FromString(SOURCE.SerializeToString())
    onnx.save(copy, tmp_path / "m.onnx", save_as_external_data=True)
    assert rewrite(tmp_path / "m.onnx", target="tensorrt", build=True).build.built


def test_a_crash_is_a_failed_build(monkeypatch):
    monkeypatch.setattr(build_process, "_CHILD", "import signal; signal.raise_signal(signal.SIGSEGV)")
    report = check(SOURCE, target="tensorrt", build=True)
    assert not report.passed and "crashed" in report.build.summary
