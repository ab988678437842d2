"""Finds the approximations whose small errors a later Log or division would magnify."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from operators.base import Serves
from operators.base.terms import wide
from operators.decompositions.arithmetic import single_exponent
from operators.ir import Decline, Graph, Node, Tensor, bounds
from operators.ir.graph import FLOATS
from operators.ir.kinds import CASTS, MOVES, WEIGHTED
from operators.registry import Registry

_WORST_RELATIVE_ERROR = 1e-3
_SAME_SIZE = (*MOVES, *CASTS, "Abs", "Neg", "Relu", "Add", "Sub", "Sum", "Max", "Min", "Clip", "Where")
_SUMS = ("ReduceMean", "ReduceSum", "ReduceMax", "GlobalAveragePool", "AveragePool", "MaxPool")


class _Need(NamedTuple):
    """The smallest magnitude of a tensor's values that still matters to the later node `of`."""

    size: float
    of: Node
    summed: bool = False  # whether the values pass through a sum before that node


def magnified(graph: Graph, registry: Registry) -> dict[Node, Decline]:
    """Returns the nodes that must not be approximated, each with the reason."""
    needs: dict[Tensor, _Need] = {}
    found = {}
    for node in reversed(graph.nodes):
        need = min((needs[y] for y in node.writes if y in needs), key=lambda need: need.size, default=None)
        # A small sum implies small terms only if no term is negative.
        if need and (not need.summed or bounds.of(node.outputs[0]).low >= 0):
            error = _error_near_zero(node, registry)
            if error > _WORST_RELATIVE_ERROR * need.size:
                later = f"{need.of.op} {need.of.label}"
                found[node] = Decline(f"its DLA form is off by {error:.0e} near 0, which {later} would magnify")
        for tensor, own in _needs_of_operands(node, need):
            needs[tensor] = min(own, needs.get(tensor, own), key=lambda need: need.size)
    return found


def _error_near_zero(node: Node, registry: Registry) -> float:
    if node.op == "Threshold" and node.members:  # it is exact, but the steps of its branches may not be
        return max(
            (_error_near_zero(step, registry) for step in (*node["above"].steps, *node["below"].steps)), default=0
        )
    return max((each.error_near_zero(node) for each in registry.candidates(node, Serves.DLA)), default=0)


def _needs_of_operands(node: Node, need: _Need | None) -> Iterator[tuple[Tensor, _Need]]:
    operands = [x for x in node.reads if x.dtype in FLOATS and not x.is_constant]
    if node.members or node.domain or not operands:
        return
    exponent = single_exponent(node) if node.op == "Pow" else None
    if node.is_op("Log", "Reciprocal") or (exponent or 0) < 0 or (node.op == "Div" and node.inputs[1] in operands):
        pole = bounds.of(operands[-1])
        yield operands[-1], _Need(max(pole.low, -pole.high, 0), node)
    elif need and (size := _size_before(node, need.size, exponent)) is not None:
        summed = need.summed or node.op in (*_SUMS, *WEIGHTED)
        yield from ((x, _Need(size, need.of, summed)) for x in operands)


def _size_before(node: Node, size: float, exponent: float | None) -> float | None:
    """Returns the operand magnitude that gives a result of `size`, or None if small operands do not keep it small."""
    constants = [wide(x) for x in node.reads if x.is_constant and x.dtype in FLOATS and x.size]
    if node.op in (*_SAME_SIZE, *_SUMS):
        return size
    if node.op == "Sqrt" or exponent:
        return float(size ** (1 / (exponent or 0.5)))
    if node.op == "Mul" and not constants:
        return math.sqrt(size)
    if node.op == "Div" and constants:
        return size * float(np.abs(constants[0]).min())
    is_filter_bank = node.op in WEIGHTED and constants and constants[0].min() >= 0
    return (
        size / max(float(np.abs(constants[0]).max()), 1e-30)
        if constants and (node.op == "Mul" or is_filter_bank)
        else None
    )
