"""What a node's outputs can hold, given what its inputs can.

Activations are taken to be finite in FP16, except after a constant beyond its range, or an operator that may meet a
pole, leave its domain or grow exponentially, up to the next bounded operator.
Ranges come from interval arithmetic.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import reduce
from typing import TypeAlias

import numpy as np
from onnx import TensorProto

from operators.ir.decline import Decline
from operators.ir.fp16 import FP16_MAX
from operators.ir.graph import FLOATS, Array, Bounds, Graph, Node, Tensor
from operators.ir.kinds import CASTS, PICKS, WEIGHTED

Interval: TypeAlias = tuple[float, float]

MARGIN = 8  # an observed range is widened by this factor at both ends
SMALLEST_DIVISOR = 2.0**-15  # the last power of two whose reciprocal FP16 holds
LARGEST_EXPONENT = 11  # the last whole number whose Exp FP16 holds
LARGEST_ANGLE = 127  # just under 81 pi / 2. FP16 rounds an angle of this size by 0.03
SHOWN = f"by proof, or in the samples with a margin of {MARGIN}"
BY_SIZE = ("Exp", "Sin", "Cos")  # these need to know how large a value gets, and the others its sign
INDEX_TYPES = (TensorProto.INT64, TensorProto.INT32)

_UNKNOWN = Bounds()
_ANY: Interval = (-math.inf, math.inf)
_REALS = (*FLOATS, TensorProto.DOUBLE)
_WHOLE: dict[int, Interval] = {TensorProto.BOOL: (0, 1), TensorProto.UINT8: (0, 255), TensorProto.INT8: (-128, 127)}
_WEIGHTED = (*WEIGHTED, "Gather")
_LARGEST_WEIGHT_READ = 1 << 16  # masks and fill values are always read; trained weights above this are not

# Each value of the result is one of the first input's, or lies between two of them.
_WITHIN_INPUT = {
    *PICKS,
    *CASTS,
    *("MaxPool", "GlobalMaxPool", "GlobalAveragePool", "ReduceMax", "ReduceMin", "ReduceMean"),
}
_FIXED: dict[str, Interval] = {
    **dict.fromkeys(("Softmax", "Hardmax", "HardSigmoid"), (0, 1)),
    **dict.fromkeys(("Erf", "Softsign", "Sin", "Cos", "Sign"), (-1, 1)),
    **dict.fromkeys(("ReduceL1", "ReduceL2", "ReduceSumSquare"), (0, math.inf)),
    "LogSoftmax": (-math.inf, 0),
}
_INCREASING: dict[str, Callable[[Array], Array]] = {
    "Relu": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Tanh": np.tanh,
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Exp": np.exp,
    "Log": lambda x: np.log(np.maximum(x, 0)),
    "Sqrt": lambda x: np.sqrt(np.maximum(x, 0)),
}
_BOUNDED = {"Softmax", "Hardmax", "Sigmoid", "HardSigmoid", "Tanh", "Erf", "Clip", "Max", "Min", "Relu"}
_MAY_BE_INFINITE = {"Log1p", "ReduceLogSum", "Sinh", "Cosh", "Tan", "Asin", "Acos", "Acosh", "Atanh"}


def of(tensor: Tensor) -> Bounds:
    """A tensor's bounds. A constant's come from its values, which are read once."""
    if tensor.bounds == _UNKNOWN:
        if tensor.dtype in _WHOLE:
            tensor.bounds = Bounds(*_WHOLE[tensor.dtype])
        elif tensor.is_constant and tensor.dtype in _REALS:
            tensor.bounds = _measure(tensor.array)
    return tensor.bounds


def proven(tensor: Tensor) -> Interval:
    """The range that holds for every input, as an exact rewrite needs it."""
    return _ANY if of(tensor).observed else _interval(tensor)


def propagate(node: Node) -> None:
    """Set the bounds of the outputs, but for those that were observed."""
    inner = [*node.members, *(child for graph in node.subgraphs for child in graph.nodes)]
    for child in inner:
        propagate(child)
    if node.members:
        return
    sources = [tensor for tensor in node.reads if not is_large_weight(node, tensor)]
    sources += [tensor for graph in node.subgraphs for tensor in graph.outputs]
    known = [of(tensor) for tensor in sources]
    if isinstance(value := node.attrs.get("value"), float | np.ndarray) and np.asarray(value).dtype.kind == "f":
        known.append(_measure(np.asarray(value)))
    finite = all(bounds.finite for bounds in known)
    low, high = _ANY
    if node.inputs and not node.domain and node.outputs[0].dtype in _REALS:
        with suppress(Decline), np.errstate(all="ignore"):  # a parameter or a shape may not be known
            low, high = _range(node)
            finite = _is_finite(node, finite, max(-low, high))
    observed = (low, high) != _ANY and any(bounds.observed for bounds in known)
    for tensor in node.writes:
        if tensor.dtype in _REALS and not tensor.bounds.observed:
            tensor.bounds = Bounds(low, high, finite or tensor.bounds.cleaned, observed, tensor.bounds.cleaned)
        elif tensor.dtype in (TensorProto.UNDEFINED, TensorProto.BFLOAT16):
            tensor.bounds = Bounds(finite=finite)


def bound_indices(graph: Graph) -> None:
    """The position of an extreme lies on its axis, however it is then moved."""
    for node in graph.nodes:
        if node.is_op("ArgMax", "ArgMin", "TopK"):
            with suppress(Decline):  # the axis may be open
                node.outputs[-1].bounds = Bounds(0, node.inputs[0].length(node.axis()) - 1)
        elif node.is_op(*PICKS, *CASTS) and {node.inputs[0].dtype, node.outputs[0].dtype} <= {*INDEX_TYPES}:
            for y in node.writes:
                y.bounds = node.inputs[0].bounds


def wanted_ranges(graph: Graph) -> list[Tensor]:
    """The tensors whose node has a DLA form only on a range, which the graph does not prove."""
    wanted = []
    for node in graph.nodes:
        propagate(node)
        if node.is_op("Div", "Reciprocal", "Log", "Sqrt", "Pow"):
            operand = node.inputs[node.op == "Div"]
            whole_power = node.op == "Pow" and (exponent := of(node.inputs[1]).low) >= 0 and exponent % 1 == 0
            if operand.dtype in FLOATS and not (operand.is_constant or whole_power or is_clear_of_zero(operand)):
                wanted.append(operand)
        elif node.is_op(*BY_SIZE) and node.inputs[0].dtype in FLOATS and not is_in_range(node):
            wanted.append(node.outputs[0] if node.op == "Exp" else node.inputs[0])  # where a margin is a factor
    return list(dict.fromkeys(wanted))


def is_in_range(node: Node) -> bool:
    """Whether an Exp, Sin or Cos stays within the sizes that its DLA form is built for."""
    if node.op == "Exp":
        return of(node.outputs[0]).high <= float(np.exp(LARGEST_EXPONENT))
    angle = of(node.inputs[0])
    return max(-angle.low, angle.high) <= LARGEST_ANGLE * (MARGIN if angle.observed else 1)


def observe(tensor: Tensor, low: float, high: float, also: Sequence[float] = (), *, by_size: bool = False) -> None:
    """Record the range that real inputs gave, widened by MARGIN away from zero and towards it, and to hold `also`."""
    known, largest = of(tensor), max(-low, high)
    is_of_use = largest * MARGIN <= FP16_MAX if by_size else largest <= FP16_MAX and (low >= 0 or high < 0)
    if low <= high and is_of_use:
        low = max(min(low * MARGIN, low / MARGIN), known.low)
        high = min(max(high * MARGIN, high / MARGIN), known.high)
        tensor.bounds = Bounds(min([low, *also]), max([high, *also]), observed=True)


def is_clear_of_zero(tensor: Tensor) -> bool:
    """Whether FP16 holds both the values and their reciprocals, all of one sign."""
    bounds = of(tensor)
    return bounds.finite and max(bounds.low, -bounds.high) >= SMALLEST_DIVISOR


def clip_limits(node: Node) -> Interval:
    """A Clip's constant bounds, which some exporters write as lists of one."""
    return np.reshape(node.get("min", -math.inf), ()).item(), np.reshape(node.get("max", math.inf), ()).item()


