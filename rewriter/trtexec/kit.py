"""A kit: a folder that tests models on a board that has only trtexec, and is judged back on the laptop.

run.sh, kit.json
cases/CASE/     original.onnx, model.onnx, inputs.json, and each input as the raw file that trtexec loads
results/CASE/   written on the board: build.log, and SAMPLE.json for each sample
"""

import json
import re
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from onnx import TensorProto

from rewriter.errors import InputError
from rewriter.model.load import load
from rewriter.model.save import save
from rewriter.results.verification import Comparison, OutputComparison, Status
from rewriter.runtime import inputs, probe
from rewriter.runtime.backend import RunError
from rewriter.runtime.feeds import Feed, arrays
from rewriter.runtime.generation import Generator
from rewriter.runtime.runners import open_runner
from rewriter.trtexec import kit_script
from rewriter.trtexec.build_log import read_log
from rewriter.trtexec.exported import read_outputs
from rewriter.verify.judge import Judge
from rewriter.verify.pair import Pair
from rewriter.verify.tolerance import Tolerance
from rewriter.verify.trial import Samples, Sensitivity, tolerance_for, verdict

SCHEMA = 1
MAX_SAMPLES = 8  # each is one start of trtexec, and its outputs come back as text
BACKENDS = {"dla": "dla", "gpu": "tensorrt"}


@dataclass(frozen=True)
class KitCase:
    name: str
    device: str  # "dla" or "gpu"
    pair: Pair
    feeds: Sequence[Feed]  # all of the same shapes, for one engine


def case_of(pair: Pair, samples: Samples, device: str) -> KitCase:
    """A user's two models as a case, with those samples that the original takes and one engine can."""
    if faults := pair.interface_faults():
        raise InputError(f"the models have different interfaces ({faults[0]}): give a model and its plain rewrite")
    if not is_runnable(pair):
        raise InputError("trtexec takes no strings, sequences or optionals at a model's ends: use `compare`")
    feeds: list[Feed] = []
    try:
        truth = open_runner(pair.truth)
        for feed, _ in samples.run(truth):
            if not feeds or _shapes(feed) == _shapes(feeds[0]):
                feeds.append(feed)
            if len(feeds) == MAX_SAMPLES or samples.given is None:
                break
        if samples.given is None:  # now that the shapes are known, all kinds of values in those
            samples = Samples(Generator(pair.truth.proto, samples.generator.seed, _shapes(feeds[0])), None)
            feeds = [feed for feed, _ in samples.run(truth)][:MAX_SAMPLES]
    except RunError as error:
        raise InputError(f"there would be nothing to compare with, since the original does not run: {error}") from error
    return KitCase("model", device, pair, feeds)


def _shapes(feed: Feed) -> dict[str, tuple[int, ...]]:
    return {name: np.shape(value) for name, value in feed.items()}


def is_runnable(pair: Pair) -> bool:
    """Whether trtexec can exchange the model's inputs and outputs."""
    model = pair.truth.proto
    kinds = (value.type for value in (*probe.free_inputs(model), *model.graph.output))
    return all(kind.HasField("tensor_type") and kind.tensor_type.elem_type != TensorProto.STRING for kind in kinds)


def write_kit(folder: Path, cases: Iterable[KitCase]) -> int:
    """Returns the number of cases. The folder appears whole or not at all."""
    try:
        if folder.exists() and any(folder.iterdir()):
            raise InputError(f"{folder} is not empty: name a new folder")
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".kit") as scratch:
            draft, script, devices = Path(scratch, "kit"), kit_script.PREAMBLE, {}
            draft.mkdir()
            for case in cases:
                script += _write_case(draft, case)
                devices[case.name] = case.device
            (draft / "run.sh").write_bytes((script + kit_script.ENDING).encode())
            (draft / "run.sh").chmod(0o755)
            (draft / "kit.json").write_text(json.dumps({"schema": SCHEMA, "cases": devices}, indent=1) + "\n")
            folder.mkdir(exist_ok=True)
            for item in draft.iterdir():
                item.rename(folder / item.name)
    except OSError as error:
        raise InputError(f"cannot write {folder}: {error.strerror}") from error
    return len(devices)


