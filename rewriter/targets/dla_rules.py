"""DLA's layer restrictions. Each rule returns the tier of a supported node, or raises Decline with the reason."""

import math
from collections.abc import Callable

import numpy as np
from onnx import TensorProto

from operators.base import Limits
from operators.ir import ABSENT, Decline, Node, Shape, Tensor, require
from operators.ir.decline import BatchDecline, CompilerDecline
from operators.ir.fp16 import FP16_BYTES
from operators.ir.graph import FLOATS
from operators.ir.kinds import ELEMENTWISE, SHUFFLES, SLICES
from operators.ir.window import Window, windows_of
from rewriter.targets.verdict import Tier

Rule = Callable[[Node, Limits], Tier]


_NEAREST_MODES = {("asymmetric", "floor"), ("half_pixel", "round_prefer_floor"), ("half_pixel", "round_prefer_ceil")}


def judge(node: Node, limits: Limits) -> Tier:
    """Returns the tier of a standard node whose type is in RULES. Raises Decline if DLA does not support it."""
    tensors = [tensor for tensor in (*node.inputs, *node.outputs) if tensor is not ABSENT and tensor.data is None]
    for tensor in tensors:
        _check_tensor(tensor, limits)
    if node.op not in (*ELEMENTWISE, "Concat"):
        require(not node.inputs[0].is_constant, "its first operand is a constant")
        require(
            all(tensor.is_constant or tensor is ABSENT for tensor in node.inputs[1:]),
            "its weights or parameters are computed at run time",
        )
    batches = {tensor.dims[0] for tensor in tensors}
    if len(batches) > 1:
        raise BatchDecline(f"its tensors have batches of {' and '.join(map(str, sorted(batches)))}, and DLA needs one")
    return RULES[node.op](node, limits)


def has_constant_layer(node: Node) -> bool:
    """Returns whether the parser turns an operand into a Constant layer, instead of into the layer's weights."""
    return node.op in (*ELEMENTWISE, "Concat", "PRelu") and any(x.is_constant for x in node.inputs)


def has_int32_bounds(node: Node) -> bool:
    """Returns whether a Slice's bounds are INT32. If not, TensorRT 10's parser adds about 25 layers to compute them."""
    return all(x.dtype == TensorProto.INT32 for x in node.inputs[1:])


def _check_tensor(tensor: Tensor, limits: Limits) -> None:
    if tensor.dtype not in FLOATS:
        require(tensor.dtype, "an element type is not known")
        raise Decline(f"type {TensorProto.DataType.Name(tensor.dtype).lower()} is not float32 or float16")
    if tensor.rank != 4:
        raise Decline(f"DLA needs rank 4, not {tensor.rank}")
    dims = tensor.dims
    require(min(dims) > 0, "a tensor is empty")
    _at_most("batch", dims[0], limits.batch, BatchDecline)
    _at_most("axis length", max(dims[1:]), limits.axis)
    _at_most("tensor size in bytes", math.prod(dims) * FP16_BYTES, limits.tensor_bytes)


def _at_most(what: str, value: float, limit: int, kind: type[Decline] = Decline) -> None:
    if value > limit:
        raise kind(f"{what} {value} is above {limit}")


def _conv(node: Node, limits: Limits) -> Tier:
    _, channels, _, width = node.inputs[0].dims
    rows, columns = windows = windows_of(node, node.inputs[1].dims[2:], must_agree=False)
    _at_most("kernel", max(rows.kernel, columns.kernel), limits.conv_kernel)
    _at_most("stride", max(rows.stride, columns.stride), limits.conv_stride)
    _at_most("dilation", max(rows.dilation, columns.dilation), limits.conv_dilation)
    for window in windows:
        if (padding := max(window.before, window.after)) >= window.kernel:
            raise Decline(f"padding {padding} is not below the kernel size {window.kernel}")
    padded = columns.before + width + columns.after
    _check_buffer(limits.banks(channels, padded, (rows.kernel, columns.kernel), rows.dilation), limits)
    return "A"


