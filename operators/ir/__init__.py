"""The graph: reading, inference, folding and value bounds."""

from operators.ir.decline import Decline, require
from operators.ir.graph import ABSENT, Array, Bounds, Graph, Hold, Node, Origin, Shape, Tensor

__all__ = ["ABSENT", "Array", "Bounds", "Decline", "Graph", "Hold", "Node", "Origin", "Shape", "Tensor", "require"]
