"""Values of types that TensorRT lacks, held as tensors that it has."""

from dataclasses import dataclass

from operators.base import Tensor


@dataclass(eq=False, repr=False)
class Held(Tensor):
    """A value that no node writes. An operator that gives one shows the readers of its output what it is made of."""

    parts: tuple[Tensor, ...] = ()


class Items(Held):
    """A sequence, or an optional, whose length is known."""


class Widened(Held):
    """Narrow integers, whose one part holds the same values as floats."""
