"""Runs a layer with sliding windows on a value of any rank and length."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from operators.ir.window import Window
from operators.views.layers import Layers
from operators.views.layout import H, W
from operators.views.moves import take, whole
from operators.views.value import Value, View, pieces, spans

Windows = Mapping[int, Window]  # by the axis along which each slides


def tiled(layers: Layers, x: Value, windows: Windows, compute: Callable[[View, Windows], Value]) -> Value:
    """An axis that is too long for DLA is done in overlapping tiles."""
    limit = layers.limits.axis
    for axis, window in windows.items():
        length = x.shape[axis]
        if length + max(window.before, 0) + max(window.after, 0) <= limit or 2 * window.extent > limit:
            continue
        parts = []
        for span in spans(window.outputs(length), (limit - window.extent) // window.stride + 1):
            start = span.start * window.stride - window.before
            stop = start + (len(span) - 1) * window.stride + window.extent
            tile = take(layers, x, axis, range(max(start, 0), min(stop, length)))
            own = window.padded(max(-start, 0), max(stop - length, 0))
            parts.append(tiled(layers, tile, {**windows, axis: own}, compute))
        return pieces(axis, parts)
    return compute(whole(layers, x), windows)


def spatial_homes(layers: Layers, x: View, axes: list[int]) -> dict[int, int]:
    """H and W for one or two sliding axes: where they are, if they are there."""
    first = axes[0]
    on_columns = first == W if len(x.shape) == 4 else len(axes) == 1 and layers.entry.sequence_home == W
    on_columns = x.layout.homes(first) == {W} if x.on_dla else on_columns
    return dict(zip(axes, (W, H) if on_columns else (H, W), strict=False))


def on_rows_and_columns(homes: Mapping[int, int], windows: Windows) -> tuple[Window, Window]:
    by_home = {home: windows[axis] for axis, home in homes.items()}
    return by_home.get(H, Window()), by_home.get(W, Window())