def _measure(values: Array) -> Bounds:
    low, high = (float(values.min()), float(values.max())) if values.size else (0.0, 0.0)
    # FP16's last value counts as beyond it: float16 masks hold it, and the least addition overflows.
    return Bounds(low, high, max(-low, high) < FP16_MAX) if low <= high else Bounds(finite=False)


def is_large_weight(node: Node, tensor: Tensor) -> bool:
    """Whether it is a trained weight that is too large to be read only for its range."""
    return tensor.is_constant and node.op in _WEIGHTED and tensor.size > _LARGEST_WEIGHT_READ


def _interval(tensor: Tensor) -> Interval:
    bounds = of(tensor)
    return bounds.low, bounds.high


def _is_finite(node: Node, operands_are: bool, largest: float) -> bool:
    if node.op in _BOUNDED and largest <= FP16_MAX:
        return True
    x, last = node.inputs[0], node.inputs[-1]
    match node.op:
        case "Clip":  # exporters write "no bound" as the largest float
            low, high = clip_limits(node)
            return of(x).finite and max(low, -high) <= FP16_MAX
        case "Exp" | "Expm1":
            return largest <= FP16_MAX
        case "Log":
            return operands_are and of(x).low > 0
        case "Sqrt":
            return operands_are and of(x).low >= 0
        case "Div" | "Reciprocal":
            return operands_are and (_excludes_zero(last) or (last.is_constant and bool(last.array.all())))
        case "Pow":
            is_whole = last.is_constant and not np.any(last.array % 1)
            has_pole = not last.is_constant or np.any(last.array < 0)
            return operands_are and (is_whole or of(x).low >= 0) and (not has_pole or _excludes_zero(x))
    return operands_are and node.op not in _MAY_BE_INFINITE


