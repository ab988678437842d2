"""Measures placement, speed and memory, and prints the tables of docs/benchmarks.md.

    python scripts/benchmark.py FOLDER [corpus] [scale] [weights]

FOLDER, outside the checkout, holds the corpus. If it does not, that is built first by scripts/corpus.py, through uv.
The corpus is also timed with onnxslim, which must be installed. `weights` needs 5 GB of disk for a while. The exit
status is 1 if a bound is missed. Runs on Linux.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

TARGETS = ("dla-orin", "tensorrt")
SIZES = (5_000, 50_000)
LAYERS, WIDTH = 36, 4096  # 2.4 GB of float32 weights
GB = 1e9

Bounds = dict[str, bool]


class Cost(NamedTuple):
    seconds: float
    memory: float  # peak resident bytes


def measure(program: str, *arguments: object, repeats: int = 1) -> Cost:
    """The quickest of some runs of a whole command, start-up included."""
    executable = shutil.which(program, path=sysconfig.get_path("scripts")) or shutil.which(program)
    if executable is None:
        sys.exit(f"{program} is not installed; run `pip install {program}`")
    command, costs = [executable, *map(str, arguments)], []
    for _ in range(repeats):
        with tempfile.TemporaryFile("w+") as log:
            start = time.perf_counter()
            process = subprocess.Popen(command, stdout=log, stderr=log)
            _, status, usage = os.wait4(process.pid, 0)
            costs.append(Cost(time.perf_counter() - start, usage.ru_maxrss * 1024))
            process.returncode = os.waitstatus_to_exitcode(status)
            if process.returncode:
                log.seek(0)
                sys.exit(f"{' '.join(command)} ended with {process.returncode}:\n{log.read()[-2000:]}")
    return min(costs)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in (header, ["---", *["--:"] * (len(header) - 1)], *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)


def read_corpus(folder: Path) -> dict[str, Any]:
    manifest = folder / "manifest.json"
    if not manifest.exists():
        if not (uv := shutil.which("uv")):
            sys.exit("building the corpus needs uv; run `pip install uv`")
        subprocess.run([uv, "run", "--script", Path(__file__).with_name("corpus.py"), folder], check=True)
    return dict(json.loads(manifest.read_text()))


def corpus(folder: Path, scratch: Path, repeats: int) -> Bounds:
    rows, ours, theirs = [], 0.0, 0.0
    for name, facts in read_corpus(folder).items():
        source, result, report = folder / facts["file"], scratch / "out.onnx", scratch / "report.json"
        shapes = [f"--input-shape={key}:{'x'.join(map(str, x['shape']))}" for key, x in facts["inputs"].items()]
        measure("onnx-rewrite", source, result, "--no-verify", *shapes, "--report", report)
        before, after = map(json.loads(report.read_text()).get, ("before", "after"))
        rewrite = measure("onnx-rewrite", source, result, "--no-verify", *shapes, repeats=repeats).seconds
        slim = measure("onnxslim", source, result, repeats=repeats).seconds
        ours, theirs = ours + rewrite, theirs + slim
        placed = [f"{side['gpu_layers']} / {side['loadables']}" for side in (before, after)]
        ms = after["ms"]
        estimated = [f"{ms['fp16']:.1f}", f"{ms['int8']:.1f}", ms["passes"], f"{ms['bytes']['fp16'] / 1e6:.0f}"]
        rows.append([name, *placed, *estimated, f"{rewrite:.1f}", f"{slim:.1f}"])
    header = ["Model", "GPU layers / loadables before", "After", "FP16 ms", "INT8 ms", "Passes", "Traffic, MB"]
    print_table([*header, "Seconds", "onnxslim"], [*rows, ["All", *[""] * 6, f"{ours:.1f}", f"{theirs:.1f}"]])
    return {"the corpus takes no longer than onnxslim takes": ours <= theirs}


def finished(nodes: list[onnx.NodeProto], weights: list[TensorProto], shape: list[int]) -> onnx.ModelProto:
    x, y = (
        helper.make_tensor_value_info(n, TensorProto.FLOAT, shape) for n in (nodes[0].input[0], nodes[-1].output[0])
    )
    graph = helper.make_graph(nodes, "benchmark", [x], [y], weights)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def long_model(count: int) -> onnx.ModelProto:
    """Residual blocks of five nodes, three of which DLA refuses. They all share one constant."""
    rng = np.random.default_rng(0)
    nodes, weights = [], [numpy_helper.from_array(np.array(2, np.float32), "two")]
    for i in range(count // 5):
        weights.append(numpy_helper.from_array(rng.normal(0, 0.1, (8, 8, 1, 1)).astype(np.float32), f"w{i}"))
        steps = [
            ("Conv", [f"x{i}", f"w{i}"], f"c{i}"),
            ("HardSwish", [f"c{i}"], f"h{i}"),
            ("Neg", [f"h{i}"], f"n{i}"),
            ("Div", [f"n{i}", "two"], f"d{i}"),
            ("Add", [f"d{i}", f"x{i}"], f"x{i + 1}"),
        ]
        nodes += [helper.make_node(op, inputs, [output], name=f"{op}_{i}") for op, inputs, output in steps]
    return finished(nodes, weights, [1, 8, 16, 16])


def scale(_: Path, scratch: Path, repeats: int) -> Bounds:
    for count in SIZES:
        onnx.save(long_model(count), scratch / f"{count}.onnx")
    rows, bounds = [], {}
    for target in TARGETS:
        flags = scratch / "out.onnx", "--no-verify", "--target", target
        small, large = (measure("onnx-rewrite", scratch / f"{n}.onnx", *flags, repeats=repeats) for n in SIZES)
        ratio = large.seconds / small.seconds
        rows.append(
            [target, f"{small.seconds:.1f}", f"{large.seconds:.1f}", f"{ratio:.1f}", f"{large.memory / GB:.2f}"]
        )
        bounds[f"{target}: ten times the nodes take at most 12 times as long"] = ratio <= 12
        bounds[f"{target}: {SIZES[1]:,} nodes take under 2 GB"] = large.memory < 2 * GB
    print_table(["Target", *(f"Seconds, {n:,} nodes" for n in SIZES), "Ratio", "Peak GB"], rows)
    return bounds


def write_heavy_model(path: Path) -> None:
    """Linear layers with a LayerNormalization after each, which TensorRT 8.5 needs rewritten."""
    rng = np.random.default_rng(0)
    nodes, weights = [], [numpy_helper.from_array(np.ones(WIDTH, np.float32), "scale")]
    with path.with_suffix(".bin").open("wb") as data:
        for i in range(LAYERS):
            weight = TensorProto(name=f"w{i}", data_type=TensorProto.FLOAT, dims=[WIDTH, WIDTH])
            weight.data_location = TensorProto.EXTERNAL
            for key, value in {"location": Path(data.name).name, "offset": data.tell(), "length": 4 * WIDTH**2}.items():
                weight.external_data.add(key=key, value=str(value))
            for _ in range(16):  # in pieces, since a child's peak memory starts at its parent's
                data.write((rng.random((WIDTH // 16, WIDTH), np.float32) - 0.5).tobytes())
            weights.append(weight)
            nodes.append(helper.make_node("MatMul", [f"x{i}", f"w{i}"], [f"m{i}"]))
            nodes.append(helper.make_node("LayerNormalization", [f"m{i}", "scale"], [f"x{i + 1}"]))
    path.write_bytes(finished(nodes, weights, [1, WIDTH]).SerializeToString())


def weights(_: Path, scratch: Path, __: int) -> Bounds:
    source, result = scratch / "heavy.onnx", scratch / "out.onnx"
    write_heavy_model(source)
    flags = "--target", "tensorrt", "--trt-version", "8.5"
    costs = {
        "Rewrite with `--no-verify`": measure("onnx-rewrite", source, result, *flags, "--no-verify"),
        "`compare` of the two files": measure("onnx-rewrite", "compare", source, result),
    }
    rows = [[step, f"{cost.seconds:.1f}", f"{cost.memory / GB:.2f}"] for step, cost in costs.items()]
    print_table([f"{LAYERS * 4 * WIDTH**2 / GB:.1f} GB of external weights", "Seconds", "Peak GB"], rows)
    return {"external weights are rewritten in under 1 GB": next(iter(costs.values())).memory < GB}


PARTS: dict[str, Callable[[Path, Path, int], Bounds]] = {part.__name__: part for part in (corpus, scale, weights)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"default: all of {', '.join(PARTS)}")
    parser.add_argument("--repeats", type=int, default=1, help="time each command this often and take the quickest")
    args = parser.parse_intermixed_args()
    if unknown := sorted(set(args.parts) - set(PARTS)):
        parser.error(f"no such part: {', '.join(unknown)}")
    args.folder.mkdir(parents=True, exist_ok=True)
    # An installed package comes with its bytecode, and a checkout is not to be timed compiling it on every run.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    bounds: Bounds = {}
    for name in args.parts or PARTS:
        with tempfile.TemporaryDirectory(dir=args.folder) as scratch:  # /tmp may be memory
            bounds |= PARTS[name](args.folder, Path(scratch), args.repeats)
    for bound, holds in bounds.items():
        print(f"{'holds' if holds else 'MISSED':7}{bound}")
    return int(not all(bounds.values()))


if __name__ == "__main__":
    sys.exit(main())