def _write_case(root: Path, case: KitCase) -> str:
    folder = root / "cases" / case.name
    folder.mkdir(parents=True)
    save(case.pair.truth, folder / "original.onnx")
    save(case.pair.candidate, folder / "model.onnx")
    (folder / "inputs.json").write_bytes(inputs.to_json(case.feeds))
    declared = {value.name: probe.declared_shape(value.type) for value in probe.free_inputs(case.pair.candidate.proto)}
    for sample, feed in enumerate(case.feeds):
        for index, values in enumerate(feed[name] for name in declared):
            stem = root / kit_script.input_file(case.name, sample, index)
            narrowed = values.astype(np.float32) if values.dtype == np.float64 else values  # as TensorRT does
            stem.with_suffix(".bin").write_bytes(narrowed.tobytes())
            if values.dtype == np.int64:
                stem.with_suffix(".int32.bin").write_bytes(values.clip(-(2**31), 2**31 - 1).astype(np.int32).tobytes())
    first = case.feeds[0]
    wide = {name: first[name].dtype == np.int64 for name in declared}
    opened = {name: first[name].shape for name, shape in declared.items() if shape != first[name].shape}
    return kit_script.case_lines(case.name, case.device, len(case.feeds), wide, opened)


def judge_kit(folder: Path, tolerance: Tolerance | None) -> dict[str, Comparison]:
    """Each case's verdict on what the board wrote."""
    try:
        manifest = json.loads(inputs.read_text(folder / "kit.json"))
        cases = {name: BACKENDS[device] for name, device in manifest["cases"].items()}
        known = manifest["schema"] == SCHEMA and cases and all(re.fullmatch(r"\w+", name) for name in cases)
    except (OSError, ValueError, TypeError, KeyError, AttributeError):
        known = False
    if not known:
        raise InputError(f"{folder} is not a kit of this version: make one with `onnx-rewrite kit write`")
    if not (folder / "results").is_dir():
        raise InputError(f"{folder} has no results: run `sh run.sh` on the board, and copy its results folder here")
    return {name: _judge_case(folder, name, backend, tolerance) for name, backend in cases.items()}


def _judge_case(root: Path, name: str, backend: str, tolerance: Tolerance | None) -> Comparison:
    folder, results = root / "cases" / name, root / "results" / name
    if not (results / "build.log").is_file():
        return Comparison("not verified", "Not verified: the board did not get to it.")
    log = read_log(results / "build.log")
    if log.result != "passed":
        reason = log.errors[0] if log.errors else "the log ends early"
        return Comparison("failed", f"It does not build: {reason}; see {results / 'build.log'}.")
    if backend == "dla" and not (log.loadables or log.on_dla):
        return Comparison("not verified", "Not verified: the build log shows no layer on DLA.")
    pair = Pair(load(folder / "original.onnx"), load(folder / "model.onnx"))
    judge = Judge(pair.truth, backend, tolerance or tolerance_for(pair, half=backend == "dla"))
    feeds, sensitivity = inputs.load_inputs(folder / "inputs.json", pair.truth), Sensitivity()
    try:
        truth = open_runner(pair.truth)
        for sample, feed in enumerate(feeds):
            if not (path := results / f"{sample}.json").is_file():
                return Comparison("failed", f"Sample {sample} gave no outputs; see {path.with_suffix('.log')}.")
            want = arrays(truth.infer(feed))
            sensitivity.add(want)
            judge.add(feed, want, read_outputs(path, want))
    except RunError as error:
        return Comparison("not verified", f"Not verified: ONNX Runtime cannot run the original: {error}")
    on_gpu = [f"The build left {log.gpu_layers} of TensorRT's layers on the GPU."] if log.gpu_layers else []
    return verdict([judge], len(feeds), [*sensitivity.warnings, *(on_gpu if backend == "dla" else ())])


def merged(results: dict[str, Comparison]) -> Comparison:
    """One result for all cases, whose outputs are named CASE/OUTPUT."""
    if len(results) == 1:
        return next(iter(results.values()))
    outputs = []
    for name, result in results.items():
        outputs += [replace(output, name=f"{name}/{output.name}") for output in result.outputs]
        if not result.outputs:
            outputs.append(OutputComparison.unmeasured(name, "trtexec", result.summary))
    passed = sum(result.passed for result in results.values())
    failed = any(result.status == "failed" for result in results.values())
    status: Status = "failed" if failed else "passed" if passed == len(results) else "partial"
    samples = sum(result.samples for result in results.values())
    return Comparison(status, f"{passed:,} of {len(results):,} cases passed.", tuple(outputs), samples)
