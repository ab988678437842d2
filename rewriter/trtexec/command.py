"""The trtexec command that builds a model."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import PurePath

from operators.base import Limits
from operators.ir import Graph
from rewriter.targets import memory
from rewriter.targets.placement import Placement, layer_name
from rewriter.targets.version import Version

STRONGLY_TYPED_SINCE = Version(11)  # the graph's types decide the precision; --fp16 and --int8 are gone
_INT64_SINCE = Version(10)
_TYPE_NAMES = {"float32": "fp32", "float64": "fp32", "float16": "fp16", "bfloat16": "bf16"}

Format = tuple[str, str]  # a buffer's NumPy type, and its layout as trtexec names it


def trtexec(model: PurePath, options: Sequence[str]) -> str:
    """One line for a POSIX shell, in which names and paths stay text."""
    return shlex.join(["trtexec", f"--onnx={model}", f"--saveEngine={beside(model, '.engine')}", *options])


def beside(model: PurePath, suffix: str) -> PurePath:
    """The name of a file that goes with the model, which is never the model's own."""
    return model.with_suffix(suffix) if model.suffix.lower() != suffix else model.with_name(model.name + suffix)


def precision_options(graph: Graph, version: Version, half: bool, cache: PurePath | None) -> list[str]:
    if version >= STRONGLY_TYPED_SINCE:
        return []
    int8 = cache or any(node.is_op("QuantizeLinear", "DequantizeLinear") for node in graph.walk())
    return ["--fp16"] * half + ["--int8"] * bool(int8) + [f"--calib={cache}"] * bool(cache)


def dla_options(placement: Placement, limits: Limits, fallback: bool) -> list[str]:
    pools = "dlaSRAM:1"  # sources disagree on the default
    if (weights := memory.weight_bytes(placement.loadables)) > limits.weight_bytes:
        pools += f",dlaGlobalDRAM:{(1 << weights.bit_length()) // memory.MIB}"
    options = ["--useDLACore=0", *["--allowGPUFallback"] * fallback, f"--memPoolSize={pools}"]
    if placement.pinned:
        options.append("--layerDeviceTypes=" + ",".join(f"{_key(layer_name(node))}:GPU" for node in placement.pinned))
    return options


def format_options(inputs: Sequence[Format], outputs: Sequence[Format], version: Version) -> list[str]:
    def spelled(dtype: str, layout: str) -> str:
        if version >= STRONGLY_TYPED_SINCE:
            return layout
        narrowed = "int32" if dtype == "int64" and version < _INT64_SINCE else dtype
        return f"{_TYPE_NAMES.get(narrowed, narrowed)}:{layout}"

    sides = {"input": inputs, "output": outputs}
    return [f"--{side}IOFormats={','.join(spelled(*each) for each in ends)}" for side, ends in sides.items() if ends]


def shape_options(shapes: Mapping[str, Sequence[int]]) -> list[str]:
    listed = ",".join(f"{_key(name)}:{'x'.join(map(str, dims))}" for name, dims in shapes.items())
    return [f"--shapes={listed}"] if shapes else []


def _key(name: str) -> str:
    """trtexec itself wants single quotes around a name that holds a colon."""
    return f"'{name}'" if ":" in name else name
