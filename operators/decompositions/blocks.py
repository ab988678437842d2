"""Writes of whole blocks, as `volume[:, :c, d, :, d:] = features` exports them."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

from operators.base import Array, Builder, Case, Decomposition, Node, Tensor, weights
from operators.base.terms import SPELLED_OUT, real
from operators.decompositions.indexing import only_moving_axis
from operators.ir.kinds import SCATTER_CHAIN

Block: TypeAlias = tuple[range, ...]  # a stretch of each axis
Write: TypeAlias = tuple[Block, Tensor]


def block_of(node: Node) -> Block | None:
    """What a ScatterND overwrites, if that is one block and its updates are in the block's own order."""
    if not node.is_op("ScatterND") or node.get("reduction", "none") != "none":
        return None
    data, indices, updates = node.inputs
    if not (indices.is_constant and indices.size and data.is_static and updates.is_static and updates.size):
        return None
    lengths = np.array(data.dims[: indices.dims[-1]])
    rows = indices.array.reshape(-1, len(lengths))
    first, last = (np.where(row < 0, row + lengths, row) for row in (rows[0], rows[-1]))
    sizes = last + 1 - first
    if first.min() < 0 or (last >= lengths).any() or sizes.min() < 1 or sizes.prod() != len(rows):
        return None
    for column, own, start, length in zip(rows.T, np.indices(sizes, sparse=True), first, lengths, strict=True):
        if not np.isin(column.reshape(sizes) - own, (start, start - length)).all():
            return None
    return (*map(range, first, last + 1), *map(range, data.dims[len(lengths) :]))


def _assembled(b: Builder, region: Block, writes: Sequence[Write]) -> Tensor:
    """What a region holds after the writes, of which the first covers it. It is cut where the fewest are split."""
    writes = [write for write in writes if all(map(_overlap, write[0], region))]
    block, values = writes[-1]
    if tuple(map(_overlap, block, region)) == region:
        for axis, (own, wanted) in enumerate(zip(block, region, strict=True)):
            if own != wanted:
                values = b.slice(values, axis, wanted.start - own.start, wanted.stop - own.start)
        return values

    def stretches(axis: int) -> list[range]:
        overlaps = [_overlap(own[axis], region[axis]) for own, _ in writes]
        return [range(*ends) for ends in pairwise(sorted({end for own in overlaps for end in (own.start, own.stop)}))]

    def splits(axis: int) -> tuple[int, int]:
        parts = stretches(axis)
        return sum(part.start in own[axis] for own, _ in writes[1:] for part in parts), -len(parts)

    axis = min((axis for axis in range(len(region)) if len(stretches(axis)) > 1), key=splits)
    parts = [(*region[:axis], stretch, *region[axis + 1 :]) for stretch in stretches(axis)]
    return b.concat([_assembled(b, part, writes) for part in parts], axis)


def _overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def _grid(*stretches: Sequence[int]) -> Array:
    return np.stack(np.meshgrid(*stretches, indexing="ij"), axis=-1)


class BlockWrites(Decomposition):
    """Concats of the updates and of what they leave of the data, for a run of ScatterNDs that each write a block"""

    ops = ("ScatterND", SCATTER_CHAIN)

    def matches(self, node: Node) -> bool:
        if node.op == SCATTER_CHAIN:
            return node.domain == SPELLED_OUT
        data, indices, _ = node.inputs
        return bool(block_of(node)) and (data.is_constant or only_moving_axis(indices.array, data) is None)

    def generate(self) -> Iterator[Case]:
        volume, block = (1, 4, 3, 5, 6), _grid([0], range(2), [1], range(5), range(-4, 0))
        yield Case([volume, block, (1, 2, 1, 5, 4)])
        yield Case([weights(*volume), block, (1, 2, 1, 5, 4)])
        yield Case([(2, 3, 4, 5), _grid([1], [1, 2]).reshape(2, 2), (2, 4, 5)])
        text = """(float[1,4,3,5,6] v, int64[1,2,1,5,4,5] i, int64[1,4,2,5,3,5] j,
            float[1,2,1,5,4] p, float[1,4,2,5,3] q) => (float[1,4,3,5,6] y) {
            first = ScatterND(v, i, p)  y = ScatterND(first, j, q) }"""
        overlapping = _grid([0], range(4), [1, 2], range(5), range(3))
        for data in (volume, np.zeros(volume, np.float32)):
            yield Case.graph(text, data, block, overlapping, (1, 2, 1, 5, 4), (1, 4, 2, 5, 3))

    def reconstruct(self, node: Node, b: Builder) -> Tensor:
        data = real(node.inputs[0])
        blocks: Any = node.get("blocks") or [block_of(node)]
        whole, updates = tuple(map(range, data.dims)), node.inputs[-len(blocks) :]
        writes = [(block, b.reshape(x, [*map(len, block)])) for block, x in zip(blocks, updates, strict=True)]
        return _assembled(b, whole, [(whole, data), *writes])
