"""A tensor as the model means it, however it is held."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import TypeAlias

from operators.ir.graph import Shape, Tensor
from operators.ir.integers import ceil_div
from operators.views.layout import Layout


@dataclass(frozen=True, eq=False)
class View:
    """A stored tensor, read through a layout. A stored float may stand for a boolean, as 0 or 1."""

    tensor: Tensor
    layout: Layout
    # False for a model's input or a GPU layer's result. That has any rank, is only reordered or repeated by its
    # layout, and can still enter DLA in whatever order its first use wants.
    on_dla: bool = True

    @classmethod
    def of(cls, tensor: Tensor, on_dla: bool = True) -> View:
        return cls(tensor, Layout.plain(tensor.dims), on_dla)

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    def through(self, layout: Layout) -> View:
        return View(self.tensor, layout, self.on_dla)


@dataclass(frozen=True, eq=False)
class Pieces:
    """A Concat that has not been carried out. Later layers run on each part for as long as they can."""

    axis: int
    parts: tuple[Value, ...]

    @property
    def shape(self) -> Shape:
        return resized(self.parts[0].shape, self.axis, self.spans[-1].stop)

    @property
    def spans(self) -> list[range]:
        ends = itertools.accumulate((part.shape[self.axis] for part in self.parts), initial=0)
        return list(itertools.starmap(range, itertools.pairwise(ends)))


Value: TypeAlias = View | Pieces


def pieces(axis: int, parts: list[Value]) -> Value:
    flat = [p for part in parts for p in (part.parts if isinstance(part, Pieces) and part.axis == axis else [part])]
    return flat[0] if len(flat) == 1 else Pieces(axis, tuple(flat))


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def spans(length: int, longest: int) -> list[range]:
    """A length cut into the fewest even stretches of at most `longest`."""
    count = ceil_div(length, longest)
    return [range(length * k // count, length * (k + 1) // count) for k in range(count)]
