"""What operators are written with."""

from operators.base.builder import Builder
from operators.base.case import Case, Input, floats, ints, weights
from operators.base.limits import Limits
from operators.base.operator import Approximation, Decomposition, Operator, Serves
from operators.ir import Decline, require
from operators.ir.graph import ABSENT, Array, Bounds, Graph, Node, Origin, Shape, Tensor

__all__ = [
    "ABSENT",
    "Approximation",
    "Array",
    "Bounds",
    "Builder",
    "Case",
    "Decline",
    "Decomposition",
    "Graph",
    "Input",
    "Limits",
    "Node",
    "Operator",
    "Origin",
    "Serves",
    "Shape",
    "Tensor",
    "floats",
    "ints",
    "require",
    "weights",
]
