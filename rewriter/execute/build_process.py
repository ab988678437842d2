"""Builds an engine in a process of its own, since TensorRT's builder can crash on a model that it has parsed."""

import pickle
import signal
import subprocess
import sys
from pathlib import Path

import onnx

from rewriter.errors import InputError
from rewriter.execute import engine
from rewriter.execute.backend import serialized
from rewriter.execute.build import build
from rewriter.frontend.feeds import InputShapes
from rewriter.frontend.file import ModelFile
from rewriter.frontend.load import load
from rewriter.results.verification import Build
from rewriter.targets.engine_spec import EngineSpec
from rewriter.writing import scratch_folder

# A new interpreter, not a fork, which can deadlock once ONNX Runtime has started threads.
_CHILD = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import _serve; _serve(sys.argv[1])"


def isolated_build(file: ModelFile, input_shapes: InputShapes, spec: EngineSpec) -> Build:
    """Returns what `build` does, or a failed build if TensorRT ends the process."""
    with scratch_folder() as scratch:
        request = pickle.dumps((serialized(file, scratch), file.folder, dict(input_shapes), spec))
        answer = scratch / "answer"
        command = [sys.executable, "-c", _CHILD, str(answer), *sys.path]
        code = subprocess.run(command, input=request, stdout=subprocess.DEVNULL, check=False).returncode
        if not answer.exists():
            cause = signal.strsignal(-code) if code < 0 else f"exit code {code}"
            return Build(False, engine.product(), f"{engine.product()} crashed while it built the engine ({cause}).")
        outcome: Build | InputError = pickle.loads(answer.read_bytes())
    if isinstance(outcome, InputError):
        raise outcome
    return outcome


def _serve(answer: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C reaches both processes, and the other one reports it
    model, folder, input_shapes, spec = pickle.load(sys.stdin.buffer)
    if isinstance(model, str):
        file = load(model)
    else:
        file = ModelFile(onnx.ModelProto.FromString(model), folder and folder / "model.onnx")
    outcome: Build | InputError
    try:
        outcome = build(file, input_shapes, spec)
    except InputError as error:
        outcome = error
    Path(answer).write_bytes(pickle.dumps(outcome))
