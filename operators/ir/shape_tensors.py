"""The tensors whose values decide a shape, which TensorRT computes apart and under rules of their own."""

from collections.abc import Iterable, Iterator, Sequence

from operators.ir.graph import ABSENT, Node, Tensor

LARGEST_SHAPE_TENSOR = 64  # values

_DECIDING_OPERANDS = {
    **dict.fromkeys(("Reshape", "Expand", "Tile", "TopK", "Split", "Upsample", "OneHot", "Pad"), (1,)),
    "ConstantOfShape": (0,),
    "Range": (0, 1, 2),
    "Resize": (2, 3),
    "Slice": (1, 2, 4),
}


def shape_tensors(nodes: Sequence[Node], known: Iterable[Tensor] = ()) -> set[Tensor]:
    """Those that a node reads as a shape or that are `known` to decide one, and the small ones that they come from."""
    found = set(known)
    for node in reversed(nodes):
        if node.domain:
            continue
        found.update(x for index in _DECIDING_OPERANDS.get(node.op, ()) if (x := node.optional(index)))
        for graph in node.subgraphs:  # a branch or a body may take a shape from outside
            found |= shape_tensors(graph.nodes)
        if not found.isdisjoint(node.outputs) and node.op not in ("Shape", "Size"):
            found.update(x for x in node.inputs if x is not ABSENT and not is_large(x))
    return found


def shaped_by_the_step(loop: Node) -> list[Node]:
    """Returns the nodes within a Loop or a Scan, at any depth, with a shape that depends on a value of the step."""
    return list(_shaped_by(loop["body"].nodes, set(loop["body"].inputs)))


def _shaped_by(nodes: Sequence[Node], varying: set[Tensor]) -> Iterator[Node]:
    """Yields the nodes whose shapes depend on the values of `varying`, and adds to it what is computed from them."""
    for node in nodes:
        deciding = () if node.domain else _DECIDING_OPERANDS.get(node.op, ())
        if any(node.optional(index) in varying for index in deciding):
            yield node
        for inner in (node.members, *(graph.nodes for graph in node.subgraphs)):
            yield from _shaped_by(inner, varying)
        if not (node.is_op("Shape", "Size") or varying.isdisjoint(node.reads)):
            varying.update(node.writes)


def is_large(tensor: Tensor) -> bool:
    return tensor.is_static and tensor.size > LARGEST_SHAPE_TENSOR
