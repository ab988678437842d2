"""Cuts a graph into the pieces that can each be one loadable."""

from collections.abc import Mapping, Sequence

from operators.ir import Node, Tensor
from rewriter.groups import Groups

GPU = 0  # the lane of what is not on DLA. On DLA a node's lane is its batch size, since a loadable has only one


def partition(lanes: Mapping[Node, int]) -> list[list[Node]]:
    """The fewest pieces on DLA: each node, given in order, runs in the earliest turn of its lane after its operands."""
    ready: dict[Tensor, tuple[int, int]] = {}  # the turn and the lane that wrote a tensor
    pieces: dict[tuple[int, int], list[Node]] = {}
    for node, lane in lanes.items():
        turn = 0 if lane == GPU else 1
        for tensor in node.reads:
            if tensor in ready:
                their_turn, their_lane = ready[tensor]
                turn = max(turn, their_turn + (their_lane != lane))
        for tensor in node.outputs:
            ready[tensor] = (turn, lane)
        if lane != GPU:
            pieces.setdefault((turn, lane), []).append(node)
    return [pieces[key] for key in sorted(pieces)]


def connected_parts(piece: Sequence[Node]) -> list[list[Node]]:
    """A piece, split into the parts that no tensor of its own joins."""
    producers, groups = dict[Tensor, Node](), Groups[Node]()
    for node in piece:
        groups.join([node, *(producers[x] for x in node.reads if x in producers)])
        producers.update(dict.fromkeys(node.writes, node))
    parts: dict[Node, list[Node]] = {}
    for node in piece:
        parts.setdefault(groups.leader(node), []).append(node)
    return list(parts.values())
