"""Values of types that TensorRT lacks, held as tensors that it has."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from operators.base import Graph, Node, Tensor

# Operators whose results are copies of elements of their first operand, or of any operand of its type.
MOVES_DATA = (
    *("Concat", "DepthToSpace", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity", "Pad"),
    *("Reshape", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
)


@dataclass(eq=False, repr=False)
class Held(Tensor):
    """A value that no node writes. An operator that gives one shows the readers of its output what it is made of."""

    parts: tuple[Tensor, ...] = ()


class Items(Held):
    """A sequence, or an optional, whose length is known."""


class Widened(Held):
    """Narrow integers, whose one part holds the same values as floats."""


def substitute(node: Node, mapping: Mapping[Tensor, Tensor]) -> Node:
    """The node with tensors replaced, in its subgraphs too. It is the same object if it has none of them."""
    if not any(tensor in mapping for tensor in (*node.reads, *node.writes)):
        return node

    def swap(tensors: list[Tensor]) -> list[Tensor]:
        return [mapping.get(tensor, tensor) for tensor in tensors]

    def inside(graph: Graph) -> Graph:
        return Graph(
            [substitute(inner, mapping) for inner in graph.nodes], graph.inputs, swap(graph.outputs), graph.source
        )

    attrs = {name: inside(value) if isinstance(value, Graph) else value for name, value in node.attrs.items()}
    members = tuple(substitute(member, mapping) for member in node.members)
    return replace(node, inputs=swap(node.inputs), outputs=swap(node.outputs), attrs=attrs, members=members)
