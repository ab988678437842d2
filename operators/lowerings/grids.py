"""GridSample with a constant grid, which is a linear map of its input."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from operators.base import Array, Case, Input, Node, require
from operators.decompositions.resampling import Filter, cubic_weights
from operators.ir.window import Window
from operators.lowerings.lowering import Lowering
from operators.lowerings.resize import resampled, smoothed
from operators.views import moves
from operators.views.elementwise import combine
from operators.views.layers import Layers
from operators.views.value import Value

MOST_SHIFTS = 16
_ROUNDING = 2.0**-22  # of an axis's length: float32 holds a coordinate no better
_FINEST = 2**30  # a shift in such parts of a pixel adds to any position without rounding
_FARTHEST = 2**20  # pixels
_CUBIC = -0.75


@dataclass(frozen=True)
class _Taps:
    """What the outputs read along one axis of the input. The arrays have the shape (batch, rows, columns, taps)."""

    axis: int
    length: int
    padding: str
    aligned: bool
    places: Array  # some may lie outside the input
    weights: Array

    @property
    def counted(self) -> Array:
        """The weights, without those of the taps that read zeros."""
        return self.weights * ((self.padding != "zeros") | ((self.places >= 0) & (self.places < self.length)))

    @property
    def offsets(self) -> Array:
        """How far each tap lies from the output's own position."""
        return np.asarray(self.places - np.indices(self.places.shape, sparse=True)[self.axis - 1])

    def sources(self, places: Array) -> Array:
        """The positions in the input that stand for these."""
        if self.padding != "reflection":
            return np.clip(places, 0, self.length - 1)
        period = max(2 * (self.length - self.aligned), 1)
        return np.asarray(np.minimum(places % period, period - (not self.aligned) - places % period))

    def as_filter(self) -> Filter | None:
        """The map of this axis, if it is the same all along the other one and for all of the batch."""
        places, weights = (np.moveaxis(v, self.axis - 1, 2) for v in (self.places, self.counted))
        if (places != places[0, 0]).any() or (weights != weights[0, 0]).any():
            return None
        return Filter(self.length, self.sources(places[0, 0]), weights[0, 0])

    def as_shift(self) -> tuple[Array, Array] | None:
        """The offsets and weights of the taps, if all outputs have the same."""
        offsets, weights = (v.reshape(-1, v.shape[-1]) for v in (self.offsets, self.weights))
        if (offsets != offsets[0]).any() or (weights != weights[0]).any() or not self.counted.any():
            return None
        used = np.flatnonzero(weights[0])
        return offsets[0, used[0] : used[-1] + 1], weights[0, used[0] : used[-1] + 1]

    def padded(self, layers: Layers, x: Value, span: range) -> Value:
        """A stretch of the input, which may reach past its ends."""
        if self.padding != "zeros":
            return moves.pick(layers, x, {self.axis: self.sources(np.array(span))})
        x = moves.pick(layers, x, {self.axis: np.arange(max(span.start, 0), min(span.stop, self.length))})
        return moves.pad(layers, x, self.axis, max(-span.start, 0), max(span.stop - self.length, 0))


def _taps(node: Node, axis: int) -> _Taps:
    length, aligned, padding = node.inputs[0].dims[axis], bool(node["align_corners"]), node["padding_mode"]
    unit = node.inputs[1].array[..., 3 - axis, None].astype(np.float32) + 1  # float32 decides the ties of `nearest`
    at = (unit / 2 * (length - 1) if aligned else (unit * length - 1) / 2).astype(np.float64)
    require(np.abs(at).max() < _FARTHEST, "its grid points to no place near its input")
    if node["mode"] == "nearest":
        return _Taps(axis, length, padding, aligned, np.rint(at).astype(np.int64), np.ones_like(at))
    at, radius = _without_noise(at, axis, length * _ROUNDING), 2 if node["mode"].endswith("cubic") else 1
    is_settled = radius == 1 or padding == "zeros" or (at.min() >= 0 and at.max() <= length - 1)
    require(is_settled, "runtimes disagree on cubic samples outside the input")
    places = np.floor(at).astype(np.int64) + np.arange(1 - radius, radius + 1)
    distances = np.abs(places - at)
    weights = cubic_weights(distances, _CUBIC) if radius == 2 else 1 - distances
    return _Taps(axis, length, padding, aligned, places, weights)


def _without_noise(at: Array, axis: int, noise: float) -> Array:
    """Coordinates that are a shift, a line or whole numbers but for float32's rounding, made exactly so."""
    own: Array = np.indices(at.shape, sparse=True)[axis - 1]
    shift = np.round(np.mean(at - own) * _FINEST) / _FINEST
    for ideal in (own + np.round(shift), own + shift, at.mean((0, 4 - axis), keepdims=True)):
        if np.abs(at - ideal).max() <= noise:
            at = np.broadcast_to(ideal, at.shape)
            break
    return np.where(np.abs(at - np.round(at)) <= noise, np.round(at), at)


