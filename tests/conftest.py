from typing import NamedTuple

import pytest

from rewriter.cli import main


class Run(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs `onnx-rewrite` in this process, in an empty folder. An internal error is raised, not reported."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ONNX_REWRITE_DEBUG", "1")
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def run(*args):
        with pytest.raises(SystemExit) as stop:
            main([str(arg) for arg in args])
        return Run(stop.value.code or 0, *capsys.readouterr())

    return run
