"""The kind of operator that works on layout views."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from operators.base import Node, Operator
from operators.views.layers import Layers
from operators.views.value import Value


class Lowering(Operator):
    """Turns one node, at any rank and in any layout, into rank-4 layers that DLA takes."""

    embedded: ClassVar[bool] = True  # its cases also run between other layers, where no edge layer can help

    @abstractmethod
    def reconstruct(self, node: Node, layers: Layers) -> Value | Sequence[Value]:
        """The node's outputs. `layers.value` gives the views of its inputs."""


class Windowed(Lowering):
    """For a layer that DLA has in two dimensions. Three are another operator's business."""

    of_volumes: ClassVar[bool] = False

    def matches(self, node: Node) -> bool:
        return super().matches(node) and (len(node.inputs[0].shape or ()) == 5) == self.of_volumes