def _grid(rows: Array, columns: Array) -> Array:
    """The grid that points at these pixels."""
    ends = [(2 * at + 1) / length - 1 for at, length in zip((rows, columns), rows.shape, strict=True)]
    return np.stack(ends[::-1], -1)[None].astype(np.float32)


class GridSample(Lowering):
    """For a constant grid: a depthwise Conv for a shift, a map of each axis, or a few shifts times a mask each"""

    def generate(self) -> Iterator[Case]:
        x, (rows, columns) = (1, 3, 8, 10), np.indices((8, 10))
        ripple = 0.4 * np.sin(rows + 2 * columns)
        for padding in ("zeros", "border", "reflection"):
            for grid in (_grid(rows - 2.25, columns + 3), _grid(rows * 0.7 - 2, 14 - columns * 1.3)):
                yield Case([x, grid], padding_mode=padding)
            yield Case([x, _grid(rows + ripple, columns - 1 - ripple)], padding_mode=padding)
        yield Case([x, _grid(rows + 2 * ripple, columns + 0.1)], mode="nearest")
        yield Case([x, _grid(rows / 2, columns / 3)[:, :5]], mode="bicubic", align_corners=1)
        yield Case([(2, *x[1:]), np.concatenate([_grid(rows + k, columns - ripple) for k in (0, 1)])]).at_opset(20)
        yield Case([Input(x, np.float16), _grid(rows, columns + 0.5).astype(np.float16)[:, :1]], mode="nearest")
        yield Case([x, _grid(rows + columns / 2, columns - rows / 2)]).declined("neither separable nor close")
        yield Case([x, _grid(rows - 3, columns)], mode="bicubic", padding_mode="border").declined("disagree")
        yield Case([x, (1, 4, 4, 2)]).declined("its grid is computed at run time")

    def reconstruct(self, node: Node, layers: Layers) -> Value:
        require(node.inputs[1].is_constant, "its grid is computed at run time")
        x = layers.value(node.inputs[0])
        require(len(x.shape) == 4, f"it samples along {len(x.shape) - 2} axes, and DLA along 2")
        require(node.outputs[0].size, "a tensor is empty")
        layers.require_finite()
        rows, columns = _taps(node, 2), _taps(node, 3)
        if (down := rows.as_filter()) and (across := columns.as_filter()):
            return _along(layers, _along(layers, x, rows, down), columns, across)
        return _by_shifts(layers, x, rows, columns)


def _along(layers: Layers, x: Value, taps: _Taps, each: Filter) -> Value:
    if (shift := taps.as_shift()) is None:
        return resampled(layers, x, taps.axis, each)
    offsets, weights = shift
    x = taps.padded(layers, x, range(offsets[0], offsets[-1] + len(each.taps)))
    if len(weights) == 1:
        return x
    return smoothed(layers, moves.whole(layers, x), taps.axis, weights, Window(len(weights)))


def _by_shifts(layers: Layers, x: Value, rows: _Taps, columns: _Taps) -> Value:
    """The sum of shifted copies of the input, each times the weights of the outputs that read at that distance."""
    weights = rows.counted[..., :, None] * columns.counted[..., None, :]
    down, across = np.broadcast_arrays(rows.offsets[..., :, None], columns.offsets[..., None, :])
    codes = np.unique(down[weights != 0] + 1j * across[weights != 0])
    reason = f"it would take {len(codes):,} shifted copies of the input, above {MOST_SHIFTS}"
    require(len(codes) <= MOST_SHIFTS, f"its grid is neither separable nor close to a shift: {reason}")
    require(len(codes), "its grid never meets its input")
    shifts, sizes = np.stack([codes.real, codes.imag], 1).astype(np.int64), weights.shape[1:3]
    require((np.ptp(shifts, 0) <= sizes).all(), "its grid points to places that lie far apart")
    first = shifts.min(0)
    for taps, start, last, size in zip((rows, columns), first, shifts.max(0), sizes, strict=True):
        x = taps.padded(layers, x, range(start, last + size))
    terms = []
    for shift in shifts:
        mask = (weights * ((down == shift[0]) & (across == shift[1]))).sum((3, 4))
        picks = {axis: start + np.arange(size) for axis, start, size in zip((2, 3), shift - first, sizes, strict=True)}
        terms.append(combine(layers, "Mul", moves.pick(layers, x, picks), mask[:, None]))
    return functools.reduce(lambda a, b: combine(layers, "Add", a, b), terms)