def _check_buffer(banks: int, limits: Limits) -> None:
    if banks > limits.buffer_banks:
        raise Decline(f"it needs {banks} banks of the convolution buffer, above {limits.buffer_banks}")


def _conv_transpose(node: Node, limits: Limits) -> Tier:
    _, channels, height, width = node.inputs[0].dims
    _, _, rows, columns = node.inputs[1].dims
    strides = node.get("strides", (1, 1))
    _at_most("group count", node["group"], 1)
    _at_most("dilation", max(node.get("dilations", (1, 1))), 1)
    whole = ((height - 1) * strides[0] + rows, (width - 1) * strides[1] + columns)
    require(
        node.outputs[0].dims[2:] == whole and not any(node.get("pads", ())), "its padding or output padding is not 0"
    )
    _at_most("kernel", max(rows, columns), limits.deconv_kernel)
    _at_most("stride", max(strides), limits.deconv_kernel)
    _at_most("kernel and stride on both axes", min(rows, columns, *strides), limits.deconv_square)
    _check_buffer(limits.banks(channels, width, (rows, columns)), limits)
    return "A"


def _pool(node: Node, limits: Limits) -> Tier:
    windows = windows_of(node, node["kernel_shape"], must_agree=False)
    _at_most("window", max(window.kernel for window in windows), limits.pool_window)
    _at_most("stride", max(window.stride for window in windows), limits.pool_stride)
    _at_most("dilation", max(window.dilation for window in windows), 1)
    pads = [amount for window in windows for amount in (window.before, window.after)]
    _at_most("padding", max(pads), limits.pool_padding)
    whole = tuple(map(Window.outputs, windows, node.inputs[0].dims[2:]))
    require(node.outputs[0].dims[2:] == whole, "ceil_mode adds a partial window")
    if node.op == "MaxPool":
        return "A"
    require(limits.pool_excludes_padding or node["count_include_pad"], "on this DLA an average must count its padding")
    return "B" if any(pads) else "A"


def _elementwise(node: Node, limits: Limits) -> Tier:
    require(len(node.inputs) > 1, "it has a single operand")
    result = node.outputs[0].dims
    batch, channels, _, _ = result
    shapes = {_operand_shape(tensor, batch) for tensor in node.inputs}
    require(result in shapes, "both operands are broadcast")
    broadcast_shapes = shapes - {result}
    for shape in sorted(broadcast_shapes):
        if not limits.broadcast:
            raise Decline(f"shapes {shape} and {result} differ, and this DLA does not broadcast")
        if shape[2:] != (1, 1):
            raise Decline(f"it broadcasts from {shape}, which is neither (N, C, 1, 1) nor (N, 1, 1, 1)")
    if any(tensor.is_constant for tensor in node.inputs) or any(shape[1] < channels for shape in broadcast_shapes):
        return "C"
    return "B" if broadcast_shapes or node.op in ("Sub", "Max", "Min") else "A"


def _operand_shape(tensor: Tensor, batch: int) -> Shape:
    """Returns the operand's NCHW shape. A constant of any rank counts as having the full batch size."""
    return (batch, *(1, 1, 1, *tensor.dims)[-3:]) if tensor.is_constant else tensor.dims


def _concat(node: Node, limits: Limits) -> Tier:
    require(len(node.inputs) > 1, "it has a single operand")
    if node.axis() != 1:
        raise Decline(f"axis {node.axis()} is not the channel axis, 1")
    if limits.doubts_concat_of(node.outputs[0].dims):
        most = limits.failing_concat_channels
        reason = f"this TensorRT is reported to fail on a Concat of 1x1 maps with up to {most} channels each"
        require(any(tensor.dims[1] > most for tensor in node.inputs), reason, CompilerDecline)
        return "C"
    return "C" if any(tensor.is_constant for tensor in node.inputs) else "A"


