"""Where each element of a tensor lies in another one. Pure index arithmetic: nothing here emits a layer."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from operators.ir.graph import Array, Shape

N, C, H, W = range(4)


class Factor(NamedTuple):
    """A part of an axis, as the rows and the columns are of 400 = 20 x 20 tokens."""

    size: int
    home: int | None  # the stored axis along which it runs; None if it only repeats values


class Digit(NamedTuple):
    """A part of an axis that advances through the stored elements in equal steps."""

    size: int
    stride: int


@dataclass(frozen=True, eq=False)
class Layout:
    """Each axis as factors, outermost first, and for each stored axis a table of coordinates.

    A table has an entry for every combination of the factors at home on its axis, in row-major order. It may
    reorder, skip and repeat, so that one form covers Reshape, Transpose, Slice, Gather and Expand.
    """

    axes: tuple[tuple[Factor, ...], ...]
    tables: tuple[Array, ...]
    stored: Shape

    @staticmethod
    @lru_cache(maxsize=1024)
    def plain(shape: Shape) -> Layout:
        axes = tuple(_merged([Factor(size, axis)]) for axis, size in enumerate(shape))
        return Layout(axes, tuple(map(_identity, shape)), shape)

    @cached_property
    def shape(self) -> Shape:
        return tuple(math.prod(factor.size for factor in axis) for axis in self.axes)

    @cached_property
    def factors(self) -> tuple[Factor, ...]:
        return tuple(factor for axis in self.axes for factor in axis)

    @cached_property
    def is_plain(self) -> bool:
        at_home = all(factor.home == axis for axis, factors in enumerate(self.axes) for factor in factors)
        return at_home and self.shape == self.stored and self.is_in_order

    @cached_property
    def is_in_order(self) -> bool:
        """Whether the factors alone say where everything is: nothing is reordered, skipped or repeated."""
        stored_once = all(factor.home is not None for factor in self.factors)
        return stored_once and all(map(is_identity, self.tables, self.stored))

    def homes(self, axis: int) -> set[int | None]:
        return {factor.home for factor in self.axes[axis]}

    def axes_on(self, home: int) -> set[int]:
        """The axes with a factor on this stored axis."""
        return {axis for axis in range(len(self.axes)) if home in self.homes(axis)}

    def grid(self, home: int) -> Array:
        """The table of a stored axis, with a dimension for each of `factors`: of size 1 for those of other homes."""
        return self.tables[home].reshape([factor.size if factor.home == home else 1 for factor in self.factors])

    def with_table(self, home: int, table: Array, stored_size: int) -> Layout:
        tables, stored = list(self.tables), list(self.stored)
        tables[home], stored[home] = table, stored_size
        return Layout(self.axes, tuple(tables), tuple(stored))

    def reshape(self, shape: Sequence[int]) -> Layout | None:
        """None if a new axis would end in the middle of a factor, as from 6 x 4 to 4 x 6."""
        rest, axes = list(reversed(_merged(self.factors))), []
        for size in shape:
            axis = []
            while size > 1:
                factor = rest.pop()
                share = min(size, factor.size)
                if size % share or factor.size % share:
                    return None
                if share < factor.size:
                    rest.append(Factor(factor.size // share, factor.home))
                axis.append(Factor(share, factor.home))
                size //= share
            axes.append(tuple(axis))
        return replace(self, axes=tuple(axes))

    def transpose(self, perm: Sequence[int]) -> Layout:
        starts = np.cumsum([0, *map(len, self.axes)])
        order = [index for axis in perm for index in range(starts[axis], starts[axis + 1])]
        tables = tuple(self.grid(home).transpose(order).ravel() for home in range(len(self.stored)))
        return Layout(tuple(self.axes[axis] for axis in perm), tables, self.stored)

    def expand(self, shape: Sequence[int]) -> Layout:
        """Repeat along the axes of size 1."""
        axes = (factors or _merged([Factor(size, None)]) for factors, size in zip(self.axes, shape, strict=True))
        return replace(self, axes=tuple(axes))

    def take(self, axis: int, indices: Array) -> Layout | None:
        """None unless the indices pick along each factor of the axis on its own, such as whole rows of a map."""
        factors = self.axes[axis] or (Factor(1, None),)
        picks = _separate(indices, [factor.size for factor in factors])
        if picks is None:
            return None
        grids = [self.grid(home) for home in range(len(self.stored))]
        first = sum(map(len, self.axes[:axis]))
        for offset, (factor, pick) in enumerate(zip(factors, picks, strict=True)):
            if factor.home is not None:
                grids[factor.home] = grids[factor.home].take(pick, first + offset)
        taken = _merged(Factor(len(pick), factor.home) for factor, pick in zip(factors, picks, strict=True))
        axes = (*self.axes[:axis], taken, *self.axes[axis + 1 :])
        return Layout(axes, tuple(grid.ravel() for grid in grids), self.stored)

    def step(self, index: int) -> int:
        """How far along its home the second element of `factors[index]` lies from the first."""
        home = self.factors[index].home
        if home is None:
            return 0
        inner = math.prod(factor.size for factor in self.factors[index + 1 :] if factor.home == home)
        return abs(int(self.tables[home][inner] - self.tables[home][0]))

    def is_strided(self, home: int) -> bool:
        """Whether reshaping and transposing alone can give this stored axis the order of its table."""
        return is_identity(self.tables[home], self.stored[home]) or self._digits_on(home) is not None

    def digits(self) -> list[list[Digit]]:
        """Each axis as digits of the flat stored tensor, leaving out repeats. Every stored axis must be strided."""
        queues = {}
        for home in range(len(self.stored)):
            found, unit = self._digits_on(home), math.prod(self.stored[home + 1 :])
            assert found is not None
            queues[home] = iter([[Digit(size, stride * unit) for size, stride in digits] for digits in found])
        return [
            [digit for factor in axis if factor.home is not None for digit in next(queues[factor.home])]
            for axis in self.axes
        ]

    def _digits_on(self, home: int) -> list[list[Digit]] | None:
        table = self.tables[home]
        if not is_permutation(table, self.stored[home]):
            return None
        grid = table.reshape([factor.size for factor in self.factors if factor.home == home])
        found = [_digits(np.moveaxis(grid, k, -1)[(0,) * (grid.ndim - 1)]) for k in range(grid.ndim)]
        rebuilt = np.zeros(1, np.int64)
        for size, stride in (digit for digits in found for digit in digits):
            rebuilt = np.add.outer(rebuilt, np.arange(size) * stride).ravel()
        return found if np.array_equal(rebuilt, table) else None


@lru_cache(maxsize=256)
def _identity(size: int) -> Array:
    """Shared, so that the commonest table is known at a glance."""
    table = np.arange(size)
    table.flags.writeable = False
    return table


def is_identity(table: Array, size: int) -> bool:
    return len(table) == size and (table is _identity(size) or np.array_equal(table, _identity(size)))


def is_permutation(table: Array, size: int) -> bool:
    return len(table) == size and is_identity(np.sort(table), size)


def runs(indices: Array) -> list[range]:
    """The indices as stretches of consecutive ones."""
    return [range(run[0], run[-1] + 1) for run in np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)]


def leading(holds: Array) -> int:
    """For how many entries from the start a condition holds."""
    return len(holds) if holds.all() else int(np.argmin(holds))


def _merged(factors: Iterable[Factor]) -> tuple[Factor, ...]:
    merged: list[Factor] = []
    for size, home in factors:
        if merged and merged[-1].home == home:
            merged[-1] = Factor(merged[-1].size * size, home)
        elif size > 1:
            merged.append(Factor(size, home))
    return tuple(merged)


def _separate(indices: Array, sizes: Sequence[int]) -> list[Array] | None:
    """One list of indices for each factor, whose combinations in row-major order are `indices`."""
    if len(sizes) == 1:
        return [indices]
    outer, inner = np.divmod(indices, math.prod(sizes[1:]))
    block = leading(outer == outer[0])
    if len(indices) % block:
        return None
    outer, inner = outer.reshape(-1, block), inner.reshape(-1, block)
    if (outer != outer[:, :1]).any() or (inner != inner[0]).any():
        return None
    rest = _separate(inner[0], sizes[1:])
    return None if rest is None else [outer[:, 0], *rest]


def _digits(line: Array) -> list[Digit]:
    """The digits that a line of coordinates has if it is strided at all, outermost first."""
    digits: list[Digit] = []
    while len(line) > 1:
        size = max(leading(line == np.arange(len(line)) * line[1]), 2)
        digits.insert(0, Digit(size, int(line[1])))
        line = line[::size]
    return digits
