"""Pairs of rank-4 layers that are one layer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from operators.base import ABSENT, Array, Node, Tensor
from operators.base.terms import cancels, scale_and_shift, wide
from operators.ir import Origin
from operators.ir.fp16 import FP16_MAX, FP16_NORMAL, to_fp16
from operators.ir.kinds import WEIGHTED

_HEADROOM = 16  # a channel's largest weight stays this far above FP16's subnormals, so that the rest keep some digits


_CONV_ALLOWANCE = 4  # a Conv on raw pixels has larger results than a normalised tensor


def fused(first: Node, second: Node) -> Node | None:
    """The one layer that does both, if there is one and FP16 holds its weights."""
    fuse = _FUSIONS.get((first.op, second.op))
    nodes = (first, second)
    if fuse is None or any(node.domain or not all(x.is_constant for x in node.reads[1:]) for node in nodes):
        return None
    if any(len(node.outputs) > 1 or node.attrs.get("training_mode") or not node.inputs[0].is_static for node in nodes):
        return None
    return fuse(first, second)


def _two_scales(first: Node, second: Node) -> Node | None:
    (scale, shift), (then_scale, then_shift) = scale_and_shift(first), scale_and_shift(second)
    product, total = scale * then_scale, shift * then_scale + then_shift
    rounded = np.abs(to_fp16(total) - total) + np.abs((to_fp16(product) - product) * _quotient(shift, scale))
    if not _is_safe(product, total, scale, then_scale) or (rounded.any() and cancels(shift, shift * then_scale)):
        return None
    constants = product, total, np.zeros_like(product), np.ones_like(product)
    return _merged(first, second, second, constants, epsilon=0.0)


def _conv_then_scale(conv: Node, then: Node) -> Node | None:
    (scale, shift), weights = scale_and_shift(then), wide(conv.inputs[1])
    if conv.op == "ConvTranspose" and conv["group"] != 1:
        return None
    outputs = int(conv.op == "ConvTranspose")
    weights = np.moveaxis(weights, outputs, 0)
    scaled, bias = weights * _per_row(scale, weights), _bias(conv) * scale + shift
    if not _is_safe(scaled, bias, weights):
        return None
    return _merged(conv, then, conv, (np.moveaxis(scaled, 0, outputs), bias))


def _scale_then_conv(first: Node, conv: Node) -> Node | None:
    (scale, shift), weights, groups = scale_and_shift(first), wide(conv.inputs[1]), conv["group"]
    if weights.ndim != 4 or (shift.any() and _is_padded(conv)):  # the padding would be shifted too
        return None
    if _padding_of(conv) is not None:  # as it is, it may yet vanish into the next Conv
        return None

    def by_weight(vector: Array) -> Array:
        return np.repeat(vector.reshape(groups, -1), len(weights) // groups, 0)[:, :, None, None]

    if cancels(shift, np.sqrt(np.square(weights * by_weight(shift)).sum((1, 2, 3))) / _CONV_ALLOWANCE):
        return None
    scaled, bias = weights * by_weight(scale), _bias(conv) + (weights * by_weight(shift)).sum((1, 2, 3))
    return _merged(first, conv, conv, (scaled, bias)) if _is_safe(scaled, bias, weights) else None


def _two_convs(first: Node, second: Node) -> Node | None:
    if first.inputs[1].rank != 4:
        return None
    if (padding := _padding_of(first)) is not None and second["auto_pad"] in ("NOTSET", "VALID"):
        pads = np.add(padding, second.get("pads") or 0).tolist()
        return _merged(first, second, second, (second.inputs[1].array, _bias(second)), pads=pads, auto_pad="NOTSET")
    if (picked := _picks_of(first)) and second["group"] == 1 and first.inputs[0].dims[1] <= len(picked[0]):
        (picks, gains), old = picked, wide(second.inputs[1])
        weights = np.zeros((len(old), first.inputs[0].dims[1], *old.shape[2:]))
        np.add.at(weights.swapaxes(0, 1), picks, (old * gains[:, None, None]).swapaxes(0, 1))
        survivor, bias = second, _bias(second)
    elif (picked := _picks_of(second)) and first["group"] == 1 and len(picked[0]) <= second.inputs[0].dims[1]:
        picks, gains = picked
        old = wide(first.inputs[1])[picks]
        survivor, weights, bias = first, old * _per_row(gains, old), _bias(first)[picks] * gains
    else:
        return None
    return _merged(first, second, survivor, (weights, bias)) if _is_safe(weights, bias, old) else None


def _two_resizes(first: Node, second: Node) -> Node | None:
    if (
        first.attrs != second.attrs
        or first.origin is None
        or second.origin is None
        or {len(first.inputs), len(second.inputs)} != {3}
    ):
        return None
    scales, then_scales = first.inputs[-1].array, second.inputs[-1].array
    if scales.dtype.kind != "f" or then_scales.dtype.kind != "f" or ((scales != 1) & (then_scales != 1)).any():
        return None
    product = Tensor.constant(second.inputs[-1].name, scales * then_scales)
    return replace(second, inputs=[first.inputs[0], ABSENT, product])


def _two_reshapes(first: Node, second: Node) -> Node | None:
    if not (second.outputs[0].is_static and second.outputs[0].size):
        return None
    shape = Tensor.constant(f"{second.label}/shape", np.array(second.outputs[0].dims, np.int64))
    return replace(second, inputs=[first.inputs[0], shape], origin=second.origin or first.origin)


_FUSIONS: dict[tuple[str, str], Callable[[Node, Node], Node | None]] = {
    ("BatchNormalization", "BatchNormalization"): _two_scales,
    ("Conv", "BatchNormalization"): _conv_then_scale,
    ("ConvTranspose", "BatchNormalization"): _conv_then_scale,
    ("BatchNormalization", "Conv"): _scale_then_conv,
    ("Conv", "Conv"): _two_convs,
    ("Resize", "Resize"): _two_resizes,
    ("Reshape", "Reshape"): _two_reshapes,
}
FUSED_OPS = {op for pair in _FUSIONS for op in pair}


def _merged(first: Node, second: Node, survivor: Node, constants: tuple[Array, ...], **attrs: Any) -> Node:
    """`survivor`, from the first layer's input to the second's output, with other constants."""
    x = first.inputs[0]
    inputs = [x, *(Tensor.constant(f"{survivor.label}/folded", values.astype(x.numpy_dtype)) for values in constants)]
    origins = [node.origin for node in (survivor, first, second) if node.origin]
    # Reports learn from the origin which approximations a model uses, so neither layer's operators may get lost.
    operators = tuple(dict.fromkeys(name for origin in origins for name in origin.operators))
    # A layer that has taken in the model's own weights is still of their kind, whatever else it now does.
    kinds = [node.origin.op if node.origin else node.op for node in (survivor, first, second)]
    kind = next((op for op in kinds if op in WEIGHTED), origins[0].op)
    own = (node.origin.merged_into if node.origin else node.label for node in (survivor, first, second))
    origin = Origin(origins[0].node, kind, operators, merged_into=next(filter(None, own), ""))
    source = None if attrs else survivor.source
    return replace(
        survivor, inputs=inputs, outputs=second.outputs, attrs=survivor.attrs | attrs, source=source, origin=origin
    )


def _quotient(a: Array, b: Array) -> Array:
    return np.asarray(np.divide(a, b, out=np.zeros_like(a), where=b != 0))


def _bias(conv: Node) -> Array:
    return wide(bias) if (bias := conv.optional(2)) else np.zeros(conv.outputs[0].dims[1])


def _per_row(vector: Array, like: Array) -> Array:
    return vector.reshape(-1, *[1] * (like.ndim - 1))


def _is_safe(weights: Array, bias: Array, *before: Array) -> bool:
    """Whether FP16 holds the new weights, or at least holds them no worse than those that they were made of."""

    def largest(values: Array) -> Array:
        rows = values.reshape(len(values), -1)
        return np.asarray(np.maximum(rows.max(1), -rows.min(1)))  # without a copy of the weights

    size, smallest_before = largest(weights), np.min([largest(values) for values in before], 0)
    keeps_digits = (size >= FP16_NORMAL * _HEADROOM) | (size >= smallest_before / 2) | (size < size.max() / 2**11)
    return bool(max(size.max(), np.abs(bias).max()) <= FP16_MAX and keeps_digits.all())


def _is_padded(conv: Node) -> bool:
    return bool(conv["auto_pad"].startswith("SAME") or any(conv.get("pads") or ()))


def _is_plain(conv: Node) -> bool:
    """No stride, dilation or bias."""
    steps = (*(conv.get("strides") or ()), *(conv.get("dilations") or ()))
    return all(step == 1 for step in steps) and conv["auto_pad"] == "NOTSET" and not _bias(conv).any()


def _padding_of(conv: Node) -> list[int] | None:
    """The zeros that a depthwise Conv adds, if that is all it does."""
    outputs, inputs, rows, columns = conv.inputs[1].dims
    if inputs != 1 or conv["group"] != outputs or not _is_plain(conv):
        return None
    weights = conv.inputs[1].array
    if np.count_nonzero(weights[0]) != 1 or weights[0].sum() != 1 or (weights != weights[0]).any():
        return None
    row, column = np.argwhere(weights[0, 0])[0]
    padding = np.subtract(conv.get("pads") or 0, [row, column, rows - 1 - row, columns - 1 - column])
    return padding.tolist() if padding.min() >= 0 else None


def _picks_of(conv: Node) -> tuple[Array, Array] | None:
    """The channels that a 1x1 Conv picks and what it scales them by, if that is all it does."""
    if conv.inputs[1].dims[2:] != (1, 1) or conv["group"] != 1 or _is_padded(conv) or not _is_plain(conv):
        return None
    weights = conv.inputs[1].array[:, :, 0, 0]
    if (np.count_nonzero(weights, axis=1) != 1).any():
        return None
    return np.abs(weights).argmax(1), weights.sum(1, dtype=np.float64)
