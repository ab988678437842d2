"""Element-wise layers, which run in whatever layout their input has."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from operators.base import Array, Tensor
from operators.views.constants import with_constant, without_repeats
from operators.views.frame import Frame, frame_for
from operators.views.layers import Layers
from operators.views.layout import C, H, W
from operators.views.moves import Operand, anchor_of, by_pieces, enter, expand, settle, store
from operators.views.realise import realise, strided
from operators.views.value import Value, View


def each(layers: Layers, x: Value, layer: Callable[[Tensor], Tensor]) -> Value:
    """A layer that treats every element alike."""

    def of_view(view: View) -> View:
        view = strided(layers, view, but_channels=True) if view.on_dla else settle(layers, view)
        return View(layer(view.tensor), view.layout)

    return by_pieces(layers, [x], of_view)


def combine(layers: Layers, op: str, first: Operand, second: Operand) -> Value:
    """Add, Sub, Mul, Max or Min, with any broadcast. One operand may be a constant."""
    shape = np.broadcast_shapes(first.shape, second.shape)
    operands = [
        x.reshape((1,) * (len(shape) - x.ndim) + x.shape) if isinstance(x, np.ndarray) else expand(layers, x, shape)
        for x in (first, second)
    ]

    def of_views(a: View | Array, b: View | Array) -> Value:
        if isinstance(a, View) and isinstance(b, View):
            return _of_activations(layers, op, a, b)
        if isinstance(a, View):
            assert isinstance(b, np.ndarray)
            return _with_constant(layers, "Add", a, -b) if op == "Sub" else _with_constant(layers, op, a, b)
        assert isinstance(b, View)
        return of_views(b, a) if op != "Sub" else combine(layers, "Add", combine(layers, "Mul", b, np.array(-1)), a)

    return by_pieces(layers, operands, of_views)


def _with_constant(layers: Layers, op: str, x: View, constant: Array) -> Value:
    constant = without_repeats(constant)
    varying = [axis for axis, size in enumerate(constant.shape) if size > 1]
    if not varying:
        return each(layers, x, lambda tensor: with_constant(layers, op, tensor, constant.reshape(1, 1, 1, 1)))
    # A tensor that is only now entering DLA can put the one axis that varies on C, unless a later layer wants another.
    is_free = not x.on_dla and len(varying) == 1 and x.shape not in layers.entry.channel_axes and varying != [0]
    on_channels = is_free and constant.size <= layers.limits.axis
    frame = frame_for(layers, x, {varying[0]: C}, [C]) if on_channels else frame_for(layers, x)
    tensor, channels = store(layers, x, frame)
    return frame.view(with_constant(layers, op, tensor, frame.arrange(constant, channels)), channels)


def _of_activations(layers: Layers, op: str, a: View, b: View) -> View:
    if a.on_dla and b.on_dla and a.layout.is_in_order and a.layout.axes == b.layout.axes and b.layout.is_in_order:
        return View(layers.add(op, a.tensor, b.tensor), a.layout)  # by far the commonest case
    anchor = anchor_of(layers, [a, b])
    frame = frame_for(layers, anchor)
    other = b if anchor is a else a
    if _is_per_channel(layers, enter(layers, anchor, frame)):
        anchor, other = other, anchor
    tensor, channels = store(layers, anchor, frame)
    operands = tensor, _beside(layers, other, frame, channels)
    return frame.view(layers.add(op, *(operands if anchor is a else operands[::-1])), channels)


def _beside(layers: Layers, x: View, frame: Frame, channels: Array) -> Tensor:
    view = enter(layers, x, frame)
    if _is_per_channel(layers, view):
        for axis in (H, W):
            layout = view.layout.take(axis, np.zeros(1, np.int64))
            assert layout is not None
            view = view.through(layout)
    return realise(layers, view, channels)


def _is_per_channel(layers: Layers, view: View) -> bool:
    """Whether it only repeats along H and W, which DLA's element-wise layers do by themselves."""
    return layers.limits.broadcast and view.layout.homes(H) | view.layout.homes(W) == {None}