def _clip(node: Node, limits: Limits) -> Tier:
    low, high = (float(np.ravel(node.get(name, end))[0]) for name, end in (("min", -math.inf), ("max", math.inf)))
    least, most = limits.clip_high
    if low != 0 or not least <= high <= most:
        raise Decline(f"bounds {low:g} and {high:g} are not 0 and a value from {least} to {most}")
    return "B"


def _slice(node: Node, limits: Limits) -> Tier:
    for step in node.get("steps", ()):
        if step != 1:
            raise Decline(f"step {step} is not 1")
    if not limits.slice:  # documented for Orin alone, but seen in a Xavier's loadables
        return "C"
    return "A" if node.inputs[0].dims[2] == node.outputs[0].dims[2] else "B"


def _shuffle(node: Node, limits: Limits) -> Tier:
    require(limits.shuffle or node.op == "Transpose", "this DLA is not known to take a Reshape")
    require(node.op == "Reshape" or node.get("perm", (3, 2, 1, 0))[0] == 0, "it moves the batch axis", BatchDecline)
    return "C"


def _softmax(node: Node, limits: Limits) -> Tier:
    require(limits.softmax, "this DLA has no Softmax layer")
    dims, axis = node.inputs[0].dims, node.axis()
    require(axis != 0, "it runs along the batch axis", BatchDecline)
    is_vector = math.prod(dims[1:]) == dims[axis]
    _at_most("axis length", dims[axis], limits.softmax_vector if is_vector else limits.softmax_axis)
    return "A" if axis == 1 else "C"


def _resize(node: Node, limits: Limits) -> Tier:
    scales, mode, coordinates = node.get("scales"), node["mode"], node["coordinate_transformation_mode"]
    require(scales, "it is given by `sizes`, not by `scales`")
    require(
        len(scales) == 4 and node.get("axes", [0, 1, 2, 3]) == [0, 1, 2, 3], "it does not give four scales in order"
    )
    require(scales[:2] == [1, 1], "it scales the batch or the channels", BatchDecline)
    require(not node.get("antialias"), "it is antialiased")
    for scale in scales:
        if scale != int(scale):
            raise Decline(f"scale {scale:g} is not a whole number")
    if mode == "nearest":
        rounding = node["nearest_mode"]
        require((coordinates, rounding) in _NEAREST_MODES, f"DLA has no nearest mode {coordinates} with {rounding}")
        _at_most("scale", int(max(scales)), limits.resize_nearest)
        return "A"
    require(mode == "linear", f"mode {mode} is neither nearest nor linear")
    require(coordinates in ("half_pixel", "pytorch_half_pixel"), f"coordinates {coordinates} are not half_pixel")
    _at_most("scale", int(max(scales)), limits.resize_linear)
    return "B"


def _reduce_max(node: Node, limits: Limits) -> Tier:
    require(limits.reduce_max, "this DLA has no Reduce layer")
    if node.op == "ReduceMax":
        require(all(axis % 4 for axis in node.get("axes") or [0]), "it reduces the batch axis", BatchDecline)
    return "C"


def _lrn(node: Node, limits: Limits) -> Tier:
    require(node["size"] in limits.lrn_windows, f"window {node['size']} is not one of {limits.lrn_windows}")
    return "B"


def _batch_normalization(node: Node, limits: Limits) -> Tier:
    require(not node.get("training_mode"), "it is in training mode")
    return "A"


RULES: dict[str, Rule] = {
    **dict.fromkeys(("Relu", "Sigmoid"), lambda node, limits: "A"),
    **dict.fromkeys(("Tanh", "LeakyRelu", "Abs"), lambda node, limits: "B"),
    "PRelu": lambda node, limits: "C",
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(("MaxPool", "AveragePool"), _pool),
    **dict.fromkeys(SLICES, _slice),
    **dict.fromkeys(SHUFFLES, _shuffle),
    **dict.fromkeys(("ReduceMax", "GlobalMaxPool"), _reduce_max),
    "BatchNormalization": _batch_normalization,
    "Clip": _clip,
    "Concat": _concat,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "LRN": _lrn,
    "Resize": _resize,
    "Softmax": _softmax,
}
