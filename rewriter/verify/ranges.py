"""The ranges that tensors take on given inputs."""

import math
from collections.abc import Iterable, Iterator

from onnx import TensorProto, helper

from rewriter.errors import InputError
from rewriter.model.load import ModelFile
from rewriter.verify import probe
from rewriter.verify.inputs import Feed
from rewriter.verify.runners import RunError, open_runner

Range = tuple[float, float]

REDUCTIONS = ("ReduceMin", "ReduceMax", "ReduceL1")  # only the sum is sure to show a NaN


def observe(file: ModelFile, feeds: Iterable[Feed], names: Iterable[str]) -> dict[str, Range]:
    """The lowest and highest value of each tensor over all samples; unbounded if it held a NaN.

    Names that are not in the main graph, and tensors that were always empty, are left out.
    """
    found: dict[str, Range] = {}
    try:
        for sample in ranges_per_sample(file, feeds, names):
            for name, (low, high) in sample.items():
                before = found.get(name, (low, high))
                found[name] = min(low, before[0]), max(high, before[1])
    except RunError as error:
        raise InputError(f"the model does not run on the given inputs ({error}): check --load-inputs") from error
    return found


def ranges_per_sample(file: ModelFile, feeds: Iterable[Feed], names: Iterable[str]) -> Iterator[dict[str, Range]]:
    """Each tensor is reduced inside the model, so memory holds no more than a plain run's."""
    graph = file.proto.graph
    present = {value.name for value in graph.input} | {name for node in graph.node for name in node.output}
    wanted = [name for name in dict.fromkeys(names) if name in present]
    if not wanted:
        return
    variant = probe.cut(file, wanted)
    graph, watched, nodes = variant.proto.graph, set(wanted), []
    del graph.output[:]

    def watch(tensors: Iterable[str]) -> None:
        for name in filter(watched.__contains__, tensors):
            nodes.append(helper.make_node("Cast", [name], [f"{name}::float"], to=TensorProto.FLOAT))
            for op in REDUCTIONS:
                nodes.append(helper.make_node(op, [f"{name}::float"], [f"{name}::{op}"], keepdims=0))
                graph.output.add(name=f"{name}::{op}")

    watch(value.name for value in graph.input)
    for node in graph.node:
        nodes.append(node)
        watch(node.output)
    probe.set_nodes(graph, nodes)
    runner = open_runner(variant)
    for feed in feeds:
        outputs, sample = runner.infer(feed), {}
        for name in wanted:
            low, high, total = (float(outputs[f"{name}::{op}"]) for op in REDUCTIONS)
            if math.isnan(total):
                sample[name] = -math.inf, math.inf
            elif low <= high:
                sample[name] = low, high
        yield sample
