"""Recognises an activation that is spelled with a comparison and a Where or a mask, since DLA cannot compare."""

from typing import NamedTuple

import numpy as np

from operators.decompositions.thresholds import Branch
from operators.ir import Decline, Node, Tensor, bounds, require
from rewriter.lower.driver.recognise.index import Index, scalar

# Element-wise operators without a jump. Div and Pow count only with a constant second operand.
_STEPS = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Neg", "Abs", "Min", "Max", "Clip", "Identity"),
    *("Relu", "LeakyRelu", "Elu", "Selu", "Celu", "HardSigmoid", "HardSwish", "Sigmoid", "Tanh", "Exp"),
)
_MOST_STEPS, _DEEPEST = 12, 3
_HOLDS_ABOVE = {"Greater": True, "GreaterOrEqual": True, "Less": False, "LessOrEqual": False}


class _Choice(NamedTuple):
    """`above` where `left` is greater than `right`, and `below` where it is less."""

    left: Tensor
    right: Tensor
    above: Tensor
    below: Tensor


def find(end: Node, index: Index, depth: int = 0) -> Node | None:
    """Matches Where(x > t, f(x), g(x)) with a constant t and element-wise f and g, and Where(a > b, a, b)."""
    if not (choice := _choice(end, index)):
        return None
    require(depth <= _DEEPEST, "it has too many pieces")
    x, threshold = choice.left, choice.right
    require(bounds.of(x).finite, "the comparison may be there to remove NaN")
    if not threshold.is_constant:
        require({choice.above, choice.below} == {x, threshold}, "it does not pick one of the compared tensors")
        require(np.broadcast_shapes(x.dims, threshold.dims) == end.outputs[0].dims, "its condition is expanded")
        require(bounds.of(threshold).finite, "the comparison may be there to remove NaN")
        return index.form("Max" if choice.above is x else "Min", [x, threshold], end, spelled=False)
    require(x.dims == end.outputs[0].dims and x.dtype == end.outputs[0].dtype, "its result is not like its operand")
    above, below = (_branch(x, result, index, depth) for result in (choice.above, choice.below))
    # An outer Threshold evaluates its steps on a scalar, to which a PRelu's slopes would not broadcast.
    if depth == 0 and above.result is x and scalar(threshold) == 0 and (slope := _slope(below)):
        return index.form("PRelu", [x, slope], end, spelled=False)
    return index.form("Threshold", [x, threshold], end, above=above, below=below)


def _choice(node: Node, index: Index) -> _Choice | None:
    """Returns what a Where, or a product with a mask, chooses by a comparison. A constant is on the right."""
    if not (selection := _selection(node, index)):
        return None
    condition, results = index.source(selection[0], "Expand"), [index.source(x) for x in selection[1:]]
    negation = index.maker(condition, "Not")
    if not (test := index.maker(negation.inputs[0] if negation else condition, *_HOLDS_ABOVE)):
        return None
    left, right = map(index.source, test.inputs)
    above, below = results if _HOLDS_ABOVE[test.op] != bool(negation) else results[::-1]
    return _Choice(right, left, below, above) if left.is_constant else _Choice(left, right, above, below)


def _selection(node: Node, index: Index) -> list[Tensor] | None:
    """Returns the condition, the result where it holds, and the result elsewhere."""
    if node.op == "Where":
        return node.inputs
    for mask, value in (node.inputs, node.inputs[::-1]) if node.op == "Mul" else ():
        if (cast := index.producers.get(mask)) and cast.is_op("Cast"):
            return [cast.inputs[0], value, Tensor.constant(f"{node.label}/zero", np.zeros((), mask.numpy_dtype))]
    return None


def _branch(x: Tensor, result: Tensor, index: Index, depth: int) -> Branch:
    """Returns the steps from x to `result`. Declines unless they read only x and constants."""
    steps: dict[Node, Node] = {}
    pending = [result]
    while pending:
        tensor = pending.pop()
        node = index.producers.get(tensor)
        if tensor is x or tensor.is_constant or node in steps:
            continue
        if node is None or len(steps) == _MOST_STEPS or not (step := _step(node, index, depth)):
            raise Decline("a branch is not a plain function of the compared tensor")
        steps[node] = step
        pending += step.reads
    return Branch(x, tuple(steps[node] for node in sorted(steps, key=index.position.__getitem__)), result)


def _step(node: Node, index: Index, depth: int) -> Node | None:
    """Returns the node if a branch may hold it. For a Where within a Where, as in HardSwish, that is its form."""
    if node.is_op("Where", "Mul") and (inner := find(node, index, depth + 1)):
        return inner
    return node if node.is_op(*_STEPS) and (node.op not in ("Div", "Pow") or node.inputs[1].is_constant) else None


def _slope(branch: Branch) -> Tensor | None:
    """Returns the constant that the branch multiplies its operand by, if that is all that it does."""
    if len(branch.steps) != 1 or not branch.steps[0].is_op("Mul"):
        return None
    return next((operand for operand in branch.steps[0].inputs if operand.is_constant), None)
