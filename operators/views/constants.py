"""Constant operands. DLA has no Constant layer, so they are safest as the weights of some other layer."""

from __future__ import annotations

import math
from contextlib import suppress

import numpy as np

from operators.base import Array, Decline, Shape, Tensor, require
from operators.ir.fp16 import FP16_MAX
from operators.ir.integers import ceil_div
from operators.views import stored
from operators.views.kernel import Kernel, apply
from operators.views.layers import Layers
from operators.views.layout import C, H, N, W
from operators.views.stored import deconvolve

_MOST_MACS_FOR_A_CONSTANT = 1 << 22
_SMALL = 1 << 12  # values; repeating so few takes more layers than they are worth


def with_constant(layers: Layers, op: str, x: Tensor, constant: Array) -> Tensor:
    """Add, Mul, Max or Min with a rank-4 constant, by the surest layers that can."""
    constant = without_repeats(constant)
    fits = np.abs(constant).max() <= FP16_MAX
    if op in ("Add", "Mul") and (constant == (op == "Mul")).all():
        return x
    if op in ("Add", "Mul") and constant.size == constant.shape[C] and fits:
        return layers.affine(x, constant.ravel(), 0) if op == "Mul" else layers.affine(x, 1, constant.ravel())
    if op == "Max" and not constant.any():
        return layers.add("Relu", x)
    if op == "Min" and not constant.any():
        return layers.affine(layers.add("Relu", layers.affine(x, -1, 0)), -1, 0)
    flat = constant.shape[H:] == (1, 1) and layers.limits.broadcast
    shape = (x.dims[C], *((1, 1) if flat else x.dims[H:]))
    if fits and constant.shape[N] == 1:
        with suppress(Decline):
            return layers.add(op, x, _repeated(layers, x, constant[0], shape))
    layers.budget.reserve(math.prod(shape))
    batch = constant.shape[N] if layers.limits.broadcast else x.dims[N]
    return layers.add(op, x, np.broadcast_to(constant, (batch, *shape)).astype(x.numpy_dtype))


def _repeated(layers: Layers, like: Tensor, constant: Array, shape: Shape) -> Tensor:
    """A (C, H, W) constant as an activation of this shape. A large one is kept at its own size, and then repeated."""
    if math.prod(shape) <= _SMALL:
        return _materialised(layers, like, np.broadcast_to(constant, shape))
    y = _materialised(layers, like, constant)
    for axis, length in zip((C, H, W), shape, strict=True):
        if y.dims[axis] < length:
            y = stored.gather(layers, y, axis, np.zeros(length, np.int64))
    return y


def without_repeats(constant: Array) -> Array:
    """With size 1 along the axes where it does not vary."""
    for axis in range(constant.ndim):
        first = constant.take([0], axis)
        constant = first if (constant == first).all() else constant
    return constant


def filled(layers: Layers, like: Tensor, constant: Array, channels: int) -> Tensor:
    """A rank-4 constant as an activation of the size of `like`, since DLA's Concat takes nothing else."""
    return with_constant(layers, "Add", _uniform(layers, like, np.zeros(channels)), constant)


def _uniform(layers: Layers, like: Tensor, values: Array) -> Tensor:
    """A Conv that ignores its input and gives its bias."""
    layers.require_finite()
    return apply(layers, stored.crop(layers, like, C, range(1)), Kernel(np.zeros((len(values), 1, 1, 1)), values))


def _materialised(layers: Layers, like: Tensor, picture: Array) -> Tensor:
    """A (C, H, W) constant as an activation: a single 1, spread by a ConvTranspose whose kernel is the constant.

    A constant larger than a kernel is made with blocks of pixels folded into channels, which a second
    ConvTranspose unfolds.
    """
    channels, rows, columns = picture.shape
    block = tuple(
        min(ceil_div(size, layers.limits.deconv_square), layers.limits.deconv_kernel) for size in (rows, columns)
    )
    coarse = ceil_div(rows, block[0]), ceil_div(columns, block[1])
    strides = coarse if max(coarse) <= layers.limits.deconv_square else (1, 1)  # of a single pixel, so any will do
    folded = channels * math.prod(block)
    macs = folded * math.prod(coarse) * (folded if folded > channels else 1)
    require(layers.limits.slice and macs <= _MOST_MACS_FOR_A_CONSTANT, "too much work for a constant")
    corner = stored.crop(layers, stored.crop(layers, like, H, range(1)), W, range(1))
    if picture.size == channels:
        return _uniform(layers, corner, picture.ravel())
    picture = np.pad(picture, [(0, 0), (0, -rows % block[0]), (0, -columns % block[1])])
    kernel = picture.reshape(channels, coarse[0], block[0], coarse[1], block[1]).transpose(0, 2, 4, 1, 3)
    y = deconvolve(layers, _uniform(layers, corner, np.ones(1)), kernel.reshape(1, folded, *coarse), None, strides)
    if folded > channels:
        y = deconvolve(layers, y, np.eye(folded).reshape(folded, channels, *block), None, (block[0], block[1]))
    return stored.crop(layers, stored.crop(layers, y, H, range(rows)), W, range(columns))
