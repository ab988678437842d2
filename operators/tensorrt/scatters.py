"""Scatters that combine their updates with the data, made of scatters that only overwrite, or of none."""

import math
from collections.abc import Iterator
from typing import ClassVar

import numpy as np
from onnx import TensorProto

from operators.base import Array, Builder, Case, Graph, Input, Node, Tensor, ints, require
from operators.ir import schemas
from operators.tensorrt import ForParser, on
from operators.tensorrt.extents import count_to, extent, extents, filled, product, shaped, vector

MOST_ROUNDS = 32
LARGEST_TABLE = 1 << 28  # elements that compare each place with each update
UPDATES_AT_ONCE = 256

_OPEN = '(float[N,4] x, int64[M,1] i, float[M,4] u) => (float[N,4] y) {{ y = ScatterND<reduction="{}">(x, i, u) }}'
_COMBINE = {"add": "Add", "mul": "Mul", "max": "Max", "min": "Min", "mean": "Add"}
_REDUCE = {"add": "ReduceSum", "mul": "ReduceProd", "max": "ReduceMax", "min": "ReduceMin", "mean": "ReduceSum"}


class _Reducing(ForParser):
    ops: ClassVar[tuple[str, ...]] = ("ScatterND", "ScatterElements")

    def matches(self, node: Node) -> bool:
        return super().matches(node) and node.get("reduction", "none") != "none"


class ScatterInRounds(_Reducing):
    """GatherND, combine, ScatterND; again for each repeat of a constant index"""

    def matches(self, node: Node) -> bool:
        return super().matches(node) and node.inputs[1].is_constant and node["reduction"] != "mean"

    def generate(self) -> Iterator[Case]:
        for reduction in "add", "mul", "max", "min":
            yield Case([(6, 4), ints(4, 0, -2, 3, 4).reshape(5, 1), (5, 4)], reduction=reduction).at_opset(18)
        elements = Case([(3, 5), ints(1, 1, -1, 0, 2, 0).reshape(2, 3), (2, 3)], axis=1, reduction="add")
        yield from on("8.6", elements.of("ScatterElements"))

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        data, indices, updates = node.inputs
        places: Array = indices.array.astype(np.int64)
        if node.op == "ScatterElements":
            grid = np.indices(places.shape)
            grid[node["axis"]] = places
            places = np.moveaxis(grid, 0, -1)
        depth = places.shape[-1]
        places = places.reshape(-1, depth).copy()
        for axis in np.flatnonzero((places < 0).any(axis=0)).tolist():
            places[:, axis] %= data.length(axis)
        updates = shaped(b, updates, [len(places), *extents(b, data)[depth:]])
        waiting = np.arange(len(places))
        for _ in range(MOST_ROUNDS):
            if waiting.size:
                now = np.sort(waiting[np.unique(places[waiting], axis=0, return_index=True)[1]])
                new = updates if len(now) == len(places) else b.take(updates, now, 0)
                new = b.op(_COMBINE[node["reduction"]], b.op("GatherND", data, places[now]), new)
                data, waiting = b.op("ScatterND", data, places[now], new), np.setdiff1d(waiting, now)
        require(not waiting.size, f"an index repeats more than {MOST_ROUNDS} times")
        return data


