"""Looks ahead, so that a tensor enters DLA in the layout that later layers will want."""

from operators.ir import Graph, Node, Shape
from operators.views.layers import Entry


def entry_for(graph: Graph) -> Entry:
    leading = [x.dims[0] for x in graph.inputs if x.is_static and x.rank > 1]
    # Element-wise layers keep a shape, so the shape finds the tensors that lead up to a layer with a wish.
    channel_axes: dict[Shape, int] = {}
    for node in graph.nodes:
        if node.inputs and node.inputs[0].is_static and (axis := _wanted_on_channels(node)) is not None:
            channel_axes.setdefault(node.inputs[0].dims, axis)
    return Entry(leading[0] if leading and leading[0] > 0 and _is_a_batch(graph, leading[0]) else 1, channel_axes)


def _is_a_batch(graph: Graph, size: int) -> bool:
    """A batch goes through to the outputs; the steps of a sequence or the rows of a table need not."""
    return all(y.size % size == 0 for y in graph.outputs if y.is_static)


def _wanted_on_channels(node: Node) -> int | None:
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
