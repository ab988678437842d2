"""Reads and writes at constant indices, as Gather."""

import math
from collections.abc import Iterator

import numpy as np

from operators.base import Array, Builder, Case, Decomposition, Input, Node, Tensor, ints, require
from operators.base.terms import finite, real

_LONGEST_MERGED_AXIS = 1024  # a Gather costs the product of the lengths before and after
_LARGEST_MASK = 1 << 22
_MOST_REPEATS = 32
_NEUTRAL = {"add": 0, "mul": 1}


def pick(b: Builder, x: Tensor, indices: Array, axis: int) -> Tensor:
    """GatherElements. Along the other axes, `indices` is as long as x, or 1 long to stand for all of it."""
    require(x.size and indices.size, "a tensor is empty")
    indices = from_front(indices, x.length(axis))
    for other in range(x.rank):
        if other != axis and np.all(indices == (first := indices.take([0], other))):
            indices = first
    varying = [other for other in range(x.rank) if other == axis or indices.shape[other] > 1]
    if varying == [axis]:
        return b.take(x, indices.ravel(), axis)
    lengths = [x.length(other) for other in varying]
    if max(math.prod(lengths), indices.size) > _LONGEST_MERGED_AXIS:
        return _pick_by_masks(b, x, indices, axis)
    order = [other for other in range(x.rank) if other not in varying] + varying
    positions = np.arange(math.prod(lengths)).reshape([x.length(a) if a in varying else 1 for a in range(x.rank)])
    sources = np.take_along_axis(positions, indices, axis).reshape([indices.shape[other] for other in varying])
    moved = b.transpose(x, order)
    merged = b.reshape(moved, (*moved.dims[: -len(varying)], positions.size))
    return b.transpose(b.take(merged, sources, merged.rank - 1), np.argsort(order).tolist())


def _pick_by_masks(b: Builder, x: Tensor, indices: Array, axis: int) -> Tensor:
    """Where indices vary over too many positions for one Gather: each candidate times 0 or 1, summed."""
    size = x.length(axis) * indices.size
    require(size <= _LARGEST_MASK, f"its indices vary so much that they need {size} weights, above {_LARGEST_MASK}")
    candidates = np.arange(x.length(axis)).reshape(-1, *[1] * (x.rank - axis))
    chosen = np.expand_dims(indices, axis) == candidates
    return b.sum(b.unsqueeze(finite(real(x)), axis + 1) * chosen, [axis], keepdims=False)


def place(b: Builder, data: Tensor, indices: Array, updates: Tensor, axis: int, reduction: str) -> Tensor:
    """ScatterElements: a pick from the data and the updates side by side, once for each repeat of an index."""
    require(reduction in ("none", "max", "min", *_NEUTRAL), f"its reduction is {reduction}")
    length = data.length(axis)
    indices = from_front(indices, length)
    missing = [0 if other == axis else data.length(other) - updates.length(other) for other in range(data.rank)]
    if any(missing):
        indices = np.pad(np.broadcast_to(indices, updates.dims), [(0, n) for n in missing], constant_values=length)
        updates = b.op("Pad", updates, [0] * data.rank + missing)
    rounds = _rounds(indices, length, axis, reduction == "none")
    own = np.arange(length).reshape(-1, *[1] * (data.rank - axis - 1))
    result = data
    for sources in rounds:
        if reduction in _NEUTRAL:  # one more update, which changes nothing
            fill = np.full([1 if other == axis else n for other, n in enumerate(data.dims)], _NEUTRAL[reduction])
            both, elsewhere = [updates, b.constant(fill, like=data)], ints(updates.length(axis))
        else:
            both, elsewhere = [updates, data], updates.length(axis) + own
        picked = pick(b, b.concat(both, axis), np.where(sources < 0, elsewhere, sources), axis)
        result = picked if reduction == "none" else b.op(reduction.capitalize(), result, picked)
    return result


def _rounds(indices: Array, length: int, axis: int, last_wins: bool) -> list[Array]:
    """For each round, the number of the update that reaches each position, or -1. An index of `length` goes nowhere."""
    numbers = np.arange(indices.shape[axis]).reshape(-1, *[1] * (indices.ndim - axis - 1))
    rounds: list[Array] = []
    while (indices < length).any():
        require(len(rounds) < _MOST_REPEATS, f"an index is repeated more than {_MOST_REPEATS} times")
        sources = np.full([length + 1 if other == axis else n for other, n in enumerate(indices.shape)], -1)
        np.put_along_axis(sources, indices, numbers, axis)
        rounds.append(sources.take(range(length), axis))
        indices = np.where(last_wins | (np.take_along_axis(sources, indices, axis) == numbers), length, indices)
    return rounds


def from_front(indices: Array, lengths: Array | int) -> Array:
    require(np.all((indices >= -lengths) & (indices < lengths)), "an index is out of range")
    return np.asarray(indices.astype(np.int64) % lengths)


def only_moving_axis(indices: Array, data: Tensor) -> int | None:
    """The one axis along which N-D indices leave their own position, as where PyTorch assigns to a slice."""
    *grid, depth = indices.shape
    if len(grid) != depth:
        return None
    own = np.indices(grid, sparse=True)
    moving = [a for a in range(depth) if grid[a] != data.length(a) or np.any(indices[..., a] != own[a])]
    return None if len(moving) > 1 else max(moving, default=0)


def _random_indices(length: int, *shape: int) -> Array:
    return np.random.default_rng(shape).integers(-length, length, shape)


