"""Forms that runtimes accept and ONNX's inference does not. We follow the runtimes, which the model was tested on."""

from dataclasses import replace

import numpy as np
from onnx import TensorProto

from operators.ir.decline import Decline, require
from operators.ir.graph import Node, Tensor
from operators.ir.inference import infer
from operators.ir.kinds import POOLS
from operators.ir.window import windows_of

_POOLS_DROP_LATE_WINDOWS = 22  # runtimes do so at every opset, ONNX's inference only from this one
_AVERAGES_DROP_OVERHANG = 19  # before this opset, ONNX Runtime counts it as padding


def unambiguous(node: Node) -> Node:
    """The node in a form that runtimes and ONNX's checker read alike. Nearly every node is in it already."""
    if node.is_op(*POOLS):
        try:
            node = _without_overhang(node)
            return without_late_windows(node) if node.opset < _POOLS_DROP_LATE_WINDOWS else node
        except (Decline, IndexError, ValueError):  # inference will say what is wrong with it, if anything
            return node
    if not node.is_op("Range", "Pad"):
        return node
    inputs = [_operand(node, x) if x.is_constant else x for x in node.inputs]
    return node if inputs == node.inputs else replace(node, inputs=inputs)


def _operand(node: Node, x: Tensor) -> Tensor:
    """The checker takes these operands only until folding has made constants of them."""
    if node.op == "Range" and x.shape == (1,):
        return Tensor.constant(x.name, x.array.reshape(()))
    if node.op == "Pad" and x.dtype == TensorProto.INT32 and x is node.optional(3):
        return Tensor.constant(x.name, x.array.astype(np.int64))
    return x


def _without_overhang(pool: Node) -> Node:
    """The pool with explicit padding, or a shorter window, where its one window is longer than its padded input.

    The standard gives no output there, and nor does TensorRT. ONNX Runtime gives one if less than a stride is missing.
    """
    if pool.attrs.get("ceil_mode") or pool["auto_pad"].startswith("SAME"):
        return pool
    windows = windows_of(pool, pool["kernel_shape"])
    missing = [w.extent - w.before - w.after - pool.inputs[0].length(axis) for axis, w in enumerate(windows, 2)]
    if max(missing) <= 0 or any(amount >= window.stride for amount, window in zip(missing, windows, strict=True)):
        return pool
    kernel, overhang = np.array(pool["kernel_shape"]), np.maximum(missing, 0)
    begins, ends = np.array([(window.before, window.after) for window in windows]).T
    if pool.attrs.get("count_include_pad") and pool.opset >= _AVERAGES_DROP_OVERHANG:
        require(all(w.dilation <= w.stride for w in windows), "a shorter window would have more positions")
        kernel = kernel + overhang // [-window.dilation for window in windows]  # less the taps that overhang
    else:
        ends = ends + overhang
    require((np.maximum(begins, ends) < kernel).all(), "its padding exceeds its window")
    attrs = {name: value for name, value in pool.attrs.items() if name != "auto_pad"}
    geometry = {"kernel_shape": kernel.tolist(), "pads": [*begins.tolist(), *ends.tolist()]}
    return replace(pool, attrs=attrs | geometry, source=None)


def without_late_windows(pool: Node) -> Node:
    """The pool without `ceil_mode`, if that would start a window in the end padding. Declines if none is equal."""
    if not pool.attrs.get("ceil_mode"):
        return pool
    kernel = np.array(pool["kernel_shape"])
    strides, dilations = (np.maximum(pool.get(name) or [1] * len(kernel), 1) for name in ("strides", "dilations"))
    begins, ends = np.reshape(pool.get("pads") or [0] * 2 * len(kernel), (2, -1))
    spans = dilations * (kernel - 1) + 1
    if (strides + ends <= spans).all():  # at no input size does a window start that late
        return pool
    if pool["auto_pad"].startswith("SAME"):  # which fixes the size by itself
        return replace(pool, attrs={name: a for name, a in pool.attrs.items() if name != "ceil_mode"}, source=None)
    sizes = np.array([pool.inputs[0].length(2 + axis) for axis in range(len(kernel))])
    room = sizes + begins + ends - spans
    last_start = -(-room // strides) * strides
    late = last_start >= sizes + begins
    if not late.any():
        return pool
    overhang = np.where(late, 0, last_start - room)
    require((last_start > room)[late].all() and (ends + overhang < kernel).all(), "its padding exceeds its window")
    require(not (overhang.any() and pool.attrs.get("count_include_pad")), "more padding would change the average")
    attrs = {name: value for name, value in pool.attrs.items() if name not in ("ceil_mode", "auto_pad")}
    return replace(pool, attrs=attrs | {"pads": [*begins.tolist(), *(ends + overhang).tolist()]}, source=None)


def infer_like_runtimes(node: Node) -> None:
    """Like `infer`, but it declines only what no runtime would run."""
    if node.is_op(*POOLS) and node.attrs.get("ceil_mode"):
        node = replace(node, opset=max(node.opset, _POOLS_DROP_LATE_WINDOWS))
    if node.is_op("GroupNormalization"):  # ONNX infers nothing for its deprecated first version
        node = Node("Identity", node.inputs[:1], node.outputs, opset=node.opset)
    try:
        infer(node)
    except Decline:
        if node.op == "Reshape":
            raise
        # Folding shows the inference operands that it never saw, and it is stricter about some than runtimes are.
        infer(replace(node, inputs=[replace(x, data=None) if x.is_constant else x for x in node.inputs]))
    if node.is_op("Reshape"):  # ONNX does not always count the elements
        x, y = node.inputs[0], node.outputs[0]
        if x.is_static and y.is_static and x.size != y.size:
            wanted, y.shape = y.dims, None
            raise Decline(f"{list(x.dims)} cannot be reshaped to {list(wanted)}")
