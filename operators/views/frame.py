"""Chooses which parts of a tensor's axes go to N, C, H and W, moving as little as a layer's needs allow."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from operators.base import Array, Shape, Tensor, require
from operators.ir.integers import largest_divisor
from operators.views.layers import Layers
from operators.views.layout import C, Factor, H, Layout, N, W
from operators.views.value import View


class Slot(NamedTuple):
    size: int
    home: int
    depth: float  # among the slots of one home, the deeper is the inner


@dataclass(frozen=True)
class Frame:
    """For each axis, its slots from the outermost to the innermost."""

    axes: tuple[tuple[Slot, ...], ...]

    @cached_property
    def slots(self) -> list[Slot]:
        return [slot for axis in self.axes for slot in axis]

    @cached_property
    def order(self) -> list[int]:
        """The positions in `slots`, in the order in which they are stored."""
        return sorted(range(len(self.slots)), key=lambda k: self.slots[k][1:])

    @property
    def shape(self) -> Shape:
        return tuple(math.prod(slot.size for slot in axis) for axis in self.axes)

    @property
    def stored(self) -> Shape:
        return tuple(math.prod(slot.size for slot in self.slots if slot.home == home) for home in (N, C, H, W))

    def with_axis(self, axis: int, size: int, home: int | None = None) -> Frame:
        """With an axis of another size, in one slot: the one that it has, or the innermost of `home`."""
        slot = self.axes[axis][0]._replace(size=size) if home is None else Slot(size, home, math.inf)
        return Frame((*self.axes[:axis], (slot,), *self.axes[axis + 1 :]))

    def view(self, tensor: Tensor, channels: Array | None = None) -> View:
        """The value that a tensor stored in this frame stands for. Channel k of the frame is its `channels[k]`."""
        assert tensor.dims == self.stored
        tables = list(Layout.plain(self.stored).tables)
        tables[C] = tables[C] if channels is None else channels
        in_order = [self.slots[k] for k in self.order]
        axes = tuple((Factor(slot.size, slot.home),) if slot.size > 1 else () for slot in in_order)
        layout = Layout(axes, tuple(tables), self.stored).transpose(np.argsort(self.order).tolist()).reshape(self.shape)
        assert layout is not None
        return View(tensor, layout)

    def arrange(self, array: Array, channels: Array | None = None) -> Array:
        """A constant of the frame's rank as a rank-4 one. Where it does not vary along a stored axis, that is 1."""
        sizes = [
            slot.size if size > 1 else 1 for axis, size in zip(self.axes, array.shape, strict=True) for slot in axis
        ]
        varies = {slot.home for slot, size in zip(self.slots, sizes, strict=True) if size > 1}
        full = [slot.size if slot.home in varies else 1 for slot in self.slots]
        array = np.broadcast_to(array.reshape(sizes), full).transpose(self.order)
        array = array.reshape([size if home in varies else 1 for home, size in enumerate(self.stored)])
        return array[:, np.argsort(channels)] if channels is not None and C in varies else array


def frame_for(
    layers: Layers,
    view: View,
    whole: Mapping[int, int] | None = None,
    alone: Collection[int] = (),
    sizes: Mapping[int, int] | None = None,
) -> Frame:
    """The frame nearest to how the view is stored.

    Each axis in `whole` becomes the innermost slot of the stored axis given there, with room to grow to its entry
    in `sizes`. The stored axes in `alone` get nothing else.
    """
    whole, sizes, limit = whole or {}, sizes or {}, layers.limits.axis
    used = [1, 1, 1, 1]
    for axis, home in whole.items():
        used[home] *= max(view.shape[axis], sizes.get(axis, 1))
    require(max(used) <= limit, f"an axis of {max(used)} is above {limit}")
    present = _present(view) if view.on_dla else _entering(layers, view, whole)
    staying = set()
    for axis, factors in enumerate(present):
        for k, (size, at, _) in enumerate(factors):
            if axis not in whole and at is not None and at not in alone and used[at] * size <= limit:
                staying.add((axis, k))
                used[at] *= size
    homeless = [
        size
        for axis, own in enumerate(present)
        for k, (size, *_) in enumerate(own)
        if axis not in whole and (axis, k) not in staying
    ]
    spatial = (W, H) if layers.entry.sequence_home == W and len(homeless) == 1 else (H, W)
    open_homes = [home for home in ((*spatial, C) if view.on_dla else (C, *spatial)) if home not in alone]
    axes = []
    for axis, factors in enumerate(present):
        slots = [Slot(view.shape[axis], whole[axis], math.inf)] if axis in whole else []
        for k, (size, at, depth) in enumerate(() if axis in whole else factors):
            if at is not None and (axis, k) in staying:
                slots.append(Slot(size, at, depth))
            else:
                slots += _allocate(size, used, open_homes, limit)
        axes.append(tuple(slots))
    return Frame(tuple(axes))


Present = list[list[tuple[int, int | None, float]]]  # for each axis, its factors' sizes, homes and depths


def _present(view: View) -> Present:
    steps = iter([view.layout.step(k) for k in range(len(view.layout.factors))])
    return [[(size, home, -next(steps)) for size, home in axis] for axis in view.layout.axes]


def _entering(layers: Layers, view: View, whole: Mapping[int, int]) -> Present:
    """Where the axes of a tensor from outside would best go."""
    shape, batch = view.shape, layers.entry.batch
    wanted = [axis for axis, home in whole.items() if home == C]
    channel = wanted[-1] if wanted else layers.entry.channel_axes.get(shape)
    homes: dict[int, int] = {} if channel is None else {channel: C}
    if len(shape) == 4 and channel in (C, None):
        homes = {C: C, H: H, W: W}
        batch = batch and (shape[N] if shape[N] <= layers.limits.batch else batch)
    present: Present = [[(size, homes.get(axis), 0) for size, _ in own] for axis, own in enumerate(view.layout.axes)]
    if len(shape) == 5 and layers.entry.channel_axes.get(shape) == channel == 1:  # planes, side by side on C
        depth = shortest_of_volume(shape)
        across = [axis for axis in (2, 3, 4) if axis != depth]
        for axis, home in zip((depth, *across), (C, H, W), strict=True):
            present[axis] = [(size, home, -1) for size, _, _ in present[axis]]
    if batch and batch > 1 and len(shape) > 1 and channel != 0 and shape[0] > 1:
        first = present[0][0][0]
        if shape[0] == batch:
            present[0] = [(batch, N, 0)]
        elif first % batch == 0:
            present[0][:1] = [(batch, N, 0), *([(first // batch, None, 0)] if first > batch else [])]
    return present


def shortest_of_volume(shape: Shape) -> int:
    """The spatial axis that cuts a volume into the fewest planes."""
    return 2 + int(np.argmin(shape[2:]))


def _allocate(size: int, used: list[int], homes: Sequence[int], limit: int) -> list[Slot]:
    """Slots for a factor without a home: on an empty stored axis if there is one, and split if it must be."""
    slots = []
    while size > 1:
        ranked = sorted(homes, key=lambda home: (used[home] > 1, used[home] > 1 and home != homes[-1]))
        shares = [largest_divisor(size, limit // used[home]) for home in ranked]
        require(shares and max(shares) > 1, f"its axes cannot be arranged as C, H and W of at most {limit} each")
        share, home = max(zip(shares, ranked, strict=True), key=lambda option: option[0])
        slots.append(Slot(share, home, 1))
        used[home] *= share
        size //= share
    return slots
