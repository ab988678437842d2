"""Prints the manual's INT8 table: what `--int8` keeps of each model's answers, on pictures that it did not see.

    python scripts/int8_table.py PICTURES MODEL.onnx [MODEL.onnx ...] [-- OPTIONS FOR onnx-rewrite]

64 pictures, evenly spread over the folder, go to the command. Its result is emulated on up to 500 of the others.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rewriter.execute.accuracy import Evaluator
from rewriter.execute.inputs import load_inputs
from rewriter.execute.samples import evenly, files_in
from rewriter.frontend import probe
from rewriter.frontend.load import load
from rewriter.intake.preprocessing import preprocessing_for
from rewriter.job import Job

CALIBRATION, MOST_TESTS = 64, 500
HEADER = "| Model | Agreement | rms error | ms in INT8 | Seconds to run the command |\n| --- | --: | --: | --: | --: |"


def copied(pictures, folder):
    folder.mkdir()
    for number, path in enumerate(pictures):
        shutil.copy(path, folder / f"{number}{path.suffix}")
    return folder


def row(model, calibration, tests, options, scratch):
    report, emulation, start = scratch / "report.json", scratch / "emulation.onnx", time.perf_counter()
    command = [sys.executable, "-c", "from rewriter.cli import main; main()", model, scratch / "out.onnx", "--int8"]
    command += ["--load-inputs", calibration, "--report", report, "--save-emulation", emulation, *options]
    if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
        sys.exit(f"{model}: {(done.stderr or done.stdout).strip()}")
    seconds, found = time.perf_counter() - start, json.loads(report.read_text())
    given, ms = found["options"], found["after"]["ms"]
    job = Job.of({name: given[name] for name in ("mean", "std", "bgr", "resize")})
    shapes = given["input-shape"]
    truth = probe.resized(load(model), shapes)
    feeds = load_inputs(tests, truth, shapes, preprocessing_for(truth, job, shapes, is_cut=False))
    outputs = Evaluator(truth, feeds).errors(load(emulation)).outputs
    agreement = ", ".join(f"{each.agreement:.1%} {each.measure}" for each in outputs if each.measure) or "not known"
    error = max(each.error for each in outputs)
    return f"| {model.stem} | {agreement} | {error:.1%} | {ms['int8']:.2f} | {seconds:.0f} |"


def main(argv):
    cut = argv.index("--") if "--" in argv else len(argv)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pictures", type=Path)
    parser.add_argument("models", type=Path, nargs="+")
    args = parser.parse_args(argv[:cut])
    pictures = list(files_in(args.pictures))
    if len(pictures) <= CALIBRATION:
        parser.error(f"{args.pictures} has {len(pictures)} files, and needs over {CALIBRATION}")
    chosen = {pictures[index]: None for index in evenly(len(pictures), CALIBRATION)}
    others = [path for path in pictures if path not in chosen]
    print(HEADER)
    with tempfile.TemporaryDirectory() as folder:
        calibration = copied(chosen, Path(folder, "calibration"))
        tests = copied([others[index] for index in evenly(len(others), MOST_TESTS)], Path(folder, "tests"))
        for number, model in enumerate(args.models):
            (scratch := Path(folder, str(number))).mkdir()
            print(row(model, calibration, tests, argv[cut + 1 :], scratch), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