class ScatterByComparison(_Reducing):
    """Each place reduces the updates whose index equals its own; a sum is a MatMul with that one-hot table"""

    def generate(self) -> Iterator[Case]:
        rows, columns = Input((2, 4, 2), np.int64, (-3, 2)), Input((2, 7, 2), np.int64, (-4, 3))
        for reduction in "add", "mul", "max", "min":
            yield Case([(3, 3, 5), rows, (2, 4, 5)], reduction=reduction).at_opset(18)
            elements = Case([(3, 4, 2), columns, (2, 7, 2)], axis=1, reduction=reduction)
            yield from on("8.6", elements.of("ScatterElements").at_opset(18))
        yield Case([Input((3, 3), np.int32), rows, Input((2, 4), np.int32)], reduction="add")
        yield Case([(2, 3), np.zeros((MOST_ROUNDS + 1, 1), np.int64), (MOST_ROUNDS + 1, 3)], reduction="add")

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        data, indices, updates = node.inputs
        lengths, reduction = extents(b, data), node["reduction"]
        if node.op == "ScatterND":
            places, updates = _rows(b, data, indices, updates)
            data, axis = shaped(b, data, [product(b, lengths[: indices.length(-1)]), -1]), 0
        else:
            axis = node.axis()
            places = b.op("Mod", b.cast(indices, TensorProto.INT64), lengths[axis])

        def gathered(values: Tensor) -> Tensor:
            part = self.reduced(node, b, data, axis, places, values)
            if node.op == "ScatterND" or (data.is_static and part.shape == data.shape):
                return part
            missing = vector(b, lengths) - b.op("Shape", part)  # the indices may cover only a corner of the data
            return b.op("Pad", part, vector(b, [*[0] * data.rank, missing]), _neutral(reduction, data))

        result = b.op(_COMBINE[reduction], data, gathered(updates))
        if reduction == "mean":
            require(data.numpy_dtype.kind not in "iu", "it takes a mean of integers")
            result = result / (gathered(b.op("Expand", b.constant(1, data), b.op("Shape", updates))) + 1)
        return shaped(b, result, lengths) if node.op == "ScatterND" else result

    def reduced(self, node: Node, b: Builder, data: Tensor, axis: int, places: Tensor, values: Tensor) -> Tensor:
        """Returns, for each place along `axis`, the reduction of the values that go there."""
        compared = places if _is_product(node) else values
        is_known = compared.is_static and isinstance((data.shape or ())[axis], int)
        require(is_known, "comparing each place with each update takes a table whose size is dynamic")
        size = data.length(axis) * compared.size
        require(size <= LARGEST_TABLE, f"comparing each place with each update takes {size} elements")
        return _by_table(node, b, count_to(b, extent(b, data, axis), data.rank - axis), axis, places, values)


def _is_product(node: Node) -> bool:
    is_sum = node.op == "ScatterND" and _COMBINE[node["reduction"]] == "Add"
    return is_sum and node.inputs[0].numpy_dtype.kind not in "iu"


def _by_table(node: Node, b: Builder, numbers: Tensor, axis: int, places: Tensor, values: Tensor) -> Tensor:
    """Returns the reduction of the values whose place equals each of the `numbers`."""
    hits, reduction = b.op("Equal", numbers, b.unsqueeze(places, axis)), node["reduction"]
    if _is_product(node):
        return b.cast(b.squeeze(hits, 2), values.dtype) @ values
    table = b.op("Where", hits, b.unsqueeze(values, axis), _neutral(reduction, values))
    if _REDUCE[reduction] == "ReduceSum":
        return b.sum(table, [axis + 1], keepdims=False)
    return b.op(_REDUCE[reduction], table, axes=[axis + 1], keepdims=0)


class ScatterByElements(_Reducing):
    """ScatterElements on rows, for the releases whose plugin takes a reduction"""

    ops = ("ScatterND",)
    last_resort = True

    def generate(self) -> Iterator[Case]:
        side = math.isqrt(LARGEST_TABLE) + 1
        large = Case([(side, 2), Input((side, 1), np.int64, (-side, side - 1)), (side, 2)], reduction="add")
        yield large
        yield Case.graph(_OPEN.format("add"), (5, 4), Input((9, 1), np.int64, (-5, 4)), (9, 4))

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        data, indices, updates = node.inputs
        places, updates = _rows(b, data, indices, updates)
        rows = shaped(b, data, [-1, extent(b, updates, 1)])
        places = b.op("Expand", places, b.op("Shape", updates))
        return shaped(
            b, b.op("ScatterElements", rows, places, updates, reduction=node["reduction"], opset=18), extents(b, data)
        )


