"""Recognises a Concat that only reorders the channels that Splits or Slices cut from one tensor."""

from collections.abc import Mapping, Sequence

import numpy as np

from operators.ir import Array, Decline, Node, Tensor, require
from operators.ir.kinds import ACTIVATIONS, POOLS, SLICES
from operators.views.layout import C, is_permutation
from rewriter.lower.driver.recognise.index import Index

_WIDE_PART = 4  # channels, on average
_BY_CHANNEL = (*ACTIVATIONS, *POOLS, "BatchNormalization")


def find(end: Node, index: Index) -> Node | None:
    """Returns a Gather, whose order the next Conv takes into its weights."""
    if not (found := _reordered(end, index.producers)):
        return None
    x, order = found
    # DLA copies wide parts of a map quicker than a Conv of their own would pick them.
    is_quick = x.rank == 4 and end.axis() == C and x.dims[2:] != (1, 1) and len(order) >= _WIDE_PART * len(end.inputs)
    if is_quick and not _ends_in_weights(end.outputs[0], index):
        return None
    return index.form("Gather", [x, Tensor.constant(f"{end.label}/order", order)], end, spelled=False, axis=end.axis())


def _ends_in_weights(x: Tensor, index: Index) -> bool:
    """Returns whether only ungrouped Convs read the tensor, directly or behind layers that keep its channels apart."""
    pending = [x]
    while pending:
        tensor = pending.pop()
        others = [node for node in index.consumers.get(tensor, ()) if not (node.is_op("Conv") and node["group"] == 1)]
        if tensor in index.outputs or not all(node.is_op(*_BY_CHANNEL) for node in others):
            return False
        pending += [node.outputs[0] for node in others]
    return True


def reordering_concats(nodes: Sequence[Node]) -> int:
    """Returns how many such Concats there are among the nodes."""
    producers = {y: node for node in nodes if node.is_op(*SLICES) for y in node.outputs}
    return sum(_reordered(node, producers) is not None for node in nodes) if producers else 0


def _reordered(node: Node, producers: Mapping[Tensor, Node]) -> tuple[Tensor, Array] | None:
    """Returns the tensor whose channels the node joins, and their new order, or None if it does anything else."""
    if not node.is_op("Concat") or not all(x in producers and producers[x].is_op(*SLICES) for x in node.inputs):
        return None
    x = producers[node.inputs[0]].inputs[0]
    try:
        axis = node.axis()
        require(axis in (C, x.rank - 1), "channels lie on the second axis or on the last")
        require(x.dims == node.outputs[0].dims, "it does not restore the shape")
        require(all(producers[part].inputs[0] is x for part in node.inputs), "its parts have different sources")
        order = np.concatenate([_channels_of(part, producers[part], axis) for part in node.inputs])
    except Decline:
        return None
    return (x, order) if is_permutation(order, x.dims[axis]) else None


def _channels_of(part: Tensor, cut: Node, axis: int) -> Array:
    x = cut.inputs[0]
    if cut.op == "Split":
        require(cut.axis() == axis, "it cuts another axis")
        start = sum(y.dims[axis] for y in cut.outputs[: cut.outputs.index(part)])
        return np.arange(start, start + part.dims[axis])
    channels, starts = np.arange(x.dims[axis]), cut["starts"]
    axes, steps = cut.get("axes") or range(len(starts)), cut.get("steps") or [1] * len(starts)
    for own, start, stop, step in zip(axes, starts, cut["ends"], steps, strict=True):
        require(step > 0, "it reverses an axis")
        channels = channels[start:stop:step] if own % x.rank == axis else channels
    return channels
