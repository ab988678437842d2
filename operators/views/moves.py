"""Reshape, Transpose, Expand, Gather and Concat on values. They change the layout, and emit layers only if forced."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from operators.base import Array, Shape, Tensor, require
from operators.base.builder import integers
from operators.ir.decline import require_same_batch
from operators.ir.integers import largest_divisor
from operators.views import stored
from operators.views.constants import filled, with_constant
from operators.views.frame import Frame, frame_for
from operators.views.layers import Layers
from operators.views.layout import C, Digit, H, N, W, is_identity, runs
from operators.views.realise import realise, realise_loosely, strided
from operators.views.shuffle import shuffle, shuffle_freely
from operators.views.value import Pieces, Value, View, pieces, resized, spans

Operand: TypeAlias = View | Pieces | Array  # a constant has the rank of the values beside it


def enter(layers: Layers, x: Value, frame: Frame) -> View:
    """The value as the rank-4 view that a frame makes of it."""
    split = reshape(layers, whole(layers, x), [slot.size for slot in frame.slots])
    return whole(layers, reshape(layers, transpose(split, frame.order), frame.stored))


def store(layers: Layers, x: Value, frame: Frame) -> tuple[Tensor, Array]:
    """The tensor that holds the value in a frame, and the order of its channels."""
    return realise_loosely(layers, enter(layers, x, frame))


def settle(layers: Layers, view: View, frame: Frame | None = None) -> View:
    """The same value, really stored on DLA in this frame or in the nearest one."""
    frame = frame or frame_for(layers, view)
    return frame.view(*store(layers, view, frame))


def reshape(layers: Layers, x: Value, shape: Sequence[int]) -> Value:
    shape = tuple(shape)
    if shape == x.shape:
        return x
    if isinstance(x, Pieces):
        outer, inner = math.prod(x.shape[: x.axis]), math.prod(x.shape[x.axis + 1 :])
        axis = max((k for k in range(len(shape)) if math.prod(shape[:k]) == outer), default=None)
        row = math.prod(shape[axis + 1 :]) if axis is not None else 0
        if axis is None or any(len(span) * inner % row for span in x.spans):
            return reshape(layers, whole(layers, x), shape)
        shapes = [resized(shape, axis, len(span) * inner // row) for span in x.spans]
        return pieces(axis, [reshape(layers, part, own) for part, own in zip(x.parts, shapes, strict=True)])
    layout = x.layout.reshape(shape)
    return _restored_in_order(layers, x, shape) if layout is None else x.through(layout)


def _restored_in_order(layers: Layers, view: View, shape: Shape) -> View:
    """Stores the elements in row-major order, after which a real Reshape can cut them anywhere."""
    view = _stored_once(layers, view)
    digits = [digit for axis in view.layout.digits() for digit in axis]
    if not view.on_dla:
        return View.of(
            layers.boundary("Reshape", shuffle_freely(layers, view.tensor, [digits]), integers(shape)), False
        )
    batch, limit = view.tensor.dims[N], layers.limits.axis
    axes = _in_rows(digits, batch, limit)
    x = shuffle(layers, view.tensor, axes)
    rows = _in_rows([Digit(size, 0) for size in shape], batch, limit)
    layout = View.of(x := layers.reshape(x, [math.prod(size for size, _ in row) for row in rows])).layout.reshape(shape)
    assert layout is not None
    return View(x, layout)


def _in_rows(digits: list[Digit], batch: int, limit: int) -> list[list[Digit]]:
    """The digits dealt in order to N, C, H and W: one each while there are axes enough."""
    rest, rows = [digit for digit in reversed(digits) if digit.size > 1], []
    for home in (N, C, H, W):
        room, row = batch if home == N else limit, list[Digit]()
        while rest and (home in (N, W) or not row or len(rest) > W - home):
            size, stride = rest[-1]
            share = math.gcd(size, room) if home == N else largest_divisor(size, room)
            if share == 1:
                break
            row.append(Digit(share, stride * (size // share)))
            rest[-1:] = [Digit(size // share, stride)] if share < size else []
            room //= share
        require_same_batch(home != N or room == 1)
        rows.append(row)
    require(not rest, f"its axes cannot be arranged as C, H and W of at most {limit} each")
    return rows


def transpose(x: Value, perm: Sequence[int]) -> Value:
    if list(perm) == sorted(perm):
        return x
    if isinstance(x, Pieces):
        return Pieces(list(perm).index(x.axis), tuple(transpose(part, perm) for part in x.parts))
    return x.through(x.layout.transpose(perm))


def expand(layers: Layers, x: Value, shape: Shape) -> Value:
    if x.shape != shape:
        x = short_enough(layers, x)  # once it repeats, it could be cut only after entering DLA whole
    x = reshape(layers, x, (1,) * (len(shape) - len(x.shape)) + x.shape)
    if isinstance(x, View):
        return x if x.shape == shape else x.through(x.layout.expand(shape))
    return pieces(x.axis, [expand(layers, part, resized(shape, x.axis, part.shape[x.axis])) for part in x.parts])


def take(layers: Layers, x: Value, axis: int, picks: Array | range) -> Value:
    indices, length, limit = np.asarray(picks, np.int64), x.shape[axis], layers.limits.axis
    require(len(indices), "a tensor is empty")
    if is_identity(indices, length):
        return x
    if isinstance(x, Pieces):
        return _take_from_pieces(layers, x, axis, indices)
    if not x.on_dla and length > limit and len(runs(indices)) == 1:
        bounds = (integers([value]) for value in (indices[0], indices[-1] + 1, axis))
        return View.of(layers.boundary("Slice", plain_outside(layers, x), *bounds), on_dla=False)
    if not x.on_dla:
        if (parts := short_enough(layers, x)) is not x:
            return take(layers, parts, axis, indices)
        scattered = len(runs(indices)) > 1 and len(x.shape) != 4 and length <= limit
        x = settle(layers, x, frame_for(layers, x, {axis: C}, [C]) if scattered else None)
    if (layout := x.layout.take(axis, indices)) is not None:
        require_same_batch(is_identity(layout.tables[N], layout.stored[N]))
        if len(indices) > limit and max(map(len, layout.tables)) > limit:  # repeats outgrow the stored axis
            return pieces(axis, [take(layers, x, axis, indices[span]) for span in spans(len(indices), limit)])
        return x.through(layout)
    if length <= limit:
        home = C if C in x.layout.homes(axis) or len(runs(indices)) > 1 else H
        return take(layers, settle(layers, x, frame_for(layers, x, {axis: home}, [home])), axis, indices)
    # Too long for one stored axis. Whole rows of it can be picked together, and so can a part of one row.
    row = length // x.layout.axes[axis][0].size
    first, last = -indices[0] % row, len(indices) - (indices[-1] + 1) % row
    cut = [part for part in np.split(indices, [first, max(first, last)]) if len(part)]
    if len(runs(indices)) > 1 or len(cut) == 1:
        return take(layers, _cut(layers, x, axis, row * (limit // row) or row), axis, indices)
    return pieces(axis, [take(layers, x, axis, part) for part in cut])


def pick(layers: Layers, x: Value, picks: Mapping[int, Array]) -> Value:
    """`take` along several axes, carried out now, so that the node that picks is the one that declines."""
    for axis, indices in picks.items():
        x = take(layers, x, axis, indices)
    if isinstance(x, Pieces):
        return Pieces(x.axis, tuple(pick(layers, part, {}) for part in x.parts))
    return strided(layers, x, but_channels=True)


def _take_from_pieces(layers: Layers, x: Pieces, axis: int, indices: Array) -> Value:
    if axis != x.axis:
        return pieces(x.axis, [take(layers, part, axis, indices) for part in x.parts])
    starts = np.array([span.start for span in x.spans])
    owners = np.searchsorted(starts, indices, "right") - 1
    changes = np.flatnonzero(np.diff(owners)) + 1
    if len(changes) <= 2 * len(x.parts):
        groups = zip(owners[[0, *changes]], np.split(indices, changes), strict=True)
        return pieces(axis, [take(layers, x.parts[k], axis, own - starts[k]) for k, own in groups])
    # Interleaved: each part gives what it has, and one more pick puts them in order.
    used = np.unique(indices)
    return take(layers, whole(layers, take(layers, x, axis, used)), axis, np.searchsorted(used, indices))


def _cut(layers: Layers, x: View, axis: int, length: int) -> Value:
    starts = range(0, x.shape[axis], length)
    return pieces(axis, [take(layers, x, axis, range(k, min(k + length, x.shape[axis]))) for k in starts])


def short_enough(layers: Layers, x: Value) -> Value:
    """A tensor from outside in pieces, if it has a long axis that cannot, or should not, be two short factors."""
    limit = layers.limits.axis
    if isinstance(x, View) and not x.on_dla:
        for axis, size in enumerate(x.shape):
            is_tiled = size in layers.entry.tiled_lengths or size // largest_divisor(size, limit) > limit
            if is_tiled and None not in x.layout.homes(axis):
                return pieces(axis, [take(layers, x, axis, span) for span in spans(size, limit)])
    return x


def plain_outside(layers: Layers, view: View) -> Tensor:
    """A view as a tensor of its own shape, by layers at the boundary."""
    view = _stored_once(layers, view)
    return shuffle_freely(layers, view.tensor, view.layout.digits(), view.tensor.dims[N] if view.on_dla else None)


def _stored_once(layers: Layers, view: View) -> View:
    """The same value as a mere reordering of a stored tensor."""
    repeats = any(factor.home is None for factor in view.layout.factors)
    return strided(layers, settle(layers, view) if repeats else view)


def part_of(layers: Layers, x: Operand, axis: int, span: range) -> Operand:
    if isinstance(x, np.ndarray):
        return x if x.shape[axis] == 1 else x.take(span, axis)
    return take(layers, x, axis, span)


def by_pieces(layers: Layers, operands: Sequence[Operand], compute: Callable[..., Value], keep: int = -1) -> Value:
    """Runs `compute` on views, a piece at a time where operands come in pieces. The axis `keep` is never cut."""
    operands = [x if isinstance(x, np.ndarray) else short_enough(layers, x) for x in operands]
    lead = next((x for x in operands if isinstance(x, Pieces) and x.axis != keep), None)
    if lead is None:
        return compute(*operands)
    parts = [[part_of(layers, x, lead.axis, span) for x in operands] for span in lead.spans]
    return pieces(lead.axis, [by_pieces(layers, part, compute, keep) for part in parts])


def concat(layers: Layers, parts: Sequence[Operand], axis: int) -> Value:
    """Carried out at once along C, where that is one safe layer, and where a part is a constant."""

    def of_views(*parts: Operand) -> Value:
        values = [part for part in parts if not isinstance(part, np.ndarray)]
        if len(values) < len(parts):
            return join(layers, parts, axis)
        held = [part for part in values if isinstance(part, View) and part.on_dla]
        on_channels = held and all(part.layout.homes(axis) <= {C} for part in held)
        on_channels = on_channels and any(part.shape[axis] > 1 or not part.layout.axes_on(C) for part in held)
        fits = sum(part.shape[axis] for part in values) <= layers.limits.axis
        if on_channels and fits and not layers.keeps_apart(values):
            return join(layers, parts, axis)
        return pieces(axis, values)

    return by_pieces(layers, parts, of_views, keep=axis)


def pad(layers: Layers, x: Value, axis: int, before: int, after: int, filler: float = 0) -> Value:
    first, last = (np.full(resized((1,) * len(x.shape), axis, count), filler) for count in (before, after))
    parts: list[Operand] = [first, x, last]
    return concat(layers, [part for part in parts if part.shape[axis]], axis) if before or after else x


def whole(layers: Layers, x: Value) -> View:
    return x if isinstance(x, View) else join(layers, x.parts, x.axis)


def anchor_of(layers: Layers, views: Sequence[View]) -> View:
    """The operand whose layout the others follow."""

    def merit(view: View) -> tuple[bool, int, bool]:
        wanted = layers.entry.channel_axes.get(view.shape)
        held = math.prod(size for size, home in view.layout.factors if home is not None)
        return view.on_dla, held, wanted is not None and view.layout.homes(wanted) == {C}

    return max(views, key=merit)


def join(layers: Layers, operands: Sequence[Operand], axis: int) -> View:
    parts = [x if isinstance(x, np.ndarray) else whole(layers, x) for x in operands]
    anchor = anchor_of(layers, [part for part in parts if isinstance(part, View)])
    total = sum(part.shape[axis] for part in parts)
    home = _home_for_joining(layers, anchor, axis)
    frame = frame_for(layers, anchor, {axis: home}, [] if home == C else [home], {axis: total})
    own = [frame.with_axis(axis, part.shape[axis]) for part in parts]
    model, channels = store(layers, anchor, frame)
    frame = frame.with_axis(axis, total)
    if home == C:
        held = [
            (filled(layers, model, f.arrange(x), f.stored[C]), np.arange(f.stored[C]))
            if isinstance(x, np.ndarray)
            else store(layers, x, f)
            for x, f in zip(parts, own, strict=True)
        ]
        starts = itertools.accumulate((len(order) for _, order in held), initial=0)
        beside = frame.stored[C] // total
        tables = [order.reshape(beside, -1) + start for (_, order), start in zip(held, starts, strict=False)]
        return frame.view(layers.concat([tensor for tensor, _ in held]), np.concatenate(tables, 1).ravel())
    blocks, gap = list[tuple[Tensor, int]](), 0
    for x, f in zip(parts, own, strict=True):
        if isinstance(x, np.ndarray):
            gap += x.shape[axis]
        else:
            blocks.append((realise(layers, enter(layers, x, f), channels), gap))
            gap = 0
    (first, before), *rest = blocks
    y = stored.join(layers, [first, *(stored.pad(layers, block, home, own, 0) for block, own in rest)], home)
    y = stored.pad(layers, y, home, before, gap)
    constants = [x for x in parts if isinstance(x, np.ndarray)]
    if any(x.any() for x in constants):
        shape = np.broadcast_shapes(*(resized(x.shape, axis, 1) for x in constants))
        filling = [
            np.broadcast_to(x if isinstance(x, np.ndarray) else 0, resized(shape, axis, x.shape[axis])) for x in parts
        ]
        y = with_constant(layers, "Add", y, frame.arrange(np.concatenate(filling, axis), channels))
    return frame.view(y, channels)


def _home_for_joining(layers: Layers, anchor: View, axis: int) -> int:
    layout = anchor.layout
    if not anchor.on_dla:
        natural = len(anchor.shape) == 4 and axis != N
        return (
            axis
            if natural
            else C
            if layers.entry.channel_axes.get(anchor.shape, axis) == axis
            else layers.entry.sequence_home
        )
    homes = layout.homes(axis) - {None}
    if not homes:
        preferred = [axis] if len(anchor.shape) == 4 and axis != N else []
        return next((home for home in (*preferred, layers.entry.sequence_home, H, W) if not layout.axes_on(home)), C)
    return C if C in homes else W if homes == {W} else H if homes == {H} else layers.entry.sequence_home
