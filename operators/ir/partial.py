"""Shape arithmetic of which only some elements are known, as in a model with open dimensions."""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

from operators.ir.decline import Decline
from operators.ir.evaluate import slice_of
from operators.ir.graph import ABSENT, Array, Dim, Node, Tensor
from operators.ir.kinds import RESHAPES

_LONGEST = 64
_TYPES = (TensorProto.INT64, TensorProto.INT32, TensorProto.BOOL)


class PartialValues:
    """Small integer tensors whose elements are numbers, names of open dimensions, or None."""

    def __init__(self) -> None:
        self._known: dict[Tensor, Array] = {}

    def follow(self, node: Node) -> Array | None:
        """Note what is known of the node's output, and return its values if that is all of them."""
        if node.domain or not (node.op == "Shape" or any(tensor in self._known for tensor in node.inputs)):
            return None
        y = node.outputs[0]
        if node.op not in _RULES or not _is_small(y):
            return None
        try:
            operands = [] if node.op == "Shape" else [self._elements(x) for x in node.inputs if x is not ABSENT]
            values = np.array(_RULES[node.op](node, *operands), object).reshape(y.dims)
            if all(isinstance(value, int) for value in values.flat):
                return values.astype(y.numpy_dtype)
        except (Decline, ArithmeticError, IndexError, TypeError, ValueError):
            return None
        self._known[y] = values
        return None

    def output_shape(self, node: Node) -> tuple[Dim, ...] | None:
        """The shape of the first output, for the nodes where ONNX's inference gives up on a computed operand."""
        if node.domain or node.op not in ("Reshape", "Expand", "ConstantOfShape", "Range", "Slice", "Resize", "Tile"):
            return None
        try:
            return self._output_shape(node, node.inputs[0].shape)
        except Decline:
            return None

    def _output_shape(self, node: Node, shape: tuple[Dim, ...] | None) -> tuple[Dim, ...] | None:
        if node.op == "Range":
            start, limit, step = (self._elements(x).item() for x in node.inputs)
            return (limit,) if (start, step) == (0, 1) and isinstance(limit, str) else None
        if node.op == "Slice":
            sliced = {axis % node.inputs[0].rank for axis in node["axes"]}
            return tuple(None if axis in sliced else dim for axis, dim in enumerate(shape or ()))
        wanted: list[Dim] = self._elements(node.inputs[-1]).reshape(-1).tolist()
        if node.op == "Reshape":
            return _reshaped(shape, wanted, bool(node.get("allowzero")))
        if node.op == "Resize":
            plain = len(node.inputs) == 4 and wanted and node.get("keep_aspect_ratio_policy", "stretch") == "stretch"
            return tuple(wanted) if plain and "axes" not in node.attrs else None
        if node.op == "ConstantOfShape":
            return tuple(wanted)
        if shape is None:
            return None
        if node.op == "Tile":
            return tuple(map(_multiply, shape, wanted))
        rank = max(len(shape), len(wanted))
        return tuple(map(_broadcast, (*[1] * (rank - len(shape)), *shape), (*[1] * (rank - len(wanted)), *wanted)))

    def _elements(self, tensor: Tensor) -> Array:
        if tensor in self._known:
            return self._known[tensor]
        if not _is_small(tensor):
            raise Decline("not shape arithmetic")
        return tensor.array.astype(object) if tensor.is_constant else np.full(tensor.dims, None, object)


def _is_small(tensor: Tensor) -> bool:
    return tensor.dtype in _TYPES and tensor.is_static and tensor.size <= _LONGEST


def _reshaped(shape: Sequence[Dim] | None, wanted: Sequence[Dim], allow_zero: bool) -> tuple[Dim, ...]:
    dims = [
        (shape[axis] if shape and axis < len(shape) else None) if dim == 0 and not allow_zero else dim
        for axis, dim in enumerate(wanted)
    ]
    if -1 not in dims:
        return tuple(dims)
    rest: Dim = None
    if shape is not None and None not in (*shape, *dims):
        names = Counter(dim for dim in shape if isinstance(dim, str))
        names.subtract(dim for dim in dims if isinstance(dim, str))
        left = [(name, count) for name, count in names.items() if count]
        total, used = (math.prod(d for d in side if isinstance(d, int) and d != -1) for side in (shape, dims))
        if not left and used and total % used == 0:
            rest = total // used
        elif len(left) == 1 and left[0][1] == 1 and total == used:
            rest = left[0][0]
    return tuple(rest if dim == -1 else dim for dim in dims)


def _broadcast(a: Dim, b: Dim) -> Dim:
    if a == 1 or b == 1:
        return b if a == 1 else a
    return a if isinstance(a, int) or a == b else b if isinstance(b, int) else None


def _multiply(a: Dim, b: Dim) -> Dim:
    return a * b if isinstance(a, int) and isinstance(b, int) else b if a == 1 else a if b == 1 else None


def _divide(a: Dim, b: Dim) -> Dim:
    return a // b if isinstance(a, int) and isinstance(b, int) and a >= 0 and b > 0 else a if b == 1 else None


def _equal(a: Dim, b: Dim) -> bool | None:
    if isinstance(a, int) and isinstance(b, int):
        return a == b
    return False if isinstance(a, str) and isinstance(b, int) and b < 0 else None  # no dimension is negative


def _choose(condition: Dim, a: Dim, b: Dim) -> Dim:
    return (a if condition else b) if isinstance(condition, int) else None


def _on_numbers(function: Callable[[int, int], int]) -> Callable[[Dim, Dim], Dim]:
    return lambda a, b: function(a, b) if isinstance(a, int) and isinstance(b, int) else None


def _elementwise(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _, *operands: np.frompyfunc(function, len(operands), 1)(*operands)


def _shape(node: Node) -> Sequence[Dim]:
    return (node.inputs[0].shape or ())[node.get("start", 0) : node.get("end")]


def _cast(node: Node, x: Array) -> Array:
    if node["to"] == TensorProto.BOOL:
        raise Decline("a dynamic dimension may be 0")
    return x


_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(RESHAPES, lambda _, x, *__: x),
    "Shape": _shape,
    "Cast": _cast,
    "Concat": lambda node, *parts: np.concatenate(parts, node["axis"]),
    "Gather": lambda node, x, _: np.take(x, node.inputs[1].array, node["axis"]),
    "Slice": slice_of,
    "Add": _elementwise(_on_numbers(operator.add)),
    "Sub": _elementwise(_on_numbers(operator.sub)),
    "Mul": _elementwise(_multiply),
    "Div": _elementwise(_divide),
    "Equal": _elementwise(_equal),
    "Where": _elementwise(_choose),
}
