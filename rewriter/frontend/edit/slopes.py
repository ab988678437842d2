"""Repairs a PRelu whose slope is a vector over the channels, as before opset 7, and so does not broadcast.

MXNet's exporter wrote such nodes at every opset. ONNX does not define them, so the repaired model is the reference.
"""

from contextlib import suppress
from dataclasses import replace

import numpy as np
from onnx import helper, numpy_helper

from operators.ir import Decline, Node
from operators.registry import Registry
from operators.tensorrt.spelling import slope_broadcasts
from rewriter.frontend import probe
from rewriter.frontend.feeds import InputShapes
from rewriter.frontend.file import ModelFile
from rewriter.frontend.names import UniqueNames
from rewriter.frontend.protos import all_nodes
from rewriter.frontend.unfolded import inferred
from rewriter.phrases import sample

_ANY_SIZE = 1120  # tried for open dimensions: a multiple of 32 that no stride makes a usual count of channels


def with_slopes_by_channel(file: ModelFile, input_shapes: InputShapes, registry: Registry) -> ModelFile:
    """Returns the model with each such slope reshaped to (C, 1, ...), or the same model if it has none."""
    if not any(node.op_type == "PRelu" for node in file.proto.graph.node):
        return file
    faulty = {node.outputs[0].name: node for node in _faulty_prelus(file, input_shapes, registry)}
    if not faulty:
        return file
    variant = probe.copy_of(file)
    proto, nodes = variant.proto.graph, []
    named = (*proto.input, *proto.initializer)
    names = UniqueNames([*(x.name for x in named), *(y for node in all_nodes(proto.node) for y in node.output)])
    for node in proto.node:
        if node.op_type == "PRelu" and (found := faulty.get(node.output[0])):
            shape, slope = (names.claim(f"{node.input[1]}/{part}") for part in ("shape", "by_channel"))
            sizes = np.array([-1, *[1] * (found.inputs[0].rank - 2)], np.int64)
            nodes.append(helper.make_node("Constant", [], [shape], value=numpy_helper.from_array(sizes)))
            nodes.append(helper.make_node("Reshape", [node.input[1], shape], [slope]))
            node.input[1] = slope
        nodes.append(node)
    probe.set_nodes(proto, nodes)
    labels = [node.label for node in faulty.values()]
    notice = (
        f"The slope of {sample(labels)} does not broadcast, and was read as one for each channel. "
        "ONNX does not define the model as it is, so the result is compared with that reading."
    )
    return replace(variant, notices=(*file.notices, notice), outdated=(*file.outdated, *labels))


def _faulty_prelus(file: ModelFile, input_shapes: InputShapes, registry: Registry) -> list[Node]:
    """Returns the PRelus to repair. One that broadcasts only because its width equals its channels is among them."""
    graph = inferred(file, registry, input_shapes, static=False)
    found = [node for node in graph.nodes if node.is_op("PRelu") and _is_as_long_as_the_channels(node)]
    if not all(map(slope_broadcasts, found)):
        return [node for node in found if node.inputs[1].rank == 1 or not slope_broadcasts(node)]
    if any(not isinstance((node.inputs[0].shape or (0,))[-1], int) for node in found):  # a slope would fix that width
        shapes = {x.name: x.shape for x in graph.inputs if x.shape and not x.is_static}
        if sizes := {name: [n if isinstance(n, int) else _ANY_SIZE for n in shape] for name, shape in shapes.items()}:
            return _faulty_prelus(file, {**input_shapes, **sizes}, registry)
    return []


def _is_as_long_as_the_channels(prelu: Node) -> bool:
    """Returns whether the slope has one value for each channel, on an axis that broadcasting aligns with another."""
    with suppress(Decline):
        x, slope = prelu.inputs
        channels = x.length(1) if x.rank > 2 else 1
        is_vector = channels > 1 and slope.size == channels and channels in slope.dims
        return is_vector and slope.rank - slope.dims.index(channels) < x.rank - 1
    return False
