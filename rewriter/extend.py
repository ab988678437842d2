"""What your own operators are written with. docs/adding-an-operator.md says which of their methods are public."""

from collections.abc import Iterator, Sequence
from typing import Any

from operators import base
from operators.base import Builder, Case, Input
from operators.ir import Array, Node, Tensor, require

__all__ = ["Builder", "Case", "Decomposition", "Input", "Node", "Tensor", "require"]


class Decomposition(base.Decomposition):
    """An operator in terms of standard ONNX. Write `reconstruct`; `generate` and `reference` are optional."""

    serves = base.Serves.BOTH

    def generate(self) -> Iterator[Case]:
        """The test graphs that `selftest` runs."""
        return iter(())

    def reference(self, node: Node, /, *arrays: Any) -> Array | Sequence[Array]:
        """The operator's outputs in NumPy, so that a model which uses it can be run. A left-out input is None."""
        raise NotImplementedError
