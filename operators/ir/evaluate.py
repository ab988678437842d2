"""The values of a node whose inputs are all known."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import reduce
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from operators.ir.cost import arithmetic
from operators.ir.graph import ABSENT, Array, Node
from operators.ir.inference import standalone_proto, type_of
from operators.ir.kinds import RANDOM, RESHAPES

GROWTH_LIMIT = 2**22  # a result of this many elements is folded only from an operand that is as large
_WORK_LIMIT = 2**34  # operations of one node

_NEVER = {
    *("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"),  # they tell TensorRT which precision to use
    *RANDOM,
}
_BOUNDED_BY_INPUT = {"NonZero", "Compress", "Unique", "Split"}  # inference may not know their sizes
_may_fold: ContextVar[Callable[[Node], bool]] = ContextVar("may_fold", default=lambda _: True)


@contextmanager
def folding_only_if(allows: Callable[[Node], bool]) -> Iterator[None]:
    """Within the block, `allows` is asked before any node is computed, be it by a Simplifier or by a Builder."""
    token = _may_fold.set(allows)
    try:
        yield
    finally:
        _may_fold.reset(token)


def evaluate(node: Node, growth_limit: int = GROWTH_LIMIT) -> list[Array] | None:
    """One array for each of `node.writes`, whose types are inferred already, or None if the node is to stay."""
    if node.domain or not node.inputs:
        return None
    if node.op in ("Shape", "Size"):
        return _measure(node)
    operands = node.inputs[:1] if node.op == "CastLike" else [x for x in node.inputs if x is not ABSENT]
    if not all(x.is_constant for x in operands) or node.op in _NEVER or node.subgraphs or node.schema is None:
        return None
    if node.op == "Dropout" and node.get("training_mode"):
        return None
    if not all(y.dtype and (y.is_static or node.op in _BOUNDED_BY_INPUT) for y in node.writes):
        return None
    read = max((x.size for x in operands), default=0)
    written = sum(y.size for y in node.writes if y.is_static)
    if written >= growth_limit and written > read:
        return None
    if arithmetic(node) > _WORK_LIMIT or not _may_fold.get()(node):
        return None

    values = [x.array if x in operands else None for x in node.inputs]
    try:
        with np.errstate(all="ignore"):
            found = _NUMPY.get(node.op, _run)(node, *values)
            results = [np.asarray(value) for value in (found if isinstance(found, list) else [found])]
            results = [a.astype(y.numpy_dtype, copy=False) for a, y in zip(results, node.writes, strict=True)]
    except (ArithmeticError, IndexError, TypeError, ValueError):  # such as an index out of range, in a dead branch
        return None
    agree = all(not y.is_static or a.shape == y.shape for a, y in zip(results, node.writes, strict=True))
    return results if agree else None


def _measure(node: Node) -> list[Array] | None:
    if (shape := node.inputs[0].shape) is None:
        return None
    dims = shape[node.get("start", 0) : node.get("end")]
    sizes = [dim for dim in dims if isinstance(dim, int)]
    if len(sizes) < len(dims) or math.prod(sizes) >= 2**63:
        return None
    return [np.array(sizes if node.op == "Shape" else math.prod(sizes), np.int64)]


def _run(node: Node, *values: Array | None) -> list[Array]:
    """ONNX Runtime's answer. ONNX's own interpreter is slow, and reads some old operators by their newest rules."""
    import onnxruntime

    assert node.schema is not None
    if not all(_is_plain(tensor.numpy_dtype) for tensor in (*node.reads, *node.writes)):
        raise TypeError("ONNX Runtime does not exchange this type with NumPy")
    proto = standalone_proto(node)
    feed = {name: np.array(value, order="C") for name, value in zip(proto.input, values, strict=True) if name}
    inputs = [
        onnx.ValueInfoProto(name=name, type=type_of(x))
        for name, x in zip(proto.input, node.inputs, strict=True)
        if name
    ]
    graph = helper.make_graph(
        [proto], "fold", inputs, [onnx.ValueInfoProto(name=name) for name in proto.output if name]
    )
    opset = node.schema.since_version
    if node.op == "AveragePool" and node.get("ceil_mode") and node.get("count_include_pad"):
        opset = max(opset, 19)  # before that, release 1.23 also counts the cells beyond the padding
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", opset)])
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=0
        )
        return list(session.run(None, feed))
    except Exception as error:  # its errors share no narrower base class
        raise ValueError(str(error)) from error


def _is_plain(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biuf" and dtype.isbuiltin == 1


def _cast(node: Node, x: Array, *_: None) -> Array:
    """Casts to the narrow types, and from or to strings, have rules of their own that NumPy does not follow."""
    y = node.outputs[0]
    if x.dtype.kind in "OSU" or not (_is_plain(y.numpy_dtype) or y.dtype == TensorProto.BFLOAT16):
        raise TypeError("not a plain cast")
    if x.dtype.kind == "f" and y.numpy_dtype.kind in "iu":
        limits, whole = np.iinfo(y.numpy_dtype), np.trunc(x.astype(np.float64))
        if not np.all((whole >= limits.min) & (whole < limits.max + 1.0)):
            raise OverflowError("the result depends on the processor")
    return x


def _divisor(b: Array) -> Array:
    if b.dtype.kind in "iu" and not b.all():
        raise ZeroDivisionError
    return b


def _divide(_: Node, a: Array, b: Array) -> Any:
    return (a - np.fmod(a, _divisor(b))) // b if a.dtype.kind in "iu" else a / b  # integers round towards zero


def _reshape(node: Node, x: Array, *_: Array) -> Array:
    return x.reshape(node.outputs[0].dims)


def slice_of(node: Node, x: Array, *_: Array | None) -> Array:
    """What a Slice node with constant parameters takes from `x`."""
    starts, ends = node["starts"], node["ends"]
    index = [slice(None)] * x.ndim
    axes, steps = node.get("axes", range(len(starts))), node.get("steps", [1] * len(starts))
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        index[axis] = slice(max(start, -x.shape[axis]), end, step)  # ONNX clamps the start to 0, going backwards too
    return x[tuple(index)]


def _split(node: Node, x: Array, *_: Array | None) -> list[Array]:
    sizes = node.get("split") or [y.length(node.axis()) for y in node.outputs if y.is_static]
    return np.split(x, np.cumsum(sizes)[:-1], node.axis())


def _matmul(_: Node, a: Array, b: Array) -> Any:
    wide = np.float64 if a.dtype.kind not in "iu" else a.dtype  # so that the order of the sums hardly shows
    return a.astype(wide) @ b.astype(wide)


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    def compute(node: Node, x: Array, *_: Array | None) -> Any:
        axes = tuple(node.get("axes") or ())
        if not axes and node.get("noop_with_empty_axes"):
            return x
        if not x.size:
            raise ValueError("nothing to reduce")
        wide = x if x.dtype.kind in "biu" else x.astype(np.float64)
        return function(wide, axis=axes or None, keepdims=bool(node["keepdims"]))

    return compute


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _, *values: function(*values)


def _chained(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _, *values: reduce(function, values)


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Ceil": np.ceil,
    "Cos": np.cos,
    "Equal": np.equal,
    "Exp": np.exp,
    "Expm1": np.expm1,
    "Floor": np.floor,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Log": np.log,
    "Log1p": np.log1p,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Pow": np.power,
    "Reciprocal": np.reciprocal,
    "Round": np.rint,
    "Sign": np.sign,
    "Sin": np.sin,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Tanh": np.tanh,
    "Where": np.where,
    "Xor": np.logical_xor,
}

# Each takes the node and its operands. The caller gives the result its type.
_NUMPY: dict[str, Callable[..., Any]] = {
    **{op: _plain(function) for op, function in _ELEMENTWISE.items()},
    **dict.fromkeys(RESHAPES, _reshape),
    "Cast": _cast,
    "CastLike": _cast,
    "Concat": lambda node, *parts: np.concatenate(parts, node["axis"]),
    "ConstantOfShape": lambda node, shape: np.full(shape, np.reshape(node.get("value", 0), ())),
    "Div": _divide,
    "Expand": lambda node, x, _: np.broadcast_to(x, node.outputs[0].dims),
    "Gather": lambda node, x, indices: np.take(x, indices, node["axis"]),
    "MatMul": _matmul,
    "Max": _chained(np.maximum),
    "Min": _chained(np.minimum),
    "Mod": lambda node, a, b: (np.fmod if node["fmod"] else np.mod)(a, _divisor(b)),
    "Range": lambda node, start, _, delta: start + np.arange(node.outputs[0].size) * delta,
    "ReduceMax": _reduction(np.max),
    "ReduceMean": _reduction(np.mean),
    "ReduceMin": _reduction(np.min),
    "ReduceProd": _reduction(np.prod),
    "ReduceSum": _reduction(np.sum),
    "Relu": lambda _, x: np.maximum(x, 0),
    "Slice": slice_of,
    "Split": _split,
    "Sum": _chained(np.add),
    "Tile": _plain(np.tile),
    "Transpose": lambda node, x: np.transpose(x, node.get("perm")),
    "Trilu": lambda node, x, *_: (np.triu if node["upper"] else np.tril)(x, np.array(node.get("k", 0)).item()),
}
