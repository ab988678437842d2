"""What INT8 costs in accuracy, by rounding tensors and weights on the CPU."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import numpy as np
from onnx import ModelProto, NodeProto

from operators.ir import Array, Graph
from rewriter.int8 import FUSE, STEPS
from rewriter.int8.derive import rectified, rectified_terms
from rewriter.int8.values import activations, read_values
from rewriter.model.file import ModelFile
from rewriter.results.int8 import LayerError
from rewriter.runtime import probe, rounding
from rewriter.runtime.feeds import Feed, arrays
from rewriter.runtime.runnable import behind_plugins
from rewriter.runtime.runners import open_runner
from rewriter.verify.pair import Pair
from rewriter.verify.tolerance import Tolerance, int8_tolerance, relative_rms

_WORST_LAYERS = 5
_OUTPUT_CHANNELS = {"Conv": 0, "ConvTranspose": 1}  # the axis of the weights that has a scale for each index


def in_int8(
    file: ModelFile, scales: Mapping[str, float], layers: Collection[str] | None = None, *, half: bool = True
) -> ModelFile:
    """The model with each tensor rounded to its scale, and the weights of the `layers`, named by their results.

    By default those are the layers between two scales. With `half`, all else is rounded to FP16.
    """

    def activation(name: str, source: str, target: str) -> list[NodeProto]:
        if name not in scales:
            return rounding.half_activation(name, source, target) if half else []
        steps = ("Div", scales[name]), ("Round",), ("Clip", -STEPS - 1, STEPS), ("Mul", scales[name])
        return rounding.chain(source, target, *steps)

    def weight(node: NodeProto, index: int, values: Array) -> Array:
        is_narrow = {node.input[0], node.output[0]} <= scales.keys() if layers is None else node.output[0] in layers
        if index != 1 or node.op_type not in _OUTPUT_CHANNELS or not is_narrow:
            return rounding.half_weight(node, index, values) if half else values
        others = tuple(axis for axis in range(values.ndim) if axis != _OUTPUT_CHANNELS[node.op_type])
        step = np.maximum(np.abs(values).max(others, keepdims=True) / STEPS, np.finfo(np.float32).tiny)
        return np.asarray(np.rint(values / step) * step)

    return rounding.stored(file, activation, weight)


def widened(file: ModelFile) -> ModelFile:
    """The model in float32, with nothing rounded."""
    return rounding.stored(file, lambda *_: [])


def worst_layers(
    graph: Graph, scales: Mapping[str, float], exact: ModelFile, rounded: ModelFile, feed: Feed
) -> tuple[LayerError, ...]:
    """Of the layers that round to INT8. A slice's error differs from the whole's only by what it selects."""
    beyond = behind_plugins(probe.inlined(exact))
    tensors = [x for x in activations(graph) if x.name not in beyond]
    pairs = zip(read_values(exact, feed, tensors), read_values(rounded, rounding.widen(feed), tensors), strict=True)
    errors = {tensor: relative_rms(want, got) for tensor, (want, got) in zip(tensors, pairs, strict=True)}
    # Saturating where a Relu cuts off anyway is no error.
    errors = {x: error for x, error in errors.items() if error < math.inf}  # behind a selection, shapes may differ
    results = {term: result for term, (_, result) in rectified_terms(graph).items()} | rectified(graph)
    errors |= {x: min(errors[x], errors[result]) for x, result in results.items() if x in errors and result in errors}
    added = {
        node.label: max(errors.get(y, 0) for y in node.outputs) - max((errors.get(x, 0) for x in node.reads), default=0)
        for node in graph.nodes
        if node.outputs[0].name in scales and not node.is_op("Slice", "Split")
    }
    ranked = sorted((label for label in added if added[label] > 0), key=added.__getitem__, reverse=True)
    return tuple(LayerError(layer=label, added=added[label]) for label in ranked[:_WORST_LAYERS])


def tolerance_of(pair: Pair, scales: Mapping[str, float], feeds: Sequence[Feed]) -> Tolerance:
    """What an INT8 engine of the pair's candidate may differ by, from the worst that the emulation does."""
    fused = fusion_markers(pair.candidate.proto, scales)
    exact = open_runner(pair.truth)
    rounded = open_runner(in_int8(pair.candidate, {name: s for name, s in scales.items() if name not in fused}))
    worst: dict[str, float] = {}
    for feed in feeds:
        got = pair.run_candidate(lambda given: rounded.infer(rounding.widen(given)), feed)
        for name, want in arrays(exact.infer(feed)).items():
            worst[name] = max(worst.get(name, 0), relative_rms(want, got[name]))
    return int8_tolerance(worst)


def fusion_markers(model: ModelProto, scales: Mapping[str, float]) -> set[str]:
    """The results of Convs whose scale only says to fuse them with the Add that reads them."""
    readers = Counter(name for node in model.graph.node for name in node.input)
    added = {name for node in model.graph.node if node.op_type == "Add" for name in node.input if readers[name] == 1}
    return {
        y
        for node in model.graph.node
        if node.op_type == "Conv" and (y := node.output[0]) in added and scales.get(y) == FUSE
    }