class ScatterInBatches(ScatterByComparison):
    """A Loop that compares each place with 256 updates at a time, where a table of all could be too large"""

    last_resort = True

    def generate(self) -> Iterator[Case]:
        count = 2 * UPDATES_AT_ONCE + 3
        for reduction in "max", "add":
            rows = Case.graph(_OPEN.format(reduction), (5, 4), Input((count, 1), np.int64, (-5, 4)), (count, 4))
            yield from on("8.6", rows.at_opset(18))
        text = """(float[3,N,2] x, int64[2,M,2] i, float[2,M,2] u) => (float[3,N,2] y) {
            y = ScatterElements<axis=1, reduction="min">(x, i, u) }"""
        elements = Case.graph(text, (3, 400, 2), Input((2, count, 2), np.int64, (-400, 399)), (2, count, 2))
        yield from on("8.5", elements.at_opset(18))

    def reduced(self, node: Node, b: Builder, data: Tensor, axis: int, places: Tensor, values: Tensor) -> Tensor:
        reduction, count = node["reduction"], extent(b, places, axis)
        lengths = [extent(b, data if index == axis else values, index) for index in range(values.rank)]
        start = filled(b, _neutral(reduction, values), lengths, values)
        start.shape = tuple(int(length.array[0]) if length.is_constant else None for length in lengths)
        numbers = count_to(b, lengths[axis], data.rank - axis)
        trip, going, before = (
            Tensor(f"{b.prefix}/{name}", dtype, shape, generated=True)
            for name, dtype, shape in (
                ("trip", TensorProto.INT64, ()),
                ("going", TensorProto.BOOL, ()),
                ("before", start.dtype, start.shape),
            )
        )
        last = count - 1
        with Builder(f"{b.prefix}/batch") as inner:
            wanted = trip * UPDATES_AT_ONCE + np.arange(UPDATES_AT_ONCE)
            taken = inner.op("Min", wanted, last)
            # The last batch is filled up with updates that go to no place.
            is_real = inner.unsqueeze(inner.op("Equal", wanted, taken), *range(1, places.rank - axis))
            batch = inner.op("Where", is_real, inner.op("Gather", places, taken, axis=axis), -1)
            part = _by_table(node, inner, numbers, axis, batch, inner.op("Gather", values, taken, axis=axis))
            results = [inner.op("Identity", going), inner.op(_COMBINE[reduction], before, part)]
        body = Graph(inner.nodes, [trip, going, before], results)
        trips = b.squeeze((last + UPDATES_AT_ONCE) / UPDATES_AT_ONCE, 0)
        after = b.op("Loop", trips, np.array(True), start, body=body)
        after.dtype, after.shape = start.dtype, start.shape
        return after


class CacheUpdate(ForParser):
    """ScatterElements at each sample's write index and onwards"""

    ops = ("TensorScatter",)

    def generate(self) -> Iterator[Case]:
        if schemas.find("TensorScatter", 24):
            starts = Input((2,), np.int64, values=ints(1, 3))
            yield Case([(2, 3, 6, 4), (2, 3, 2, 4), starts])
            yield Case([(2, 4, 3), (2, 2, 3), starts], mode="circular")
            yield Case([(2, 5, 3, 2), (2, 2, 3, 2)], axis=1)

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        cache, update, axis = node.inputs[0], node.inputs[1], node.axis()
        places = count_to(b, extent(b, update, axis), cache.rank - 1 - axis)
        if starts := node.optional(2):
            places = b.unsqueeze(starts, *range(1, cache.rank)) + places
        if node["mode"] == "circular":
            places = b.op("Mod", places, extent(b, cache, axis))
        return b.op("ScatterElements", cache, b.op("Expand", places, b.op("Shape", update)), update, axis=axis)


def _rows(b: Builder, data: Tensor, indices: Tensor, updates: Tensor) -> tuple[Tensor, Tensor]:
    """ScatterND's indices as a column of row numbers, and its updates as rows."""
    depth, lengths = indices.length(-1), extents(b, data)
    columns = shaped(b, b.cast(indices, TensorProto.INT64), [-1, depth])
    steps = vector(b, [product(b, lengths[axis + 1 : depth]) for axis in range(depth)])
    places = b.sum(b.op("Mod", columns, vector(b, lengths[:depth])) * steps, [1])
    return places, shaped(b, updates, [-1, product(b, lengths[depth:])])


def _neutral(reduction: str, like: Tensor) -> float:
    is_integer = like.numpy_dtype.kind in "iu"
    low, high = (
        (np.iinfo(like.numpy_dtype).min, np.iinfo(like.numpy_dtype).max) if is_integer else (-math.inf, math.inf)
    )
    return {"mul": 1, "max": low, "min": high}.get(reduction, 0)
