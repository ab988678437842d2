"""The shell script of a kit, which needs only a POSIX shell and trtexec. Not run on hardware."""

import shlex
from collections.abc import Mapping, Sequence

from rewriter.errors import InputError

PREAMBLE = r"""#!/bin/sh
# Builds and runs each model in this folder with trtexec. Usage: [TRTEXEC=PATH] sh run.sh [FLAGS FOR EACH BUILD]
# Then take the results folder back and run: onnx-rewrite kit compare FOLDER
trtexec=$(command -v "${TRTEXEC:-trtexec}") || trtexec=${TRTEXEC:-/usr/src/tensorrt/bin/trtexec}
case $trtexec in /*) ;; *) trtexec=$PWD/$trtexec ;; esac
if [ ! -x "$trtexec" ]; then
    echo "trtexec was not found: set TRTEXEC to its path" >&2
    exit 2
fi
cd "$(dirname "$0")" || exit 2
rm -rf results
mkdir results || exit 2

help=$("$trtexec" --help 2>&1)
fp16= transfers= ints=bin failed=0
# TensorRT 11 takes its precision from the model, and copies no inputs or outputs unless asked.
case $help in *"  --fp16 "*) fp16=--fp16 ;; esac
case $help in *--includeDataTransfers*) transfers=--includeDataTransfers ;; esac
# TensorRT 8 reads an INT64 input as INT32, and does not notice that the file is too long.
case $help in *"[TensorRT v8"???"]"*) ints=int32.bin ;; esac
once="--iterations=1 --warmUp=0 --duration=0 $transfers"

# build CASE dla|gpu FLAGS...
build() {
    name=$1 core= device=--noTF32
    [ "$2" = dla ] && core=--useDLACore=0 device="--allowGPUFallback $fp16"
    shift 2
    echo "$name"
    rm -f model.engine
    mkdir "results/$name"
    "$trtexec" --onnx="cases/$name/model.onnx" --saveEngine=model.engine --verbose $core $device $once "$@" \
        >"results/$name/build.log" 2>&1 && return
    echo "  does not build: see results/$name/build.log"
    rm -f model.engine
    failed=1
}

# infer SAMPLE FLAGS...
infer() {
    [ -f model.engine ] || return
    result=results/$name/$1
    shift
    "$trtexec" --loadEngine=model.engine --exportOutput="$result.json" $core $once "$@" >"$result.log" 2>&1 && return
    echo "  does not run: see $result.log"
    rm -f "$result.json"
    failed=1
}
"""
ENDING = """
rm -f model.engine
exit $failed
"""


def input_file(case: str, sample: int, index: int) -> str:
    """Without its suffix. Names from the model stay out of paths."""
    return f"cases/{case}/sample{sample}_input{index}"


def case_lines(
    case: str, device: str, samples: int, wide: Mapping[str, bool], open_shapes: Mapping[str, Sequence[int]]
) -> str:
    """The calls for one model. `wide` lists its inputs in order, and tells those of type INT64."""
    for name in wide:
        if set(name) & set(",'\0"):
            raise InputError(f"trtexec cannot be given the input {name!r}: rename it without commas and quotes")
    shapes = ",".join(f"'{name}':{'x'.join(map(str, shape))}" for name, shape in open_shapes.items())
    flags = [shlex.quote(f"--shapes={shapes}")] if shapes else []
    lines = [["build", case, device, *flags, '"$@"']]
    for sample in range(samples):
        files = ",".join(
            shlex.quote(f"'{name}':{input_file(case, sample, index)}.") + ("$ints" if is_wide else "bin")
            for index, (name, is_wide) in enumerate(wide.items())
        )
        lines.append(["infer", str(sample), *flags, *([f"--loadInputs={files}"] if files else [])])
    return "\n" + "".join(" ".join(line) + "\n" for line in lines)