def _excludes_zero(tensor: Tensor) -> bool:
    return of(tensor).low > 0 or of(tensor).high < 0


def _range(node: Node) -> Interval:
    x = node.inputs[0]
    if node.op in _FIXED:
        return _FIXED[node.op]
    if node.op in _WITHIN_INPUT:
        return _ANY if is_large_weight(node, x) else _interval(x)
    if node.op in _INCREASING:
        return _span(_INCREASING[node.op](np.array(_interval(x), float)))
    if node.op in _WEIGHTED:
        signs_agree = node.op == "MatMul" and not any(is_large_weight(node, t) or of(t).low < 0 for t in node.inputs)
        return (0, math.inf) if signs_agree else _ANY
    return _arithmetic_range(node)


def _arithmetic_range(node: Node) -> Interval:
    operands = [_interval(tensor) for tensor in node.inputs]
    lows, highs = zip(*operands, strict=True)
    low, high = x = operands[0]
    match node.op:
        case "Add" | "Sum":
            return _span([sum(lows), sum(highs)])
        case "Sub":
            return _span([low - highs[1], high - lows[1]])
        case "Neg":
            return -high, -low
        case "Abs":
            return _magnitude(x)
        case "Mul":
            return _product(*([_magnitude(x)] * 2 if node.inputs[0] is node.inputs[1] else operands))
        case "Div":
            return _product(x, _inverse(operands[1]))
        case "Reciprocal":
            return _inverse(x)
        case "Pow" if lows[1] == highs[1] and (low >= 0 or lows[1] % 2 == 0):
            return _span(np.array(_magnitude(x), float) ** lows[1])
        case "Max":
            return max(lows), max(highs)
        case "Min":
            return min(lows), min(highs)
        case "Clip":
            return _span(np.clip(x, *clip_limits(node)))
        case "Concat" | "Mean":
            return reduce(_union, operands)
        case "Where":
            return _union(*operands[1:])
        case "AveragePool":
            return _union(x, (0, 0)) if node.get("count_include_pad") else x
        case "Pad":
            return _union(x, _interval(filler) if (filler := node.optional(2)) else (node.attrs.get("value", 0),) * 2)
        case "Resize" if node["mode"] != "cubic" and node.get("coordinate_transformation_mode") != "tf_crop_and_resize":
            return x
        case "Elu" if node["alpha"] >= 0:
            return max(min(low, 0) * node["alpha"], -node["alpha"]), max(high, 0)
        case "ReduceSum":
            count = node.inputs[0].size / max(node.outputs[0].size, 1)
            return _product(x, (count, count))
    return _ANY


def _span(values: Array | list[float]) -> Interval:
    if any(map(math.isnan, values)):
        return _ANY
    return float(min(values)), float(max(values))


def _union(a: Interval, b: Interval) -> Interval:
    return min(a[0], b[0]), max(a[1], b[1])


def _magnitude(x: Interval) -> Interval:
    return max(x[0], -x[1], 0), max(-x[0], x[1])


def _product(a: Interval, b: Interval) -> Interval:
    return _span([p * q if p and q else 0.0 for p in a for q in b])  # an open end is not an infinite value


def _inverse(x: Interval) -> Interval:
    return (1 / x[1], 1 / x[0]) if x[0] > 0 or x[1] < 0 else _ANY
