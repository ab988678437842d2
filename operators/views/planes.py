"""A volume as 2-D planes, which lie side by side on C or are pieces of their own."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from operators.base import Array
from operators.views import moves
from operators.views.elementwise import combine
from operators.views.frame import frame_for, shortest_of_volume
from operators.views.layers import Layers
from operators.views.layout import C, H, W
from operators.views.value import Pieces, Value, View, pieces, spans

SPATIAL = (2, 3, 4)
_FEW_PLANES = 4


def is_planar(x: Value, axis: int) -> bool:
    """Whether each position along the axis can be had without moving rows or columns."""
    if isinstance(x, Pieces):
        return all(is_planar(part, axis) for part in x.parts)
    return x.on_dla and x.layout.homes(axis) <= {C, None}


def joined(layers: Layers, x: Value) -> Value:
    """Many planes side by side on C, if they fit: for a form of many steps, which would all be repeated on each."""
    if not (isinstance(x, Pieces) and len(x.shape) > 4 and len(x.parts) > _FEW_PLANES and is_planar(x, x.axis)):
        return x
    first = x.parts[0]
    channels = len(first.layout.tables[C]) // first.shape[x.axis] if isinstance(first, View) else math.inf
    return moves.whole(layers, x) if channels * x.shape[x.axis] <= layers.limits.axis else x


class Volume:
    """A value of shape (N, C, ., ., .), cut across one of its spatial axes. That one is its depth."""

    def __init__(self, layers: Layers, x: Value) -> None:
        self.layers = layers
        self.depth = next((axis for axis in SPATIAL if is_planar(x, axis)), shortest_of_volume(x.shape))
        self.across = [axis for axis in SPATIAL if axis != self.depth]
        self._depth_first = [0, self.depth, 1, *self.across]
        self._from_depth_first = np.argsort(self._depth_first).tolist()
        self.value = self.each_part(x, self._planar)

    def each_part(self, x: Value, compute: Callable[[Value], Value]) -> Value:
        """Runs a computation that keeps to its planes, on as many at once as lie together."""
        if isinstance(x, Pieces) and x.axis == self.depth:
            return pieces(self.depth, [compute(part) for part in x.parts])
        return compute(x)

    def stacked(self, planes: Sequence[int]) -> Value:
        """Some planes as one 2-D map, with the channels of one after those of the other."""
        return self._as_map(moves.take(self.layers, self.value, self.depth, np.array(planes)))

    def of_maps(self, maps: Sequence[Value]) -> Value:
        """The volume that has these 2-D maps as its planes."""
        return moves.concat(self.layers, [self._as_planes(each, 1) for each in maps], self.depth)

    def mixed(self, x: Value, taps: Array, weights: Array) -> Value:
        """Plane k of the result is the sum of the planes `taps[k]` of x, each times its weight."""

        @functools.cache
        def term(plane: int, weight: float) -> Value:
            y = moves.take(self.layers, x, self.depth, np.array([plane]))
            return combine(self.layers, "Mul", y, np.array(weight))

        planes = []
        for own, factors in zip(taps, weights, strict=True):
            totals = np.bincount(own, factors).round(12)
            terms = [term(plane, totals[plane]) for plane in np.flatnonzero(totals).tolist() or [0]]
            planes.append(functools.reduce(lambda a, b: combine(self.layers, "Add", a, b), terms))
        return pieces(self.depth, planes)

    def _planar(self, x: Value) -> Value:
        if is_planar(x, self.depth):
            return x
        channels, maps = x.shape[1], self._as_map(x)
        parts = []
        for span in spans(x.shape[self.depth], max(self.layers.limits.axis // channels, 1)):
            part = moves.take(self.layers, maps, 1, range(span.start * channels, span.stop * channels))
            parts.append(self._as_planes(self._settled(moves.whole(self.layers, part)), len(span)))
        return pieces(self.depth, parts)

    def _settled(self, maps: View) -> View:
        return moves.settle(self.layers, maps, frame_for(self.layers, maps, {1: C, 2: H, 3: W}, [H, W]))

    def _as_map(self, x: Value) -> Value:
        x = moves.transpose(x, self._depth_first)
        batch, planes, channels, rows, columns = x.shape
        return moves.reshape(self.layers, x, (batch, planes * channels, rows, columns))

    def _as_planes(self, maps: Value, count: int) -> Value:
        batch, channels, rows, columns = maps.shape
        x = moves.reshape(self.layers, maps, (batch, count, channels // count, rows, columns))
        return moves.transpose(x, self._from_depth_first)
