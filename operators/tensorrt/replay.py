"""Writes a graph into a replacement, with arguments for its inputs."""

from collections.abc import Sequence

from operators.base import Builder, Graph, Node, Tensor
from operators.ir import bounds
from operators.ir.bodies import instantiate
from operators.ir.graph import substitute
from operators.ir.simplify import Simplifier
from operators.tensorrt.values import Held

_STARTS_SEQUENCE = ("Optional", "SequenceConstruct", "SequenceEmpty", "SplitToSequence")


def replay(graph: Graph, arguments: Sequence[Tensor], b: Builder) -> list[Tensor]:
    """The outputs of a copy of the graph for these arguments."""
    return inline(instantiate(graph, arguments, f"{b.prefix}/"), b)


def inline(body: Graph, b: Builder) -> list[Tensor]:
    """The outputs of a body that is nobody else's. What is known by now is folded, constant branches included."""
    simplifier = Simplifier()
    values: dict[Tensor, Tensor] = {}
    for old in body.pruned().nodes:
        node = substitute(old, values)
        if (results := _at_once(node, b)) is not None:
            values |= {y: value for y, value in zip(node.outputs, results, strict=False) if value and y in node.writes}
            continue
        for y in node.writes:  # the name of an open dimension need not mean the same in another copy
            y.info, y.shape = None, y.shape and tuple(dim if isinstance(dim, int) else None for dim in y.shape)
        for new in simplifier.graph(Graph([node], [], node.writes)).nodes:
            bounds.propagate(new)
            b.nodes.append(new)
    return [values.get(y, y) for y in body.outputs]


def _at_once(node: Node, b: Builder) -> Sequence[Tensor | None] | None:
    """The results of a node that need not be written, or cannot be, as no node reads or writes a held value."""
    if node.is_op("Identity"):
        return node.inputs
    if node.is_op("Cast", "CastLike") and (to := node.get("to") or node.inputs[1].dtype):
        if to == node.inputs[0].dtype:
            return node.inputs[:1]
        if node.op == "CastLike" and not node.attrs:
            return [b.cast(node.inputs[0], to)]
    is_decided = node.is_op("If") and node.inputs[0].is_constant
    if not (is_decided or node.is_op(*_STARTS_SEQUENCE) or any(isinstance(x, Held) for x in node.reads)):
        return None
    return b.decompose(node)
