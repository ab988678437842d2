"""Looks ahead, so that a tensor enters DLA in the layout that later layers will want."""

from dataclasses import replace

import numpy as np
from onnx import TensorProto

from operators.base import Limits
from operators.ir import Graph, Node, Shape, Tensor
from operators.ir.kinds import POOLS, RECURRENT, SLICES
from operators.ir.window import Window
from operators.views.kernel import fits
from operators.views.layers import CLEARLY_QUICKER, Entry
from operators.views.layout import C, H, W
from rewriter.targets.dla import DlaTarget
from rewriter.targets.timing import layers_ms

_FEW_CONCATS, _NODES_PER_CONCAT = 8, 32  # avoiding so few takes about as long as starting the loadable, or a tenth more


def entry_for(graph: Graph, target: DlaTarget, int8: bool, batch: int | None = None) -> Entry:
    # Keyed by shape: element-wise layers keep it, so it also matches the tensors upstream of a layer that needs C.
    channel_axes: dict[Shape, int] = {}
    for node in graph.nodes:
        if node.inputs and node.inputs[0].is_static and (axis := _preferred_channel_axis(node)) is not None:
            channel_axes.setdefault(node.inputs[0].dims, axis)
    for state in _initial_states(graph):
        channel_axes.setdefault(state.dims, state.rank - 1)
    batch = batch or batch_of(graph)
    home, tiled = _sequence_home(graph, batch, target, int8), _lengths_beside_pools(graph, batch, target.limits)
    return Entry(batch, channel_axes, home, tiled, has_few_concats_of_vectors(graph))


def _lengths_beside_pools(graph: Graph, batch: int, limits: Limits) -> frozenset[int]:
    """Returns the lengths above DLA's limit in pooled tensors that have no stored axis to spare, as pillars have."""
    found: set[int] = set()
    for node in graph.nodes:
        if _needs_a_whole_axis(node) and node.inputs and node.inputs[0].is_static:
            dims = node.inputs[0].dims
            stored = dims[1:] if dims[:1] == (batch,) and batch <= limits.batch else dims
            if sum(length > 1 for length in stored) >= len((C, H, W)):
                found.update(length for length in stored if length > limits.axis)
    return frozenset(found)


def _needs_a_whole_axis(node: Node) -> bool:
    """Returns whether the node pools, or does the like, as the wide Conv that ends some pillar encoders."""
    if node.is_op("Conv"):
        return node.inputs[1].is_constant and any(length > 1 for length in node.inputs[1].dims[2:])
    return node.is_op(*POOLS, "Softmax") or node.op.startswith("Reduce")


def is_concat_of_vectors(node: Node) -> bool:
    """Returns whether the node joins one vector for each item of the batch, which DLA holds as 1x1 maps."""
    if not (node.is_op("Concat") and (y := node.outputs[0]).is_static):
        return False
    return y.size in (y.dims[node.axis()], y.dims[0] * y.dims[node.axis()])


def has_few_concats_of_vectors(graph: Graph) -> bool:
    """Returns whether it is cheap to avoid them all. A recurrent layer joins its input and its state at each step."""
    recurrent = (node for node in graph.nodes if node.is_op(*RECURRENT) and node.inputs[0].is_static)
    steps = sum(node.inputs[0].dims[node.get("layout", 0)] for node in recurrent)
    return steps + sum(map(is_concat_of_vectors, graph.nodes)) <= max(
        _FEW_CONCATS, len(graph.nodes) // _NODES_PER_CONCAT
    )


def _initial_states(graph: Graph) -> list[Tensor]:
    """Returns the initial states of recurrent layers, and the tensors that stacked layers slice them from."""
    states = {x for node in graph.nodes if node.is_op(*RECURRENT) for x in node.inputs[5:7]}
    states |= {node.inputs[0] for node in graph.nodes if node.is_op(*SLICES) and not states.isdisjoint(node.outputs)}
    return [x for x in states if x.is_static]


def _sequence_home(graph: Graph, batch: int, target: DlaTarget, int8: bool) -> int:
    """Returns the stored axis for sequences: W if it is clearly quicker, else H, which the conv buffer never limits."""
    times = {H: 0.0, W: 0.0}
    for node in filter(_is_on_a_sequence, graph.nodes):
        kernel = node.inputs[1].dims if node.op == "Conv" else (*node.inputs[1].dims[::-1], 1)
        channels = kernel[1] * node.get("group", 1)
        if not fits(target.limits, channels, node.inputs[0].size // channels // batch, (Window(), Window())):
            return H
        result = batch, kernel[0], max(node.outputs[0].size // kernel[0] // batch, 1)
        for home in times:
            times[home] += layers_ms([_conv_along(home, result, kernel)], target.speed).at(int8)
    return W if CLEARLY_QUICKER * times[W] < times[H] else H


def _is_on_a_sequence(node: Node) -> bool:
    if not (node.is_op("MatMul", "Conv") and all(x.is_static and x.size for x in (*node.inputs[:2], *node.outputs))):
        return False
    weight_rank = 3 if node.op == "Conv" else 2
    return node.inputs[0].rank == 3 and node.inputs[1].is_constant and node.inputs[1].rank == weight_rank


def _conv_along(home: int, result: Shape, kernel: Shape) -> Node:
    """Returns a 1-D Conv along the stored axis `home`, with just enough detail to estimate its time."""

    def tensor(*dims: int) -> Tensor:
        return Tensor("", TensorProto.FLOAT, (*dims, 1) if home == H else (*dims[:2], 1, dims[2]))

    weights = replace(tensor(*kernel), data=np.broadcast_to(np.float32(1), tensor(*kernel).dims))
    return Node("Conv", [tensor(result[0], kernel[1], result[2]), weights], [tensor(*result)])


def batch_of(graph: Graph) -> int:
    """Returns the size that the model's loadables have along N."""
    leading = [x.dims[0] for x in graph.inputs if x.is_static and x.rank > 1]
    return leading[0] if leading and leading[0] > 0 and _is_a_batch(graph, leading[0]) else 1


def _is_a_batch(graph: Graph, size: int) -> bool:
    """Returns whether every output's size is a multiple of `size`, as for a batch but not always for a sequence."""
    return all(y.size % size == 0 for y in graph.outputs if y.is_static)


def _preferred_channel_axis(node: Node) -> int | None:
    rank = node.inputs[0].rank
    if node.is_op("Conv", "ConvTranspose", "BatchNormalization", "InstanceNormalization") and rank > 1:
        return 1
    if node.is_op("MatMul") and node.inputs[1].is_constant:
        return rank - 1
    if node.is_op("Gemm"):
        return 0 if node["transA"] else 1
    if node.is_op("LayerNormalization", "RMSNormalization", "RNN", "GRU", "LSTM"):
        return rank - 1
    if node.is_op("Transpose") and node.get("perm") == [0, 3, 1, 2]:
        return 3
    return None