class GatherElements(Decomposition):
    """Gather, over all the axes along which the indices vary"""

    def generate(self) -> Iterator[Case]:
        yield Case([(1, 5, 3, 4), np.broadcast_to(ints(4, -5).reshape(2, 1, 1), (1, 2, 3, 4))], axis=1)
        yield Case([(3, 4, 5), _random_indices(5, 2, 4, 7)], axis=-1)
        yield Case([(1, 3, 20, 20), _random_indices(3, 1, 2, 20, 20)], axis=1)
        yield Case([(3, 4), Input((3, 2), np.int64, (0, 3))], axis=1).declined("run time")

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        x, indices, axis = node.inputs[0], node.inputs[1].array, node.axis()
        for other, length in enumerate(indices.shape):
            if other != axis and length < x.length(other):
                x = b.slice(x, other, 0, length)
        return pick(b, x, indices, axis)


class GatherND(Decomposition):
    """Gather, over the indexed axes merged into one"""

    def generate(self) -> Iterator[Case]:
        yield Case([(3, 4, 5), _random_indices(3, 2, 3, 2)])
        yield Case([(2, 4, 5), _random_indices(4, 2, 3, 1)], batch_dims=1)
        yield Case([(3, 4), ints(1, -1)])

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        x, indices, batch = node.inputs[0], node.inputs[1].array, node["batch_dims"]
        end = batch + indices.shape[-1]
        merged = b.reshape(x, (*x.dims[:batch], math.prod(x.dims[batch:end]), *x.dims[end:]))
        flat = _flatten(indices, x.dims[batch:end]).reshape(*x.dims[:batch], -1, *[1] * (x.rank - end))
        return b.reshape(pick(b, merged, flat, batch), node.outputs[0].dims)


def _flatten(indices: Array, lengths: tuple[int, ...]) -> Array:
    require(indices.size, "a tensor is empty")
    return np.asarray(np.ravel_multi_index(tuple(np.moveaxis(from_front(indices, ints(*lengths)), -1, 0)), lengths))


class ScatterElements(Decomposition):
    """GatherElements(Concat(updates, data)); a reduction takes a round for each repeat of an index"""

    def generate(self) -> Iterator[Case]:
        yield Case([(1, 5, 3, 4), np.broadcast_to(ints(3, -5).reshape(2, 1, 1), (1, 2, 3, 4)), (1, 2, 3, 4)], axis=1)
        yield Case([(3, 4), np.array([[1, 0, 2], [0, 2, 1]]), (2, 3)])
        for reduction in ("add", "mul", "max", "min"):
            yield Case([(2, 4), np.array([[1, 1, 3], [0, 2, 0]]), (2, 3)], axis=1, reduction=reduction).at_opset(18)
        yield Case([(3, 4), Input((3, 1), np.int64, (0, 3)), (3, 1)], axis=1).declined("run time")

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        data, indices, updates = node.inputs
        return place(b, real(data), indices.array, updates, node.axis(), node.get("reduction", "none"))


class ScatterND(Decomposition):
    """ScatterElements, over the indexed axes merged into one"""

    def generate(self) -> Iterator[Case]:
        yield Case([(4, 3, 5), np.array([[2], [-4]]), (2, 3, 5)])
        yield Case([(3, 4, 2), np.array([[0, 1], [2, 3], [0, 1]]), (3, 2)], reduction="add")
        grid = np.stack(np.meshgrid([0], range(40), range(40), [2, 3], indexing="ij"), axis=-1)
        yield Case([(1, 40, 40, 6), grid, (1, 40, 40, 2)])

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        data, indices, updates = real(node.inputs[0]), node.inputs[1].array, node.inputs[2]
        depth, reduction = indices.shape[-1], node.get("reduction", "none")
        rest = data.dims[depth:]
        if (axis := only_moving_axis(indices, data)) is not None:
            return place(
                b, data, indices[..., axis].reshape(indices.shape[:-1] + (1,) * len(rest)), updates, axis, reduction
            )
        flat = _flatten(indices, data.dims[:depth]).reshape(-1, *[1] * len(rest))
        rows = b.reshape(data, (math.prod(data.dims[:depth]), *rest))
        return b.reshape(place(b, rows, flat, b.reshape(updates, (len(flat), *rest)), 0, reduction), data.dims)


class ReverseSequence(Decomposition):
    """GatherElements, where the lengths are constant"""

    def generate(self) -> Iterator[Case]:
        yield Case([(4, 3, 2), ints(4, 2, 1)])
        yield Case([(2, 5), ints(3, 3)], batch_axis=0, time_axis=1)

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        x, lengths, axis = node.inputs[0], node.inputs[1].array, node["time_axis"]
        steps = np.arange(x.length(axis))[:, None]
        sources = np.moveaxis(np.where(steps < lengths, lengths - 1 - steps, steps), 0, axis)
        return pick(b, x, sources.reshape(sources.shape + (1,) * (x.rank - 2)), axis)


class Trilu(Decomposition):
    """x * a triangle of ones"""

    def generate(self) -> Iterator[Case]:
        yield Case([(2, 4, 5)])
        yield Case([(4, 3), np.int64(-1)], upper=0)
        yield Case([(4, 3), Input((), np.int64, (0, 2))]).declined("run time")

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        x, diagonal = finite(real(node.inputs[0])), int(np.reshape(node.get("k", 0), ()))
        offsets = np.arange(x.length(-1)) - np.arange(x.length(-2))[:, None]
        return x * (offsets >= diagonal if node["upper"] else offsets <= diagonal)
