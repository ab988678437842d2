"""The Ifs, Loops and Scans that the parser or the builder refuses."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from operators.ir import Node, Tensor
from operators.ir.bodies import instantiate
from operators.ir.shape_tensors import shaped_by_the_step
from operators.ir.simplify import simplify
from operators.tensorrt.control import reads_missing_condition, shares_output_names
from rewriter.targets.tensorrt_rules.base import Rules, shapes_differ
from rewriter.targets.version import Version

rule = Rules()


@rule("If")
def _branch_ranks(node: Node) -> object:
    for one, other in zip(*(graph.outputs for graph in node.subgraphs), strict=True):
        if one.shape is not None and other.shape is not None and one.rank != other.rank:
            return f"its branches give ranks {one.rank} and {other.rank}"
    return None


@rule("If")
def _branch_names(node: Node) -> object:
    return shares_output_names(node) and "its branches' outputs have the same names"


@rule("If", until=Version(10))
def _branch_shapes(node: Node) -> object:
    pairs = zip(*(graph.outputs for graph in node.subgraphs), strict=True)
    return any(shapes_differ(one, other, but=1) for one, other in pairs) and "its branches' shapes do not broadcast"


@rule("Loop", remedy="give the loop a constant trip count")
def _carried_shapes(node: Node) -> object:
    body = node["body"]
    producers = {y: step for step in body.walk() for y in step.writes}
    carried = zip(body.inputs[2:], body.outputs[1:], strict=False)
    is_appended = any(_is_appended_to(old, new, producers) for old, new in carried)
    is_resized = any(map(shapes_differ, node.inputs[2:], _after_one_step(node)))
    return (is_appended or is_resized) and "a carried value changes its shape"


def _is_appended_to(old: Tensor, new: Tensor, producers: Mapping[Tensor, Node]) -> bool:
    """Returns whether `new` is a Concat of `old` and more, in some branch. This needs no shape to be known."""
    if (step := producers.get(new)) is None:
        return False
    if step.is_op("If"):
        results = (branch.outputs[step.outputs.index(new)] for branch in step.subgraphs)
        return any(_is_appended_to(old, result, producers) for result in results)
    if step.is_op("Identity"):
        return _is_appended_to(old, step.inputs[0], producers)
    return step.is_op("Concat") and old in step.inputs and len(step.inputs) > 1


def _after_one_step(loop: Node) -> Sequence[Tensor]:
    """Returns the carried values with the shapes that the first step gives them. The body's own hold for any step."""
    body, firsts = loop["body"], loop.inputs[2:]
    carried = list(zip(firsts, body.inputs[2:], strict=False))
    if any(first.shape != old.shape for first, old in carried):
        inputs = [*map(replace, body.inputs[:2]), *(replace(old, shape=first.shape) for first, old in carried)]
        body = simplify(instantiate(body, inputs), frugal=True)
    return list(body.outputs[1:])


@rule("Loop", remedy="give the loop a trip count")
def _no_trip_count(node: Node) -> object:
    return len(node.outputs) > len(node.inputs[2:]) and not node.optional(0) and "its scan outputs have no fixed length"


@rule("Loop", remedy="give the loop a condition")
def _missing_condition(node: Node) -> object:
    return reads_missing_condition(node) and "its body reads a condition that the loop is not given"


@rule("Loop", "Scan", remedy="give the loop a constant trip count, or keep its shapes the same at each step")
def _shapes_by_step(node: Node) -> object:
    found = shaped_by_the_step(node)
    return found and f"the shape of the {found[0].op} inside it depends on the step"


@rule("Scan")
def _sequence_lengths(node: Node) -> object:
    return node.opset < 9 and node.optional(0) and "`sequence_lens` is not supported"
