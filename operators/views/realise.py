"""Turns a rank-4 view into the tensor that it stands for. This is the only place where a view's data moves."""

from __future__ import annotations

import numpy as np

from operators.base import Array, Tensor
from operators.views import stored
from operators.views.layers import Layers
from operators.views.layout import C, Factor, H, Layout, N, W, is_identity
from operators.views.shuffle import shuffle, shuffle_freely
from operators.views.value import View


def realise(layers: Layers, view: View, channels: Array | None = None) -> Tensor:
    """With `channels`, channel k of the view becomes channel `channels[k]` of the tensor."""
    x, tables = _at_home(layers, view)
    if channels is not None:
        tables[C] = tables[C][np.argsort(channels)]
    return _gather_all(layers, x, tables)


def realise_loosely(layers: Layers, view: View) -> tuple[Tensor, Array]:
    """The tensor with its channels in whatever order is cheapest, and where each channel of the view is in it."""
    x, tables = _at_home(layers, view)
    tables[C], order = _channels_to_pick(layers, tables[C], x.dims[C])
    return _gather_all(layers, x, tables), order


def _channels_to_pick(layers: Layers, table: Array, count: int) -> tuple[Array, Array]:
    """In stored order if Slices can pick them, which leaves the reordering to the next Conv. Then the new table."""
    if is_identity(table, count):
        return table, table
    used, order = np.unique(table, return_inverse=True)
    if len(used) == len(order) and (len(used) == count or stored.cuts_cheaply(layers, used)):
        return used, order
    return table, np.arange(len(table))


def _gather_all(layers: Layers, x: Tensor, tables: list[Array]) -> Tensor:
    for axis in sorted((N, C, H, W), key=lambda axis: len(tables[axis]) / x.dims[axis]):  # shrink before growing
        x = stored.gather(layers, x, axis, tables[axis])
    return x


def _at_home(layers: Layers, view: View) -> tuple[Tensor, list[Array]]:
    """A tensor with each axis of the view on its own axis, and the coordinates that are still to be picked there."""
    if view.on_dla and view.layout.is_plain:
        return view.tensor, list(Layout.plain(view.layout.stored).tables)
    if not view.on_dla or _must_shuffle(layers, view.layout):
        view = strided(layers, view)
        x, digits = view.tensor, view.layout.digits()
        x = shuffle(layers, x, digits) if view.on_dla else shuffle_freely(layers, x, digits, view.shape[N])
        axes = tuple(
            tuple(Factor(size, None if home is None else axis) for size, home in factors)
            for axis, factors in enumerate(view.layout.axes)
        )
        view = View(x, Layout(axes, Layout.plain(x.dims).tables, x.dims))
    tables = []
    for axis, factors in enumerate(view.layout.axes):
        table = view.layout.tables[axis].reshape([1 if home is None else size for size, home in factors])
        tables.append(np.broadcast_to(table, [size for size, _ in factors]).ravel())
    return view.tensor, tables


def _must_shuffle(layers: Layers, layout: Layout) -> bool:
    if any(layout.homes(axis) - {axis, None} for axis in (N, C, H, W)):
        return True
    reordered = (axis for axis in (H, W) if not is_identity(layout.tables[axis], layout.stored[axis]))
    return layers.limits.shuffle and any(map(layout.is_strided, reordered))


def strided(layers: Layers, view: View, but_channels: bool = False) -> View:
    """The same view, with whatever a Transpose cannot do already picked. `but_channels` spares their order."""
    if view.layout.is_in_order:
        return view
    x, layout = view.tensor, view.layout
    homes = [home for home in range(len(layout.stored)) if not layout.is_strided(home)]
    for home in sorted(homes, key=lambda home: len(view.layout.tables[home]) / view.layout.stored[home]):
        indices, table = layout.tables[home], np.arange(len(layout.tables[home]))
        if home == C and but_channels:
            indices, table = _channels_to_pick(layers, indices, x.dims[C])
        x, layout = stored.gather(layers, x, home, indices), layout.with_table(home, table, len(indices))
    return View(x, layout, view.on_dla)
