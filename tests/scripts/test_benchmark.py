import benchmark
import onnx
import pytest

import rewriter


def test_the_long_model_is_one_that_needs_rewriting():
    report = rewriter.rewrite(benchmark.long_model(20))
    assert (report.before.layers, report.before.gpu_layers, report.after.gpu_layers) == (20, 12, 0)


def test_the_heavy_model_is_rewritten_and_verified_by_path(tmp_path, monkeypatch):
    monkeypatch.setattr(benchmark, "LAYERS", 2)
    monkeypatch.setattr(benchmark, "WIDTH", 32)
    benchmark.write_heavy_model(source := tmp_path / "heavy.onnx")
    report = rewriter.rewrite(source, tmp_path / "out.onnx", target="tensorrt", trt_version="8.5")
    assert len(report.rewrites) == 2
    assert report.verification.passed
    onnx.checker.check_model(tmp_path / "out.onnx", full_check=True)


def test_a_command_that_fails_is_not_timed():
    with pytest.raises(SystemExit, match="ended with 3"):
        benchmark.measure("python", "-c", "raise SystemExit(3)")
