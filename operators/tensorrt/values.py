"""Values of types that TensorRT lacks, held as tensors that it has."""

from dataclasses import dataclass

from operators.base import Tensor

# Operators whose results are copies of elements of their first operand, or of any operand of its type.
MOVES_DATA = (
    *("Concat", "DepthToSpace", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity", "Pad"),
    *("Reshape", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
)


@dataclass(eq=False, repr=False)
class Held(Tensor):
    """A value that no node writes. An operator that gives one shows the readers of its output what it is made of."""

    parts: tuple[Tensor, ...] = ()


class Items(Held):
    """A sequence, or an optional, whose length is known."""


class Widened(Held):
    """Narrow integers, whose one part holds the same values as floats."""
