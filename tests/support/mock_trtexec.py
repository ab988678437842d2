"""Stands in for trtexec, with the habits that a kit must mind. MOCK_VERSION is the number in its banner."""

import os
import sys
from pathlib import Path

import numpy as np
import onnxruntime as ort

version = int(os.environ["MOCK_VERSION"])
banner = f"TensorRT.trtexec [TensorRT v{version}] # {' '.join(sys.argv)}"
known = "onnx saveEngine loadEngine verbose useDLACore allowGPUFallback noTF32 iterations warmUp duration shapes"
known = [*known.split(), "loadInputs", "exportOutput", "help", "includeDataTransfers" if version >= 110000 else "fp16"]
flags = dict(argument.removeprefix("--").partition("=")[::2] for argument in sys.argv[1:])


def stop(error):
    print(f"[E] {error}\n&&&& FAILED {banner}")
    sys.exit(1)


def named(flag):
    return {item.split("'")[1]: item.split("'")[2][1:] for item in flags.get(flag, "").split(",") if item}


def read_input(value):
    dtype = np.dtype(value.type.removeprefix("tensor(").removesuffix(")").replace("float", "float32"))
    shape = (
        [int(size) for size in named("shapes")[value.name].split("x")] if value.name in named("shapes") else value.shape
    )
    stored = np.int32 if dtype == np.int64 and version < 100000 else dtype
    array = (
        np.fromfile(named("loadInputs")[value.name], stored)[: np.prod(shape, dtype=int)].reshape(shape).astype(dtype)
    )
    return array * 0 if version >= 110000 and "includeDataTransfers" not in flags else array


print(f"&&&& RUNNING {banner}")
if unknown := set(flags) - set(known):
    stop(f"Unknown option: {unknown}")
if "help" in flags:
    print("\n".join(f"  --{flag}   Help" for flag in known))
    sys.exit()
source = Path(flags.get("onnx") or flags["loadEngine"]).read_bytes()
session = ort.InferenceSession(source, providers=["CPUExecutionProvider"])
if set(named("shapes")) != {value.name for value in session.get_inputs() if str in map(type, value.shape)}:
    stop("Shapes are for dynamic inputs")
if "onnx" in flags:
    Path(flags["saveEngine"]).write_bytes(source)
    if "useDLACore" in flags:
        print("[I] [TRT] ---------- Layers Running on DLA ----------\n[I] [TRT] [DlaLayer] {ForeignNode[a...b]}")
        print("[I] [TRT] ---------- Layers Running on GPU ----------")
else:
    arrays = session.run(None, {value.name: read_input(value) for value in session.get_inputs()})
    entries = [
        f'{{ "name" : "{value.name}"\n  , "dimensions" : "{"x".join(map(str, array.shape))}"\n'
        f'  , "values" : [ {", ".join(f"{x:g}" for x in array.ravel().tolist())} ]\n  }}\n'
        for value, array in zip(session.get_outputs(), arrays, strict=True)
    ]
    Path(flags["exportOutput"]).write_text(f"[\n  {', '.join(entries)}]\n")
print(f"&&&& PASSED {banner}")
