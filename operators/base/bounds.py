"""What a node's outputs can hold, given what its inputs can."""

from operators.base.graph import Bounds, Node


def propagate(node: Node) -> None:
    """Set the bounds of the outputs."""
    for tensor in node.writes:
        tensor.bounds = Bounds(finite=all(operand.bounds.finite for operand in node.reads))
