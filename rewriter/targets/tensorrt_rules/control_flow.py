"""The Ifs, Loops and Scans that the parser or the builder refuses."""

from operators.ir import Node
from operators.ir.shape_tensors import shaped_by_the_step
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
    carried = zip(node.inputs[2:], body.inputs[2:], body.outputs[1:], strict=False)
    grown = {step.outputs[0]: step.inputs for step in body.nodes if step.is_op("Concat")}
    changes = any(shapes_differ(first, new) or old in grown.get(new, ()) for first, old, new in carried)
    return changes and "a carried value changes its shape"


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
