"""Rebuilds the plain tensor, for a layer that stays on the GPU or for one of the model's outputs."""

from __future__ import annotations

from contextlib import suppress

from operators.base import Decline, Tensor
from operators.views.layers import Layers
from operators.views.moves import plain_outside, whole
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
        return layers.boundary("Concat", *(_plain(layers, part) for part in x.parts), axis=x.axis)
    if x.on_dla and len(x.shape) == 4:
        with suppress(Decline):
            return realise(layers, x)
    return plain_outside(layers, x)


def _lies_in_line(x: Value, axis: int) -> bool:
    return isinstance(x, View) and x.on_dla and len(x.layout.homes(axis)) <= 1
