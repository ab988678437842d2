"""Rebuilds the plain tensor, for a layer that stays on the GPU or for one of the model's outputs."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from operators.base import Decline, Tensor
from operators.views.layers import Layers
from operators.views.moves import plain_outside, transpose, whole
from operators.views.realise import realise
from operators.views.value import Pieces, Value, View

_FEW_PIECES = 4  # these leave one by one where joining them on DLA would take Shuffles


def leave(layers: Layers, x: Value, dtype: int) -> Tensor:
    tensor = _plain(layers, x)
    return tensor if tensor.dtype == dtype else layers.boundary("Cast", tensor, to=dtype)


def _plain(layers: Layers, x: Value) -> Tensor:
    if isinstance(x, Pieces):
        if len(x.parts) > _FEW_PIECES or all(_lies_in_line(part, x.axis) for part in x.parts):
            with suppress(Decline):
                return _plain(layers, whole(layers, x))
        order = _shared_order(x)  # one Transpose then serves all the parts
        parts = (_plain(layers, transpose(part, order)) for part in x.parts)
        y = layers.boundary("Concat", *parts, axis=order.index(x.axis))
        return y if order == sorted(order) else layers.boundary("Transpose", y, perm=np.argsort(order).tolist())
    if x.on_dla and len(x.shape) == 4:
        with suppress(Decline):
            return realise(layers, x)
    return plain_outside(layers, x)


def _lies_in_line(x: Value, axis: int) -> bool:
    return isinstance(x, View) and x.on_dla and len(x.layout.homes(axis)) <= 1


def _shared_order(x: Pieces) -> list[int]:
    """The axes in the order in which every part stores them, if they agree and DLA cannot reorder them itself."""
    axes = list(range(len(x.shape)))
    views = [part for part in x.parts if isinstance(part, View) and part.on_dla]
    if len(axes) == 4 or len(views) < len(x.parts):
        return axes
    orders = {_stored_order(view) for view in views}
    return list(orders.pop()) if len(orders) == 1 else axes


def _stored_order(x: View) -> tuple[int, ...]:
    homes = {axis: factors[0].home or 0 for axis, factors in enumerate(x.layout.axes) if factors}
    moved = iter(sorted(homes, key=homes.__getitem__))
    return tuple(next(moved) if axis in homes else axis for axis in range(len(x.shape)))
